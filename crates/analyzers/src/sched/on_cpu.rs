//! `oncpu`: who ran where.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use perfscope_core::{CpuSet, Event, Loss, Result, SideBand, Slot, Target};
use perfscope_tracefs::{Expression, IntField};

use super::ledger::{Ledger, thread_cells, thread_columns};
use super::stack_totals::Spent;
use super::tracks::Tracks;
use crate::report::{Cell, Column, Report, Table, Unit};
use crate::task_model::{Model, PerTask, State, Thread, Watch};
use crate::{Analyzer, Context, Needs, row};

/// How many tasks text lists across a CPU's line.
const LISTED: usize = 8;
const TASKS_IN_TEXT: usize = 30;

/// Reports time on the CPU by CPU (`cpu`), by task (`task`) and by both (`oncpu`).
#[derive(Debug)]
pub struct OnCpu {
    model: Model,
    detail: bool,
    by_name: bool,
    filter: Option<String>,
    compiled_filter: Option<Expression>,
    /// The kernel's priorities are small numbers, written as CPUs are.
    priorities: Option<CpuSet>,
    priority_fields: Option<[IntField; 2]>,
    priority: PerTask<Option<u32>>,
    /// Each thread's time by CPU.
    threads: Ledger<Vec<(u32, Spent)>>,
    tracks: Tracks,
}

impl Default for OnCpu {
    fn default() -> Self {
        Self::new()
    }
}

impl OnCpu {
    /// Every run of the target's tasks.
    pub fn new() -> Self {
        Self {
            model: Model::new(Watch { heartbeat: true, switches_only: true, ..Watch::default() }),
            detail: false,
            by_name: false,
            filter: None,
            compiled_filter: None,
            priorities: None,
            priority_fields: None,
            priority: PerTask::default(),
            threads: Ledger::default(),
            tracks: Tracks::default(),
        }
    }

    /// Has text show the table `oncpu` too, with the number of runs and the longest.
    #[must_use]
    pub fn detail(self, detail: bool) -> Self {
        Self { detail, ..self }
    }

    /// Merges tasks of the same name.
    #[must_use]
    pub fn by_name(self, by_name: bool) -> Self {
        Self { by_name, ..self }
    }

    /// Counts a run, whole and once it is over, only if the `sched_switch` that ends it passes this filter.
    #[must_use]
    pub fn filter(self, filter: Option<String>) -> Self {
        Self { filter, ..self }
    }

    /// Counts only runs at these of the kernel's priorities: 0 to 99 are real-time, and 120 is nice 0.
    #[must_use]
    pub fn priorities(self, priorities: Option<impl IntoIterator<Item = u32>>) -> Self {
        Self { priorities: priorities.map(|all| all.into_iter().collect()), ..self }
    }

    fn count(&mut self, event: Option<&Event<'_>>, cx: &mut Context<'_>) {
        for interval in self.model.intervals() {
            let priority = self.priority.of(interval.task);
            if let Some((event, [prev, next])) = event.zip(self.priority_fields) {
                let field = if interval.next == State::Running { next } else { prev };
                if let Some(value) = field.get(event.payload) {
                    *priority = u32::try_from(value).ok();
                }
            }
            let has = |wanted: &CpuSet| priority.is_some_and(|priority| wanted.contains(priority));
            if !interval.wanted
                || interval.state != State::Running
                || !self.priorities.as_ref().is_none_or(has)
            {
                continue;
            }
            let mut run = *interval;
            let length_ns = run.end_ns - run.start_ns;
            if let Some(filter) = &self.compiled_filter {
                if event.and_then(|event| cx.eval(filter, event)).is_none_or(|passed| passed == 0) {
                    continue;
                }
                run.fresh_ns = length_ns;
            }
            let thread = self.model.thread(run.task);
            let cpus = self.threads.of(thread);
            let place =
                cpus.binary_search_by_key(&run.cpu, |&(cpu, _)| cpu).unwrap_or_else(|place| {
                    cpus.insert(place, (run.cpu, Spent::default()));
                    place
                });
            let count = event.is_some().into();
            cpus[place].1.add(Spent { count, total_ns: run.fresh_ns, max_ns: length_ns });
            self.tracks.add(&run, thread, cx);
            if run.whole {
                cx.heat_point("", Unit::Nanoseconds, run.end_ns, length_ns as i64);
            }
        }
    }

    /// The tasks, heaviest first, each with its CPUs, heaviest first.
    fn take_tasks(&mut self) -> Vec<(Thread, Vec<(u32, Spent)>)> {
        let mut tasks = self.threads.take(|cpus| sum(cpus).total_ns);
        if self.by_name {
            let mut merged: BTreeMap<_, BTreeMap<u32, Spent>> = BTreeMap::new();
            for (thread, cpus) in tasks {
                let all = merged.entry(thread.name).or_default();
                cpus.into_iter().for_each(|(cpu, spent)| all.entry(cpu).or_default().add(spent));
            }
            let nameless = Thread::default();
            let named = |(name, cpus)| (Thread { name, ..nameless }, Vec::from_iter(cpus));
            tasks = merged.into_iter().map(named).collect();
            tasks.sort_by_key(|(_, cpus)| Reverse(sum(cpus).total_ns));
        }
        for (_, cpus) in &mut tasks {
            cpus.sort_by_key(|(_, spent)| Reverse(spent.total_ns));
        }
        tasks
    }
}

fn sum<T>(parts: &[(T, Spent)]) -> Spent {
    let mut sum = Spent::default();
    parts.iter().for_each(|&(_, part)| sum.add(part));
    sum
}

/// Adds a row that ends in `a(12.0) b(3.5) ...`: in milliseconds for programs, and with units in text.
fn push_listing<T>(
    table: &mut Table,
    cells: Vec<Cell<'_>>,
    parts: &[(T, Spent)],
    label: impl Fn(&T) -> String,
) {
    let listing = |time: fn(u64) -> String| {
        let word = |(key, spent): &(T, Spent)| format!("{}({})", label(key), time(spent.total_ns));
        let more = (parts.len() > LISTED).then(|| format!("and {} more", parts.len() - LISTED));
        Cell::from(parts.iter().take(LISTED).map(word).chain(more).collect::<Vec<_>>().join(" "))
    };
    let (last, in_milliseconds) =
        (cells.len(), listing(|nanos| format!("{:.1}", nanos as f64 / 1e6)));
    let with_units = listing(|nanos| crate::render::time_of(nanos).replace(' ', ""));
    table.push(cells.into_iter().chain([in_milliseconds])).show_in_text(last, with_units);
}

impl Analyzer for OnCpu {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.timeline().heat_points()
    }

    fn needs(&self, _target: &Target) -> Needs {
        Needs::events(self.model.watch.requests())
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.model.bind(slots, cx)?;
        for slot in slots.iter().filter(|slot| self.model.is_switch(slot)) {
            let format = slot.require_format()?;
            let compile = |filter: &String| Expression::filter(filter, format);
            self.compiled_filter = self.filter.as_ref().map(compile).transpose()?;
            if self.priorities.is_some() {
                self.priority_fields =
                    Some([format.int_field("prev_prio")?, format.int_field("next_prio")?]);
            }
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.model.event(slot, event, cx);
        self.count(Some(event), cx);
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        self.model.side_band(time_ns, record, cx);
        self.count(None, cx);
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.model.lost(loss, cx);
        self.count(None, cx);
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let coverage = self.model.flush(cx);
        self.count(None, cx);
        let tasks = self.take_tasks();
        let who_columns = if self.by_name { vec![Column::key("comm")] } else { thread_columns(cx) };
        let who = |thread: &Thread| match self.by_name {
            true => row![thread.name],
            false => thread_cells(thread, cx).map(Cell::into_owned).collect(),
        };
        let time_columns = [
            Column::counter("run_ns"),
            Column::gauge("share"),
            Column::counter("runs"),
            Column::gauge("max_ns"),
        ];
        let time = |spent: Spent| {
            let share = Cell::share(spent.total_ns, coverage.covered_ns());
            row![Cell::Nanos(spent.total_ns), share, spent.count, Cell::Nanos(spent.max_ns)]
        };

        let mut by_task = Table::new("task")
            .top(TASKS_IN_TEXT)
            .with_columns(who_columns.clone())
            .with_columns(time_columns.clone())
            .column(Column::detail("cpus"));
        let mut cpus: BTreeMap<u32, Vec<(&Thread, Spent)>> = BTreeMap::new();
        for (thread, parts) in &tasks {
            push_listing(
                &mut by_task,
                [who(thread), time(sum(parts))].concat(),
                parts,
                u32::to_string,
            );
            parts
                .iter()
                .for_each(|&(cpu, spent)| cpus.entry(cpu).or_default().push((thread, spent)));
        }

        let mut by_cpu = Table::new("cpu")
            .column(Column::key("cpu"))
            .with_columns(time_columns.clone())
            .column(Column::detail("tasks"));
        let mut by_both = Table::new("oncpu")
            .column(Column::key("cpu"))
            .with_columns(who_columns)
            .with_columns(time_columns);
        let label = |thread: &&Thread| {
            let name = String::from_utf8_lossy(thread.name.or_unknown());
            thread.tid.map_or(name.to_string(), |tid| format!("{name}:{tid}"))
        };
        for (cpu, mut parts) in cpus {
            parts.sort_by_key(|(_, spent)| Reverse(spent.total_ns));
            push_listing(&mut by_cpu, [row![cpu], time(sum(&parts))].concat(), &parts, label);
            for (thread, spent) in parts {
                by_both.push([row![cpu], who(thread), time(spent)].concat());
            }
        }
        let by_both = if self.detail { by_both } else { by_both.hidden_in_text() };
        let mut report = coverage.report([by_cpu, by_task, by_both]);
        self.tracks.move_to(&mut report);
        report
    }
}
