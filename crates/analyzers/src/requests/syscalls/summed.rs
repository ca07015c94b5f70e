//! `syscalls` from the kernel's sums.

use perfscope_core::bpf::{CallKind, Pair, Pairs, Reading, Sum, Tally, What};
use perfscope_core::{Event, Slot, Snapshot};

use super::events::{ENTER, EXIT};
use super::names::{CallId, Calls, Kind};
use super::{NO_CALL, Syscalls, name_slow_call};
use crate::in_kernel::{Earlier, Plan, Sealed, Subjects, Summable, add_lengths, count_events};
use crate::requests::payload::compose;
use crate::{Context, HeldEvent};

#[derive(Debug, Default)]
pub(super) struct Summed {
    subjects: Subjects,
    /// The open calls themselves are among the others. This knows who may have one.
    pub(super) earlier: Earlier<()>,
    /// For printing the two events of a slow call.
    pub(super) slots: Vec<Slot>,
}

impl Summable for Syscalls {}

impl Sealed for Syscalls {
    fn plan(&self) -> Plan {
        /// Every architecture numbers its unusual calls below this.
        const NUMBERS: u32 = 512;
        let mut calls = Calls::new("");
        let all =
            [false, true].into_iter().flat_map(|narrow| (0..NUMBERS).map(move |n| (narrow, n)));
        let unusual = all.filter_map(|(narrow, number)| {
            let kind = match calls.identify(narrow, number.into()).1 {
                Kind::Plain | Kind::Clone => return None,
                Kind::Exit => CallKind::Exit,
                Kind::Exec => CallKind::Exec,
                Kind::SignalReturn => CallKind::SignalReturn,
                Kind::Restart => CallKind::Restart,
            };
            Some((narrow, number, kind))
        });
        let pairs = Pairs::Syscalls { unusual: unusual.collect() };
        Plan::new(pairs, self.slow.threshold.0, self.tally.per_thread)
            .unless(self.slow.detail.is_wanted(), "--detail")
            .unless(self.events.stacks, "time by stack")
            .unless(!self.events.are_plain(), "a filter or attribute in -e")
    }
}

impl Syscalls {
    pub(super) fn take_reading(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        match Reading::of(snapshot) {
            Some(Reading::Subject(subject)) => self.summed.subjects.learn(&subject, None),
            Some(Reading::Sum(sum)) => self.add_sum(&sum, cx),
            Some(Reading::Slow(pair, words)) => self.print_slow(&pair, words, snapshot.time_ns, cx),
            Some(Reading::Open(pair)) => {
                cx.count_summed(1);
                if let Some((id, ..)) = self.identify(pair.what)
                    && let Some(call) =
                        self.open.open(2 << 32 | u64::from(pair.kernel_tid), pair.start_ns)
                {
                    (call.id, call.tid, call.is_earlier) = (id, pair.tid, false);
                }
            }
            Some(Reading::Unseen(_)) => self.summed.subjects.end_interval(),
            Some(Reading::Stirred(thread, result)) => {
                self.summed.earlier.stirred(thread.tid);
                match result {
                    Some(result) => self.end_earlier(thread.tid.into(), result, cx),
                    None => self.abandon(thread.tid.into()),
                }
            }
            _ => {}
        }
    }

    fn identify(&mut self, what: What) -> Option<(CallId, Kind, u16)> {
        let What::Call { number, narrow, error } = what else { return None };
        let (id, kind) = self.calls.identify(narrow, number);
        Some((id, kind, error))
    }

    fn add_sum(&mut self, sum: &Sum, cx: &mut Context<'_>) {
        count_events(sum, cx);
        if sum.tally == Tally::Unanswered {
            self.unanswered += sum.count;
            return;
        }
        let Some((id, _, error)) = self.identify(sum.what) else { return };
        let thread = self.summed.subjects.get(sum.subject);
        let Some((latency, outcomes)) = self.tally.row_of(|| (thread.tid, thread.name), id) else {
            return;
        };
        match sum.tally {
            Tally::Timed | Tally::Slow => add_lengths(latency, sum),
            Tally::Untimed => outcomes.untimed += sum.count,
            Tally::Refused => outcomes.refuse(sum.count),
            Tally::Restarted => outcomes.restarts += sum.count,
            _ => {}
        }
        if sum.tally == Tally::Slow {
            outcomes.slow += sum.count;
        }
        if error != 0 {
            outcomes.fail(error, sum.count);
        }
    }

    fn print_slow(&mut self, pair: &Pair, words: &[u64; 8], end_ns: u64, cx: &mut Context<'_>) {
        let Some((id, kind, _)) = self.identify(pair.what) else { return };
        let [ref arguments @ .., result, last] = *words;
        let (end_cpu, number) = ((last >> 32) as u32, i64::from(last as i32));
        let payload = |slot: &Slot, number: i64| {
            let (own, number) = ([pair.kernel_tid.into()], [number as u64]);
            let values = [
                ("common_pid", &own[..]),
                ("id", &number),
                ("args", arguments),
                ("ret", &[result]),
            ];
            slot.format.as_ref().map(|format| compose(format, &values)).unwrap_or_default()
        };
        let (enter, exit) = (&self.summed.slots[ENTER], &self.summed.slots[EXIT]);
        let entered = payload(enter, number);
        let exited = payload(exit, if kind == Kind::SignalReturn { NO_CALL } else { number });
        let start = Event::new(enter.index, pair.start_ns, pair.cpu, pair.pid, pair.tid, &entered);
        let end = Event::new(exit.index, end_ns, end_cpu, pair.pid, pair.tid, &exited);
        let mut held = HeldEvent::default();
        cx.hold(enter, &start, &mut held);
        self.slow.ended(&held, exit, &end, pair.tid.into(), cx);
        name_slow_call(self.calls.name(id), pair.start_ns, &end, result as i64, cx);
    }
}
