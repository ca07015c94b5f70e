//! Whose a flush is. A request asks for one, and a kernel worker issues it as a request of its own.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::behalf::Owner;
use crate::StackId;

/// More than this cannot be waiting at one disk.
const MAX_ASKS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ask {
    pub(super) owner: Owner,
    pub(super) stack: Option<StackId>,
    pub(super) time_ns: u64,
}

/// The flushes that the target waits for, by disk.
#[derive(Debug, Default)]
pub(super) struct Flushes(FxHashMap<u32, VecDeque<Ask>>);

impl Flushes {
    pub(super) fn ask(&mut self, disk: u32, ask: Ask) {
        let asks = self.0.entry(disk).or_default();
        asks.drain(..asks.len().saturating_sub(MAX_ASKS - 1));
        asks.push_back(ask);
    }

    /// The oldest ask, which the flush that begins now answers.
    pub(super) fn answer(&mut self, disk: u32) -> Option<Ask> {
        self.0.get_mut(&disk)?.pop_front()
    }

    /// One flush serves all that had asked when it began. Those on other queues have had their own by now.
    pub(super) fn completed(&mut self, disk: u32, began_ns: u64) {
        self.0.entry(disk).and_modify(|asks| asks.retain(|ask| ask.time_ns > began_ns));
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.0.values().flatten().filter_map(|ask| ask.stack)
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

/// From the field `rwbs` of a write: whether it wants a flush first, and whether it must reach the medium (FUA).
pub(super) fn durability(letters: &[u8]) -> (bool, bool) {
    (letters.starts_with(b"FW"), letters.starts_with(b"FWF") || letters.starts_with(b"WF"))
}
