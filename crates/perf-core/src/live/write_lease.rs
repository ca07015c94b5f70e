//! Learns that a file is about to be written, while its writer waits.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

/// The `libc` crate lacks it for most targets. It is 10 on all that we build for.
const F_SETSIG: libc::c_int = 10;

/// While it is held, whoever opens the file for writing waits, for up to `fs.lease-break-time`.
///
/// A uprobe belongs to an offset in an inode. If `cp` puts other code there, the breakpoint lands inside
/// some instruction of it. Running, renaming and deleting the file are not affected.
#[derive(Debug)]
pub struct WriteLease(File);

impl WriteLease {
    /// `None` if the file system has no leases, the file is being written, or it takes more privilege.
    pub fn take(path: &Path) -> Option<Self> {
        let lease = Self(File::open(path).ok()?);
        // The usual signal, SIGIO, would end us. This one is ignored.
        let is_taken = lease.control(F_SETSIG, libc::SIGURG) == 0
            && lease.control(libc::F_SETLEASE, libc::F_RDLCK) == 0;
        is_taken.then_some(lease)
    }

    /// Whether a writer is waiting for the drop.
    pub fn is_broken(&self) -> bool {
        self.control(libc::F_GETLEASE, 0) != libc::F_RDLCK
    }

    fn control(&self, command: libc::c_int, argument: libc::c_int) -> libc::c_int {
        // SAFETY: each caller's command takes an integer, not a pointer.
        unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) }
    }
}
