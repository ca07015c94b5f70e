//! Tells a cgroup's CPU quota from a busy CPU, which no tracepoint does.
//!
//! A throttled task looks runnable. If its CPU idles meanwhile, the case is clear. If other work fills
//! the CPU, what gives it away is that its long waits keep ending just after one timer refills a quota.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::TaskName;

const REFILLS_KEPT: usize = 4096;
const MAX_SUSPECTS: usize = 1 << 14;
/// Timers can keep step with the scheduler's tick, so a wait of a tick or less proves nothing.
const LEAST_WAIT_NS: u64 = 10_000_000;
/// No single wait may count for much, however close to the refill it ends.
const SLACK_NS: u64 = 2_000_000;

/// A refill timer, and the name of the tasks that it may be holding back.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Suspect(u16);

#[derive(Clone, Copy, Debug, Default)]
struct Evidence {
    waits: f64,
    /// The sum of `ln(length / part after the refill)`. By chance each wait adds 1, give or take 1.
    surprise: f64,
    certain: bool,
}

impl Evidence {
    fn excess(&self) -> f64 {
        if self.certain { f64::MAX } else { self.surprise - self.waits - 3.0 * self.waits.sqrt() }
    }
}

#[derive(Debug, Default)]
pub(super) struct Quotas {
    /// The time and the timer.
    refills: VecDeque<(u64, u64)>,
    suspects: FxHashMap<(TaskName, u64), Suspect>,
    evidence: Vec<Evidence>,
    timers_met: Vec<u64>,
}

impl Quotas {
    pub(super) fn refilled(&mut self, time_ns: u64, timer: u64) {
        if self.refills.len() == REFILLS_KEPT {
            self.refills.pop_front();
        }
        self.refills.push_back((time_ns, timer));
    }

    /// The last refill within a wait.
    pub(super) fn last_refill(&self, wait: &Range<u64>) -> Option<u64> {
        self.refills.back().map(|&(time_ns, _)| time_ns).filter(|time_ns| *time_ns > wait.start)
    }

    /// Weighs a wait that has ended against each timer that fired in it, and gives the likeliest with its time.
    pub(super) fn weigh(&mut self, task: TaskName, wait: &Range<u64>) -> Option<(Suspect, u64)> {
        let mut best: Option<(f64, Suspect, u64)> = None;
        self.timers_met.clear();
        let late =
            |&&(time_ns, _): &&(u64, u64)| time_ns > wait.start.saturating_add(LEAST_WAIT_NS);
        for &(time_ns, timer) in self.refills.iter().rev().take_while(late) {
            let is_known = self.suspects.contains_key(&(task, timer));
            if self.timers_met.contains(&timer) || !is_known && self.evidence.len() >= MAX_SUSPECTS
            {
                continue;
            }
            self.timers_met.push(timer);
            let suspect = *self.suspects.entry((task, timer)).or_insert_with(|| {
                self.evidence.push(Evidence::default());
                Suspect(self.evidence.len() as u16 - 1)
            });
            let evidence = &mut self.evidence[usize::from(suspect.0)];
            let after_ns = wait.end.saturating_sub(time_ns) + SLACK_NS;
            evidence.waits += 1.0;
            evidence.surprise += ((wait.end - wait.start) as f64 / after_ns as f64).ln();
            if best.is_none_or(|(excess, ..)| evidence.excess() > excess) {
                best = Some((evidence.excess(), suspect, time_ns));
            }
        }
        best.map(|(_, suspect, time_ns)| (suspect, time_ns))
    }

    /// Its CPU was seen to idle until the refill.
    pub(super) fn convict(&mut self, suspect: Suspect) {
        self.evidence[usize::from(suspect.0)].certain = true;
    }

    pub(super) fn is_quota(&self, suspect: Suspect) -> bool {
        self.evidence[usize::from(suspect.0)].excess() > 0.0
    }
}
