//! `sched latency`: each task's run time and its waits for a CPU.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use perfscope_core::{Event, EventRequest, Loss, Result, Slot, Target};
use perfscope_tracefs::IntField;

use super::ledger::{Ledger, thread_cells, thread_columns};
use super::tracks::Tracks;
use crate::report::{Cell, Column, Report, Table};
use crate::task_model::{Model, State, TaskFields, Thread};
use crate::{Analyzer, Context, Needs, row};

/// What [`Latency`] sorts by, largest first.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum LatencyOrder {
    /// Time on the CPU.
    Runtime,
    /// The number of waits.
    Switches,
    /// The mean wait.
    Average,
    /// The longest wait.
    Maximum,
}

#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    threads: u64,
    runtime_ns: u64,
    waits: u64,
    delay_ns: u64,
    /// The length and start of the longest wait.
    longest: Option<(u64, Reverse<u64>)>,
}

impl Totals {
    #[inline]
    fn add(&mut self, other: &Self) {
        self.threads += other.threads;
        self.runtime_ns = self.runtime_ns.saturating_add(other.runtime_ns);
        self.waits += other.waits;
        self.delay_ns = self.delay_ns.saturating_add(other.delay_ns);
        self.longest = self.longest.max(other.longest);
    }

    fn key(&self, order: LatencyOrder) -> Option<u64> {
        match order {
            LatencyOrder::Runtime => Some(self.runtime_ns),
            LatencyOrder::Switches => Some(self.waits),
            LatencyOrder::Average => self.delay_ns.checked_div(self.waits),
            LatencyOrder::Maximum => self.longest.map(|(length_ns, _)| length_ns),
        }
    }

    fn columns() -> [Column; 7] {
        [
            Column::counter("runtime_ns"),
            Column::counter("switches"),
            Column::counter("delay_ns"),
            Column::gauge("avg_delay_ns"),
            Column::gauge("max_delay_ns"),
            Column::detail("max_start_ns").heading("max start"),
            Column::detail("max_end_ns").heading("max end"),
        ]
    }

    fn cells(&self) -> Vec<Cell<'static>> {
        row![
            Cell::Nanos(self.runtime_ns),
            self.waits,
            Cell::Nanos(self.delay_ns),
            self.key(LatencyOrder::Average).map(Cell::Nanos),
            self.key(LatencyOrder::Maximum).map(Cell::Nanos),
            self.longest.map(|(_, start)| Cell::Time(start.0)),
            self.longest.map(|(length_ns, start)| Cell::Time(start.0 + length_ns))
        ]
    }
}

/// Reports run time and run delay by task name, or by thread, as the table `sched_latency`.
#[derive(Debug, Default)]
pub struct Latency {
    model: Model,
    per_thread: bool,
    order: Vec<LatencyOrder>,
    /// The scheduler's own account of run time, which is preferred where a recording has it.
    runtime: Option<(TaskFields, IntField)>,
    threads: Ledger<Totals>,
    tracks: Tracks,
}

impl Latency {
    /// One row for each name, by mean wait.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives each thread a row.
    #[must_use]
    pub fn per_thread(self, per_thread: bool) -> Self {
        Self { per_thread, ..self }
    }

    /// Sorts by these first.
    #[must_use]
    pub fn order(self, order: Vec<LatencyOrder>) -> Self {
        Self { order, ..self }
    }

    #[inline(always)]
    fn count(&mut self, cx: &Context<'_>) {
        for interval in self.model.intervals().iter().filter(|interval| interval.wanted) {
            let thread = self.model.thread(interval.task);
            self.tracks.add(interval, thread, cx);
            match (interval.state, interval.length_ns()) {
                (State::Running, _) => {
                    // This brings the row's name up to date too.
                    let totals = self.threads.of(thread);
                    if self.runtime.is_none() {
                        totals.runtime_ns = totals.runtime_ns.saturating_add(interval.fresh_ns);
                    }
                }
                (State::Runnable, Some(delay_ns)) => {
                    let totals = self.threads.of(thread);
                    totals.waits += 1;
                    totals.delay_ns = totals.delay_ns.saturating_add(delay_ns);
                    if totals.longest.is_none_or(|(longest_ns, _)| delay_ns >= longest_ns) {
                        totals.longest =
                            totals.longest.max(Some((delay_ns, Reverse(interval.start_ns))));
                    }
                }
                _ => {}
            }
        }
    }
}

impl Analyzer for Latency {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.timeline()
    }

    fn needs(&self, _target: &Target) -> Needs {
        let runtime = EventRequest::tracepoint("sched", "sched_stat_runtime").machine_wide();
        Needs::events(self.model.watch.requests().into_iter().chain([runtime.optional()]))
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.model.bind(slots, cx)?;
        for slot in slots.iter().filter(|slot| !self.model.owns(slot)) {
            let format = slot.require_format()?;
            self.runtime = Some((TaskFields::new(format, "")?, format.int_field("runtime")?));
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        match &self.runtime {
            Some((task, runtime)) if !self.model.owns(slot) => {
                let Some(thread) = self.model.sight(task, event, cx) else { return };
                let seen = cx.target().has_cpu(event.cpu) && !self.model.is_blind(event.time_ns);
                if seen && self.model.is_wanted(&thread) {
                    let runtime_ns = runtime.read(event.payload) as u64;
                    self.threads.of(&thread).add(&Totals { runtime_ns, ..Totals::default() });
                }
            }
            _ => {
                self.model.event(slot, event, cx);
                self.count(cx);
            }
        }
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.model.lost(loss, cx);
        self.count(cx);
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        use LatencyOrder::{Average, Maximum, Runtime, Switches};
        let coverage = self.model.flush(cx);
        self.count(cx);
        let mut rows = self.threads.take(|_| 0);
        let mut all = Totals::default();
        for (_, totals) in &mut rows {
            totals.threads = 1;
            all.add(totals);
        }
        if !self.per_thread {
            let mut names: BTreeMap<_, (Thread, Totals)> = BTreeMap::new();
            for (thread, totals) in rows {
                names.entry(thread.name).or_insert((thread, Totals::default())).1.add(&totals);
            }
            rows = names.into_values().collect();
        }
        let order = || self.order.iter().chain(&[Average, Maximum, Switches, Runtime]);
        rows.sort_by_cached_key(|(_, totals)| {
            Reverse(order().map(|&order| totals.key(order)).collect::<Vec<_>>())
        });

        let by_name = vec![Column::key("comm"), Column::gauge("threads")];
        let mut table = Table::new("sched_latency")
            .with_columns(if self.per_thread { thread_columns(cx) } else { by_name })
            .with_columns(Totals::columns());
        for (thread, totals) in &rows {
            let by_name = row![thread.name, totals.threads];
            let who = if self.per_thread { thread_cells(thread, cx).collect() } else { by_name };
            table.push([who, totals.cells()].concat());
        }
        let mut total = Table::new("sched_total")
            .title("All tasks")
            .column(Column::gauge("threads"))
            .with_columns(Totals::columns());
        total.push([row![all.threads], all.cells()].concat());
        let mut report = coverage.report([table, total]);
        self.tracks.move_to(&mut report);
        report
    }
}
