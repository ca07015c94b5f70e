//! `perf_event_open(2)` and the ioctls of its descriptors.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Attr;
use crate::attr::read;

const MAGIC: u32 = b'$' as u32;
const FLAG_PID_CGROUP: libc::c_ulong = 1 << 2;
/// The kernel refuses a buffer that a whole group does not fit in, and a group that needs more than this.
const READ_WORDS: usize = 2048;

/// Whom an event watches.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Subject {
    AllTasks,
    ThisThread,
    Thread(u32),
    /// An open cgroup folder, which the caller keeps open.
    Cgroup(RawFd),
}

/// Whom an event watches and where; `None` is wherever the subject runs.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Place {
    pub(crate) subject: Subject,
    pub(crate) cpu: Option<u32>,
}

impl Place {
    pub(crate) const THIS_THREAD: Self = Self { subject: Subject::ThisThread, cpu: None };
}

/// An open perf event.
#[derive(Debug)]
pub(crate) struct Descriptor {
    fd: Arc<OwnedFd>,
    read_format: u64,
}

/// An event that its owner may have closed.
#[derive(Debug)]
pub(crate) struct WeakDescriptor {
    fd: Weak<OwnedFd>,
    read_format: u64,
}

impl WeakDescriptor {
    pub(crate) fn upgrade(&self) -> Option<Descriptor> {
        Some(Descriptor { fd: self.fd.upgrade()?, read_format: self.read_format })
    }
}

impl Descriptor {
    pub(crate) fn open(attr: &Attr, place: Place, leader: Option<&Self>) -> io::Result<Self> {
        let (pid, flags): (libc::c_long, _) = match place.subject {
            Subject::AllTasks => (-1, 0),
            Subject::ThisThread => (0, 0),
            Subject::Thread(tid) => (tid as _, 0),
            Subject::Cgroup(fd) => (fd.into(), FLAG_PID_CGROUP),
        };
        let cpu: libc::c_long = place.cpu.map_or(-1, |cpu| cpu as _);
        let leader: libc::c_long = leader.map_or(-1, |leader| leader.fd.as_raw_fd().into());
        // The kernel writes its own size into an attr that it finds too large.
        let mut copy = *attr;
        // SAFETY: `copy` has the layout of `perf_event_attr`, states its size, and outlives the call.
        let fd = unsafe {
            libc::syscall(libc::SYS_perf_event_open, &raw mut copy, pid, cpu, leader, flags)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call returned a new descriptor that nothing else owns.
        let fd = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
        // `PERF_FLAG_FD_CLOEXEC` would need Linux 3.14.
        rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC)?;
        Ok(Self { fd: Arc::new(fd), read_format: attr.read_format })
    }

    pub(crate) fn downgrade(&self) -> WeakDescriptor {
        WeakDescriptor { fd: Arc::downgrade(&self.fd), read_format: self.read_format }
    }

    pub(crate) fn enable(&self) -> io::Result<()> {
        self.control(libc::_IO(MAGIC, 0), 0)
    }

    pub(crate) fn disable(&self) -> io::Result<()> {
        self.control(libc::_IO(MAGIC, 1), 0)
    }

    /// Sends this event's records to the ring of `owner`.
    pub(crate) fn set_output(&self, owner: &Self) -> io::Result<()> {
        self.control(libc::_IO(MAGIC, 5), owner.fd.as_raw_fd() as _)
    }

    /// Makes a BPF program decide which samples are kept.
    pub(crate) fn set_program(&self, program: impl AsFd) -> io::Result<()> {
        self.control(libc::_IOW::<u32>(MAGIC, 8), program.as_fd().as_raw_fd() as _)
    }

    fn control(&self, request: libc::Ioctl, argument: libc::c_ulong) -> io::Result<()> {
        // SAFETY: each caller's request takes an integer, not a pointer.
        check(unsafe { libc::ioctl(self.fd.as_raw_fd(), request, argument) })
    }

    pub(crate) fn set_filter(&self, filter: &CStr) -> io::Result<()> {
        // SAFETY: the request reads a NUL-terminated string, which outlives the call.
        check(unsafe {
            libc::ioctl(self.fd.as_raw_fd(), libc::_IOW::<*const u8>(MAGIC, 6), filter.as_ptr())
        })
    }

    /// The id that its samples carry. `PERF_EVENT_IOC_ID` would need Linux 3.12.
    pub(crate) fn id(&self) -> io::Result<u64> {
        self.read_field(read::ID)
    }

    /// The same for a member of a group, whose reading begins with its leader's id.
    pub(crate) fn own_id(&self) -> io::Result<u64> {
        let mut id = 0u64;
        // SAFETY: the request writes one `u64`, which outlives the call.
        check(unsafe {
            libc::ioctl(self.fd.as_raw_fd(), libc::_IOR::<*mut u64>(MAGIC, 7), &raw mut id)
        })?;
        Ok(id)
    }

    /// How many of its records did not fit in the ring.
    pub(crate) fn lost(&self) -> io::Result<u64> {
        self.read_field(read::LOST)
    }

    /// Whether its task has exited, and all that inherited it. It must have a ring.
    pub(crate) fn has_hung_up(&self) -> bool {
        let mut polled = [PollFd::new(&self.fd, PollFlags::empty())];
        poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    /// The counts of the group that it leads, laid out as in its samples.
    pub(crate) fn group_counts(&self) -> Option<Vec<u64>> {
        (self.read_format & read::GROUP != 0).then_some(())?;
        let mut words = [[0u8; 8]; READ_WORDS];
        let len = rustix::io::read(&self.fd, words.as_flattened_mut()).ok()?;
        Some(words[..len / 8].iter().copied().map(u64::from_ne_bytes).collect())
    }

    /// One `PERF_FORMAT_*` field of this event, or of the leader in a group.
    fn read_field(&self, field: u64) -> io::Result<u64> {
        if self.read_format & field == 0 {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut words = [[0u8; 8]; READ_WORDS];
        rustix::io::read(&self.fd, words.as_flattened_mut())?;
        // A group's count of members takes one more word, just as its bit counts here for LOST.
        let earlier = self.read_format & ((field - 1) | read::GROUP);
        Ok(u64::from_ne_bytes(words[1 + earlier.count_ones() as usize]))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
