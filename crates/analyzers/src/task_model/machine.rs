//! The transitions between states, and what is done when events are missing.

use std::collections::BTreeMap;
use std::ops::Range;

use perfscope_core::{CpuSet, Event, Loss, TargetTasks};

use super::events::Wake;
use super::followed::Followed;
use super::left_out::SILENCE_NS;
use super::tasks::Tasks;
use super::{Cause, Coverage, Gaps, Interval, MAX_CPUS, State, TaskFields, TaskId, Waker};

/// `sched_waking` can fire while the task is still on its way off the CPU. One that is older than
/// this when the task leaves was for a sleep that never began.
const EARLY_WAKING_NS: u64 = 5_000_000;
/// `sched_wakeup` cannot, but the clocks of two CPUs may differ a little.
const EARLY_WAKEUP_NS: u64 = 20_000;

/// What a CPU is doing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Occupant {
    #[default]
    Unknown,
    Idle,
    Task(TaskId),
}

#[derive(Debug, Default)]
pub(super) struct Machine {
    pub(super) tasks: Tasks,
    pub(super) intervals: Vec<Interval>,
    /// Nothing is learned from an event in a gap, as what follows it may be lost.
    pub(super) gaps: Gaps,
    /// Whether the source watched every switch of the machine, and not only those of some tasks.
    pub(super) all_switches: bool,
    /// Whether it did so on every CPU from the start, so that the first task seen on one has been
    /// there since. ftrace's buffers, for one, do not all reach back equally far.
    pub(super) from_start: bool,
    pub(super) counts_wakeups: bool,
    /// Whether the source may have left some CPUs out. Few recordings say.
    pub(super) may_lack_cpus: bool,
    /// When a task was first woken onto each CPU that had shown no switch.
    pub(super) silent_since_ns: BTreeMap<u32, u64>,
    /// Whether it is known to have, and the CPUs that it has, if it names them.
    pub(super) lacks_cpus: bool,
    pub(super) recorded_cpus: Option<CpuSet>,
    /// If so, when each CPU last had nothing to run.
    pub(super) went_idle_ns: BTreeMap<u32, u64>,
    /// The tasks that were found runnable on a CPU whose occupant is not known yet.
    pub(super) maybe_running: Vec<TaskId>,
    pub(super) has_stand_ins: bool,
    pub(super) cpus: Vec<Occupant>,
    coverage: Coverage,
    /// No time before this may be reported any more.
    pub(super) reported_ns: u64,
    /// When a switch last showed that the one before it on its CPU is missing.
    broken_ns: u64,
}

impl Machine {
    #[inline(always)]
    pub(super) fn begin(&mut self, span_start_ns: u64) {
        self.intervals.clear();
        self.tasks.tidy();
        self.reported_ns = self.reported_ns.max(span_start_ns);
    }

    pub(super) fn lost(&mut self, loss: &Loss, target: &TargetTasks) {
        let start_ns = self.gaps.add(loss, self.reported_ns);
        self.cpus.fill(Occupant::Unknown);
        self.silent_since_ns.clear();
        self.maybe_running.clear();
        for place in 0..self.tasks.all.len() {
            self.doubt(place, start_ns);
            if !self.vouch_for(place, start_ns) {
                self.contradict(place, start_ns);
            }
            if self.tasks.all[place].state < State::Dead {
                let wanted = self.follow(place, target).change(State::Unknown, start_ns, false);
                self.coverage.voided += u64::from(wanted);
            }
            (self.tasks.all[place].waker, self.tasks.all[place].cause) = (None, Cause::Unknown);
        }
    }

    pub(super) fn flush(&mut self, span: Range<u64>, target: &TargetTasks) -> Coverage {
        for place in 0..self.tasks.all.len() {
            self.doubt(place, span.end);
            let is_sure = self.vouch_for(place, span.end);
            let task = &self.tasks.all[place];
            if is_sure && task.state < State::Dead && task.reported_ns < span.end {
                let state = task.state;
                self.follow(place, target).tell(state, span.end, false);
            }
        }
        self.reported_ns = self.reported_ns.max(span.end);
        let Coverage { span_ns, blind_ns, .. } = self.gaps.take(&span);
        let evicted = std::mem::take(&mut self.tasks.evicted);
        let silent = self.silent_since_ns.iter().filter(|&(&cpu, &since_ns)| {
            self.is_left_out(cpu) && span.end.saturating_sub(since_ns) >= SILENCE_NS
        });
        Coverage {
            silent_cpus: silent.map(|(&cpu, _)| cpu).collect(),
            span_ns,
            blind_ns,
            evicted,
            all_switches: self.all_switches,
            lacks_cpus: self.lacks_cpus,
            ..std::mem::take(&mut self.coverage)
        }
    }

    /// A recording of some tasks shows others being woken, but not running and sleeping again.
    #[inline(always)]
    fn doubt(&mut self, place: usize, time_ns: u64) {
        let task = &self.tasks.all[place];
        if !task.followed && !self.all_switches && self.broken_ns > task.since_ns {
            self.contradict(place, time_ns);
        }
    }

    /// Borrows a task together with what its changes are told to.
    #[inline(always)]
    pub(super) fn follow<'a>(&'a mut self, place: usize, target: &'a TargetTasks) -> Followed<'a> {
        let (task, intervals) = (&mut self.tasks.all[place], &mut self.intervals);
        Followed { task, intervals, reported_ns: self.reported_ns, target }
    }

    /// Drops a state that an event has shown to be over, nobody knows since when.
    #[cold]
    pub(super) fn contradict(&mut self, place: usize, time_ns: u64) {
        let task = &mut self.tasks.all[place];
        if task.state < State::Dead {
            if task.is_wanted() {
                self.coverage.missed_switches += 1;
                self.coverage.unexplained_ns += time_ns.saturating_sub(task.reported_ns);
            }
            (task.state, task.waker, task.cause) = (State::Unknown, None, Cause::Unknown);
        }
    }

    /// Some kernels give no events for certain tasks, so the switch away from one is missing though
    /// nothing was lost. It is put at the earliest time that it can have had, and the report says so.
    #[cold]
    fn infer_switch(&mut self, from: usize, to: usize, event: &Event<'_>, target: &TargetTasks) {
        let [silent, next] = [from, to].map(|place| &self.tasks.all[place]);
        let time_ns = silent.reported_ns.max(next.reported_ns);
        if silent.is_wanted() || next.is_wanted() {
            self.coverage.inferred_switches += 1;
            self.coverage.inferred_ns +=
                event.time_ns.saturating_sub(silent.since_ns.max(next.since_ns));
        }
        (self.tasks.all[from].state, self.tasks.all[from].waker) = (State::Unknown, None);
        self.tasks.all[to].cpu = event.cpu;
        self.follow(to, target).change(State::Running, time_ns, true);
        self.tasks.all[to].waker = None;
    }

    /// Replaces a CPU's occupant, given the place of the task that turns out to have been there.
    #[inline(always)]
    fn occupy(
        &mut self,
        event: &Event<'_>,
        was: Option<usize>,
        now: Occupant,
        target: &TargetTasks,
    ) {
        let cpu = event.cpu as usize;
        if cpu >= self.cpus.len() {
            self.cpus.resize(cpu + 1, Occupant::Unknown);
        }
        let before = std::mem::replace(&mut self.cpus[cpu], now);
        match (before, was) {
            (Occupant::Task(believed), _) if Some(believed.place()) != was => {
                self.broken_ns = event.time_ns;
                let task = &self.tasks.all[believed.place()];
                if (task.thread.id, task.state, task.cpu) == (believed, State::Running, event.cpu) {
                    match was.filter(|&place| {
                        self.from_start && self.tasks.all[place].state == State::Runnable
                    }) {
                        Some(place) => self.infer_switch(believed.place(), place, event, target),
                        None => self.contradict(believed.place(), event.time_ns),
                    }
                }
            }
            (Occupant::Idle, Some(_)) => self.broken_ns = event.time_ns,
            // If it seems runnable, it was woken while it ran unseen.
            (Occupant::Unknown, Some(place))
                if matches!(self.tasks.all[place].state, State::Unknown | State::Runnable) =>
            {
                let since_ns = self.reported_ns.max(self.gaps.until_ns).min(event.time_ns);
                let task = &mut self.tasks.all[place];
                task.state = if self.from_start { State::Running } else { State::Unknown };
                (task.start_seen, task.cpu, task.cause) = (false, event.cpu, Cause::Unknown);
                (task.since_ns, task.reported_ns) = (since_ns, since_ns);
            }
            _ => {}
        }
        if matches!(before, Occupant::Unknown) {
            self.adopt_waiting(event.cpu, target);
        }
    }

    #[inline(always)]
    fn sight(
        &mut self,
        fields: &TaskFields,
        event: &Event<'_>,
        target: &TargetTasks,
    ) -> Option<usize> {
        match fields.tid(event) {
            0 => None,
            tid => Some(self.tasks.sight_in(tid, fields, event, target)),
        }
    }

    #[inline(never)]
    pub(super) fn switch(
        &mut self,
        event: &Event<'_>,
        fields: [&TaskFields; 2],
        left_as: State,
        target: &TargetTasks,
    ) {
        if event.cpu >= MAX_CPUS {
            return;
        }
        // Each CPU has an idle task, and all are pid 0. They are always runnable and never wait.
        let (prev, next) =
            (self.sight(fields[0], event, target), self.sight(fields[1], event, target));
        let next = next.filter(|_| next != prev);
        self.coverage.idle_slept |= prev.is_none() && left_as == State::Sleeping;
        if event.time_ns >= self.gaps.until_ns {
            let id = next.map(|place| self.tasks.all[place].thread.id);
            self.occupy(event, prev, id.map_or(Occupant::Idle, Occupant::Task), target);
            if let Some(place) = prev {
                self.switch_out(place, event, left_as, target);
            }
            if let Some(place) = next {
                self.switch_in(place, event, target);
            }
            if self.lacks_cpus {
                self.note_departure(event, prev, next);
            }
        }
        if let Some(place) = prev.filter(|_| left_as == State::Dead) {
            let task = &self.tasks.all[place];
            self.coverage.exited += u64::from(task.is_wanted());
            self.tasks.bury(place);
        }
    }

    #[inline(always)]
    fn switch_out(&mut self, place: usize, event: &Event<'_>, next: State, target: &TargetTasks) {
        let task = &self.tasks.all[place];
        if (task.state, task.cpu) != (State::Running, event.cpu) {
            self.contradict(place, event.time_ns);
        }
        let mut it = self.follow(place, target);
        (it.task.cpu, it.task.followed, it.task.sent_to) = (event.cpu, true, None);
        // Storing what is there already would stall whoever copies the thread next.
        if it.task.thread.pid != Some(event.pid)
            && it.task.thread.tid == Some(event.tid)
            && event.pid != Event::UNKNOWN
        {
            it.task.thread.pid = Some(event.pid);
        }
        let early = it.task.waker.take().filter(|waker| {
            let window_ns = if waker.is_exact() { EARLY_WAKING_NS } else { EARLY_WAKEUP_NS };
            next.is_blocked() && event.time_ns.saturating_sub(waker.time_ns) <= window_ns
        });
        it.change(next, event.time_ns, true);
        if early.is_some() {
            it.task.waker = early;
        }
        if next == State::Runnable {
            it.task.cause = Cause::Preemption;
        }
    }

    #[inline(always)]
    fn switch_in(&mut self, place: usize, event: &Event<'_>, target: &TargetTasks) {
        let task = &self.tasks.all[place];
        if task.state != State::Runnable
            || !task.followed
            || task.sent_to.is_some()
            || self.lacks_cpus
        {
            self.explain_arrival(place, event, target);
        }
        let mut it = self.follow(place, target);
        if !it.task.state.is_blocked() {
            it.task.cpu = event.cpu;
        }
        it.change(State::Running, event.time_ns, true);
        (it.task.cpu, it.task.waker) = (event.cpu, None);
    }

    /// A task gets a CPU, and is not known to have been waiting for one.
    #[inline(never)]
    fn explain_arrival(&mut self, place: usize, event: &Event<'_>, target: &TargetTasks) {
        self.doubt(place, event.time_ns);
        self.adopt(place, State::Runnable, target);
        if self.is_away(place) {
            self.stray(place, event.time_ns);
        } else if self.lacks_cpus && self.may_have_strayed(place) {
            self.contradict(place, event.time_ns);
        }
        self.tasks.all[place].sent_to = None;
        let task = &self.tasks.all[place];
        match (task.state, task.waker) {
            (State::Running, _) => self.contradict(place, event.time_ns),
            // Nothing else woke it, so the wakeup that came before it slept, or half of one, did.
            (state, Some(waker)) if state.is_blocked() => {
                self.follow(place, target).change(State::Runnable, waker.time_ns, true);
                self.tasks.all[place].cause = Cause::Wakeup;
            }
            (state, None) if state.is_blocked() && self.counts_wakeups => {
                self.coverage.missed_wakeups += u64::from(task.is_wanted());
            }
            _ => {}
        }
    }

    /// `exact` is for `sched_waking`; `queued` says that no later event will tell of this wakeup.
    #[inline(never)]
    pub(super) fn wake(
        &mut self,
        event: &Event<'_>,
        wake: &Wake,
        exact: bool,
        queued: bool,
        target: &TargetTasks,
    ) {
        let tid = wake.woken.tid(event);
        if tid == 0 || wake.failed(event) {
            return;
        }
        let place = self.tasks.sight_in(tid, &wake.woken, event, target);
        // `sched_waking` names only the CPU that the task last ran on.
        let cpu = if self.may_lack_cpus { wake.target_cpu(event) } else { None };
        let state = self.tasks.all[place].state;
        if self.lacks_cpus && state != State::Running {
            let ran_elsewhere = exact && cpu.is_some_and(|cpu| self.is_left_out(cpu));
            if ran_elsewhere || self.is_away(place) || queued && state == State::Runnable {
                self.stray(place, event.time_ns);
            }
        }
        let waker = Waker::of(event, wake, exact);
        let mut it = self.follow(place, target);
        let task = &mut *it.task;
        let begun = task.waker.filter(|earlier| earlier.is_exact() && !exact);
        match task.state {
            // It was preempted on its way to sleep, or this is the second copy of the event that a
            // recording of both tasks holds. The wait goes on.
            State::Runnable => {}
            // A task that is woken before it leaves the CPU does not sleep, as a rule.
            State::Running if begun.is_some() || waker.kernel_tid() == tid => task.waker = None,
            State::Running => task.waker = Some(waker),
            // It may be running, unseen.
            State::Unknown if waker.kernel_tid() == tid => {}
            _ => {
                task.waker = begun.or(Some(waker));
                if queued {
                    it.change(State::Runnable, event.time_ns, true);
                    it.task.cause = Cause::Wakeup;
                }
            }
        }
        if let Some(cpu) = cpu.filter(|_| !exact || queued && self.lacks_cpus) {
            self.send(place, cpu, event.time_ns);
        }
    }

    pub(super) fn born(&mut self, event: &Event<'_>, wake: &Wake, target: &TargetTasks) {
        let tid = wake.woken.tid(event);
        match self.tasks.find(tid) {
            _ if tid == 0 => return,
            Some(place) if self.tasks.all[place].cause == Cause::Birth => return,
            // The last owner of the number died unseen.
            Some(place) => {
                self.contradict(place, event.time_ns);
                self.tasks.bury(place);
            }
            None => {}
        }
        let place = self.tasks.sight_in(tid, &wake.woken, event, target);
        let task = &mut self.tasks.all[place];
        task.followed = true;
        if task.thread.tid.is_none() {
            task.member = target.has_thread(event.tid);
        }
        (task.cpu, task.waker) = (event.cpu, Some(Waker::of(event, wake, true)));
        self.follow(place, target).change(State::Runnable, event.time_ns, true);
        self.tasks.all[place].cause = Cause::Birth;
        if let Some(cpu) = wake.target_cpu(event).filter(|_| self.may_lack_cpus) {
            self.send(place, cpu, event.time_ns);
        }
    }

    /// A launched command joins the target in the middle of a run, which counts from here.
    pub(super) fn launched(&mut self, tid: u32, name: &[u8], time_ns: u64, target: &TargetTasks) {
        let is_joining = |&place: &usize| {
            let task = &self.tasks.all[place];
            !task.member && task.state == State::Running
        };
        let Some(place) = self.tasks.find(tid).filter(is_joining) else { return };
        self.follow(place, target).change(State::Running, time_ns, true);
        self.tasks.sight(tid, name, target);
        self.follow(place, target).tell(State::Running, time_ns, false);
    }

    /// Learns who is on a CPU that has not switched yet, or whose last switch is missing.
    pub(super) fn heartbeat(&mut self, event: &Event<'_>, name: &[u8], target: &TargetTasks) {
        // In a pid namespace a sample does not give the number that tracepoints use.
        let numbered = event.tid != Event::UNKNOWN && target.local_tid(0) == 0;
        if !(numbered && self.from_start && event.cpu < MAX_CPUS) {
            return;
        }
        if event.tid == 0 {
            return self.occupy(event, None, Occupant::Idle, target);
        }
        let place =
            self.tasks.find(event.tid).unwrap_or_else(|| self.tasks.sight(event.tid, name, target));
        let thread = &mut self.tasks.all[place].thread;
        thread.pid = Some(event.pid);
        let id = thread.id;
        self.occupy(event, Some(place), Occupant::Task(id), target);
        let task = &self.tasks.all[place];
        if (task.state, task.cpu) != (State::Running, event.cpu) {
            self.contradict(place, event.time_ns);
            self.tasks.all[place].cpu = event.cpu;
            self.follow(place, target).change(State::Running, event.time_ns, false);
        }
    }
}
