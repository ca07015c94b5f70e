//! Follows the kernel's own locks.

use perfscope_core::{Event, Slot, UnderWay};
use rustc_hash::FxHashMap;

use super::kind::{Kind, Lock};
use super::waits::{Start, Waits, Who, Word};
use crate::{Context, StackId};

/// `LCB_F_*`.
const SPIN: u64 = 1;
const READ_OR_WRITE: u64 = 2 | 4;
const REAL_TIME: u64 = 8;
const MUTEX: u64 = 32;

#[derive(Debug, Default)]
pub(super) struct KernelLocks {
    /// The threads that were found in a deep sleep, and since when. Only its end shows that it was for a lock.
    found: FxHashMap<u32, (u64, Start, Option<StackId>)>,
}

pub(super) fn word(address: u64) -> Word {
    (Event::UNKNOWN, address)
}

fn who(event: &Event<'_>, address: u64) -> Who {
    let is_own = !matches!(event.tid, 0 | Event::UNKNOWN);
    Who::InKernel(if is_own { event.tid.into() } else { 1 << 32 | u64::from(event.cpu) }, address)
}

impl KernelLocks {
    pub(super) fn begin(
        &mut self,
        [address, flags]: [u64; 2],
        slot: &Slot,
        event: &Event<'_>,
        waits: &mut Waits,
        cx: &mut Context<'_>,
    ) {
        let kind = match flags {
            _ if flags & MUTEX != 0 || flags == REAL_TIME => Kind::KernelMutex,
            _ if flags & SPIN != 0 => Kind::KernelSpin,
            _ if flags & READ_OR_WRITE != 0 => Kind::KernelReadWrite,
            _ => Kind::Kernel,
        };
        // Only a spin stays on its CPU, which is all that tells the tasks outside our pid namespace apart.
        if kind != Kind::KernelSpin && matches!(event.tid, 0 | Event::UNKNOWN) {
            return;
        }
        let (who, lock) = (who(event, address), Lock::at(kind, 0, address));
        let stack = cx.stack_for_naming(slot, event);
        // A mutex begins again each time that it goes from spinning to sleeping, or back.
        if kind == Kind::KernelMutex && waits.is_asleep(who) {
            return waits.amend(who, lock, stack.filter(|_| flags & SPIN == 0));
        }
        let mut start = Start::new(lock, event.pid, stack, cx);
        start.word = Some(word(address));
        waits.begin(who, event.time_ns, start);
    }

    pub(super) fn end(&mut self, address: u64, event: &Event<'_>, waits: &mut Waits) {
        let who = who(event, address);
        if !waits.is_asleep(who)
            && let Some((since_ns, start, _)) = self.found.remove(&event.tid)
        {
            waits.begin(who, since_ns, start);
            waits.amend(who, Lock::at(Kind::Kernel, 0, address), None);
        }
        waits.end(who, event.time_ns, 0);
        waits.settle(who);
    }

    pub(super) fn found(&mut self, thread: &UnderWay<'_>, since_ns: u64, cx: &mut Context<'_>) {
        let stack = cx.stack_under_way(thread);
        let start = Start::new(Lock::at(Kind::Kernel, 0, 0), thread.pid, stack, cx);
        self.found.insert(thread.tid, (since_ns, start, stack));
    }

    pub(super) fn forget(&mut self, tid: u32) {
        self.found.remove(&tid);
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.found.values().filter_map(|&(_, _, stack)| stack)
    }
}
