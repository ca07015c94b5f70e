//! What the kernel's model of task state could not explain.

use perfscope_core::bpf::{Sum, Tally};

use crate::task_model::Coverage;

/// The sums since the last report that are not of waits or sleeps.
#[derive(Debug, Default)]
pub(crate) struct Missed(Vec<Sum>);

impl Missed {
    /// Takes the sum if it is one of those.
    pub(crate) fn takes(&mut self, sum: &Sum) -> bool {
        let is_ours = !matches!(sum.tally, Tally::Timed | Tally::Slow);
        match self.0.iter_mut().find(|earlier| earlier.tally == sum.tally) {
            Some(earlier) => {
                earlier.count += sum.count;
                earlier.total_ns += sum.total_ns;
            }
            None => self.0.extend(is_ours.then_some(*sum)),
        }
        is_ours
    }

    pub(crate) fn move_to(&mut self, mut coverage: Coverage) -> Coverage {
        for Sum { tally, count, total_ns, .. } in self.0.drain(..) {
            match tally {
                Tally::Exited => coverage.exited += count,
                Tally::MissedWakeup => coverage.missed_wakeups += count,
                Tally::MissedSwitch => {
                    coverage.missed_switches += count;
                    coverage.unexplained_ns += total_ns;
                }
                Tally::Inferred => {
                    coverage.inferred_switches += count;
                    coverage.inferred_ns += total_ns;
                }
                _ => {}
            }
        }
        coverage
    }
}
