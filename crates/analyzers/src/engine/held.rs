//! Events kept past the moment that their ring space goes back to the kernel.

use std::collections::VecDeque;

use perfscope_core::{Event, Privilege};

use super::{StackId, TaskName};

/// A copy of an event, with its task's name and its stack as they were then.
///
/// [`Context::hold`](super::Context::hold) fills it, and reuses its memory each time.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HeldEvent {
    /// The number of its slot.
    pub slot: usize,
    /// When it happened.
    pub time_ns: u64,
    /// Where.
    pub cpu: u32,
    /// The process that fired it.
    pub pid: u32,
    /// The thread that fired it.
    pub tid: u32,
    /// That thread's name.
    pub name: TaskName,
    /// Its stack, if its slot takes one.
    pub stack: Option<StackId>,
    /// Its fields.
    pub payload: Vec<u8>,
    pub(super) index: usize,
    pub(super) ip: u64,
    pub(super) privilege: Option<Privilege>,
    pub(super) address: u64,
    pub(super) period: u64,
}

impl HeldEvent {
    /// The event again, for its fields and expressions. The callchain is gone: use `stack`.
    pub fn as_event(&self) -> Event<'_> {
        let mut event =
            Event::new(self.index, self.time_ns, self.cpu, self.pid, self.tid, &self.payload);
        (event.ip, event.address, event.period) = (self.ip, self.address, self.period);
        event.privilege = self.privilege.unwrap_or(Privilege::Unknown);
        event
    }
}

/// The latest items of a sequence. Once it is full, each new one takes over the memory of the oldest.
#[derive(Debug)]
pub(crate) struct History<T> {
    items: VecDeque<T>,
    capacity: usize,
    /// How many have been dropped, which is the number of the oldest one kept.
    first: u64,
}

impl<T: Default> History<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { items: VecDeque::new(), capacity: capacity.max(1), first: 0 }
    }

    /// Makes room for an item, and gives it to be overwritten.
    pub(crate) fn push(&mut self) -> &mut T {
        let recycled =
            if self.items.len() >= self.capacity { self.items.pop_front() } else { None };
        self.first += u64::from(recycled.is_some());
        self.items.push_back(recycled.unwrap_or_default());
        let last = self.items.len() - 1;
        &mut self.items[last]
    }

    pub(crate) fn newest_mut(&mut self) -> Option<&mut T> {
        self.items.back_mut()
    }

    pub(crate) fn items(&self) -> &VecDeque<T> {
        &self.items
    }

    /// How many items have been overwritten.
    pub(crate) fn dropped(&self) -> u64 {
        self.first
    }

    pub(crate) fn clear(&mut self) {
        self.items.clear();
        self.first = 0;
    }
}
