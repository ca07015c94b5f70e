//! `rundelay` from the kernel's sums.

use std::cmp::Reverse;

use perfscope_core::bpf::{Pair, Pairs, Reading, Sum, Tally, What};
use perfscope_core::{SideBand, Snapshot};
use rustc_hash::FxHashMap;

use super::{CAUSES, Delays, RunDelay, label};
use crate::in_kernel::{
    Earlier, EarlierWait, Known, Missed, Plan, Sealed, Subjects, Summable, add_lengths,
    count_events,
};
use crate::report::Cell;
use crate::sched::ledger::thread_cells;
use crate::task_model::{Thread, matches_any};
use crate::{Context, row};

/// Past this many threads in one report, the rest share a row.
const MAX_ROWS: usize = 1 << 16;

#[derive(Debug, Default)]
pub(super) struct Summed {
    pub(super) names: Vec<String>,
    pub(super) missed: Missed,
    subjects: Subjects,
    pub(super) earlier: Earlier<Known>,
    /// By birth and number, with the thread's latest name.
    threads: FxHashMap<(u64, u32), (Known, Delays)>,
}

impl Summed {
    /// Empties the rows of threads. They come heaviest first.
    pub(super) fn take_threads(&mut self) -> impl Iterator<Item = (Thread, Delays)> {
        let mut rows: Vec<_> = self.threads.drain().collect();
        rows.sort_unstable_by_key(|(life, (_, delays))| (Reverse(delays.spent_ns), *life));
        rows.into_iter().map(|(_, (known, delays))| (thread_of(&known), delays))
    }
}

fn thread_of(known: &Known) -> Thread {
    let [pid, tid] = [known.pid, known.tid].map(|id| (id != 0).then_some(id));
    Thread { pid, tid, kernel_tid: known.kernel_tid, name: known.name, ..Thread::default() }
}

fn cause_of(what: What) -> usize {
    match what {
        What::Preempted => 1,
        What::Born => 2,
        _ => 0,
    }
}

impl Summable for RunDelay {}

impl Sealed for RunDelay {
    fn plan(&self) -> Plan {
        let than_ns = self.slow.as_ref().map(|slow| slow.than_ns);
        let mut plan = Plan::new(Pairs::RunDelays, than_ns, self.threads.is_some());
        plan.summary.by_name = than_ns.is_some() || !self.summed.names.is_empty();
        plan.shortcoming = than_ns.map(|_| "a slow wait does not say who held the CPU");
        plan.unless(self.detail.is_wanted(), "--detail")
            .unless(self.stacks.is_some(), "time by stack")
    }
}

impl RunDelay {
    pub(super) fn take_reading(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        match Reading::of(snapshot) {
            Some(Reading::Subject(subject)) => self.summed.subjects.learn(&subject, None),
            Some(Reading::Sum(sum)) => self.add_sum(&sum, cx),
            Some(Reading::Slow(pair, _)) => self.print_slow(&pair, snapshot.time_ns, cx),
            Some(Reading::Open(pair)) => {
                if let Some(known) = self.wanted(pair.subject) {
                    let since_ns = pair.start_ns.max(cx.span().start);
                    self.delays_of(known).spent_ns += snapshot.time_ns.saturating_sub(since_ns);
                }
            }
            Some(Reading::Unseen(_)) => self.summed.subjects.end_interval(),
            Some(Reading::Stirred(thread, _)) => {
                if let Some(mut wait) = self.summed.earlier.stirred(thread.tid) {
                    (wait.value.kernel_tid, wait.value.born_ns) =
                        (thread.kernel_tid, thread.born_ns);
                    self.add_earlier(&wait, cx);
                }
            }
            _ => {}
        }
    }

    /// The kernel has told of the threads that were running, so a runnable one that is unseen has been waiting.
    pub(super) fn take_found(&mut self, record: &SideBand<'_>, cx: &Context<'_>) {
        let unseen = self.summed.earlier.unseen(record, cx);
        let Some(thread) = unseen.filter(|thread| thread.state == b'R') else { return };
        let (pid, tid, name) = (thread.pid, thread.tid, cx.task_name(thread.tid));
        let kernel_tid = if cx.origin().in_pid_namespace { Thread::stand_in(tid) } else { tid };
        if matches_any(&self.summed.names, &name) {
            self.summed.earlier.begin(
                tid,
                Known { pid, tid, kernel_tid, name, ..Known::default() },
                cx,
            );
        }
    }

    /// Counts the waits from before the run that are still under way.
    pub(super) fn count_earlier(&mut self, cx: &Context<'_>) {
        let waits: Vec<_> = self.summed.earlier.waits().copied().collect();
        waits.iter().for_each(|wait| self.add_earlier(wait, cx));
    }

    fn add_earlier(&mut self, wait: &EarlierWait<Known>, cx: &Context<'_>) {
        let [told_ns, length_ns] = wait.lengths_ns(cx.span());
        self.delays_of(wait.value).spent_ns += length_ns - told_ns;
    }

    fn wanted(&mut self, subject: u64) -> Option<Known> {
        Some(self.summed.subjects.get(subject))
            .filter(|known| matches_any(&self.summed.names, &known.name))
    }

    fn delays_of(&mut self, mut known: Known) -> &mut Delays {
        if self.threads.is_none() {
            return &mut self.together;
        }
        let Summed { threads, subjects, .. } = &mut self.summed;
        let life = |known: &Known| (known.born_ns, known.kernel_tid);
        if threads.len() >= MAX_ROWS && !threads.contains_key(&life(&known)) {
            known = subjects.get(0);
        }
        let (latest, delays) = threads.entry(life(&known)).or_default();
        if known.order >= latest.order {
            *latest = known;
        }
        delays
    }

    fn add_sum(&mut self, sum: &Sum, cx: &mut Context<'_>) {
        count_events(sum, cx);
        let Some(known) = self.wanted(sum.subject) else { return };
        if self.summed.missed.takes(sum) {
            return;
        }
        add_lengths(&mut self.causes[cause_of(sum.what)], sum);
        let delays = self.delays_of(known);
        add_lengths(&mut delays.lengths, sum);
        delays.spent_ns += sum.total_ns.saturating_sub(sum.told_ns);
        if sum.tally == Tally::Slow {
            delays.slow += sum.count;
        }
    }

    fn print_slow(&mut self, pair: &Pair, end_ns: u64, cx: &mut Context<'_>) {
        let (Some(known), Some(slow)) = (self.wanted(pair.subject), &self.slow) else { return };
        let Pair { pid, tid, kernel_tid, cpu, .. } = *pair;
        let thread = thread_of(&Known { pid, tid, kernel_tid, ..known });
        let (cause, length_ns) = (CAUSES[cause_of(pair.what)], end_ns - pair.start_ns);
        let (who, time) = (label(&thread), crate::render::time_of(length_ns));
        cx.print_line(format!("rundelay: {who} waited {time} for CPU {cpu} ({cause})"));
        let mut cells = row![Cell::Time(end_ns), cpu];
        cells.extend(thread_cells(&thread, cx));
        cells.extend(row![cause, Cell::Nanos(length_ns), Cell::Null, true]);
        cx.print_row(&slow.schema, &cells);
    }
}
