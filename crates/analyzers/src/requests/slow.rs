//! What `--than`, `--detail` and `-g` add to an analyzer of pairs.

use perfscope_core::{Event, Slot};

use crate::pairing::StackTimes;
use crate::pairing::{Detail, DetailOptions};
use crate::report::{Cell, Column, Report};
use crate::{Context, HeldEvent, StackId, row};

/// The time past which a request is slow, if there is one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Threshold(pub(super) Option<u64>);

impl Threshold {
    #[inline]
    pub(super) fn is_passed_by(self, latency_ns: u64) -> bool {
        self.0.is_some_and(|than_ns| latency_ns > than_ns)
    }

    /// Stacks are summed for all requests, or with a threshold for the slow ones.
    #[inline]
    pub(super) fn admits(self, latency_ns: u64) -> bool {
        self.0.is_none_or(|than_ns| latency_ns > than_ns)
    }

    pub(super) fn columns(self) -> impl Iterator<Item = Column> {
        let columns = || {
            [
                Column::counter("than").heading("than(reqs)"),
                Column::gauge("than_share").heading("than%"),
            ]
        };
        self.0.map(|_| columns()).into_iter().flatten()
    }

    pub(super) fn cells(self, slow: u64, all: u64) -> Vec<Cell<'static>> {
        self.0.map(|_| row![slow, Cell::share(slow, all)]).unwrap_or_default()
    }
}

/// Prints the slow pairs, and sums time by the stacks of their starts.
#[derive(Debug)]
pub(super) struct SlowPairs {
    pub(super) threshold: Threshold,
    pub(super) detail: Detail,
    holds_starts: bool,
    stacks: StackTimes,
}

impl Default for SlowPairs {
    fn default() -> Self {
        let (threshold, holds_starts, stacks) = Default::default();
        Self { threshold, detail: Detail::new(None), holds_starts, stacks }
    }
}

impl SlowPairs {
    pub(super) fn set_detail(&mut self, options: Option<DetailOptions>) {
        self.detail = Detail::new(options);
    }

    pub(super) fn bind(&mut self, slots: &[Slot], takes_stacks: bool) {
        self.holds_starts = takes_stacks || self.threshold.0.is_some();
        self.detail.bind(slots);
    }

    /// Copies a start, if anything will be made of it.
    #[inline]
    pub(super) fn hold(
        &self,
        slot: &Slot,
        start: &Event<'_>,
        held: &mut HeldEvent,
        cx: &mut Context<'_>,
    ) {
        if self.holds_starts {
            cx.hold(slot, start, held);
        }
    }

    /// Takes a pair that has ended, and returns whether it was slow.
    #[inline]
    pub(super) fn ended(
        &mut self,
        start: &HeldEvent,
        slot: &Slot,
        end: &Event<'_>,
        key: u64,
        cx: &mut Context<'_>,
    ) -> bool {
        if !self.holds_starts {
            return false;
        }
        let latency_ns = end.time_ns.saturating_sub(start.time_ns);
        if let Some(stack) = start.stack.filter(|_| self.threshold.admits(latency_ns)) {
            self.stacks.add(start.name, stack, latency_ns);
        }
        let is_slow = self.threshold.is_passed_by(latency_ns);
        if is_slow {
            cx.mark_slow(start.time_ns..end.time_ns);
            self.detail.pair(start, slot, end, key, cx);
        }
        is_slow
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.stacks.stacks().chain(self.detail.stacks())
    }

    pub(super) fn add_stacks(&mut self, report: &mut Report, title: &str, cx: &mut Context<'_>) {
        self.stacks.drain_into(report, title, cx);
    }
}
