//! Shared, read-only bytes: a mapped file that may shrink under us, or a buffer.
//!
//! Reading a mapping past its file's end raises SIGBUS, and `cp` over a library is enough to cause
//! that. So the first mapping installs a handler that turns the rest of a shrunken mapping into
//! zeros and marks it as torn. Faults at any other address go to the handler that was there before.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, Read};
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

/// A cheap-to-clone view of bytes.
#[derive(Clone, Default)]
pub(crate) struct Bytes {
    owner: Option<Arc<Owner>>,
    range: Range<usize>,
}

enum Owner {
    Mapped(Guarded),
    Buffer(Vec<u8>),
}

impl Bytes {
    /// Maps the file, which keeps its content alive without a descriptor.
    pub(crate) fn map(mut file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is read-only and every parser treats it as untrusted bytes. If the
        // file is rewritten the content changes, which `Elf::is_intact` detects; if it shrinks,
        // `on_bus_error` supplies zeros.
        if let Some(mapped) = unsafe { Mmap::map(file) }.ok().and_then(Guarded::new) {
            return Ok(Self {
                range: 0..mapped.map.len(),
                owner: Some(Arc::new(Owner::Mapped(mapped))),
            });
        }
        let mut buffer = Vec::new();
        file.read_to_end(&mut buffer)?;
        Ok(buffer.into())
    }

    /// `None` if the range is not wholly inside.
    pub(crate) fn slice(&self, offset: u64, len: u64) -> Option<Self> {
        let start = self.range.start.checked_add(usize::try_from(offset).ok()?)?;
        let end = start.checked_add(usize::try_from(len).ok()?)?;
        (end <= self.range.end).then(|| Self { owner: self.owner.clone(), range: start..end })
    }

    /// Whether a read has met the end of a file that shrank.
    pub(crate) fn is_torn(&self) -> bool {
        matches!(self.owner.as_deref(), Some(Owner::Mapped(mapped)) if mapped.slot.torn.load(SeqCst))
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(buffer: Vec<u8>) -> Self {
        Self { range: 0..buffer.len(), owner: Some(Arc::new(Owner::Buffer(buffer))) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self.owner.as_deref() {
            Some(Owner::Mapped(mapped)) => &mapped.map[self.range.clone()],
            Some(Owner::Buffer(buffer)) => &buffer[self.range.clone()],
            None => &[],
        }
    }
}

/// The number that tells a file from an earlier one with the same inode number, where the file
/// system has one.
pub(crate) fn inode_generation(file: &File) -> Option<u32> {
    // The request is declared with a long, but file systems write an int.
    let mut generation = [0u32; 2];
    // SAFETY: the descriptor is open, and the request writes at most eight bytes.
    let status =
        unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, generation.as_mut_ptr()) };
    (status == 0).then_some(generation[0])
}

/// A mapping that the signal handler knows about.
struct Guarded {
    map: Mmap,
    slot: &'static Slot,
}

struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
    torn: AtomicBool,
}

/// A signal handler can take no lock, so the table is fixed. With it full, files are copied instead.
static SLOTS: [Slot; 16_384] = [const {
    Slot { start: AtomicUsize::new(0), end: AtomicUsize::new(0), torn: AtomicBool::new(false) }
}; 16_384];
static PAGE_SIZE: AtomicUsize = AtomicUsize::new(4096);
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

impl Guarded {
    fn new(map: Mmap) -> Option<Self> {
        PREVIOUS_ACTION.get_or_init(install_handler);
        let start = map.as_ptr() as usize;
        let claim = |slot: &&Slot| {
            slot.start.load(SeqCst) == 0
                && slot.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok()
        };
        let slot = SLOTS.iter().find(claim)?;
        slot.torn.store(false, SeqCst);
        slot.end.store(start + map.len(), SeqCst);
        Some(Self { map, slot })
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        self.slot.end.store(0, SeqCst);
        self.slot.start.store(0, SeqCst);
    }
}

fn install_handler() -> libc::sigaction {
    PAGE_SIZE.store(rustix::param::page_size(), SeqCst);
    // SAFETY: all zeros is a valid `sigaction`, both pointers are to live values, and the handler
    // has the signature that SA_SIGINFO asks for.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to an SA_SIGINFO handler.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr() as usize) };
    for slot in SLOTS.iter().filter(|_| is_fault) {
        // Reading `start` twice keeps a slot that another thread is reusing from matching.
        let (start, end) = (slot.start.load(SeqCst), slot.end.load(SeqCst));
        if start == 0 || !(start..end).contains(&address) || slot.start.load(SeqCst) != start {
            continue;
        }
        slot.torn.store(true, SeqCst);
        let page = address & !(PAGE_SIZE.load(SeqCst) - 1);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range lies in a mapping of ours, which the faulting read keeps alive.
        if unsafe { libc::mmap(page as *mut c_void, end - page, libc::PROT_READ, flags, -1, 0) }
            != libc::MAP_FAILED
        {
            return;
        }
    }
    // SAFETY: a previous action other than default and ignore is a handler, whose flags give its
    // signature. `signal` and `raise` may be called in a handler.
    unsafe {
        match PREVIOUS_ACTION
            .get()
            .filter(|action| ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction))
        {
            Some(action) if action.sa_flags & libc::SA_SIGINFO != 0 => {
                type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                std::mem::transmute::<usize, Handler>(action.sa_sigaction)(signal, info, context);
            }
            Some(action) => {
                std::mem::transmute::<usize, extern "C" fn(c_int)>(action.sa_sigaction)(signal)
            }
            None => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    }
}
