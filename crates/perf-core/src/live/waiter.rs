//! Sleeps until a ring has filled to its watermark or the launched command has ended.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::event::{Timespec, epoll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::lane::RingLane;
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Waiter {
    epoll: OwnedFd,
    _command: Option<OwnedFd>,
}

impl Waiter {
    pub(super) fn new(lanes: &[RingLane], command_pid: Option<u32>) -> Result<Self> {
        let build = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            // Edge-triggered, because the ring of a thread that has exited reports a hang-up for ever.
            let (data, flags) =
                (epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET);
            for lane in lanes {
                epoll::add(&epoll, &lane.ring.owner, data, flags)?;
            }
            // Before Linux 5.3 there is no pidfd, and the end is noticed at the next timeout.
            let command = command_pid
                .and_then(|pid| pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok());
            if let Some(command) = &command {
                epoll::add(&epoll, command, data, flags)?;
            }
            Ok(Self { epoll, _command: command })
        };
        build().map_err(|cause: rustix::io::Errno| Error::io("wait for the rings", cause))
    }

    /// It also returns for a signal.
    pub(super) fn wait(&self, timeout_ms: u64) {
        let timeout = Timespec {
            tv_sec: (timeout_ms / 1000) as _,
            tv_nsec: (timeout_ms % 1000 * 1_000_000) as _,
        };
        let _ = epoll::wait(
            &self.epoll,
            &mut [MaybeUninit::<epoll::Event>::uninit(); 256],
            Some(&timeout),
        );
    }
}
