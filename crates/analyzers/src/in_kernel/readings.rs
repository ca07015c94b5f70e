//! What every analyzer does with the kernel's readings.

use perfscope_core::bpf::{Subject, Sum, Tally};
use rustc_hash::FxHashMap;

use crate::report::Histogram;
use crate::{Context, StackId, TaskName};

/// Past this many in two intervals, the sums of further subjects have no task and no stack.
const MAX_SUBJECTS: usize = if cfg!(test) { 1000 } else { 1 << 20 };

/// A subject, as it was when the kernel told of it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Known {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) kernel_tid: u32,
    pub(crate) born_ns: u64,
    pub(crate) name: TaskName,
    pub(crate) stack: Option<StackId>,
    /// Higher for one that was told later.
    pub(crate) order: u64,
}

/// The subjects that sums can still name, each with the interval in which it was last used.
#[derive(Debug, Default)]
pub(crate) struct Subjects {
    known: FxHashMap<u64, (Known, u64)>,
    interval: u64,
    told: u64,
}

impl Subjects {
    pub(crate) fn learn(&mut self, subject: &Subject<'_>, stack: Option<StackId>) {
        let Subject { id, pid, tid, kernel_tid, born_ns, .. } = *subject;
        self.told += 1;
        let (name, order) = (TaskName::new(subject.name()), self.told);
        if self.known.len() < MAX_SUBJECTS {
            let known = Known { pid, tid, kernel_tid, born_ns, name, stack, order };
            self.known.insert(id, (known, self.interval));
        }
    }

    pub(crate) fn get(&mut self, id: u64) -> Known {
        let Some((known, used)) = self.known.get_mut(&id) else {
            return Known { name: TaskName::new(b"[other]"), ..Known::default() };
        };
        *used = self.interval;
        *known
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.known.values().filter_map(|(known, _)| known.stack)
    }

    /// A sum can come one interval late, so those of the interval before are kept too.
    pub(crate) fn end_interval(&mut self) {
        self.known.retain(|_, (_, used)| *used + 1 >= self.interval);
        self.interval += 1;
    }
}

/// The middle of a sum is within 1/32 of each of its lengths, and the histogram adds at most 1/128 to that.
pub(crate) fn add_lengths(lengths: &mut Histogram, sum: &Sum) {
    let mut part = Histogram::new();
    part.record_n(sum.min_ns.midpoint(sum.max_ns), sum.count);
    part.set_exact(sum.total_ns, sum.min_ns, sum.max_ns);
    lengths.merge(&part);
}

/// Adds the events that a sum stands for to the run's total.
pub(crate) fn count_events(sum: &Sum, cx: &mut Context<'_>) {
    match sum.tally {
        Tally::Timed | Tally::Slow => cx.count_summed(2 * sum.count),
        Tally::Untimed | Tally::Unanswered | Tally::Refused => cx.count_summed(sum.count),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use perfscope_core::Snapshot;
    use perfscope_core::bpf::Reading;

    use super::*;

    #[test]
    fn subjects_past_the_cap_are_the_others_until_old_ones_lapse() {
        perfscope_testkit::within(64, 60, || {
            let learn = |subjects: &mut Subjects, id: u64| {
                let mut words = [0; 18];
                (words[2], words[8]) = (id, u64::from_le_bytes(*b"app\0\0\0\0\0"));
                let Some(Reading::Subject(subject)) =
                    Reading::of(&Snapshot::new(0, 0, &[1], &words))
                else {
                    panic!("these are the words of a subject")
                };
                subjects.learn(&subject, None);
                subjects.get(id).name.to_vec()
            };
            let mut subjects = Subjects::default();
            (0..MAX_SUBJECTS as u64).for_each(|id| assert_eq!(learn(&mut subjects, id), b"app"));
            assert_eq!(learn(&mut subjects, u64::MAX), b"[other]");
            (0..3).for_each(|_| subjects.end_interval());
            assert_eq!(learn(&mut subjects, u64::MAX), b"app");
        });
    }
}
