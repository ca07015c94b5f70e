//! Running out of memory under `ulimit -v` or `ulimit -d` ends the program with an error that names the limit.
//!
//! An allocation that fails cannot be unwound from, so nothing is cleaned up. As after a kill, recordings are readable
//! up to that point, a launched command runs on, and the next run sweeps away probes and tracing state.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_int;
use std::fmt;
use std::io::Write;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

/// With less than this left, a crash is put down to the limit. It is more than a thread's stack.
const LAST_BYTES: usize = 16 << 20;

/// A limit that is set.
pub(crate) struct Limit {
    what: &'static str,
    bytes: u64,
}

impl Limit {
    pub(crate) fn on_address_space() -> Option<Self> {
        let what = "address space (`ulimit -v`, `prlimit --as`, systemd's LimitAS=)";
        getrlimit(Resource::As).current.map(|bytes| Self { what, bytes })
    }

    fn all() -> impl Iterator<Item = Self> {
        let what = "data (`ulimit -d`, `prlimit --data`, systemd's LimitDATA=)";
        let on_data = getrlimit(Resource::Data).current.map(|bytes| Self { what, bytes });
        Self::on_address_space().into_iter().chain(on_data)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the limit on {} is {} MiB", self.what, self.bytes >> 20)
    }
}

/// It allocates nothing and takes no lock, so it can be called in an allocator or a signal handler.
#[cold]
fn exit_for_lack_of_memory() -> ! {
    crate::terminal::give_back();
    let mut message = [0; 512];
    let mut rest = &mut message[..];
    let _ = write!(rest, "perfscope: out of memory");
    Limit::all().for_each(|limit| _ = write!(rest, ": {limit}; raise it"));
    let _ = writeln!(rest);
    let unused = rest.len();
    let _ = rustix::io::write(rustix::stdio::stderr(), &message[..message.len() - unused]);
    // SAFETY: it ends the process, and runs no code of ours.
    unsafe { libc::_exit(1) }
}

struct ExitWhenFull;

#[global_allocator]
static ALLOCATOR: ExitWhenFull = ExitWhenFull;

#[inline(always)]
fn or_exit(block: *mut u8) -> *mut u8 {
    if block.is_null() { exit_for_lack_of_memory() } else { block }
}

// SAFETY: every call goes to the system's allocator as it came, and its answer comes back as it is.
unsafe impl GlobalAlloc for ExitWhenFull {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps this method's contract.
        or_exit(unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        or_exit(unsafe { System.realloc(block, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

fn exit_if_full() {
    let (access, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the place, and nothing else knows of the mapping.
    unsafe {
        match mmap_anonymous(std::ptr::null_mut(), LAST_BYTES, access, flags) {
            Ok(trial) => _ = munmap(trial, LAST_BYTES),
            Err(_) => exit_for_lack_of_memory(),
        }
    }
}

extern "C" fn on_crash(signal: c_int) {
    exit_if_full();
    crate::terminal::give_back();
    // SAFETY: `raise` may be called in a handler. The action is the default one again, so it ends the process.
    unsafe { libc::raise(signal) };
}

/// Under a limit, catches the other ways to run out: a thread that cannot start panics, libc aborts, and a stack
/// that cannot grow faults.
pub(crate) fn watch() {
    if Limit::all().next().is_none() {
        return;
    }
    // SAFETY: all zeros is a valid `sigaction`, and the handler calls only what a handler may.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_crash as *const () as usize;
        action.sa_flags = libc::SA_ONSTACK | libc::SA_RESETHAND;
        for signal in [libc::SIGABRT, libc::SIGSEGV] {
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
    // glibc would set aside 64 MiB of addresses for each thread.
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number, and there is no other thread yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        exit_if_full();
        usual(panic);
    }));
}
