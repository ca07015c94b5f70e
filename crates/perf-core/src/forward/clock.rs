//! How a peer's clock stands to ours.
//!
//! A peer answers a ping at some moment between its sending and the answer's arrival, so each ping bounds the
//! offset from both sides, whatever the delays. The bounds of many are intersected.

use crate::attr::flag;
use crate::time::realtime_ns;
use crate::{Catalog, monotonic_ns};

/// Two clocks are taken to drift apart by no more than one part in this many.
const DRIFT: u64 = 10_000;

/// The time now, on the clock that stamps a catalog's events.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct EventClock {
    ahead_ns: i64,
}

impl EventClock {
    /// Before Linux 4.1 events carry a clock that cannot be read, but the catalog ties it to the calendar.
    pub(super) fn of(catalog: &Catalog) -> Self {
        let is_monotonic = catalog.events.iter().any(|event| event.attr.has(flag::USE_CLOCKID));
        let wall_ns = catalog.origin.wall_clock_offset_ns.filter(|_| !is_monotonic);
        Self { ahead_ns: wall_ns.map_or(0, |wall_ns| own_wall_offset_ns().wrapping_sub(wall_ns)) }
    }

    pub(super) fn now_ns(self) -> u64 {
        monotonic_ns().wrapping_add_signed(self.ahead_ns)
    }

    /// This clock minus `CLOCK_MONOTONIC`.
    pub(super) fn ahead_ns(self) -> i64 {
        self.ahead_ns
    }
}

/// Unix time minus `CLOCK_MONOTONIC`.
pub(super) fn own_wall_offset_ns() -> i64 {
    realtime_ns().wrapping_sub(monotonic_ns()) as i64
}

/// The peer's clock minus our `CLOCK_MONOTONIC`, and how far that can be from the truth.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Offset {
    pub(super) ns: i64,
    pub(super) error_ns: u64,
}

#[derive(Debug)]
pub(super) struct Estimator {
    lowest_ns: i64,
    highest_ns: i64,
    bounded_at_ns: u64,
    /// It moves only when proved wrong, since a move distorts every interval that spans it.
    chosen_ns: Option<i64>,
    shares_kernel: bool,
}

impl Estimator {
    pub(super) fn new(shares_kernel: bool) -> Self {
        let (lowest_ns, highest_ns) = (i64::MIN, i64::MAX);
        Self { lowest_ns, highest_ns, bounded_at_ns: 0, chosen_ns: None, shares_kernel }
    }

    fn bounds(&self, now_ns: u64) -> (i64, i64) {
        let drift_ns = (now_ns.saturating_sub(self.bounded_at_ns) / DRIFT) as i64;
        (self.lowest_ns.saturating_sub(drift_ns), self.highest_ns.saturating_add(drift_ns))
    }

    pub(super) fn observe(&mut self, sent_ns: u64, answered_ns: u64, received_ns: u64) {
        let lowest_ns = answered_ns.wrapping_sub(received_ns) as i64;
        let highest_ns = lowest_ns.saturating_add_unsigned(received_ns.saturating_sub(sent_ns));
        let (earlier_lowest_ns, earlier_highest_ns) = self.bounds(received_ns);
        let both = (lowest_ns.max(earlier_lowest_ns), highest_ns.min(earlier_highest_ns));
        // Bounds that contradict each other mean that a clock has jumped, as when a guest is paused.
        (self.lowest_ns, self.highest_ns) =
            if both.0 <= both.1 { both } else { (lowest_ns, highest_ns) };
        self.bounded_at_ns = received_ns;
    }

    pub(super) fn offset(&mut self, now_ns: u64) -> Offset {
        let (lowest_ns, highest_ns) = self.bounds(now_ns);
        let is_possible = |ns: &i64| (lowest_ns..=highest_ns).contains(ns);
        if self.shares_kernel && is_possible(&0) {
            return Offset::default();
        }
        let ns = self.chosen_ns.filter(is_possible).unwrap_or(lowest_ns.midpoint(highest_ns));
        self.chosen_ns = Some(ns);
        Offset { ns, error_ns: ns.abs_diff(lowest_ns).max(ns.abs_diff(highest_ns)) }
    }
}
