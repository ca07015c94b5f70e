//! A place on sampling events for a program that may never be needed.

#![cfg_attr(not(feature = "bpf"), allow(dead_code))]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, PoisonError};

use super::{EVENT_PROGRAM, code, create_map, load, put, with_room};
use crate::live::descriptor::{Descriptor, WeakDescriptor};
use crate::request::Program;

const PROGRAM_MAP: u32 = 3;

/// An event has room for one program, and a new thread gets its parent's as of the fork. So events on threads, and
/// those behind the gate, have one from the start, which jumps through `slot`. Others get it only when it is needed:
/// the kernel drops an event's samples that interrupt any tracing program, once the event has a program itself.
#[derive(Debug)]
pub(crate) struct Junction {
    slot: OwnedFd,
    jump: Arc<OwnedFd>,
    /// `None` once the slot is filled.
    waiting: Mutex<Option<Vec<WeakDescriptor>>>,
}

impl Junction {
    /// `None` where eBPF is not allowed.
    pub(crate) fn open() -> Option<Arc<Self>> {
        cfg!(target_endian = "little").then_some(())?;
        with_room(|| {
            let slot = create_map(PROGRAM_MAP, 4, 1)?;
            let jump = Arc::new(load(EVENT_PROGRAM, &code::relay(slot.as_raw_fd()))?);
            Ok(Arc::new(Self { slot, jump, waiting: Mutex::new(Some(Vec::new())) }))
        })
    }

    /// What a request carries.
    pub(crate) fn program(self: &Arc<Self>) -> Program {
        Program { code: Arc::clone(&self.jump), junction: Some(Arc::clone(self)) }
    }

    pub(super) fn slot(&self) -> RawFd {
        self.slot.as_raw_fd()
    }

    /// Says whether an event that no thread inherits is to go without its program for now.
    pub(crate) fn defers(&self, event: &Descriptor) -> bool {
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(waiting) = waiting.as_mut() else { return false };
        waiting.retain(|other| other.upgrade().is_some());
        waiting.push(event.downgrade());
        true
    }

    pub(crate) fn lead_to(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        put(&self.slot, 0, program.as_raw_fd() as u64)?;
        let waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mut events = waiting.iter().flatten().filter_map(WeakDescriptor::upgrade);
        events.try_for_each(|event| event.set_program(&*self.jump))
    }
}
