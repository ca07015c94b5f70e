//! `task-state`: the time that tasks spend running, waiting for a CPU and asleep.

use perfscope_core::{Event, Loss, Result, SideBand, Slot, StackRequest, Target};

use super::ledger::{Ledger, thread_cells, thread_columns};
use super::stack_totals::{Place, Spent, StackTotals};
use super::tracks::Tracks;
use crate::report::{Cell, Column, Histogram, Report, Table, Unit};
use crate::task_model::leaving::LeavingStacks;
use crate::task_model::{Cause, Interval, Model, PerTask, State, Thread, Watch};
use crate::{Analyzer, Context, Decoration, HeldEvent, Needs, StackId, row};

/// Which states to report.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum States {
    /// Every one.
    #[default]
    All,
    /// `S` alone.
    Interruptible,
    /// `D` alone.
    Uninterruptible,
    /// `S` and `D`.
    Sleeps,
    /// Every one but `S`.
    NotInterruptible,
}

impl States {
    #[inline]
    pub(super) fn has(self, state: State) -> bool {
        match self {
            Self::All => state < State::Dead,
            Self::Interruptible => state == State::Sleeping,
            Self::Uninterruptible => state == State::Uninterruptible,
            Self::Sleeps => matches!(state, State::Sleeping | State::Uninterruptible),
            Self::NotInterruptible => state < State::Dead && state != State::Sleeping,
        }
    }
}

#[derive(Debug, Default)]
struct Times([(Histogram, u64); State::TIMED.len()]);

impl Times {
    fn spent_ns(&self) -> u64 {
        self.0.iter().fold(0, |sum, (_, spent_ns)| sum.saturating_add(*spent_ns))
    }
}

/// The wait that a task is in.
#[derive(Debug, Default)]
struct Wait {
    began: HeldEvent,
    /// How much of it the table of stacks has been given.
    stacked_ns: u64,
}

/// Reports the time in each state as the table `state`.
///
/// Its latency columns describe the intervals that ended in the report's span and whose start was
/// seen. `spent_ns` is all the time within the span, unfinished intervals included.
#[derive(Debug)]
pub struct TaskState {
    model: Model,
    states: States,
    than_ns: Option<u64>,
    together: Times,
    threads: Option<Ledger<Times>>,
    waits: PerTask<Wait>,
    stacks: Option<StackTotals>,
    leaving: LeavingStacks,
    tracks: Tracks,
    slow: Table,
}

impl Default for TaskState {
    fn default() -> Self {
        Self::new()
    }
}

impl TaskState {
    /// All states, of all the target's tasks together.
    pub fn new() -> Self {
        Self {
            model: Model::new(Watch { heartbeat: true, ..Watch::default() }),
            states: States::All,
            than_ns: None,
            together: Times::default(),
            threads: None,
            waits: PerTask::default(),
            stacks: None,
            leaving: LeavingStacks::default(),
            tracks: Tracks::default(),
            slow: Table::new("slow_wait"),
        }
    }

    /// Reports only these states.
    #[must_use]
    pub fn states(self, states: States) -> Self {
        Self { states, ..self }
    }

    /// Reports only tasks whose name matches one of these globs.
    #[must_use]
    pub fn comms(mut self, globs: Vec<String>) -> Self {
        self.model.only_names(globs);
        self
    }

    /// Gives each thread rows of its own.
    #[must_use]
    pub fn per_thread(self, per_thread: bool) -> Self {
        Self { threads: per_thread.then(Ledger::default), ..self }
    }

    /// Prints each longer wait as a row of `slow_wait`, with the events at its ends.
    #[must_use]
    pub fn slower_than_ns(self, than_ns: impl Into<Option<u64>>) -> Self {
        Self { than_ns: than_ns.into(), ..self }
    }

    /// Adds waits up by stack, as the table `wait_stack` and a profile. With
    /// [`slower_than_ns`](Self::slower_than_ns), only the long ones count.
    #[must_use]
    pub fn stacks(self, stacks: bool) -> Self {
        Self { stacks: stacks.then(StackTotals::default), ..self }
    }

    /// Counts what the model has just ended. `last` says that no more will be told of any of it.
    #[inline(always)]
    fn count(&mut self, event: Option<(&Slot, &Event<'_>)>, last: bool, cx: &mut Context<'_>) {
        let follows_waits = self.than_ns.is_some() || self.stacks.is_some();
        for position in 0..self.model.intervals().len() {
            let interval = &self.model.intervals()[position];
            if interval.wanted && self.states.has(interval.state) {
                let thread = self.model.thread(interval.task);
                let times = self.threads.as_mut().map_or(&mut self.together, |all| all.of(thread));
                let (lengths, spent_ns) = &mut times.0[interval.state as usize];
                *spent_ns = spent_ns.saturating_add(interval.fresh_ns);
                if let Some(length_ns) = interval.length_ns() {
                    lengths.record(length_ns);
                    if cx.wants().heat_points {
                        let series = interval.state.letter();
                        cx.heat_point(series, Unit::Nanoseconds, interval.end_ns, length_ns as i64);
                    }
                }
                self.tracks.add(interval, thread, cx);
            }
            if follows_waits {
                self.follow_wait(*interval, event, last, cx);
            }
        }
    }

    fn follow_wait(
        &mut self,
        interval: Interval,
        event: Option<(&Slot, &Event<'_>)>,
        last: bool,
        cx: &mut Context<'_>,
    ) {
        let thread = *self.model.thread(interval.task);
        let states = self.states;
        let is_wait = |state| state != State::Running && states.has(state);
        let length_ns = interval.end_ns - interval.start_ns;
        let is_long = self.than_ns.is_none_or(|than_ns| length_ns > than_ns);
        let (wait, stack) = (self.waits.of(interval.task), self.leaving.of(&interval));
        // A task that joined the target in mid-wait has no event for its start.
        let held = !wait.began.payload.is_empty();
        if interval.wanted && is_wait(interval.state) && is_long {
            if Some(wait.began.tid) == thread.tid {
                wait.began.stack = stack;
            }
            if let Some(stacks) = &mut self.stacks {
                let place =
                    Place { name: thread.name, state: interval.state, stack, woken_by: None };
                let total_ns = length_ns.saturating_sub(wait.stacked_ns);
                stacks.add(
                    place,
                    Spent { count: interval.whole.into(), total_ns, max_ns: length_ns },
                );
                wait.stacked_ns = length_ns;
            }
            if self.than_ns.is_some() && last {
                cx.mark_slow(interval.start_ns..interval.end_ns);
                print_slow(&self.slow, &interval, &thread, stack, cx);
                if held {
                    cx.print_held(&wait.began, Decoration::default());
                }
                if let Some((slot, event)) = event {
                    cx.print_event(slot, event, Decoration::default());
                }
            }
        }
        if last {
            wait.stacked_ns = 0;
            wait.began.payload.clear();
            let is_found = (interval.state, interval.cause) == (State::Unknown, Cause::Earlier);
            let begins = !is_found && is_wait(interval.next) && self.model.is_wanted(&thread);
            if let Some((slot, event)) = event.filter(|_| begins && self.than_ns.is_some()) {
                cx.hold(slot, event, &mut wait.began);
            }
        }
    }

    fn report(&mut self, last: bool, cx: &mut Context<'_>) -> Report {
        let coverage = self.model.flush(cx);
        self.count(None, last, cx);
        let mut table = Table::new("state")
            .with_columns(self.threads.iter().flat_map(|_| thread_columns(cx)))
            .column(Column::key("state"))
            .latency_columns()
            .column(Column::counter("spent_ns"))
            .column(Column::detail("meaning"));
        let mut add = |thread: Option<&Thread>, times: &Times| {
            for (state, (lengths, spent_ns)) in State::TIMED.into_iter().zip(&times.0) {
                if *spent_ns > 0 || !lengths.is_empty() {
                    let who = thread.into_iter().flat_map(|thread| thread_cells(thread, cx));
                    let what = row![state.letter(), Cell::Nanos(*spent_ns), state.meaning()];
                    table.push_latency(who.chain(what), lengths);
                }
            }
        };
        add(None, &std::mem::take(&mut self.together));
        for (thread, times) in self.threads.iter_mut().flat_map(|all| all.take(Times::spent_ns)) {
            add(Some(&thread), &times);
        }
        if let unseen @ 1.. = if last { self.model.unseen_threads(cx) } else { 0 } {
            table.note(format!(
                "{unseen} of the target's threads never ran or woke, so their state is not known; `ps -L -o tid,stat,wchan` shows it"
            ));
        }

        let by_stack = Table::new("wait_stack").title("Waits by stack");
        let (by_stack, profile) =
            self.stacks.as_mut().map(|stacks| stacks.take(by_stack, false, "Waits", cx)).unzip();
        let mut report = coverage.report([table].into_iter().chain(by_stack));
        report.items.extend(profile.map(Into::into));
        self.tracks.move_to(&mut report);
        report
    }
}

fn print_slow(
    schema: &Table,
    wait: &Interval,
    thread: &Thread,
    stack: Option<StackId>,
    cx: &mut Context<'_>,
) {
    let length_ns = wait.end_ns - wait.start_ns;
    let heading = format!(
        "task-state: {} {} {} {}{}",
        thread.tid.unwrap_or(thread.kernel_tid),
        String::from_utf8_lossy(&thread.name),
        if wait.state == State::Runnable { "RUNDELAY" } else { "WAIT" },
        if wait.whole { "" } else { "at least " },
        crate::render::time_of(length_ns)
    );
    cx.print_line(heading);
    let stack = cx.stack_cell(stack);
    let mut cells = row![Cell::Time(wait.end_ns)];
    cells.extend(thread_cells(thread, cx));
    cells.extend(row![wait.state.letter(), Cell::Nanos(length_ns), wait.whole, stack]);
    cx.print_row(schema, &cells);
}

impl Analyzer for TaskState {
    fn marks_slow(&self) -> bool {
        self.than_ns.is_some()
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut watch = self.model.watch;
        // A waker's stack is shown only with the event that ends a long wait.
        watch.waker_stack =
            (self.stacks.is_some() && self.than_ns.is_some()).then(StackRequest::default);
        let leaving = self.stacks.as_ref().map(|_| LeavingStacks::request());
        Needs::events(watch.requests().into_iter().chain(leaving)).with_under_way()
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.slow = Table::new("slow_wait")
            .hidden_in_text()
            .column(Column::detail("time_ns"))
            .with_columns(thread_columns(cx))
            .with_columns(["state", "wait_ns", "finished", "stack"].map(Column::detail));
        self.model.bind(slots, cx)?;
        self.leaving.bind(slots, &self.model)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        if !self.leaving.takes(slot, event, &mut self.model, cx) {
            self.model.event(slot, event, cx);
            self.count(Some((slot, event)), true, cx);
        }
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        let found = self.model.side_band(time_ns, record, cx);
        self.count(None, true, cx);
        if let Some(found) = found.filter(|_| self.stacks.is_some()) {
            self.leaving.found(found, cx);
        }
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.model.lost(loss, cx);
        self.count(None, true, cx);
        self.leaving.lost();
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let began = self.waits.values().filter_map(|wait| wait.began.stack);
        let summed = self.stacks.iter().flat_map(StackTotals::stacks);
        Some(began.chain(self.leaving.stacks()).chain(summed).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.report(false, cx)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.report(true, cx)
    }
}
