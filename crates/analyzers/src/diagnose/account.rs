//! Follows every task through its states, and books each nanosecond to a cause.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::budget::{Budget, Budgets, Part};
use super::cause::{Activity, Cause, CauseId, Causes};
use super::pauses::{Claims, Pauses};
use super::quota::Quotas;
use super::shape::RecentSamples;
use super::signs::Signs;
use super::switch_records::interval;
use super::trail::{Piece, Trail};
use super::waits::Waiting;
use crate::lock_model::Futexes;
use crate::report::Timeline;
use crate::task_model::holders::{CpuHistory, Holder};
use crate::task_model::{Interval, State, Thread};
use crate::{Context, StackId};

/// The pieces that all trails share, at 32 bytes each.
const MAX_PIECES: usize = 2 << 20;
/// Past this many tasks, the half that changed state longest ago is forgotten.
const MAX_TASKS: usize = if cfg!(test) { 128 } else { 1 << 17 };
/// A task's last wakeup can arrive after its death, so the latest dead are kept.
const DEAD_KEPT: usize = 64;
/// `PID_MAX_LIMIT`. Tasks outside our pid namespace are drawn above it.
const FOREIGN_TIDS: u32 = 1 << 22;

#[derive(Debug)]
pub(super) struct Task {
    pub(super) thread: Thread,
    pub(super) wanted: bool,
    pub(super) state: State,
    /// Since when it is known to have been in that state.
    pub(super) entered_ns: u64,
    /// Whether [`Pauses`] counts it as having work.
    active: bool,
    /// The time before which its trail is empty.
    pub(super) first_ns: u64,
    /// Its time is booked up to here.
    pub(super) cursor_ns: u64,
    pub(super) parent: Option<u32>,
    /// When it began to exit, which is told apart from the scheduler's events and so survives their loss.
    pub(super) exit_ns: Option<u64>,
    /// Since when it has shown no state although every switch was seen.
    pub(super) unseen_since_ns: Option<u64>,
    pub(super) trail: Trail,
    pub(super) budget: Budget,
    pub(super) claims: Claims,
    /// [`Pauses::until`] the cursor.
    pub(super) paused_ns: u64,
    /// Its latest sample, which stands for its time on a CPU until the next.
    sampled: Option<CauseId>,
    /// Where the kernel is hidden: the time in user code that its samples still vouch for.
    vouched_ns: u64,
    /// Where the kernel is hidden: its latest sampled page fault, and until when those lasted.
    faulting: Option<(Option<StackId>, u64)>,
    last_fault_ns: u64,
    pub(super) recent: RecentSamples,
    pub(super) waiting: Waiting,
}

#[derive(Debug, Default)]
pub(super) struct Account {
    /// By kernel tid.
    places: FxHashMap<u32, usize>,
    pub(super) tasks: Vec<Task>,
    free: Vec<usize>,
    dead: VecDeque<u32>,
    pub(super) causes: Causes,
    pub(super) budgets: Budgets,
    pub(super) pauses: Pauses,
    pub(super) quotas: Quotas,
    pub(super) futexes: Futexes,
    pub(super) signs: Signs,
    pub(super) history: CpuHistory,
    pub(super) timeline: Option<Timeline>,
    /// The period of the samples, if they are of user code only.
    pub(super) user_period_ns: Option<u64>,
    pub(super) sees_wakers: bool,
    /// Whether a task with no switch can be taken to have slept.
    pub(super) sees_all_switches: bool,
    pub(super) started_ns: u64,
    /// The start of the run, or the end of the latest gap.
    pub(super) sighted_ns: u64,
    /// The thread whose trail is the critical path, by the reader's number for it.
    pub(super) root_tid: Option<u32>,
    /// Its trail, once it has ended.
    pub(super) root_trail: Option<Trail>,
    /// When one of the target's threads last had work.
    pub(super) last_busy_ns: u64,
    /// Since the last report: how often the target's threads left a CPU, and the tasks dropped for lack of room.
    pub(super) switches: u64,
    pub(super) forgotten: usize,
    pub(super) holders: Vec<(Holder, u64)>,
    pub(super) followed: Vec<Piece>,
}

impl Account {
    #[inline]
    pub(super) fn find(&self, kernel_tid: u32) -> Option<usize> {
        self.places.get(&kernel_tid).copied()
    }

    /// The place of a live task. One that is new to us was there at `first_ns`.
    pub(super) fn place_of(&mut self, thread: &Thread, first_ns: u64) -> usize {
        let is_same = |&place: &usize| {
            // A sample can show a thread before the scheduler's events have given it an id.
            let known = &self.tasks[place];
            [thread.id, Default::default()].contains(&known.thread.id) && known.state != State::Dead
        };
        self.find(thread.kernel_tid).filter(is_same).unwrap_or_else(|| self.add(thread, first_ns))
    }

    #[cold]
    fn add(&mut self, thread: &Thread, first_ns: u64) -> usize {
        self.forget(thread.kernel_tid);
        if self.places.len() >= MAX_TASKS {
            let mut all: Vec<_> = self
                .places
                .iter()
                .map(|(&tid, &place)| (self.tasks[place].cursor_ns, tid))
                .collect();
            all.sort_unstable();
            all[..MAX_TASKS / 2].iter().for_each(|&(_, tid)| self.forget(tid));
            self.forgotten += MAX_TASKS / 2;
        }
        let task = Task {
            thread: *thread,
            wanted: false,
            state: State::Unknown,
            entered_ns: first_ns,
            active: false,
            first_ns,
            cursor_ns: first_ns,
            parent: None,
            exit_ns: None,
            unseen_since_ns: Some(self.sighted_ns),
            trail: Trail::default(),
            budget: Budget::default(),
            claims: Claims::default(),
            paused_ns: 0,
            sampled: None,
            vouched_ns: self.user_period_ns.unwrap_or(0),
            faulting: None,
            last_fault_ns: 0,
            recent: RecentSamples::default(),
            waiting: Waiting::default(),
        };
        let place = self.free.pop().unwrap_or(self.tasks.len());
        match self.tasks.get_mut(place) {
            Some(old) => *old = task,
            None => self.tasks.push(task),
        }
        self.places.insert(thread.kernel_tid, place);
        place
    }

    fn forget(&mut self, kernel_tid: u32) {
        if let Some(place) = self.places.remove(&kernel_tid) {
            self.enter(place, State::Dead, self.tasks[place].cursor_ns);
            self.hand_in(place);
            self.keep_if_root(place);
            self.tasks[place].trail = Trail::default();
            self.free.push(place);
        }
    }

    pub(super) fn keep_if_root(&mut self, place: usize) {
        let task = &mut self.tasks[place];
        if task.wanted && self.root_tid.take_if(|tid| Some(*tid) == task.thread.tid).is_some() {
            self.root_trail = Some(std::mem::take(&mut task.trail));
        }
    }

    /// Moves what a task has gathered into the next report.
    pub(super) fn hand_in(&mut self, place: usize) {
        let task = &mut self.tasks[place];
        if let Some(timeline) = self.timeline.as_mut().filter(|_| task.wanted) {
            let tid = drawn_tid(&task.thread);
            timeline.name_thread(task.thread.pid.unwrap_or(tid), tid, &*task.thread.name);
        }
        self.pauses.claim(task.budget.busy_ns(), std::mem::take(&mut task.claims));
        self.budgets.add(task.thread, std::mem::take(&mut task.budget));
    }

    /// Books a task's time up to the end of a report, or to its exit if its last switch was lost.
    pub(super) fn close(&mut self, place: usize, end_ns: u64) {
        let task = &self.tasks[place];
        match (task.state, task.exit_ns) {
            (State::Dead, _) => {}
            (State::Unknown, Some(exit_ns)) => {
                let kernel_tid = task.thread.kernel_tid;
                self.skip_to(place, exit_ns);
                self.forget(kernel_tid);
            }
            _ => {
                self.catch_up(place, end_ns);
                self.skip_to(place, end_ns);
            }
        }
        self.hand_in(place);
    }

    /// Drops the causes and the history of a report that is made, so that a long run never fills up.
    pub(super) fn start_afresh(&mut self) {
        let old = std::mem::take(&mut self.causes);
        for task in &mut self.tasks {
            task.trail = Trail::default();
            let sampled = task.sampled.filter(|_| task.state != State::Dead);
            task.sampled = sampled.map(|cause| self.causes.intern(old.get(cause)));
        }
        (self.root_trail, self.switches, self.forgotten) = (None, 0, 0);
        self.quotas.make_room();
    }

    /// Every stack that it refers to.
    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        let of_tasks = self.tasks.iter().flat_map(|task| {
            task.waiting.stacks().chain(task.faulting.and_then(|(stack, _)| stack))
        });
        self.causes.iter().filter_map(|(_, cause, _)| cause.stack).chain(of_tasks)
    }

    pub(super) fn born(&mut self, thread: &Thread, parent: Option<u32>, time_ns: u64) {
        let place = self.place_of(thread, time_ns);
        (self.tasks[place].parent, self.tasks[place].unseen_since_ns) = (parent, None);
    }

    /// The command has begun. What its thread did as a copy of us is no part of its path.
    pub(super) fn launched(&mut self, kernel_tid: u32) {
        if let Some(place) = self.find(kernel_tid) {
            let task = &mut self.tasks[place];
            (task.trail, task.first_ns) = (Trail::default(), task.cursor_ns);
        }
    }

    /// Books an interval that has ended, or that a report or a gap has cut.
    pub(super) fn step(&mut self, thread: &Thread, interval: &Interval, cx: &mut Context<'_>) {
        let place = self.place_of(thread, cx.span().start);
        let task = &mut self.tasks[place];
        // A sample may have told what the scheduler's events have not.
        let (pid, tid) = (thread.pid.or(task.thread.pid), thread.tid.or(task.thread.tid));
        (task.thread, task.wanted) = (Thread { pid, tid, ..*thread }, interval.wanted);
        let (mut interval, end_ns) = (*interval, interval.end_ns);
        // A task that is woken, and was on no CPU for as long as all were watched, slept for that long.
        if let Some(since_ns) = task.unseen_since_ns.take().filter(|_| self.sees_all_switches)
            && (interval.state, interval.next) == (State::Unknown, State::Runnable)
            && interval.waker.is_some()
        {
            (interval.state, interval.fresh_ns) =
                (State::Sleeping, end_ns.saturating_sub(since_ns));
        }
        self.bridge(place, end_ns - interval.fresh_ns, cx);
        self.skip_to(place, end_ns - interval.fresh_ns);
        match interval.state {
            _ if end_ns <= self.tasks[place].cursor_ns => {}
            State::Running => self.run_until(place, end_ns),
            State::Runnable => self.queued(place, &interval, cx),
            _ => self.blocked(place, &interval, cx),
        }
        let allowance = (MAX_PIECES / self.places.len()).max(256);
        self.tasks[place].trail.tidy(allowance, &mut self.causes);
        self.enter(place, interval.next, end_ns);
        if interval.next == State::Dead {
            self.dead.push_back(thread.kernel_tid);
            let oldest = (self.dead.len() > DEAD_KEPT).then(|| self.dead.pop_front()).flatten();
            let is_dead =
                |&tid: &u32| self.find(tid).is_some_and(|it| self.tasks[it].state == State::Dead);
            oldest.filter(is_dead).into_iter().for_each(|tid| self.forget(tid));
        }
    }

    fn enter(&mut self, place: usize, state: State, time_ns: u64) {
        let task = &mut self.tasks[place];
        let has_work = matches!(state, State::Running | State::Runnable | State::Uninterruptible);
        let active = task.wanted && has_work;
        if active || task.active {
            self.last_busy_ns = self.last_busy_ns.max(time_ns);
        }
        if std::mem::replace(&mut task.active, active) != active {
            self.pauses.change(time_ns, active);
        }
        let leaves =
            task.state == State::Running && !matches!(state, State::Running | State::Unknown);
        self.switches += u64::from(leaves && task.wanted);
        if matches!(state, State::Running | State::Unknown) && state != task.state {
            task.waiting.clear();
        }
        if state != task.state {
            task.entered_ns = time_ns;
        }
        (task.state, task.paused_ns) = (state, self.pauses.until(time_ns));
    }

    /// Another task turned out to have this one's CPU, though no event told of the switch.
    pub(super) fn displace(&mut self, kernel_tid: u32) {
        if let Some(place) =
            self.find(kernel_tid).filter(|&it| self.tasks[it].state == State::Running)
        {
            self.enter(place, State::Unknown, self.tasks[place].cursor_ns);
        }
    }

    /// Call it after the intervals that the gap cut.
    pub(super) fn lost(&mut self, gap: Range<u64>) {
        self.sighted_ns = self.sighted_ns.max(gap.end);
        self.history.lost();
        for place in 0..self.tasks.len() {
            if self.tasks[place].state < State::Dead {
                self.catch_up(place, gap.start);
                self.enter(place, State::Unknown, gap.start);
            }
            let task = &mut self.tasks[place];
            task.unseen_since_ns = Some(self.sighted_ns);
            task.paused_ns = self.pauses.until(gap.start);
            task.waiting = Waiting::default();
        }
        self.pauses.skip(gap.start, gap.end);
    }

    /// Ends a wait of the target's whose wakeup and switch the kernel both left out. It lasted about until
    /// the thread is next seen, or a sample would have shown the thread sooner.
    #[inline]
    pub(super) fn bridge(&mut self, place: usize, time_ns: u64, cx: &mut Context<'_>) {
        let task = &self.tasks[place];
        if time_ns > task.cursor_ns
            && task.state.is_blocked()
            && task.waiting.wait.is_some()
            && self.sees_all_switches
        {
            let wait = interval(task.state, State::Running, task.cursor_ns, time_ns);
            self.blocked(place, &wait, cx);
        }
    }

    /// Books the time up to `time_ns` as unknown.
    #[inline]
    pub(super) fn skip_to(&mut self, place: usize, time_ns: u64) {
        if time_ns > self.tasks[place].cursor_ns {
            let cause = self.cause(place, Activity::Unknown, None);
            self.spend(place, cause, time_ns);
        }
    }

    /// A sample of one of the target's threads. It shows that the thread runs, whatever was believed.
    pub(super) fn sample(
        &mut self,
        place: usize,
        time_ns: u64,
        activity: Activity,
        stack: StackId,
    ) {
        self.tasks[place].wanted = true;
        let cause = self.cause(place, activity, Some(stack));
        self.causes.tally(cause).count += 1;
        if self.tasks[place].state != State::Running {
            self.skip_to(place, time_ns);
            self.enter(place, State::Running, time_ns);
            self.tasks[place].unseen_since_ns = None;
        }
        let task = &mut self.tasks[place];
        task.sampled.get_or_insert(cause);
        self.catch_up(place, time_ns);
        let task = &mut self.tasks[place];
        task.sampled = Some(cause);
        // Samples do not come evenly to the microsecond, so a little may be saved up.
        let period_ns = self.user_period_ns.unwrap_or(0);
        task.vouched_ns =
            task.vouched_ns.saturating_add(period_ns).min(period_ns.saturating_mul(3));
    }

    /// A sample that stands for `count` page faults, where time in the kernel cannot be sampled.
    pub(super) fn faulted(
        &mut self,
        place: usize,
        time_ns: u64,
        count: u64,
        stack: Option<StackId>,
    ) {
        /// Faults that are further apart than this cannot be what fills the time.
        const SLOWEST_FAULT_NS: u64 = 20_000;
        let task = &mut self.tasks[place];
        let apart_ns = time_ns.saturating_sub(std::mem::replace(&mut task.last_fault_ns, time_ns));
        let is_storm = apart_ns <= count.saturating_mul(SLOWEST_FAULT_NS);
        task.faulting = is_storm.then_some((stack, time_ns.saturating_add(apart_ns)));
        self.catch_up(place, time_ns);
    }

    /// Brings a running task's trail up to `time_ns`.
    #[inline]
    pub(super) fn catch_up(&mut self, place: usize, time_ns: u64) {
        if self.tasks[place].state == State::Running && time_ns > self.tasks[place].cursor_ns {
            self.run_until(place, time_ns);
            let allowance = (MAX_PIECES / self.places.len()).max(256);
            self.tasks[place].trail.tidy(allowance, &mut self.causes);
        }
    }

    fn run_until(&mut self, place: usize, end_ns: u64) {
        let sampled = self.tasks[place].sampled;
        let cause = sampled.unwrap_or_else(|| self.cause(place, Activity::Unsampled, None));
        let task = &mut self.tasks[place];
        task.waiting.ran(end_ns - task.cursor_ns);
        if self.user_period_ns.is_none() {
            return self.spend(place, cause, end_ns);
        }
        let user_ns = task.vouched_ns.min(end_ns - task.cursor_ns);
        let user_end_ns = task.cursor_ns + user_ns;
        task.vouched_ns -= user_ns;
        let (activity, stack) = match task.faulting {
            Some((stack, until_ns)) if end_ns <= until_ns => (Activity::Fault, stack),
            _ => (Activity::HiddenKernel, self.causes.get(cause).stack),
        };
        self.spend(place, cause, user_end_ns);
        if end_ns > user_end_ns {
            let hidden = self.cause(place, activity, stack);
            self.spend(place, hidden, end_ns);
        }
    }

    #[inline]
    pub(super) fn cause(
        &mut self,
        place: usize,
        activity: Activity,
        stack: Option<StackId>,
    ) -> CauseId {
        let task = &self.tasks[place];
        self.causes.intern(Cause {
            activity,
            task: task.thread.name,
            stack,
            outsider: !task.wanted,
        })
    }

    /// Books the time from the cursor to `end_ns` to one cause of the task's own.
    #[inline]
    pub(super) fn spend(&mut self, place: usize, cause: CauseId, end_ns: u64) {
        let piece = Piece::whole(self.tasks[place].cursor_ns..end_ns, cause);
        let part = self.book(place, piece);
        self.advance(place, part, end_ns);
    }

    /// Adds a piece of a task's own time to its trail and its budget. The cursor stays.
    pub(super) fn book(&mut self, place: usize, piece: Piece) -> Part {
        let (task, activity) = (&mut self.tasks[place], self.causes.get(piece.cause).activity);
        task.trail.push(piece);
        if task.wanted {
            task.budget.add(Part::of(activity), piece.spent_ns);
            if let Activity::Queue(_, Some(suspect)) = activity {
                task.budget.suspect(suspect, piece.spent_ns);
            }
            let tally = self.causes.tally(piece.cause);
            tally.own_ns = tally.own_ns.saturating_add(piece.spent_ns);
            if activity.is_busy() {
                tally.busy_ns = tally.busy_ns.saturating_add(piece.spent_ns);
            }
        }
        Part::of(activity)
    }

    /// Moves the cursor over time that has been booked, and draws that.
    #[inline]
    pub(super) fn advance(&mut self, place: usize, part: Part, end_ns: u64) {
        let task = &mut self.tasks[place];
        let start_ns = task.cursor_ns;
        task.cursor_ns = start_ns.max(end_ns);
        let is_drawn = task.wanted && part != Part::Unknown && end_ns > start_ns;
        if let Some(timeline) = self.timeline.as_mut().filter(|_| is_drawn) {
            timeline.extend(drawn_tid(&task.thread), start_ns, end_ns, part.label());
        }
    }
}

fn drawn_tid(thread: &Thread) -> u32 {
    thread.tid.unwrap_or(thread.kernel_tid.saturating_add(FOREIGN_TIDS))
}
