//! The one model of task state that every scheduler analyzer stands on.
//!
//! ```text
//!              switch-in             switch-out
//!   Runnable ------------> Running ------------> blocked (S, D, T, ...) or dead
//!      ^  ^    preempted      |                      |
//!      |  +-------------------+        wakeup        |
//!      +---------------------------------------------+
//! ```
//!
//! Hand it each event, loss and end of a report, and after each call read [`Model::intervals`].
//! An interval tells two things. Its [length](Interval::length_ns) exists only if both ends were seen,
//! and belongs in a distribution. Its [fresh](Interval::fresh_ns) part is the time not reported before:
//! those parts never overlap, and add up to all the time in which the task's state was known.

mod coverage;
mod earlier;
mod events;
mod followed;
pub(crate) mod holders;
pub(crate) mod leaving;
mod left_out;
mod machine;
mod migration;
mod state;
mod tasks;
mod waker;

use perfscope_core::{CpuSet, Event, Loss, Result, Scope, SideBand, Slot, UnderWay};

pub(crate) use self::coverage::{Coverage, Gaps};
use self::events::{Bound, Meaning, Wake};
pub(crate) use self::events::{TaskFields, Watch};
use self::machine::Machine;
pub(crate) use self::migration::MigrateFields;
pub(crate) use self::state::State;
pub(crate) use self::tasks::{PerTask, TaskId, Thread, matches_any};
pub(crate) use self::waker::Waker;
use crate::Context;

/// Events that claim a higher CPU are damaged: the kernel's own limit is 8,192.
pub(crate) const MAX_CPUS: u32 = 1 << 14;

/// Why a task became runnable.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Cause {
    Wakeup,
    /// It was preempted, or it yielded.
    Preemption,
    /// It was just created.
    Birth,
    /// The state, whichever it is, began before events could show it.
    Earlier,
    /// Not seen, or the interval is of another state.
    Unknown,
}

/// A stretch of time that one task spent in one state.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Interval {
    /// See [`Model::thread`].
    pub(crate) task: TaskId,
    /// [`State::Unknown`], with no time, if only `next` is known.
    pub(crate) state: State,
    /// The state from `end_ns` on: `state` at the end of a report, and `Unknown` at a gap.
    pub(crate) next: State,
    pub(crate) start_ns: u64,
    pub(crate) end_ns: u64,
    /// How much of its end no earlier interval has told of.
    pub(crate) fresh_ns: u64,
    /// Whether both ends were seen.
    pub(crate) whole: bool,
    /// Where the task ran; for a wait for a CPU, the one it got; for a sleep, the one it left.
    pub(crate) cpu: u32,
    pub(crate) cause: Cause,
    /// For a sleep that ended, and for the wait for a CPU after it.
    pub(crate) waker: Option<Waker>,
    /// Whether the task, its name and the CPU are the target's.
    pub(crate) wanted: bool,
}

impl Interval {
    /// The length, if both ends were seen.
    #[inline]
    pub(crate) fn length_ns(&self) -> Option<u64> {
        self.whole.then(|| self.end_ns - self.start_ns)
    }
}

/// Follows every task of the machine, but the idle ones, through its states.
#[derive(Debug, Default)]
pub(crate) struct Model {
    /// It must not change after [`Model::bind`].
    pub(crate) watch: Watch,
    bound: Option<Bound>,
    machine: Machine,
}

/// The two sides of a context switch. `None` is the idle task.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Switched<'a> {
    /// The run that ended.
    pub(crate) left: Option<&'a Interval>,
    /// What the incoming task was doing until now.
    pub(crate) came: Option<&'a Interval>,
}

impl Model {
    pub(crate) fn new(watch: Watch) -> Self {
        Self { watch, ..Self::default() }
    }

    /// Narrows [`Interval::wanted`] to the tasks whose name matches one of the globs.
    pub(crate) fn only_names(&mut self, globs: Vec<String>) {
        self.machine.tasks.name_globs = globs;
    }

    /// Resolves fields. `slots` begins with the answers to [`Watch::requests`].
    pub(crate) fn bind(&mut self, slots: &[Slot], cx: &Context<'_>) -> Result<()> {
        self.bound = Some(Bound::new(&self.watch, slots)?);
        let switch = slots.iter().find(|slot| self.is_switch(slot));
        let switch = switch.and_then(|slot| cx.catalog().events.get(slot.index));
        let origin = cx.origin();
        let read_by_us = origin.live || origin.reader_pid.is_some();
        let of_machine = read_by_us && origin.target_tids.is_none() && origin.target_cpus.is_none();
        self.machine.all_switches = switch.is_some_and(|event| {
            (event.scope == Scope::Machine || of_machine)
                && event.filter.is_none()
                && event.cpus.is_none()
        });
        self.machine.from_start = self.machine.all_switches && read_by_us;
        self.machine.may_lack_cpus =
            !origin.live && (!self.machine.from_start || origin.target_cpus.is_some());
        let recorded = switch.and_then(|event| {
            event
                .cpus
                .as_ref()
                .or(origin.target_cpus.as_ref().filter(|_| event.scope == Scope::Target))
        });
        // perf has an id for each CPU that it opens an event on.
        let has_few_ids = switch.is_some_and(|event| {
            (1..origin.online_cpus.len()).contains(&event.ids.len())
                && !read_by_us
                && origin.target_tids.is_none()
        });
        let lacks_some = |cpus: &&CpuSet| {
            origin.online_cpus.is_empty()
                || origin.online_cpus.iter().any(|cpu| !cpus.contains(cpu))
        };
        self.machine.recorded_cpus = recorded.filter(lacks_some).cloned();
        self.machine.lacks_cpus = self.machine.recorded_cpus.is_some() || has_few_ids;
        self.machine.counts_wakeups =
            self.bound.as_ref().is_some_and(|bound| bound.has_wakeup || bound.has_waking);
        Ok(())
    }

    /// Takes an event of any slot.
    #[inline(always)]
    pub(crate) fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &Context<'_>) {
        let (machine, target) = (&mut self.machine, cx.target());
        machine.begin(cx.span().start);
        let Some(bound) = &mut self.bound else { return };
        let Some(meaning) = bound.meanings.get(slot.number) else { return };
        if machine.has_stand_ins {
            machine.retire_stand_in(event.tid, event.cpu, event.time_ns, target);
        }
        match meaning {
            Meaning::Switch => {
                let switch = &mut bound.switch;
                let left_as = switch.states.decode(switch.prev_state.read(event).into());
                machine.switch(event, [&switch.prev, &switch.next], left_as, target);
            }
            _ if event.time_ns < machine.gaps.until_ns => {}
            Meaning::Waking(wake) => machine.wake(event, wake, true, !bound.has_wakeup, target),
            Meaning::Wakeup(wake) => machine.wake(event, wake, false, true, target),
            Meaning::Born(wake) => machine.born(event, wake, target),
            Meaning::Migration(fields) => {
                if let Some(route) = fields.route(event) {
                    machine.migrate(event, fields.task.tid(event), route, target);
                }
            }
            Meaning::Heartbeat => machine.heartbeat(event, &cx.task_name(event.tid), target),
        }
    }

    /// Takes a side-band record. If that makes a thread known as blocked, it gives both.
    pub(crate) fn side_band<'a>(
        &mut self,
        time_ns: u64,
        record: &SideBand<'a>,
        cx: &Context<'_>,
    ) -> Option<(Thread, UnderWay<'a>)> {
        self.machine.begin(cx.span().start);
        match *record {
            SideBand::UnderWay(found) => {
                return Some((self.machine.found(time_ns, &found, cx)?, found));
            }
            SideBand::Name { tid, name, exec: true, .. }
                if cx.origin().awaited_exec == Some(tid) && !cx.origin().in_pid_namespace =>
            {
                self.machine.launched(tid, name, time_ns, cx.target());
            }
            // The last switch of a thread may not carry its number.
            SideBand::Exit { tid, .. } if self.machine.has_stand_ins => {
                self.machine.retire_stand_in(tid, Event::UNKNOWN, time_ns, cx.target());
            }
            _ => {}
        }
        None
    }

    /// Ends every open interval where the gap begins. Nothing is learned again until it is over:
    /// an interval that begins on one CPU may end on the one that is losing events.
    pub(crate) fn lost(&mut self, loss: &Loss, cx: &Context<'_>) {
        self.machine.begin(cx.span().start);
        self.machine.lost(loss, cx.target());
    }

    /// Ends a report: tells of the intervals that are still open, and of what was missed.
    pub(crate) fn flush(&mut self, cx: &Context<'_>) -> Coverage {
        self.machine.begin(cx.span().start);
        self.machine.flush(cx.span(), cx.target())
    }

    /// What the last call ended, in order.
    #[inline]
    pub(crate) fn intervals(&self) -> &[Interval] {
        &self.machine.intervals
    }

    /// The last event as a context switch, if it was one and fell in no gap.
    #[inline]
    pub(crate) fn switched(&self, slot: &Slot) -> Option<Switched<'_>> {
        let intervals = self.intervals();
        let ran = |run: &&Interval| {
            matches!(run.state, State::Running | State::Unknown)
                && run.next != State::Running
                && run.cause != Cause::Earlier
        };
        (self.is_switch(slot) && !intervals.is_empty()).then(|| Switched {
            left: intervals.iter().find(ran),
            came: intervals.last().filter(|wait| wait.next == State::Running),
        })
    }

    /// Whether a slot is the model's `sched_switch`.
    #[inline]
    pub(crate) fn is_switch(&self, slot: &Slot) -> bool {
        matches!(self.meaning(slot), Some(Meaning::Switch))
    }

    /// The task that an event wakes, if it is the event that tells best who the waker is.
    #[inline]
    pub(crate) fn woken(&self, slot: &Slot, event: &Event<'_>) -> Option<&Thread> {
        self.find(self.best_wake(slot)?.woken.tid(event))
    }

    /// The number in tracepoint fields of the task that fired such an event.
    pub(crate) fn waker_tid(&self, slot: &Slot, event: &Event<'_>) -> Option<u32> {
        Some(self.best_wake(slot)?.current_tid(event))
    }

    #[inline]
    fn best_wake(&self, slot: &Slot) -> Option<&Wake> {
        match self.meaning(slot)? {
            Meaning::Waking(wake) | Meaning::Born(wake) => Some(wake),
            Meaning::Wakeup(wake) if !self.bound.as_ref()?.has_waking => Some(wake),
            _ => None,
        }
    }

    /// Whether a time that has just been reached lies in a gap.
    #[inline]
    pub(crate) fn is_blind(&self, time_ns: u64) -> bool {
        time_ns < self.machine.gaps.until_ns
    }

    /// The task that an analyzer's own event names, unless it is an idle one.
    #[inline]
    pub(crate) fn sight(
        &mut self,
        fields: &TaskFields,
        event: &Event<'_>,
        cx: &Context<'_>,
    ) -> Option<Thread> {
        let tid = Some(fields.tid(event)).filter(|&tid| tid != 0)?;
        self.machine.begin(cx.span().start);
        let place = self.machine.tasks.sight_in(tid, fields, event, cx.target());
        Some(self.machine.tasks.all[place].thread)
    }

    /// Whether a slot is one of the model's.
    #[inline]
    pub(crate) fn owns(&self, slot: &Slot) -> bool {
        self.meaning(slot).is_some()
    }

    #[inline]
    fn meaning(&self, slot: &Slot) -> Option<&Meaning> {
        self.bound.as_ref()?.meanings.get(slot.number)
    }

    /// The task of one of the current [`Model::intervals`].
    #[inline]
    pub(crate) fn thread(&self, task: TaskId) -> &Thread {
        &self.machine.tasks.all[task.place()].thread
    }

    /// A live task, by its number in tracepoint fields.
    #[inline]
    pub(crate) fn find(&self, kernel_tid: u32) -> Option<&Thread> {
        self.machine.tasks.find(kernel_tid).map(|place| &self.machine.tasks.all[place].thread)
    }

    /// Whether a live task is the target's and its name matches.
    #[inline]
    pub(crate) fn is_wanted(&self, thread: &Thread) -> bool {
        self.machine.tasks.all[thread.id.place()].is_wanted()
    }

    /// How many of the threads that the target began with have shown no state at all.
    pub(crate) fn unseen_threads(&self, cx: &Context<'_>) -> usize {
        let at_start = cx.origin().target_tids.iter().flatten();
        let seen = &self.machine.tasks.seen_members;
        at_start.filter(|&&tid| cx.target().has_thread(tid) && !seen.contains(&tid)).count()
    }
}
