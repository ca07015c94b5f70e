//! Learns which places of a uprobe the kernel takes, before any program depends on them.
//!
//! The kernel looks at an instruction only when it first sets a breakpoint there. If that happens as a
//! program maps the file, a refusal is dropped, and the probe just never fires.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr;

use rustix::fs::{StatVfsMountFlags, fstatvfs};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::descriptor::{Descriptor, Place};
use crate::Attr;
use crate::attr::{flag, pmu};

/// The bytes that a breakpoint replaces.
const BREAKPOINT: usize =
    if cfg!(any(target_arch = "x86", target_arch = "x86_64")) { 1 } else { 4 };

/// A uprobe's event, tried on private copies of its files that never run.
///
/// Keep it for as long as the event is in use: when an event's last descriptor closes, the kernel takes long.
#[derive(Debug)]
pub struct UprobeTrial {
    #[cfg_attr(not(feature = "bpf"), allow(dead_code))]
    descriptor: Option<Descriptor>,
    refused: Vec<usize>,
}

impl UprobeTrial {
    /// Tries the tracepoint with this id, whose `places` are offsets in files.
    ///
    /// Nothing counts as refused if the trial itself cannot be made, as without the privilege. Nor does a place in
    /// code of another width than ours, which the kernel would decode as ours and remember.
    pub fn new(tracepoint: u64, places: &[(&Path, u64)]) -> Self {
        let run = || {
            let mut attr = Attr::new(pmu::TRACEPOINT, tracepoint);
            // So the kernel leaves alone what we have mapped already, our own C library among it.
            attr.flags = flag::DISABLED | flag::ENABLE_ON_EXEC;
            let descriptor = Descriptor::open(&attr, Place::THIS_THREAD, None).ok()?;
            let memory = File::open("/proc/self/mem").ok()?;
            let is_refused = |&index: &usize| is_taken(places[index], &memory) == Some(false);
            let refused = (0..places.len()).filter(is_refused).collect();
            Some(Self { descriptor: Some(descriptor), refused })
        };
        // Once this thread has ended, the event concerns no address space.
        let tried = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, run).ok()?.join().ok()?
        });
        tried.unwrap_or(Self { descriptor: None, refused: Vec::new() })
    }

    /// The positions of the places that got no breakpoint.
    pub fn refused(&self) -> &[usize] {
        &self.refused
    }

    /// Runs an eBPF program at each hit of the event, for as long as this is kept. An event on one of our living
    /// threads would do that too, but would put the breakpoints in our own code.
    #[cfg(feature = "bpf")]
    pub(crate) fn run(&self, program: &std::os::fd::OwnedFd) -> crate::Result<()> {
        let descriptor =
            self.descriptor.as_ref().ok_or(std::io::ErrorKind::PermissionDenied.into());
        let attached = descriptor.and_then(|descriptor| descriptor.set_program(program));
        attached.map_err(|cause| crate::Error::io("attach an eBPF program", cause))
    }
}

fn is_taken((path, offset): (&Path, u64), memory: &File) -> Option<bool> {
    let file = File::open(path).ok()?;
    let (mut class, mut original, mut mapped) = ([0], [0; BREAKPOINT], [0; BREAKPOINT]);
    file.read_exact_at(&mut class, 4)
        .and_then(|()| file.read_exact_at(&mut original, offset))
        .ok()?;
    let may_run = !fstatvfs(&file).ok()?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    (may_run && u32::from(class[0]) * 32 == usize::BITS).then_some(())?;
    let page = rustix::param::page_size();
    let inside = offset % page as u64;
    // SAFETY: the kernel picks a free address, and nothing in this program refers to the new page.
    let start = unsafe {
        mmap(ptr::null_mut(), page, ProtFlags::READ, MapFlags::PRIVATE, &file, offset - inside)
            .ok()?
    };
    // Unlike a load, this cannot raise SIGBUS.
    let read = memory.read_exact_at(&mut mapped, start.addr() as u64 + inside);
    // SAFETY: it is the mapping made above, of which there is no other use.
    unsafe { munmap(start, page).ok()? };
    read.ok().map(|()| mapped != original)
}
