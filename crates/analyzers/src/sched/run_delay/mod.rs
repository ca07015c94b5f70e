//! `rundelay`: from wakeup or preemption to running, and who held the CPU meanwhile.

#[cfg(feature = "bpf")]
mod summed;

use perfscope_core::{Event, Loss, Notice, Result, Scope, SideBand, Slot, StackRequest, Target};

use super::ledger::{Ledger, thread_cells, thread_columns};
use super::stack_totals::{Place, Spent, StackTotals};
use super::tracks::Tracks;
use crate::pairing::{Detail, DetailOptions};
use crate::render::time_of;
use crate::report::{Cell, Column, Histogram, Report, Table, Unit};
use crate::task_model::MigrateFields;
use crate::task_model::holders::{CpuHistory, Holder};
use crate::task_model::{Cause, Interval, Model, PerTask, State, Thread, Watch};
use crate::{Analyzer, Context, HeldEvent, Needs, StackId, TaskName, TypedEvent, row};

const CAUSES: [&str; 3] = ["wakeup", "preemption", "new task"];
const HOLDERS_IN_TEXT: usize = 10;
/// How many holders the line of one slow wait names in text.
const HOLDERS_IN_A_LINE: usize = 5;

#[derive(Debug, Default)]
struct Delays {
    lengths: Histogram,
    slow: u64,
    spent_ns: u64,
}

/// What is kept in order to explain slow waits.
#[derive(Debug)]
struct Slow {
    than_ns: u64,
    history: CpuHistory,
    migrate: Option<(usize, MigrateFields)>,
    parts: Vec<(Holder, u64)>,
    holders: Ledger<Spent>,
    /// For [`Holder::Idle`] and [`Holder::Unseen`].
    unheld: [Spent; 2],
    schema: Table,
}

/// Reports how long runnable tasks wait for a CPU, as the tables `rundelay` and `rundelay_cause`.
#[derive(Debug)]
pub struct RunDelay {
    model: Model,
    together: Delays,
    threads: Option<Ledger<Delays>>,
    causes: [Histogram; CAUSES.len()],
    slow: Option<Slow>,
    only_slow: bool,
    is_ending: bool,
    detail: Detail,
    context: Vec<TypedEvent>,
    /// The event that began each task's wait.
    began: PerTask<HeldEvent>,
    stacks: Option<StackTotals>,
    tracks: Tracks,
    #[cfg(feature = "bpf")]
    summed: summed::Summed,
}

impl Default for RunDelay {
    fn default() -> Self {
        Self::new()
    }
}

impl RunDelay {
    /// The waits of all the target's tasks together.
    pub fn new() -> Self {
        Self {
            model: Model::new(Watch { heartbeat: true, ..Watch::default() }),
            together: Delays::default(),
            threads: None,
            causes: Default::default(),
            slow: None,
            only_slow: false,
            is_ending: false,
            detail: Detail::new(None),
            context: Vec::new(),
            began: PerTask::default(),
            stacks: None,
            tracks: Tracks::default(),
            #[cfg(feature = "bpf")]
            summed: Default::default(),
        }
    }

    /// Reports only tasks whose name matches one of these globs.
    #[must_use]
    pub fn comms(mut self, globs: Vec<String>) -> Self {
        #[cfg(feature = "bpf")]
        self.summed.names.clone_from(&globs);
        self.model.only_names(globs);
        self
    }

    /// Gives each thread a row.
    #[must_use]
    pub fn per_thread(self, per_thread: bool) -> Self {
        Self { threads: per_thread.then(Ledger::default), ..self }
    }

    /// Prints each longer wait as a row of `slow_wait`, with the tasks that held the CPU meanwhile and
    /// the events at its ends. The table `holder` adds those tasks up.
    #[must_use]
    pub fn slower_than_ns(self, than_ns: impl Into<Option<u64>>) -> Self {
        let slow = than_ns.into().map(|than_ns| Slow {
            than_ns,
            history: CpuHistory::default(),
            migrate: None,
            parts: Vec::new(),
            holders: Ledger::default(),
            unheld: Default::default(),
            schema: Table::new("slow_wait"),
        });
        Self { slow, ..self }
    }

    /// Prints the events around each slow wait too: the scheduler's, and those of `context` on every CPU.
    #[must_use]
    pub fn detail(self, options: DetailOptions, context: Vec<TypedEvent>) -> Self {
        Self { detail: Detail::new(Some(options)), context, ..self }
    }

    /// Leaves the tables out of a report that has no slow wait.
    #[must_use]
    pub fn only_slow(self, only_slow: bool) -> Self {
        Self { only_slow, ..self }
    }

    /// Adds waits up by the stack that began them, the waker's or the preempted task's, as the table
    /// `wait_stack` and a profile. With [`slower_than_ns`](Self::slower_than_ns), only the long ones count.
    #[must_use]
    pub fn stacks(mut self, stacks: bool) -> Self {
        let stack = stacks.then(StackRequest::default);
        (self.model.watch.switch_stack, self.model.watch.waker_stack) = (stack, stack);
        Self { stacks: stacks.then(StackTotals::default), ..self }
    }

    #[inline]
    fn count(&mut self, event: Option<(&Slot, &Event<'_>)>, cx: &mut Context<'_>) {
        for position in 0..self.model.intervals().len() {
            let interval = self.model.intervals()[position];
            let thread = self.model.thread(interval.task);
            if interval.wanted {
                self.tracks.add(&interval, thread, cx);
            }
            if interval.wanted && interval.state == State::Runnable {
                self.count_wait(&interval, event, cx);
            } else if let Some((slot, event)) = event
                && interval.next == State::Runnable
                && (self.slow.is_some() || self.stacks.is_some())
                && self.model.is_wanted(thread)
            {
                cx.hold(slot, event, self.began.of(interval.task));
            }
        }
    }

    #[inline]
    fn count_wait(
        &mut self,
        wait: &Interval,
        event: Option<(&Slot, &Event<'_>)>,
        cx: &mut Context<'_>,
    ) {
        let thread = self.model.thread(wait.task);
        let delays = self.threads.as_mut().map_or(&mut self.together, |all| all.of(thread));
        delays.spent_ns = delays.spent_ns.saturating_add(wait.fresh_ns);
        let (Some(length_ns), Some((slot, event))) = (wait.length_ns(), event) else {
            // A task that is starved from before the run, or until after it, has no wait with a length.
            let is_over = wait.next == State::Running || self.is_ending;
            let is_slow = |slow: &&mut Slow| wait.end_ns - wait.start_ns > slow.than_ns;
            if let Some(slow) = self.slow.as_mut().filter(is_slow).filter(|_| is_over) {
                delays.slow += 1;
                slow.explain(
                    wait,
                    thread,
                    cause_of(wait).map_or("before the run", |it| CAUSES[it]),
                    cx,
                );
            }
            return;
        };
        let cause = cause_of(wait).unwrap_or(0);
        delays.lengths.record(length_ns);
        self.causes[cause].record(length_ns);
        cx.heat_point("", Unit::Nanoseconds, wait.end_ns, length_ns as i64);
        if self.slow.as_ref().map_or(self.stacks.is_none(), |slow| length_ns <= slow.than_ns) {
            return;
        }
        // A wakeup that came early, or before the task joined the target, was not held.
        let began = Some(&*self.began.of(wait.task)).filter(|began| began.time_ns == wait.start_ns);
        if let Some(slow) = &mut self.slow {
            delays.slow += 1;
            cx.mark_slow(wait.start_ns..wait.end_ns);
            slow.explain(wait, thread, CAUSES[cause], cx);
            if let Some(began) = began {
                self.detail.pair(began, slot, event, thread.kernel_tid.into(), cx);
            }
        }
        if let Some(stacks) = &mut self.stacks {
            let stack = began.and_then(|began| began.stack);
            let place = Place { name: thread.name, state: wait.state, stack, woken_by: None };
            stacks.add(place, Spent { count: 1, total_ns: length_ns, max_ns: length_ns });
        }
    }
}

/// A place in [`CAUSES`].
fn cause_of(wait: &Interval) -> Option<usize> {
    match wait.cause {
        Cause::Wakeup | Cause::Unknown => Some(0),
        Cause::Preemption => Some(1),
        Cause::Birth => Some(2),
        Cause::Earlier => None,
    }
}

fn label(thread: &Thread) -> String {
    let name = String::from_utf8_lossy(thread.name.or_unknown());
    thread.tid.map_or(name.to_string(), |tid| format!("{name}:{tid}"))
}

impl Holder {
    fn thread(self) -> Thread {
        let named = |name: &[u8]| Thread { name: TaskName::new(name), ..Thread::default() };
        match self {
            Self::Task(thread) => thread,
            Self::Idle => named(b"[idle]"),
            Self::Unseen => named(b"[not seen]"),
        }
    }
}

impl Slow {
    fn explain(&mut self, wait: &Interval, thread: &Thread, cause: &str, cx: &mut Context<'_>) {
        self.history.divide(wait, &mut self.parts);
        let length_ns = wait.end_ns - wait.start_ns;
        let (mut words, mut cells) = (Vec::new(), Vec::new());
        for &(holder, held_ns) in &self.parts {
            let other = holder.thread();
            let total = match holder {
                Holder::Task(_) => self.holders.of(&other),
                Holder::Idle => &mut self.unheld[0],
                Holder::Unseen => &mut self.unheld[1],
            };
            total.add(Spent { count: 1, total_ns: held_ns, max_ns: held_ns });
            words.push(format!("{} {}", label(&other), time_of(held_ns)));
            cells.push(Cell::Object(vec![
                ("tid".into(), other.tid.into()),
                ("comm".into(), other.name.into()),
                ("held_ns".into(), Cell::Nanos(held_ns)),
            ]));
        }
        if let more @ 1.. = words.len().saturating_sub(HOLDERS_IN_A_LINE) {
            words.splice(HOLDERS_IN_A_LINE.., [format!("and {more} more")]);
        }
        cx.print_line(format!(
            "rundelay: {} waited {}{} for CPU {} ({cause}), held by {}",
            label(thread),
            if wait.whole { "" } else { "at least " },
            time_of(length_ns),
            wait.cpu,
            words.join(", ")
        ));
        let mut row = row![Cell::Time(wait.end_ns), wait.cpu];
        row.extend(thread_cells(thread, cx));
        row.extend(row![cause, Cell::Nanos(length_ns), cells, wait.whole]);
        cx.print_row(&self.schema, &row);
    }

    fn take_holders(&mut self, cx: &Context<'_>) -> Table {
        let mut table = Table::new("holder")
            .title("Who held the CPU during the slow waits")
            .top(HOLDERS_IN_TEXT)
            .with_columns(thread_columns(cx))
            .with_columns(["waits", "held_ns"].map(Column::counter))
            .with_columns(["max_ns", "share"].map(Column::gauge));
        let mut rows = self.holders.take(|spent| spent.total_ns);
        let unheld = [Holder::Idle, Holder::Unseen].map(Holder::thread).into_iter();
        rows.extend(
            unheld.zip(std::mem::take(&mut self.unheld)).filter(|(_, spent)| spent.count > 0),
        );
        let all_ns = rows.iter().fold(0, |sum: u64, (_, spent)| sum.saturating_add(spent.total_ns));
        for (thread, Spent { count, total_ns, max_ns }) in rows {
            let share = Cell::share(total_ns, all_ns);
            let time = row![count, Cell::Nanos(total_ns), Cell::Nanos(max_ns), share];
            table.push(thread_cells(&thread, cx).chain(time));
        }
        table.sort_descending("held_ns");
        table
    }
}

impl Analyzer for RunDelay {
    fn marks_slow(&self) -> bool {
        self.slow.is_some()
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut needs = Needs::events(self.model.watch.requests()).with_under_way();
        needs.requests.extend(self.slow.as_ref().map(|_| MigrateFields::request().optional()));
        for event in &self.context {
            needs.push_typed(event).scope = Scope::Machine;
        }
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.model.bind(slots, cx)?;
        #[cfg(feature = "bpf")]
        self.summed.earlier.bind(cx);
        let Some(slow) = &mut self.slow else { return Ok(()) };
        slow.schema = Table::new("slow_wait")
            .hidden_in_text()
            .with_columns(["time_ns", "cpu"].map(Column::detail))
            .with_columns(thread_columns(cx))
            .with_columns(["cause", "wait_ns", "holders", "finished"].map(Column::detail));
        self.detail.bind(slots);
        let request = self.model.watch.requests().len();
        for slot in slots.iter().filter(|slot| slot.request > request) {
            cx.set_label(slot, self.context[slot.request - request - 1].label(slot));
        }
        match slots.iter().find(|slot| slot.request == request) {
            Some(slot) => slow.migrate = Some((slot.number, MigrateFields::new(slot.require_format()?)?)),
            None => cx.notice(Notice::new("event_missing", "without sched:sched_migrate_task, a whole wait is put down to the CPU that the task got in the end")),
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.model.event(slot, event, cx);
        if let Some(slow) = &mut self.slow {
            let is_heartbeat = self.model.owns(slot) && slot.format.is_none();
            let tids = self
                .model
                .intervals()
                .iter()
                .map(|interval| self.model.thread(interval.task).kernel_tid);
            for key in [None].into_iter().chain(tids.map(Some)).filter(|_| !is_heartbeat) {
                self.detail.observe(slot, event, key.map(u64::from), cx);
            }
            if let Some(switched) = self.model.switched(slot) {
                let left = switched.left.map(|run| (run, self.model.thread(run.task)));
                let came = switched.came.map(|wait| self.model.thread(wait.task));
                slow.history.switch(event.cpu, event.time_ns, left, came);
            } else if let Some((_, fields)) =
                slow.migrate.filter(|&(number, _)| number == slot.number)
                && let Some(((from, _), moved)) =
                    fields.route(event).zip(self.model.find(fields.task.tid(event)))
            {
                slow.history.migrated(moved.id, event.time_ns, from);
            }
        }
        self.count(Some((slot, event)), cx);
    }

    #[cfg(feature = "bpf")]
    fn snapshot(&mut self, snapshot: &perfscope_core::Snapshot<'_>, cx: &mut Context<'_>) {
        self.take_reading(snapshot, cx);
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        #[cfg(feature = "bpf")]
        if self.summed.earlier.is_active {
            return self.take_found(record, cx);
        }
        self.model.side_band(time_ns, record, cx);
        self.count(None, cx);
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        #[cfg(feature = "bpf")]
        self.summed.earlier.lost();
        self.model.lost(loss, cx);
        self.slow.iter_mut().for_each(|slow| slow.history.lost());
        self.detail.lost(cx);
        self.count(None, cx);
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        self.detail.print_due(cx.span().end, cx);
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.detail.print_due(u64::MAX, cx);
        self.is_ending = true;
        self.tick(cx)
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let began = self.began.values().filter_map(|began| began.stack);
        let summed = self.stacks.iter().flat_map(StackTotals::stacks);
        Some(began.chain(self.detail.stacks()).chain(summed).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let coverage = self.model.flush(cx);
        #[cfg(feature = "bpf")]
        let coverage = self.summed.missed.move_to(coverage);
        self.count(None, cx);
        #[cfg(feature = "bpf")]
        self.count_earlier(cx);
        let mut table = Table::new("rundelay")
            .with_columns(self.threads.iter().flat_map(|_| thread_columns(cx)))
            .latency_columns()
            .column(Column::counter("spent_ns"))
            .with_columns(self.slow.as_ref().map(|_| Column::counter("slow")));
        let rows = match &mut self.threads {
            Some(threads) => threads.take(|delays| delays.spent_ns),
            None => vec![(Thread::default(), std::mem::take(&mut self.together))],
        };
        #[cfg(feature = "bpf")]
        let rows: Vec<_> = rows.into_iter().chain(self.summed.take_threads()).collect();
        for (thread, delays) in &rows {
            let who = self.threads.iter().flat_map(|_| thread_cells(thread, cx));
            let slow = self.slow.as_ref().map(|_| delays.slow.into());
            table.push_latency(
                who.chain([Cell::Nanos(delays.spent_ns)]).chain(slow),
                &delays.lengths,
            );
        }
        let mut causes =
            Table::new("rundelay_cause").column(Column::key("cause")).latency_columns();
        for (cause, lengths) in CAUSES.into_iter().zip(&mut self.causes) {
            if !lengths.is_empty() {
                causes.push_latency(row![cause], lengths);
            }
            lengths.clear();
        }
        let holders =
            self.slow.as_mut().map(|slow| slow.take_holders(cx)).filter(|all| !all.is_empty());
        let by_stack = Table::new("wait_stack").title("Waits by the stack that began them");
        let (by_stack, profile) = self
            .stacks
            .as_mut()
            .map(|stacks| stacks.take(by_stack, false, "Run delay", cx))
            .unzip();
        let quiet = self.only_slow && rows.iter().all(|(_, delays)| delays.slow == 0);
        let tables = [table, causes].into_iter().chain(holders).chain(by_stack);
        let mut report = coverage.report(tables.filter(|_| !quiet));
        report.items.extend(profile.map(Into::into));
        self.tracks.move_to(&mut report);
        report
    }
}
