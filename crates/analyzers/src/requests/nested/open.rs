//! The calls that have been entered and not yet left.

use std::ops::Range;

use perfscope_core::Loss;
use perfscope_core::calls::Call;

use super::tree::{PathId, Tree};
use crate::HeldEvent;
use crate::pairing::OpenPairs;
use crate::pairing::probed_calls::{call_key, is_inside};
use crate::report::Table;

/// Calls open at once under one key, of events that do not say which call they are of.
const MAX_DEPTH: usize = 256;
/// The levels of the tree. Probed functions can go deeper, and are then counted in its last level.
const MAX_LEVELS: usize = 1024;

/// An entry or an exit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Occurrence {
    /// The number of its pair of events.
    pub(super) function: usize,
    pub(super) key: u64,
    pub(super) call: Option<Call>,
}

#[derive(Debug, Default)]
pub(super) struct Frame {
    function: usize,
    call: Option<Call>,
    /// `None` past a cap: the call is followed, so that its exit closes no other, but has no row.
    pub(super) path: Option<PathId>,
    /// The CPU, thread or key that the outermost call began under.
    pub(super) instance: u64,
    pub(super) start_ns: u64,
    pub(super) callees_ns: u64,
    pub(super) event: HeldEvent,
}

/// The calls that are open under one key. Frames past `depth` are kept for their memory.
#[derive(Debug, Default)]
struct Stack {
    frames: Vec<Frame>,
    depth: usize,
    /// Those of them that have no [`Call`].
    unprobed: usize,
}

/// Where the frame of a probed call is.
#[derive(Debug, Default)]
struct Whereabouts {
    /// The key of its stack. A coroutine can return on another thread than it was called on.
    key: u64,
    /// Its thread has gone on without it: it was unwound, or its coroutine waits and it may yet return.
    is_set_aside: bool,
    frame: Frame,
}

#[derive(Debug, Default)]
pub(super) struct OpenCalls {
    stacks: OpenPairs<Stack>,
    probed: OpenPairs<Whereabouts>,
    /// The entries whose exit was never seen.
    pub(super) unanswered: u64,
}

impl OpenCalls {
    /// Opens a call, and gives its frame to hold the event in.
    #[inline]
    pub(super) fn enter(
        &mut self,
        Occurrence { function, key, call }: Occurrence,
        time_ns: u64,
        instance: u64,
        tree: &mut Tree,
    ) -> Option<&mut Frame> {
        let key = match call {
            Some(call) => self.enter_probed(function, key, call, time_ns)?,
            None => key,
        };
        // Only entries whose exits never come pile up so high.
        if self.stacks.get(key).is_some_and(|(_, stack)| stack.unprobed >= MAX_DEPTH) {
            self.abandon(key);
        }
        if self.stacks.get(key).is_none() {
            let stack = self.stacks.open(key, time_ns)?;
            (stack.depth, stack.unprobed) = (0, 0);
        }
        let (_, stack) = self.stacks.get(key)?;
        let (path, instance) = match stack.frames[..stack.depth.min(MAX_LEVELS - 1)].last() {
            Some(caller) => {
                (caller.path.and_then(|path| tree.path(Some(path), function)), caller.instance)
            }
            None => (tree.path(None, function), instance),
        };
        if stack.frames.len() == stack.depth {
            stack.frames.push(Frame::default());
        }
        let frame = &mut stack.frames[stack.depth];
        (frame.function, frame.call, frame.path, frame.instance) = (function, call, path, instance);
        (frame.start_ns, frame.callees_ns) = (time_ns, 0);
        stack.depth += 1;
        stack.unprobed += usize::from(call.is_none());
        Some(frame)
    }

    /// Sets aside the calls that this one cannot be inside, and gives the key of its stack.
    fn enter_probed(&mut self, function: usize, key: u64, call: Call, time_ns: u64) -> Option<u64> {
        // An inlined copy has no return.
        if call.function == 0 {
            self.unanswered += 1;
            return None;
        }
        let key = if call.goroutine == 0 { key } else { call_key((call.pid, call.goroutine)) };
        if let Some((_, stack)) = self.stacks.get(key) {
            let is_caller = |frame: &Frame| frame.call.is_none_or(|outer| is_inside(&call, &outer));
            let callers = stack.frames[..stack.depth].iter().rposition(is_caller);
            self.cut(key, callers.map_or(0, |last| last + 1));
        }
        let id = call_key((function, call));
        self.unanswered += u64::from(self.probed.get(id).is_some_and(|(_, at)| at.is_set_aside));
        if let Some(whereabouts) = self.probed.open(id, time_ns) {
            (whereabouts.key, whereabouts.is_set_aside) = (key, false);
        }
        Some(key)
    }

    /// Closes a call, and gives its frame.
    #[inline]
    pub(super) fn exit(
        &mut self,
        Occurrence { function, mut key, call }: Occurrence,
        time_ns: u64,
    ) -> Option<&Frame> {
        if let Some(id) = call.map(|call| call_key((function, call))) {
            if self.probed.get(id)?.1.is_set_aside {
                return self.probed.close(id).map(|(_, whereabouts)| &whereabouts.frame);
            }
            key = self.probed.close(id)?.1.key;
        }
        let (_, stack) = self.stacks.get(key)?;
        let is_it = |frame: &Frame| frame.function == function && frame.call == call;
        let depth = stack.frames[..stack.depth].iter().rposition(is_it)?;
        if depth + 1 < stack.depth {
            self.cut(key, depth + 1);
        }
        let (_, stack) = if depth == 0 { self.stacks.close(key) } else { self.stacks.get(key) }?;
        (stack.depth, stack.unprobed) = (depth, stack.unprobed - usize::from(call.is_none()));
        let latency_ns = time_ns.saturating_sub(stack.frames[depth].start_ns);
        if let Some(caller) = stack.frames[..depth].last_mut() {
            caller.callees_ns = caller.callees_ns.saturating_add(latency_ns);
        }
        Some(&stack.frames[depth])
    }

    /// Leaves `depth` calls on a stack.
    fn cut(&mut self, key: u64, depth: usize) {
        let Some((_, stack)) = self.stacks.get(key) else { return };
        for frame in &mut stack.frames[depth..stack.depth] {
            stack.unprobed -= usize::from(frame.call.is_none());
            let id = frame.call.map(|call| call_key((frame.function, call)));
            match id.and_then(|id| self.probed.get(id)) {
                Some((start_ns, whereabouts)) if start_ns == frame.start_ns => {
                    std::mem::swap(&mut whereabouts.frame, frame);
                    whereabouts.is_set_aside = true;
                }
                _ => self.unanswered += 1,
            }
        }
        stack.depth = depth;
    }

    /// Nothing more will come under this key.
    pub(super) fn abandon(&mut self, key: u64) {
        self.cut(key, 0);
        self.stacks.close(key);
    }

    pub(super) fn lost(&mut self, loss: &Loss) {
        self.stacks.lost(loss);
        self.unanswered += self.set_aside();
        self.probed.lost(loss);
    }

    fn set_aside(&self) -> u64 {
        self.probed.iter().filter(|(.., whereabouts)| whereabouts.is_set_aside).count() as u64
    }

    /// The frames of all calls that may yet return.
    pub(super) fn frames(&self) -> impl Iterator<Item = &Frame> {
        let aside = self.probed.iter().filter(|(.., it)| it.is_set_aside).map(|(.., it)| &it.frame);
        self.stacks.iter().flat_map(|(.., stack)| &stack.frames[..stack.depth]).chain(aside)
    }

    /// Counts what is still open as unanswered.
    pub(super) fn finish(&mut self) {
        let on_stacks = self.stacks.iter().map(|(.., stack)| stack.depth as u64);
        self.unanswered += on_stacks.sum::<u64>() + self.set_aside();
    }

    pub(super) fn add_notes(&mut self, table: &mut Table, span: &Range<u64>) {
        self.stacks.add_notes(table, span);
    }

    pub(super) fn keys(&self) -> usize {
        self.stacks.iter().count()
    }
}
