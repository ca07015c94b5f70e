//! Waits that were under way when the run began. The kernel's programs never saw them begin, so they are timed here.

use std::ops::Range;

use perfscope_core::{SideBand, UnderWay};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Context;

/// One wait, with what its analyzer knows of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EarlierWait<T> {
    /// It is known to have lasted since then.
    pub(crate) since_ns: u64,
    pub(crate) value: T,
}

impl<T> EarlierWait<T> {
    /// How long it had lasted at each end of `span`.
    pub(crate) fn lengths_ns(&self, span: Range<u64>) -> [u64; 2] {
        [span.start, span.end].map(|time_ns| time_ns.saturating_sub(self.since_ns))
    }
}

#[derive(Debug)]
pub(crate) struct Earlier<T> {
    /// Whether the kernel sums the events.
    pub(crate) is_active: bool,
    waits: FxHashMap<u32, EarlierWait<T>>,
    /// The threads that the programs have taken over. Only those from before the run are told.
    stirred: FxHashSet<u32>,
}

impl<T> Default for Earlier<T> {
    fn default() -> Self {
        Self { is_active: false, waits: FxHashMap::default(), stirred: FxHashSet::default() }
    }
}

impl<T> Earlier<T> {
    /// Events that are summed were never opened, and so have no ids.
    pub(crate) fn bind(&mut self, cx: &Context<'_>) {
        self.is_active =
            cx.origin().live && cx.catalog().events.iter().all(|event| event.ids.is_empty());
    }

    /// The thread that a record tells of, if it is the target's and the programs have not seen it.
    pub(crate) fn unseen<'a>(
        &self,
        record: &SideBand<'a>,
        cx: &Context<'_>,
    ) -> Option<UnderWay<'a>> {
        let SideBand::UnderWay(thread) = *record else { return None };
        let is_wanted = cx.target().has_thread(thread.tid) && cx.target().has_cpu(thread.cpu);
        (is_wanted && !self.stirred.contains(&thread.tid)).then_some(thread)
    }

    pub(crate) fn begin(&mut self, tid: u32, value: T, cx: &Context<'_>) {
        self.waits.insert(tid, EarlierWait { since_ns: cx.span().start, value });
    }

    /// The wait that a thread's first sign of life ends.
    pub(crate) fn stirred(&mut self, tid: u32) -> Option<EarlierWait<T>> {
        self.stirred.insert(tid);
        self.waits.remove(&tid)
    }

    pub(crate) fn waits(&self) -> impl ExactSizeIterator<Item = &EarlierWait<T>> {
        self.waits.values()
    }

    /// The end of any may be among what was lost.
    pub(crate) fn lost(&mut self) {
        self.waits.clear();
    }
}
