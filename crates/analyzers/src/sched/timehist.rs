//! `sched timehist`: a line for each run of a task, with the waits before it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use perfscope_core::attr::sample::{CALLCHAIN, STACK_USER};
use perfscope_core::{Event, Loss, Result, Slot, Target};

use super::idle_causes::IdleCauses;
use super::ledger::{Ledger, recycle, thread_cells, thread_columns};
use super::tracks::Tracks;
use crate::report::{Cell, Column, Report, Table};
use crate::task_model::MigrateFields;
use crate::task_model::{Interval, Model, PerTask, State, Thread, Watch};
use crate::{Analyzer, Context, Needs, StackId, TaskName, row};

/// What came before a task's current run.
#[derive(Clone, Copy, Debug, Default)]
struct Before {
    left_ns: Option<u64>,
    last_cpu: Option<u32>,
    wait_ns: Option<u64>,
    delay_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Runs {
    count: u64,
    total_ns: u64,
    bounds_ns: Option<(u64, u64)>,
    squares: f64,
    migrations: u64,
}

impl Runs {
    pub(super) fn add(&mut self, run_ns: u64) {
        self.count += 1;
        self.total_ns = self.total_ns.saturating_add(run_ns);
        let (min_ns, max_ns) = self.bounds_ns.unwrap_or((run_ns, run_ns));
        self.bounds_ns = Some((min_ns.min(run_ns), max_ns.max(run_ns)));
        self.squares += (run_ns as f64).powi(2);
    }

    pub(super) fn total_ns(&self) -> u64 {
        self.total_ns
    }

    /// The count, then the total, least, mean and greatest time, and the deviation.
    pub(super) fn cells<'a>(&self) -> impl Iterator<Item = Cell<'a>> + use<'a> {
        let (min_ns, max_ns) = self.bounds_ns.unzip();
        let mean_ns = self.total_ns.checked_div(self.count);
        let times = [Some(self.total_ns), min_ns, mean_ns, max_ns, self.deviation_ns()];
        [Cell::from(self.count)].into_iter().chain(times.map(|ns| ns.map(Cell::Nanos).into()))
    }

    fn deviation_ns(&self) -> Option<u64> {
        let (count, total) = (self.count as f64, self.total_ns as f64);
        let variance = (self.squares - total * total / count) / (count - 1.0);
        (self.count > 1).then(|| variance.max(0.0).sqrt() as u64)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Idle {
    since_ns: Option<u64>,
    total_ns: u64,
}

/// What one line tells.
#[derive(Clone, Copy, Debug, Default)]
struct Line<'a> {
    kind: &'static str,
    wait_ns: Option<u64>,
    delay_ns: Option<u64>,
    run_ns: Option<u64>,
    state: Option<&'static str>,
    /// The task that comes next, is woken or is moved.
    other: Option<&'a Thread>,
    route: Option<(u32, u32)>,
}

/// Prints the table `timehist`, a row for each run, and sums up in `run_summary` and `idle`.
#[derive(Debug)]
pub struct TimeHistory {
    model: Model,
    options: Options,
    migrate: Option<MigrateFields>,
    before: PerTask<Before>,
    threads: Ledger<Runs>,
    idle: BTreeMap<u32, Idle>,
    idle_causes: IdleCauses,
    tracks: Tracks,
    printer: Printer,
}

#[derive(Clone, Debug)]
struct Options {
    lines: bool,
    summary: bool,
    wakeups: bool,
    migrations: bool,
    next: bool,
    state: bool,
    visual: bool,
    only_idle: bool,
    stack_depth: Option<usize>,
    window_ns: RangeInclusive<u64>,
}

#[derive(Debug)]
struct Printer {
    schema: Table,
    /// The CPUs in the picture that `visual` asks for.
    cpus: usize,
    picture: Vec<u8>,
    stack_depth: Option<usize>,
    cells: Vec<Cell<'static>>,
}

macro_rules! switches {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(mut self, $name: bool) -> Self {
            self.options.$name = $name;
            self
        }
    )*};
}

impl Default for TimeHistory {
    fn default() -> Self {
        Self::new()
    }
}

impl TimeHistory {
    /// A line for each run, and no summary.
    pub fn new() -> Self {
        Self {
            model: Model::new(Watch { wakeups_optional: true, ..Watch::default() }),
            options: Options {
                lines: true,
                summary: false,
                wakeups: false,
                migrations: false,
                next: false,
                state: false,
                visual: false,
                only_idle: false,
                stack_depth: None,
                window_ns: 0..=u64::MAX,
            },
            migrate: None,
            before: PerTask::default(),
            threads: Ledger::default(),
            idle: BTreeMap::new(),
            idle_causes: IdleCauses::default(),
            tracks: Tracks::default(),
            printer: Printer {
                schema: Table::new("timehist"),
                cpus: 0,
                picture: Vec::new(),
                stack_depth: None,
                cells: Vec::new(),
            },
        }
    }

    switches! {
        /// Whether to print lines at all.
        lines,
        /// Sums up each thread's runs and each CPU's idle time.
        summary,
        /// Adds a line for each wakeup.
        wakeups,
        /// Adds a line for each migration.
        migrations,
        /// Has text show the task that comes next.
        next,
        /// Has text show the state in which a task leaves the CPU.
        state,
        /// Adds a picture with a place for each CPU.
        visual,
        /// Prints only the switches to and from the idle task. A summary then says who left the CPUs idle.
        only_idle,
    }

    /// Shows this many frames of each stack, if the events have stacks.
    #[must_use]
    pub fn max_depth(mut self, frames: impl Into<Option<usize>>) -> Self {
        self.options.stack_depth = frames.into();
        self
    }

    /// Keeps only what lies within these times, on the events' clock. A run that crosses an edge is cut there.
    #[must_use]
    pub fn window_ns(mut self, window_ns: RangeInclusive<u64>) -> Self {
        self.options.window_ns = window_ns;
        self
    }

    fn switch(
        &mut self,
        event: &Event<'_>,
        [left, came]: [Option<Interval>; 2],
        cx: &mut Context<'_>,
    ) {
        let (now_ns, options) = (event.time_ns, &self.options);
        let idle_task = idle_task();
        let other = Some(came.map_or(&idle_task, |came| self.model.thread(came.task)));
        let idle = self.idle.entry(event.cpu).or_default();
        let idle_since_ns = std::mem::replace(&mut idle.since_ns, came.is_none().then_some(now_ns));
        let start_ns =
            left.map_or(idle_since_ns, |run| (run.state == State::Running).then_some(run.start_ns));
        let inside_ns = start_ns.map_or(0, |start_ns| options.overlap_ns(start_ns, now_ns));
        let in_window = inside_ns > 0 || options.window_ns.contains(&now_ns);
        let shown = options.lines && in_window && !(options.only_idle && left.and(came).is_some());
        if options.only_idle && options.summary {
            let idle_ns = idle_since_ns.filter(|_| left.is_none() && in_window).map(|_| inside_ns);
            self.idle_causes.end(event.cpu, idle_ns);
            let leaver = left.filter(|run| run.wanted && came.is_none()).map(|run| {
                (
                    *self.model.thread(run.task),
                    self.printer.stack_depth.and_then(|_| cx.stack(event)),
                )
            });
            self.idle_causes.begin(event.cpu, leaver);
        }
        if let Some(run) = left {
            let thread = self.model.thread(run.task);
            let left =
                Before { left_ns: Some(now_ns), last_cpu: Some(event.cpu), ..Before::default() };
            let before = std::mem::replace(self.before.of(run.task), left);
            let run_ns = run.whole.then_some(inside_ns);
            if let Some(run_ns) = run_ns.filter(|_| run.wanted && in_window) {
                let runs = self.threads.of(thread);
                runs.add(run_ns);
                runs.migrations += u64::from(before.last_cpu.is_some_and(|cpu| cpu != event.cpu));
            }
            if shown && run.wanted {
                let state = Some(if run.next == State::Runnable { "R" } else { run.next.letter() });
                let Before { wait_ns, delay_ns, .. } =
                    if run.whole { before } else { Before::default() };
                let line =
                    Line { kind: "switch", wait_ns, delay_ns, run_ns, state, other, route: None };
                self.printer.print(event, thread, line, cx);
            }
        } else {
            idle.total_ns += inside_ns;
            if shown && !cx.target().is_tasks() && cx.target().has_cpu(event.cpu) {
                let run_ns = idle_since_ns.map(|_| inside_ns);
                let line = Line { kind: "switch", run_ns, other, ..Line::default() };
                self.printer.print(event, &idle_task, line, cx);
            }
        }
        if let Some(wait) = came {
            let before = self.before.of(wait.task);
            let left_ns = before.left_ns.filter(|_| wait.whole);
            before.wait_ns = left_ns.map(|left_ns| now_ns.saturating_sub(left_ns));
            before.delay_ns = wait.length_ns().filter(|_| wait.state == State::Runnable);
        }
    }

    /// Prints what the running task did to another.
    fn print_act(
        &mut self,
        event: &Event<'_>,
        other: &Thread,
        line: Line<'_>,
        cx: &mut Context<'_>,
    ) {
        let known = |id: u32| Some(id).filter(|&id| id != Event::UNKNOWN);
        let name = if event.tid == 0 { idle_task().name } else { cx.task_name(event.tid) };
        let actor =
            Thread { tid: known(event.tid), pid: known(event.pid), name, ..Thread::default() };
        let concerns = self.model.is_wanted(other) || cx.target().has_thread(event.tid);
        if concerns
            && cx.target().has_cpu(event.cpu)
            && self.options.window_ns.contains(&event.time_ns)
        {
            self.printer.print(event, &actor, Line { other: Some(other), ..line }, cx);
        }
    }

    fn draw(&mut self, cx: &Context<'_>) {
        for interval in self.model.intervals().iter().filter(|interval| interval.wanted) {
            let Interval { end_ns, fresh_ns, .. } = *interval;
            let inside = Interval {
                end_ns: end_ns.min(*self.options.window_ns.end()),
                fresh_ns: self.options.overlap_ns(end_ns - fresh_ns, end_ns),
                ..*interval
            };
            self.tracks.add(&inside, self.model.thread(interval.task), cx);
        }
    }

    fn close_idle(&mut self, time_ns: u64, goes_on: bool) {
        for idle in self.idle.values_mut() {
            if let Some(since_ns) = idle.since_ns {
                idle.total_ns += self.options.overlap_ns(since_ns, time_ns);
                idle.since_ns = goes_on.then_some(time_ns);
            }
        }
    }
}

impl Options {
    fn overlap_ns(&self, start_ns: u64, end_ns: u64) -> u64 {
        end_ns.min(*self.window_ns.end()).saturating_sub(start_ns.max(*self.window_ns.start()))
    }
}

fn idle_task() -> Thread {
    Thread { tid: Some(0), pid: Some(0), name: TaskName::new(b"<idle>"), ..Thread::default() }
}

/// Every switch has the scheduler's own functions on top, and they say nothing.
pub(super) fn caller_names(
    stack: Option<StackId>,
    depth: usize,
    cx: &mut Context<'_>,
) -> Vec<Vec<u8>> {
    let is_scheduler = |name: &[u8]| {
        matches!(name, b"schedule" | b"__schedule" | b"preempt_schedule")
            || name.starts_with(b"perf_trace_")
            || name.starts_with(b"__traceiter_")
    };
    let frames = stack.map_or(Vec::new(), |stack| cx.frames(stack));
    let names = frames.into_iter().map(|frame| frame.name);
    names.skip_while(|name| is_scheduler(name)).take(depth).collect()
}

impl Printer {
    fn print(&mut self, event: &Event<'_>, thread: &Thread, line: Line<'_>, cx: &mut Context<'_>) {
        let mut cells = recycle(std::mem::take(&mut self.cells));
        cells.extend([Cell::Time(event.time_ns), event.cpu.into()]);
        if self.cpus > 0 {
            self.picture.clear();
            self.picture.resize(self.cpus.max(event.cpu as usize % (1 << 14) + 1), b'.');
            if let Some(place) = self.picture.get_mut(event.cpu as usize) {
                let is_idle = line.kind == "switch" && line.state.is_none();
                *place = if is_idle { b'i' } else { line.kind.as_bytes()[0] };
            }
            cells.push((&self.picture).into());
        }
        cells.extend(thread_cells(thread, cx));
        cells.extend(
            [line.wait_ns, line.delay_ns, line.run_ns].map(|ns| ns.map(Cell::Nanos).into()),
        );
        cells.extend([
            line.state.into(),
            line.kind.into(),
            line.other.and_then(|other| other.tid).into(),
            line.other.map(|other| other.name.or_unknown()).into(),
            line.route.map(|(from, _)| from).into(),
            line.route.map(|(_, to)| to).into(),
        ]);
        if let Some(depth) = self.stack_depth {
            let stack = if line.state.is_some() { cx.stack(event) } else { None };
            cells.push(Cell::stack(caller_names(stack, depth, cx)));
        }
        cx.print_row(&self.schema, &cells);
        self.cells = recycle(cells);
    }
}

impl Analyzer for TimeHistory {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.timeline()
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut needs = Needs::events(self.model.watch.requests());
        needs.requests.extend(self.options.migrations.then(MigrateFields::request));
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.model.bind(slots, cx)?;
        let options = &self.options;
        for slot in slots {
            if !self.model.owns(slot) {
                self.migrate = Some(MigrateFields::new(slot.require_format()?)?);
            } else if self.model.is_switch(slot) && slot.attr.samples(CALLCHAIN | STACK_USER) {
                self.printer.stack_depth = options.stack_depth;
            }
        }
        let highest = cx.origin().online_cpus.iter().max().unwrap_or(0) as usize;
        self.printer.cpus = if options.visual { highest + 1 } else { 0 };
        let acts = options.wakeups || options.migrations;
        let column = |name, width, shown: bool| {
            let column = Column::gauge(name).width(width);
            if shown { column } else { column.hidden_in_text() }
        };
        self.printer.schema = Table::new("timehist")
            .with_columns([column("time_ns", 15, true), column("cpu", 4, true)])
            .with_columns(options.visual.then(|| Column::detail("cpus").width(highest + 1)))
            .with_columns(thread_columns(cx))
            .with_columns(["wait_ns", "delay_ns", "run_ns"].map(|name| column(name, 7, true)))
            .with_columns([
                column("state", 5, options.state),
                column("event", 9, acts),
                column("other_tid", 7, acts || options.next),
                column("other_comm", 15, acts || options.next),
                column("from_cpu", 4, options.migrations),
                column("to_cpu", 4, options.migrations),
            ])
            .with_columns(self.printer.stack_depth.map(|_| Column::detail("stack")));
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        if let Some(fields) = self.migrate.filter(|_| !self.model.owns(slot)) {
            let (moved, route) = (self.model.sight(&fields.task, event, cx), fields.route(event));
            if let Some(moved) = moved.filter(|_| route.is_some() && self.options.lines) {
                self.print_act(
                    event,
                    &moved,
                    Line { kind: "migration", route, ..Line::default() },
                    cx,
                );
            }
            return;
        }
        self.model.event(slot, event, cx);
        self.draw(cx);
        if let Some(switched) = self.model.switched(slot) {
            self.switch(event, [switched.left.copied(), switched.came.copied()], cx);
        } else if self.options.wakeups
            && self.options.lines
            && let Some(&woken) = self.model.woken(slot, event)
        {
            self.print_act(event, &woken, Line { kind: "wakeup", ..Line::default() }, cx);
        }
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.model.lost(loss, cx);
        self.draw(cx);
        self.before.clear();
        self.close_idle(loss.start_ns, false);
        if self.options.lines {
            let time = crate::render::time_of(loss.end_ns - loss.start_ns);
            cx.print_line(format!("events were lost here, for {time}"));
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.idle_causes.stacks().collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let coverage = self.model.flush(cx);
        self.draw(cx);
        let span = cx.span();
        self.close_idle(span.end, true);
        let mut summary = Table::new("run_summary")
            .title("Runs")
            .with_columns(thread_columns(cx))
            .with_columns(["runs", "run_ns"].map(Column::counter))
            .with_columns(["min_ns", "avg_ns", "max_ns", "stddev_ns"].map(Column::gauge))
            .column(Column::counter("migrations"));
        for (thread, runs) in self.threads.take(|runs| runs.total_ns) {
            summary.push(
                thread_cells(&thread, cx).chain(runs.cells()).chain([runs.migrations.into()]),
            );
        }
        let mut idle = Table::new("idle").title("Idle time").with_columns([
            Column::key("cpu"),
            Column::counter("idle_ns"),
            Column::gauge("share"),
        ]);
        let window_ns = self.options.overlap_ns(span.start, span.end).min(coverage.covered_ns());
        for (&cpu, time) in self.idle.iter_mut().filter(|(cpu, _)| cx.target().has_cpu(**cpu)) {
            let idle_ns = std::mem::take(&mut time.total_ns);
            idle.push(row![cpu, Cell::Nanos(idle_ns), Cell::share(idle_ns, window_ns)]);
        }
        let Options { lines, only_idle, .. } = self.options;
        let mut tables = Vec::from_iter((lines || !only_idle).then_some(summary));
        if only_idle {
            tables.extend(self.idle_causes.tables(self.printer.stack_depth, cx));
        }
        tables.push(idle);
        let mut report = coverage.report(tables.into_iter().filter(|_| self.options.summary));
        self.tracks.move_to(&mut report);
        report
    }
}
