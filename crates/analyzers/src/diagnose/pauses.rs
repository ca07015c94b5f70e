//! The time in which none of the target's threads had work in hand, and whose waits explain it.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::cause::CauseId;
use super::trail::scale;

/// The busiest threads whose claims are kept.
const MAX_CLAIMANTS: usize = 256;

/// The paused time within one thread's waits, by what it waited for.
pub(super) type Claims = FxHashMap<CauseId, u64>;

#[derive(Debug, Default)]
pub(super) struct Pauses {
    active_threads: u32,
    /// The pause that is under way counts from here.
    since_ns: u64,
    total_ns: u64,
    reported_ns: u64,
    /// With each thread's busy time.
    claimants: Vec<(u64, Claims)>,
}

impl Pauses {
    /// All paused time before `time_ns`.
    #[inline]
    pub(super) fn until(&self, time_ns: u64) -> u64 {
        let open_ns = time_ns.saturating_sub(self.since_ns);
        self.total_ns.saturating_add(if self.active_threads == 0 { open_ns } else { 0 })
    }

    /// A thread got work, or ran out of it.
    #[inline]
    pub(super) fn change(&mut self, time_ns: u64, active: bool) {
        self.skip(time_ns, time_ns);
        self.active_threads =
            self.active_threads.saturating_add_signed(if active { 1 } else { -1 });
    }

    /// Leaves out a time in which nothing is known.
    pub(super) fn skip(&mut self, start_ns: u64, end_ns: u64) {
        (self.total_ns, self.since_ns) = (self.until(start_ns), self.since_ns.max(end_ns));
    }

    pub(super) fn claim(&mut self, busy_ns: u64, claims: Claims) {
        self.claimants.extend((!claims.is_empty()).then_some((busy_ns, claims)));
        if self.claimants.len() > 2 * MAX_CLAIMANTS {
            self.claimants.sort_by_key(|&(busy_ns, _)| Reverse(busy_ns));
            self.claimants.truncate(MAX_CLAIMANTS);
        }
    }

    /// Shares out the pauses since the last report, and gives the time that no wait explains.
    ///
    /// In a pause every thread waits. The one that does the most work when it is awake is heard first,
    /// so the waits of an idle pool explain nothing that another's can.
    pub(super) fn share_out(&mut self, end_ns: u64, mut give: impl FnMut(CauseId, u64)) -> u64 {
        let total_ns = self.until(end_ns);
        let mut left_ns =
            total_ns.saturating_sub(std::mem::replace(&mut self.reported_ns, total_ns));
        self.claimants.sort_by_key(|&(busy_ns, _)| Reverse(busy_ns));
        for (_, claims) in self.claimants.drain(..) {
            let claimed_ns = claims.values().sum();
            claims.iter().for_each(|(&cause, &ns)| give(cause, scale(ns, left_ns, claimed_ns)));
            left_ns = left_ns.saturating_sub(claimed_ns);
        }
        left_ns
    }
}
