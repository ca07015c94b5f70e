//! Sleeps until a ring has filled to its watermark, or another descriptor has news.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{Timespec, epoll};

use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Waiter(OwnedFd);

impl Waiter {
    pub(super) fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(Self).map_err(failed)
    }

    pub(super) fn add(&self, source: impl AsFd) -> Result<()> {
        // Edge-triggered, because the ring of a thread that has exited reports a hang-up for ever.
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&self.0, source, epoll::EventData::new_u64(0), flags).map_err(failed)
    }

    /// It also returns for a signal.
    pub(super) fn wait(&self, timeout_ms: u64) {
        let timeout = Timespec {
            tv_sec: (timeout_ms / 1000) as _,
            tv_nsec: (timeout_ms % 1000 * 1_000_000) as _,
        };
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); 256];
        let _ = epoll::wait(&self.0, &mut events, Some(&timeout));
    }
}

fn failed(cause: rustix::io::Errno) -> Error {
    Error::io("wait for the rings", cause)
}
