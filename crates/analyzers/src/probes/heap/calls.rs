//! The allocator calls that each thread is in, and the blocks that come of them.

use rustc_hash::{FxHashMap, FxHashSet};

use super::shape;

/// A wrapper's `calloc` in the library's `calloc` in its `malloc` makes three.
const MAX_NESTING: usize = 6;

/// What an event did to the heap of its process.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum HeapChange {
    /// A block of `size` bytes was handed out.
    Allocate { address: u64, size: u64 },
    /// A block was given back. It may be one that was never seen.
    Free { address: u64 },
    /// Some blocks were given back, and it is not known which.
    Discard,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Call {
    /// Differs from function to function.
    pub(super) function: u64,
    pub(super) shape: u64,
    pub(super) numbers: [u64; 3],
    /// The stack pointer and the return address, which a tail call leaves as they are.
    pub(super) sp: u64,
    pub(super) caller: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Open {
    call: Call,
    /// The address that it was seen to store, or that a call inside it returned.
    block: u64,
    /// The size that it was seen to measure, or that a call inside it asked for.
    size: Option<u64>,
}

impl Open {
    fn kind(&self) -> u64 {
        self.call.shape & shape::KIND
    }

    /// Whether the calls inside it are part of it. One whose end may go unseen must not hide all that follow, so
    /// there the inner ones count, and it does not.
    fn encloses(&self) -> bool {
        self.call.shape & (shape::THROWS | shape::HAS_LEFT) == 0
    }

    fn old_block(&self) -> Option<u64> {
        let resizes = matches!(self.kind(), shape::RESIZE | shape::RESIZE_ARRAY | shape::IN_PLACE);
        Some(self.call.numbers[0]).filter(|&old| resizes && old != 0)
    }

    fn size(&self) -> Option<u64> {
        let [first, second, third] = self.call.numbers;
        match self.kind() {
            shape::SIZE => Some(first),
            shape::COUNT_AND_SIZE => Some(first.saturating_mul(second)),
            shape::RESIZE | shape::ALIGNED | shape::IN_PLACE => Some(second),
            shape::RESIZE_ARRAY => Some(second.saturating_mul(third)),
            shape::STORED => Some(third),
            _ => self.size,
        }
    }

    /// Whether a block may have gone unseen, given that it is over.
    fn is_missed(&self) -> bool {
        self.call.shape & (shape::THROWS | shape::HAS_LEFT) != shape::THROWS
    }
}

#[derive(Debug, Default)]
struct Nest {
    calls: [Open; MAX_NESTING],
    depth: usize,
}

#[derive(Debug, Default)]
pub(super) struct Calls {
    threads: FxHashMap<u32, Nest>,
    /// The process and old address of each `realloc` in progress. Another thread can be given that
    /// address before the `realloc` returns.
    resizing: FxHashSet<(u32, u64)>,
    /// The calls whose blocks could not be seen.
    pub(super) unseen: u64,
}

impl Calls {
    pub(super) fn enter(&mut self, pid: u32, tid: u32, call: Call) -> Option<HeapChange> {
        match call.shape {
            shape::DISCARD => return Some(HeapChange::Discard),
            shape::STORE | shape::LENGTH | shape::END | shape::LEAVE => self.note(tid, call),
            _ => self.open(pid, tid, call),
        }
        None
    }

    fn note(&mut self, tid: u32, note: Call) {
        let Some(nest) = self.threads.get_mut(&tid) else { return };
        let [first, second, _] = note.numbers;
        for open in &mut nest.calls[..nest.depth] {
            let [own, limit, _] = open.call.numbers;
            match (note.shape, open.kind()) {
                (shape::STORE, shape::STORED) if own == first => open.block = second,
                (shape::LENGTH, shape::COPY) => open.size = first.min(limit).checked_add(1),
                (shape::END, shape::COPY) => {
                    open.size = first.checked_sub(own).unwrap_or(limit).checked_add(1);
                }
                (shape::LEAVE, _) if open.call.sp == note.sp => open.call.shape |= shape::HAS_LEFT,
                _ => {}
            }
        }
    }

    fn open(&mut self, pid: u32, tid: u32, call: Call) {
        let nest = self.threads.entry(tid).or_default();
        let is_over = |old: &Open| old.call.sp <= call.sp || old.call.function == call.function;
        let mut depth = nest.calls[..nest.depth].iter().position(is_over).unwrap_or(nest.depth);
        for old in &nest.calls[depth..nest.depth] {
            // The function that a tail call leads to stands for the one that made it.
            let is_tail_call = (old.call.sp, old.call.caller) == (call.sp, call.caller)
                && old.call.function != call.function;
            self.unseen += u64::from(!is_tail_call && old.is_missed());
            old.old_block().inspect(|&block| _ = self.resizing.remove(&(pid, block)));
        }
        if depth == MAX_NESTING && !nest.calls[0].encloses() {
            self.unseen += u64::from(nest.calls[0].is_missed());
            nest.calls.rotate_left(1);
            depth -= 1;
        }
        let open = Open { call, ..Open::default() };
        if let Some(block) =
            open.old_block().filter(|_| !nest.calls[..depth].iter().any(Open::encloses))
        {
            self.resizing.insert((pid, block));
        }
        nest.depth = depth;
        if let Some(place) = nest.calls.get_mut(depth) {
            (*place, nest.depth) = (open, depth + 1);
        }
    }

    /// Ends the innermost call that `is_it`. Other code shares the allocator's returns, so there may be none.
    pub(super) fn leave(
        &mut self,
        (pid, tid): (u32, u32),
        is_it: impl Fn(&Call) -> bool,
        result: u64,
    ) -> [Option<HeapChange>; 3] {
        let Some(nest) = self.threads.get_mut(&tid) else { return [None; 3] };
        let Some(depth) = nest.calls[..nest.depth].iter().rposition(|open| is_it(&open.call))
        else {
            return [None; 3];
        };
        let (open, size) = (nest.calls[depth], nest.calls[depth].size());
        let (succeeded, address) = match open.kind() {
            shape::STORED => (result as u32 == 0, open.block),
            shape::IN_PLACE => (Some(result) >= size, open.call.numbers[0]),
            _ => (result != 0, result),
        };
        nest.depth = depth;
        if let Some(outer) = nest.calls[..depth].last_mut().filter(|_| succeeded && address != 0) {
            (outer.block, outer.size) = (address, size);
        }
        if nest.calls[..depth].iter().any(Open::encloses) {
            return [None; 3];
        }
        if depth == 0 {
            self.threads.remove(&tid);
        }
        // A `realloc` that fails keeps the old block, but one to no bytes frees it.
        let frees = succeeded || size == Some(0) || open.call.shape & shape::FREES_ON_FAILURE != 0;
        let old = open.old_block().filter(|&old| self.resizing.remove(&(pid, old)) && frees);
        let inner =
            open.block..=open.block.saturating_add(open.size.unwrap_or(0).saturating_sub(1));
        if !open.encloses()
            && open.block != 0
            && inner.contains(&address)
            && open.kind() != shape::STORED
        {
            return [None; 3];
        }
        let old = old.map(|address| HeapChange::Free { address });
        let Some(size) = size.filter(|_| succeeded && address != 0) else {
            self.unseen += u64::from(succeeded && size != Some(0));
            return [old, None, None];
        };
        let moved = self.resizing.remove(&(pid, address)).then_some(HeapChange::Free { address });
        [old, moved, Some(HeapChange::Allocate { address, size })]
    }

    pub(super) fn free(&mut self, pid: u32, address: u64) -> Option<HeapChange> {
        self.resizing.remove(&(pid, address));
        (address != 0).then_some(HeapChange::Free { address })
    }

    /// Forgets a thread. It may have been killed in a call, so only one that had left counts as missed.
    pub(super) fn end(&mut self, pid: u32, tid: u32) {
        let Some(nest) = self.threads.remove(&tid) else { return };
        for open in &nest.calls[..nest.depth] {
            self.unseen += u64::from(!open.encloses() && open.is_missed());
            open.old_block().inspect(|&block| _ = self.resizing.remove(&(pid, block)));
        }
    }

    pub(super) fn clear(&mut self) {
        self.threads.clear();
        self.resizing.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::HeapChange::{Allocate, Free};
    use super::*;

    fn enter(calls: &mut Calls, (tid, sp): (u32, u64), shape: u64, first: u64, second: u64) {
        calls.enter(
            1,
            tid,
            Call { function: shape, shape, numbers: [first, second, 77], sp, caller: 9 },
        );
    }

    fn leave(calls: &mut Calls, (tid, sp): (u32, u64), result: u64) -> Vec<HeapChange> {
        calls.leave((1, tid), |call| call.sp == sp, result).into_iter().flatten().collect()
    }

    const MAIN: (u32, u64) = (1, 100);
    const DEEPER: (u32, u64) = (1, 50);

    #[test]
    fn a_tail_call_is_one_allocation() {
        let calls = &mut Calls::default();
        enter(calls, MAIN, shape::RESIZE, 0, 32);
        enter(calls, MAIN, shape::SIZE, 32, 0);
        assert_eq!(leave(calls, DEEPER, 0x99), []);
        assert_eq!(leave(calls, MAIN, 0x10), [Allocate { address: 0x10, size: 32 }]);
        assert_eq!((leave(calls, MAIN, 0x10), calls.unseen), (vec![], 0));
    }

    #[test]
    fn calls_nested_past_the_cap_are_part_of_the_outermost() {
        let calls = &mut Calls::default();
        for function in 0..10 {
            let numbers = [32 + function, 0, 0];
            calls.enter(1, 1, Call { function, numbers, sp: 100 - function, ..Call::default() });
        }
        let changes: Vec<_> = (91..=100).flat_map(|sp| leave(calls, (1, sp), 0x10)).collect();
        assert_eq!(changes, [Allocate { address: 0x10, size: 32 }]);
    }

    #[test]
    fn realloc_frees_only_its_own_block() {
        let calls = &mut Calls::default();
        enter(calls, MAIN, shape::RESIZE, 0x10, 64);
        assert_eq!(leave(calls, MAIN, 0), [], "a failure keeps the block");
        enter(calls, MAIN, shape::RESIZE, 0x10, 64);
        enter(calls, (2, 100), shape::SIZE, 8, 0);
        let reused = [Free { address: 0x10 }, Allocate { address: 0x10, size: 8 }];
        assert_eq!(leave(calls, (2, 100), 0x10), reused);
        assert_eq!(leave(calls, MAIN, 0x20), [Allocate { address: 0x20, size: 64 }]);
        enter(calls, MAIN, shape::RESIZE, 0x20, 0);
        assert_eq!(leave(calls, MAIN, 0), [Free { address: 0x20 }]);
    }

    #[test]
    fn posix_memalign_gives_what_it_stores_or_is_counted() {
        let calls = &mut Calls::default();
        enter(calls, MAIN, shape::STORED, 0x500, 64);
        enter(calls, DEEPER, shape::STORE, 0x500, 0x40);
        enter(calls, DEEPER, shape::STORE, 0x600, 0x80);
        assert_eq!(leave(calls, MAIN, 0), [Allocate { address: 0x40, size: 77 }]);
        enter(calls, MAIN, shape::STORED, 0x500, 64);
        assert_eq!((leave(calls, MAIN, 0), calls.unseen), (vec![], 1));
    }

    #[test]
    fn a_new_that_threw_hides_no_later_block_and_one_that_returns_is_counted_once() {
        let calls = &mut Calls::default();
        for sp in 90..100 {
            let shape = shape::SIZE | shape::THROWS;
            calls.enter(1, 1, Call { function: sp, shape, sp: 200 - sp, ..Call::default() });
        }
        enter(calls, (1, 60), shape::SIZE | shape::THROWS, 8, 0);
        enter(calls, DEEPER, shape::SIZE, 8, 0);
        assert_eq!(leave(calls, DEEPER, 0x10), [Allocate { address: 0x10, size: 8 }]);
        assert_eq!(leave(calls, (1, 60), 0x10), []);
        calls.end(1, 1);
        assert_eq!(calls.unseen, 0);
    }

    #[test]
    fn a_call_that_jumps_out_of_sight_is_counted_and_hides_no_later_block() {
        let calls = &mut Calls::default();
        enter(calls, MAIN, shape::SIZE, 8, 0);
        enter(calls, MAIN, shape::LEAVE, 0, 0);
        enter(calls, DEEPER, shape::COUNT_AND_SIZE, 2, 8);
        assert_eq!(leave(calls, DEEPER, 0x10), [Allocate { address: 0x10, size: 16 }]);
        calls.end(1, 1);
        assert_eq!(calls.unseen, 1);
    }
}
