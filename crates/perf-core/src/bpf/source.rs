//! Sums from the kernel, merged into time order with the names and mappings of a live source.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::ControlFlow;

use rustc_hash::FxHashMap;

use super::collector::{Collector, Shortfall};
use super::layout::{CELL_PLACE, PAIR_CPU, PAIR_KERNEL_TID, PAIR_WORDS, TASK_PHASE, kind};
use super::loader::{Settings, too_much_for_kernel};
use super::{Pairs, Relay, Summary};
use crate::attr::events::Software;
use crate::{
    Attr, Catalog, CpuSet, Error, Event, EventRequest, Launched, LiveSource, Loss, Notice,
    Progress, Result, SideBand, Sink, Snapshot, Source, Target, monotonic_ns,
};

/// Pairs that the kernel has summed, as [`Reading`](super::Reading)s.
///
/// A pair is summed in the interval that it ends in. What a full map had no room for is reported as a [`Loss`].
pub struct SummarySource {
    catalog: Catalog,
    /// It launches the command, notices the target's end, and gives the side-band records.
    names: LiveSource,
    sums: Sums,
}

impl SummarySource {
    pub(super) fn open(summary: Summary, target: Target) -> Result<Self> {
        let settings = Settings::new()?;
        let events = summary.events()?;
        let mut collector =
            Collector::new(&summary, settings, &target, &events).map_err(|error| {
                too_much_for_kernel(
                    error,
                    "sums in eBPF",
                    "5.18 or later; --engine ring does without",
                )
            })?;
        let silent = EventRequest::pmu("dummy", Attr::from(Software::DUMMY));
        let (is_surveyed, stack) = summary.under_way();
        let mut builder =
            LiveSource::builder(target.clone()).under_way(is_surveyed, stack).ring_pages(Some(1));
        (builder.names_only, builder.on_cgroup) = (true, Some(collector.cgroup_hook()));
        let names = builder.open(&[silent])?;
        let origin = names.catalog().origin.clone();
        if let Some(threads) = &origin.target_tids {
            collector.follow(&target, threads, &names.watched.cgroups)?;
        }
        let sums = Sums {
            collector,
            summary,
            cpus: target.cpus,
            start_ns: None,
            deadline_ns: u64::MAX,
            boundary_ns: u64::MAX,
            closed_ns: None,
            collected_ns: 0,
            is_finished: false,
            queue: BinaryHeap::new(),
            open: Vec::new(),
            crossing: Vec::new(),
            unseen: 0,
            told: Shortfall::default(),
            failure: None,
        };
        Ok(Self { catalog: Catalog::new(events, origin), names, sums })
    }

    /// The place for a program at each sleep, if sleeps are summed by their user stacks.
    pub fn take_relay(&mut self) -> Option<Relay> {
        self.sums.collector.relay.take()
    }
}

impl Source for SummarySource {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        if self.sums.start_ns.is_none() {
            // Before the clock starts, or a short run could be over before its threads are read.
            self.names.prepare(sink)?;
            self.sums.begin()?;
            self.names.start(sink)?;
        }
        Ok(self.sums.start_ns)
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        self.start(sink)?;
        let sums = &mut self.sums;
        let progress = match self.names.advance(&mut Merged { sums, sink }, wanted_ns)? {
            Progress::Until(time_ns) => {
                if sums.collector.is_filling()? {
                    sums.collect()?;
                }
                let time_ns = time_ns.min(sums.closed_ns.unwrap_or(u64::MAX));
                sums.deliver(time_ns, sink);
                Progress::Until(time_ns)
            }
            Progress::Ended(_) => Progress::Ended(sums.finish(sink)?),
        };
        sums.failure.take().map_or(Ok(progress), Err)
    }

    fn stop(&mut self) {
        // Before the command is ended, which would end its open pairs.
        if let Err(error) = self.sums.close() {
            self.sums.failure.get_or_insert(error);
        }
        self.names.stop();
    }

    fn take_command(&mut self) -> Option<Launched> {
        self.names.take_command()
    }

    fn exit_status(&self) -> Option<u8> {
        self.names.exit_status()
    }
}

/// Puts what the programs made before each side-band record that is later.
struct Merged<'a> {
    sums: &'a mut Sums,
    sink: &'a mut dyn Sink,
}

impl Sink for Merged<'_> {
    fn event(&mut self, _event: &Event<'_>) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        if self.sums.closed_ns.is_none_or(|closed_ns| time_ns <= closed_ns) {
            self.sums.deliver(time_ns, self.sink);
            self.sink.side_band(time_ns, record);
        }
    }

    fn lost(&mut self, loss: &Loss) {
        let start_ns = loss.start_ns.min(self.sums.closed_ns.unwrap_or(u64::MAX));
        self.sums.deliver(start_ns, self.sink);
        self.sink.lost(&Loss { start_ns, ..*loss });
    }

    fn notice(&mut self, notice: &Notice) {
        self.sink.notice(notice);
    }
}

struct Sums {
    collector: Collector,
    summary: Summary,
    cpus: Option<CpuSet>,
    start_ns: Option<u64>,
    deadline_ns: u64,
    /// The end of the current interval, or the deadline; `u64::MAX` if there is none to come.
    boundary_ns: u64,
    closed_ns: Option<u64>,
    /// All that happened before this is in the fields below, or has been delivered.
    collected_ns: u64,
    is_finished: bool,
    /// By time and then kind, which puts a subject before the sums that name it.
    queue: BinaryHeap<Reverse<(u64, u64, Vec<u64>)>>,
    /// The pairs that were open at the last collection.
    open: Vec<Vec<u64>>,
    /// Those that were open at a boundary and ended before it was looked at, each with its end.
    crossing: Vec<(u64, Vec<u64>)>,
    unseen: u64,
    told: Shortfall,
    failure: Option<Error>,
}

impl Sums {
    fn begin(&mut self) -> Result<()> {
        let start_ns = monotonic_ns();
        let after = |length: Option<u64>| start_ns.saturating_add(length.unwrap_or(u64::MAX));
        self.start_ns = Some(start_ns);
        self.deadline_ns = after(self.summary.duration_ns);
        self.boundary_ns = after(self.interval_ns()).min(self.deadline_ns);
        self.collector.open_window(start_ns, self.deadline_ns)?;
        match self.summary.pairs {
            Pairs::RunDelays => self.collector.visit_tasks("find_running"),
            _ => Ok(()),
        }
    }

    fn interval_ns(&self) -> Option<u64> {
        self.summary.interval_ns.filter(|&interval_ns| interval_ns > 0)
    }

    fn close(&mut self) -> Result<u64> {
        if self.closed_ns.is_none() {
            self.collector.close_window()?;
        }
        Ok(*self.closed_ns.get_or_insert_with(monotonic_ns))
    }

    fn take_records(&mut self) {
        self.collector.take_records(|kind, time_ns, words| match kind {
            kind::CROSSING => self.crossing.push((time_ns, words)),
            _ => self.queue.push(Reverse((time_ns, kind, words))),
        });
    }

    fn read_tasks(&mut self) -> Result<()> {
        (self.open, self.unseen) = (Vec::new(), 0);
        self.collector.each_task(|task| {
            self.unseen += u64::from(task[TASK_PHASE] == 0);
            if task[0] != 0 {
                self.open.push(task[..PAIR_WORDS].to_vec());
            }
        })
    }

    /// Empties the maps into the queue.
    fn collect(&mut self) -> Result<()> {
        let (began_ns, is_over) = (monotonic_ns(), self.closed_ns.is_some());
        // While the programs run, the table comes first: a pair that has left it by then is among the records.
        if !is_over && (self.summary.is_of_scheduler() || began_ns >= self.deadline_ns) {
            self.read_tasks()?;
        }
        self.take_records();
        let cells = self.collector.take_cells()?;
        if is_over {
            self.read_tasks()?;
        }
        self.take_records();
        let now_ns = self.closed_ns.unwrap_or_else(monotonic_ns).min(self.deadline_ns - 1);
        for cell in cells {
            let length_ns =
                self.interval_ns().unwrap_or(u64::MAX).saturating_mul((cell[CELL_PLACE] >> 32) + 1);
            let last_ns = self.start_ns.unwrap_or(0).saturating_add(length_ns - 1);
            self.queue.push(Reverse((now_ns.min(last_ns), kind::SUM, cell)));
        }
        self.collected_ns = if is_over { u64::MAX } else { began_ns };
        Ok(())
    }

    /// Delivers all that is due by `time_ns`, which is in the past.
    fn deliver(&mut self, time_ns: u64, sink: &mut dyn Sink) {
        while self.boundary_ns <= time_ns && self.boundary_ns != u64::MAX {
            let boundary_ns = self.boundary_ns;
            if let Err(error) = self.end_interval(boundary_ns - 1, boundary_ns, sink) {
                self.failure.get_or_insert(error);
            }
            let next_ns = boundary_ns.saturating_add(self.interval_ns().unwrap_or(u64::MAX));
            self.boundary_ns = if boundary_ns < self.deadline_ns {
                next_ns.min(self.deadline_ns)
            } else {
                u64::MAX
            };
        }
        self.take_records();
        self.deliver_queue(time_ns, sink);
    }

    fn deliver_queue(&mut self, until_ns: u64, sink: &mut dyn Sink) {
        while self.queue.peek().is_some_and(|Reverse((time_ns, ..))| *time_ns <= until_ns)
            && let Some(Reverse((time_ns, kind, words))) = self.queue.pop()
        {
            sink.snapshot(&Snapshot::new(0, time_ns, &[kind], &words));
        }
    }

    /// Delivers the rest of the interval that ends at `end_ns`, stamped no later than `last_ns`.
    fn end_interval(&mut self, last_ns: u64, end_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        if self.collected_ns < end_ns {
            self.collect()?;
        }
        self.deliver_queue(last_ns, sink);
        let is_last = end_ns == self.deadline_ns || last_ns == end_ns;
        if is_last || self.summary.is_of_scheduler() {
            self.crossing.retain(|&(ended_ns, _)| ended_ns >= end_ns);
            // A record comes later and wins, as the table's entry may have been read while it changed.
            let pairs = self.open.iter().chain(self.crossing.iter().map(|(_, pair)| pair));
            let by_thread: FxHashMap<_, _> = pairs
                .filter(|pair| pair[0] < end_ns)
                .map(|pair| ((pair[PAIR_KERNEL_TID], pair[0]), pair))
                .collect();
            for pair in by_thread.into_values() {
                if self.cpus.as_ref().is_none_or(|cpus| cpus.contains(pair[PAIR_CPU] as u32)) {
                    sink.snapshot(&Snapshot::new(0, last_ns, &[kind::OPEN], pair));
                }
            }
        }
        sink.snapshot(&Snapshot::new(0, last_ns, &[kind::UNSEEN], &[self.unseen]));
        self.tell_losses(last_ns, sink)
    }

    fn tell_losses(&mut self, time_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        let now = self.collector.shortfall()?;
        let before = std::mem::replace(&mut self.told, now);
        let entries = self.collector.entries;
        let full =
            |what: &str| format!("eBPF's room for {entries} {what} was full; raise --bpf-entries");
        let mut lost = 0;
        for (count, cause) in [
            (now.tasks - before.tasks, full("threads") + ". Some threads are missing altogether"),
            (2 * (now.pairs - before.pairs), full("sums")),
            (
                now.records - before.records,
                "eBPF's ring was full, so some slow pairs are not printed and some sums lack their task or \
                 stack; raise --than, or narrow the target"
                    .into(),
            ),
            (
                now.skipped.saturating_sub(before.skipped),
                "the kernel skipped an eBPF program that was running already; --engine ring misses none".into(),
            ),
        ] {
            if count > 0 {
                sink.notice(&Notice::loss("ebpf_lost", cause));
                lost += count;
            }
        }
        if lost > 0 {
            sink.lost(&Loss::new(time_ns, time_ns, Event::UNKNOWN, lost));
        }
        Ok(())
    }

    /// Delivers everything, and gives the time that it reaches to.
    fn finish(&mut self, sink: &mut dyn Sink) -> Result<u64> {
        let closed_ns = self.close()?;
        if !std::mem::replace(&mut self.is_finished, true) {
            self.deliver(closed_ns, sink);
            if closed_ns < self.deadline_ns {
                self.end_interval(closed_ns, closed_ns, sink)?;
            }
        }
        Ok(closed_ns)
    }
}
