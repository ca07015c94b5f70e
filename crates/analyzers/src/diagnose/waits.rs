//! What a task that was off the CPU waited for.

use std::ops::Range;

use super::account::Account;
use super::budget::Part;
use super::cause::{Activity, Cause, CauseId, Kind, Rival, Until};
use super::shape::Wait;
use super::signs::Sign;
use super::trail::{Piece, scale};
use super::twins::is_same_call;
use crate::lock_model::FutexWait;
use crate::report::Unit;
use crate::task_model::holders::Holder;
use crate::task_model::{self as model, Interval, State};
use crate::{Context, StackId};

/// A CPU that idles for longer than this beside a runnable task is not merely slow to wake.
const IDLE_NS: u64 = 1_000_000;
/// A thread that runs for less than this between two waits only looks whether it may go on.
const GLANCE_NS: u64 = 1_000_000;
/// The ancestors that are asked about the time before a task was born.
const GENERATIONS: usize = 16;

/// What is known of a task's current wait, and of those before it.
#[derive(Debug, Default)]
pub(super) struct Waiting {
    /// The stack that it left the CPU with.
    pub(super) stack: Option<StackId>,
    /// A bit for each event that has given one.
    pub(super) sources: u64,
    pub(super) wait: Option<Wait>,
    /// The system call that it was found in.
    pub(super) call: Option<&'static str>,
    pub(super) futex: Option<FutexWait>,
    pub(super) sign: Option<Sign>,
    /// The device that it last sent a request to, and whether that was since its last wait.
    pub(super) disk: Option<(u32, bool)>,
    ran_ns: u64,
    /// Since when it has done nothing but wait for other tasks.
    joining_ns: Option<u64>,
    retrying: Option<Retrying>,
    lock_waits: u64,
    lock_ns: u64,
}

/// A stretch in which a task has done next to nothing but time out at one stack.
#[derive(Clone, Copy, Debug)]
struct Retrying {
    since_ns: u64,
    stack: StackId,
    ran_ns: u64,
}

impl Retrying {
    /// Judging the whole stretch lets it outlast one slow look, as when the host takes the CPU away.
    fn is_idle(&self, now_ns: u64) -> bool {
        self.ran_ns <= now_ns.saturating_sub(self.since_ns) / 50
    }
}

impl Waiting {
    /// The task is back on a CPU.
    pub(super) fn clear(&mut self) {
        (self.stack, self.wait, self.futex, self.sign, self.call) = Default::default();
        self.sources = 0;
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.stack.into_iter().chain(self.retrying.map(|retrying| retrying.stack))
    }

    pub(super) fn ran(&mut self, spent_ns: u64) {
        self.ran_ns = self.ran_ns.saturating_add(spent_ns);
    }
}

impl Account {
    /// Books a wait for a CPU to those that held it, or to a quota.
    pub(super) fn queued(&mut self, place: usize, interval: &Interval, cx: &mut Context<'_>) {
        let task = &self.tasks[place];
        let (wait, stack) = (task.cursor_ns..interval.end_ns, task.waiting.stack);
        if !task.wanted {
            let cause = self.cause(place, Activity::Queue(Rival::Unseen, None), None);
            return self.spend(place, cause, wait.end);
        }
        let ended = interval.next == State::Running;
        let suspect = ended.then(|| self.quotas.weigh(task.thread.name, &wait)).flatten();
        let mut holders = std::mem::take(&mut self.holders);
        self.history.divide(&Interval { start_ns: wait.start, ..*interval }, &mut holders);
        let idle_ns =
            holders.iter().find(|(holder, _)| *holder == Holder::Idle).map_or(0, |it| it.1);

        let refill_ns = suspect.map(|(_, time_ns)| time_ns).or(self.quotas.last_refill(&wait));
        let after_ns = wait.end.saturating_sub(refill_ns.unwrap_or(wait.end));
        let left_for_nothing =
            interval.cause == model::Cause::Preemption && !(ended && self.signs.sees_refills);
        if idle_ns > IDLE_NS + after_ns && (refill_ns.is_some() || left_for_nothing) {
            suspect.iter().for_each(|&(suspect, _)| self.quotas.convict(suspect));
            let cause = self.cause(place, Activity::Throttled, stack);
            self.count(place, cause, &wait, ended, cx);
            self.spend(place, cause, if ended { wait.end - after_ns } else { wait.end });
            holders.retain(|(holder, _)| *holder != Holder::Idle);
        } else if let Some((suspect, refill_ns)) = suspect {
            self.share_among(place, &holders, Some(suspect), refill_ns.min(wait.end), cx);
        }
        self.share_among(place, &holders, None, wait.end, cx);
        self.holders = holders;
    }

    fn share_among(
        &mut self,
        place: usize,
        holders: &[(Holder, u64)],
        suspect: Option<super::quota::Suspect>,
        end_ns: u64,
        cx: &mut Context<'_>,
    ) {
        let (start_ns, stack) = (self.tasks[place].cursor_ns, self.tasks[place].waiting.stack);
        let mut left_ns = end_ns.saturating_sub(start_ns);
        if left_ns == 0 {
            return;
        }
        let holders = if holders.is_empty() { &[(Holder::Idle, 1)] } else { holders };
        let mut held_ns: u64 = holders.iter().map(|&(_, held_ns)| held_ns).sum();
        for (rank, &(holder, own_ns)) in holders.iter().enumerate() {
            let rival = match holder {
                Holder::Task(it) if !cx.target().is_tasks() => Rival::Other(it.name, None),
                Holder::Task(it) if it.tid.is_some_and(|tid| cx.target().has_thread(tid)) => {
                    Rival::Own(it.name)
                }
                Holder::Task(it) => Rival::Other(it.name, it.pid.or(it.tid)),
                Holder::Idle => Rival::Idle,
                Holder::Unseen => Rival::Unseen,
            };
            let cause = self.cause(place, Activity::Queue(rival, suspect), stack);
            let spent_ns = scale(left_ns, own_ns, held_ns);
            (left_ns, held_ns) = (left_ns - spent_ns, held_ns - own_ns);
            self.book(place, Piece { start_ns, end_ns, cause, spent_ns });
            if rank == 0 {
                self.count(place, cause, &(start_ns..end_ns), true, cx);
            }
        }
        let is_quota = suspect.is_some_and(|suspect| self.quotas.is_quota(suspect));
        self.advance(place, if is_quota { Part::Throttled } else { Part::RunQueue }, end_ns);
    }

    /// Counts a wait of the target's, for the evidence and the heat maps.
    fn count(
        &mut self,
        place: usize,
        cause: CauseId,
        wait: &Range<u64>,
        ended: bool,
        cx: &mut Context<'_>,
    ) {
        if self.tasks[place].wanted {
            let (tally, length_ns) = (self.causes.tally(cause), wait.end - wait.start);
            (tally.count, tally.longest_ns) = (tally.count + 1, tally.longest_ns.max(length_ns));
            let activity = self.causes.get(cause).activity;
            if ended && activity.is_busy() {
                cx.heat_point(
                    Part::of(activity).label(),
                    Unit::Nanoseconds,
                    wait.end,
                    length_ns as i64,
                );
            }
        }
    }

    /// Books a sleep to a disk, a lock or a timer, or to whatever the task that ended it was doing.
    pub(super) fn blocked(&mut self, place: usize, interval: &Interval, cx: &mut Context<'_>) {
        let task = &self.tasks[place];
        let (wait, waiting) = (task.cursor_ns..interval.end_ns, &task.waiting);
        let (stack, waits_in, futex) = (waiting.stack, waiting.wait, waiting.futex);
        let ended = !interval.next.is_blocked() && interval.next != State::Unknown;
        let waker = interval.waker.filter(|_| ended);
        let is_cut = interval.next == State::Unknown
            || ended && waker.is_none() && interval.next != State::Dead;
        let is_sender = |tid| waiting.sign == Some(Sign::Packet(tid));
        let by_task = waker
            .filter(|waker| !waker.is_interrupt() || is_sender(waker.kernel_tid()))
            .and_then(|waker| self.find(waker.kernel_tid()))
            .filter(|&other| other != place);
        let waker_name = by_task.map(|other| self.tasks[other].thread.name);
        let by_disk = by_task.is_none() && matches!(waiting.sign, Some(Sign::Disk(_)));
        let sent_to = waiting.disk.filter(|&(_, is_fresh)| is_fresh).map(|(device, _)| device);
        let is_deep = interval.state == State::Uninterruptible;
        let is_disk = match waits_in {
            Some(wait) => wait == Wait::Disk,
            None if is_deep => by_disk || sent_to.is_some(),
            // Asynchronous requests are awaited in a plain sleep.
            None => by_disk && waiting.disk.is_some(),
        };
        let activity = match interval.state {
            State::Stopped | State::Traced => Activity::Sleep(Until::Continued),
            _ if is_disk => {
                let earlier = waiting.disk.map(|(device, _)| device);
                Activity::Disk(sent_to.or(self.signs.completed(&wait)).or(earlier))
            }
            _ if waits_in == Some(Wait::Lock) => Activity::Lock(waker_name),
            // With its end lost, it may have been a wait for any other task's work.
            _ if waits_in != Some(Wait::Timer) && is_cut && self.sees_wakers => Activity::Unknown,
            _ => Activity::Sleep(match waker_name {
                Some(name) => Until::Task(name),
                None if waits_in == Some(Wait::Timer) => Until::Timer,
                None if !ended => Until::Later,
                None if waiting.sign == Some(Sign::Timer) => Until::Timer,
                None if waker.is_some() => Until::Interrupt,
                None => Until::Unseen,
            }),
        };
        let cause = self.cause(place, activity, stack);
        if !matches!(activity, Activity::Sleep(Until::Task(_))) {
            self.count(place, cause, &wait, ended, cx);
        }

        let woken_ns = waker.map_or(wait.end, |waker| waker.time_ns.clamp(wait.start, wait.end));
        // Trails reach back only to the start of the report.
        let earliest_ns = cx.span().start.min(wait.start);
        let since_ns = self.remember(place, activity, &wait, by_task, cx).max(earliest_ns);
        let released_ns =
            futex.filter(|_| by_task.is_some()).and_then(|it| self.futexes.released(&it, woken_ns));
        self.followed.clear();
        match (activity, by_task) {
            (Activity::Sleep(Until::Task(_)), Some(waker)) => {
                self.follow(place, waker, since_ns..woken_ns, cause, is_deep);
                return self.claim(place, &wait);
            }
            (Activity::Lock(_), Some(holder)) if self.tasks[place].wanted => {
                let held = wait.start.max(released_ns.unwrap_or(0))..woken_ns;
                for piece in self.tasks[holder].trail.within(held) {
                    self.causes.tally(piece.cause).holding_ns += piece.spent_ns;
                }
            }
            _ => {}
        }
        let piece = Piece::whole(wait.clone(), cause);
        if activity == Activity::Sleep(Until::Later)
            && matches!(waits_in, Some(Wait::Futex | Wait::Child))
        {
            let task = &mut self.tasks[place];
            task.trail.push(piece);
            task.budget.add(Part::Task, if task.wanted { piece.spent_ns } else { 0 });
            self.advance(place, Part::Task, wait.end);
        } else {
            // Such a wait is no pause, so it would otherwise be in no finding.
            if is_deep && self.tasks[place].wanted && matches!(activity, Activity::Sleep(_)) {
                self.causes.tally(cause).busy_ns += piece.spent_ns;
            }
            self.spend(place, cause, wait.end);
        }
        self.followed.push(piece);
        self.claim(place, &wait);
    }

    /// Notes a wait among those before it, and gives the time since which the task has really waited for its waker.
    fn remember(
        &mut self,
        place: usize,
        activity: Activity,
        wait: &Range<u64>,
        waker: Option<usize>,
        cx: &Context<'_>,
    ) -> u64 {
        // The last of a convoy to finish has waited for the lock for as long as the others were waited for.
        let convoy_ns = waker.map(|waker| &self.tasks[waker]).and_then(|waker| {
            let is_starved = waker.waiting.lock_ns >= wait.end.saturating_sub(waker.first_ns) / 4;
            (waker.waiting.lock_waits >= 3 && is_starved).then_some(waker.first_ns)
        });
        let (waiting, length_ns) = (&mut self.tasks[place].waiting, wait.end - wait.start);
        waiting.disk.iter_mut().for_each(|(_, is_fresh)| *is_fresh = false);
        let ran_ns = std::mem::take(&mut waiting.ran_ns);
        let joining_ns = waiting.joining_ns.take().filter(|_| ran_ns < GLANCE_NS);
        let retrying = (waiting.retrying.take())
            .filter(|it| waiting.stack.is_some_and(|stack| is_same_call(it.stack, stack, cx)))
            .map(|it| Retrying { ran_ns: it.ran_ns.saturating_add(ran_ns), ..it })
            .filter(|it| ran_ns < GLANCE_NS || it.is_idle(wait.start));
        let retrying_ns = retrying.map_or(wait.start, |it| it.since_ns);
        match activity {
            Activity::Lock(_) => {
                (waiting.lock_waits, waiting.lock_ns) =
                    (waiting.lock_waits + 1, waiting.lock_ns + length_ns);
            }
            Activity::Sleep(Until::Timer) | Activity::Unknown
                if waiting.wait != Some(Wait::Timer) =>
            {
                let anew = |stack| Retrying { since_ns: wait.start, stack, ran_ns: 0 };
                waiting.retrying =
                    retrying.filter(|it| it.is_idle(wait.end)).or(waiting.stack.map(anew));
            }
            Activity::Sleep(Until::Task(_)) => {
                let joining_ns = *waiting.joining_ns.insert(joining_ns.unwrap_or(retrying_ns));
                return convoy_ns
                    .map_or(retrying_ns, |born_ns| joining_ns.max(born_ns).min(retrying_ns));
            }
            _ => {}
        }
        wait.start
    }

    /// Puts the waker's trail over `span` in the task's own. `wait` stands for what is not known of it.
    fn follow(
        &mut self,
        place: usize,
        waker: usize,
        span: Range<u64>,
        wait: CauseId,
        is_deep: bool,
    ) {
        let mut followed = std::mem::take(&mut self.followed);
        self.gather(waker, span.clone(), wait, GENERATIONS, &mut followed);
        let (stack, task) = (self.causes.get(wait).stack, &mut self.tasks[place]);
        let (own, mut disk_ns) = (task.cursor_ns..span.end, 0);
        let is_wanted = task.wanted;
        task.trail.cut(span.start);
        for piece in &mut followed {
            let cause = self.causes.get(piece.cause);
            if cause.outsider && task.wanted {
                piece.cause = self.causes.intern(Cause { stack: cause.stack.or(stack), ..cause });
                // Such a wait is no pause, so the work of a journal or a kernel worker is counted here.
                self.causes.tally(piece.cause).busy_ns += if is_deep { piece.spent_ns } else { 0 };
            }
            disk_ns += if matches!(cause.activity, Activity::Disk(_)) { piece.spent_ns } else { 0 };
            task.trail.push(*piece);
        }
        let is_disk = is_deep && disk_ns > (span.end - span.start) / 2;
        let part = if is_disk { Part::Disk } else { Part::Task };
        task.budget.add(part, if task.wanted { own.end - own.start } else { 0 });
        self.advance(place, part, own.end);
        if is_wanted {
            self.count_followed(&followed, wait, self.tasks[waker].wanted);
        }
        self.followed = followed;
    }

    /// Counts a wait for another task once under each kind of waiting that filled it, for as long as that did.
    /// The target's threads count their own waits, those for outsiders included.
    fn count_followed(&mut self, pieces: &[Piece], wait: CauseId, waker_is_wanted: bool) {
        for kind in [Kind::RunQueue, Kind::Io, Kind::Lock, Kind::Sleep] {
            let (mut length_ns, mut largest) = (0, None);
            for piece in pieces {
                let cause = self.causes.get(piece.cause);
                let is_uncounted = piece.cause == wait || cause.outsider && !waker_is_wanted;
                if is_uncounted && cause.activity.kind() == Some(kind) {
                    length_ns += piece.spent_ns;
                    largest = largest.max(Some((piece.spent_ns, piece.cause)));
                    self.causes.tally(piece.cause).followed_ns += piece.spent_ns;
                }
            }
            if let Some((_, cause)) = largest {
                let tally = self.causes.tally(cause);
                (tally.count, tally.longest_ns) =
                    (tally.count + 1, tally.longest_ns.max(length_ns));
            }
        }
    }

    /// Before a task was born, the wait for it was a wait for its parent.
    fn gather(
        &self,
        place: usize,
        span: Range<u64>,
        wait: CauseId,
        generations: usize,
        into: &mut Vec<Piece>,
    ) {
        let task = &self.tasks[place];
        let known =
            task.first_ns.clamp(span.start, span.end)..task.cursor_ns.clamp(span.start, span.end);
        let parent = task.parent.and_then(|tid| self.find(tid));
        match parent.filter(|&it| generations > 0 && self.tasks[it].first_ns <= task.first_ns) {
            _ if known.start == span.start => {}
            Some(parent) => {
                self.gather(parent, span.start..known.start, wait, generations - 1, into)
            }
            None => into.push(Piece::whole(span.start..known.start, wait)),
        }
        into.extend(task.trail.within(known.clone()));
        into.extend((known.end < span.end).then(|| Piece::whole(known.end..span.end, wait)));
    }

    /// Books the rest of a followed wait, and lays claim to the pauses in it for the pieces in `followed`.
    fn claim(&mut self, place: usize, wait: &Range<u64>) {
        if self.tasks[place].cursor_ns < wait.end {
            let cause = self.cause(
                place,
                Activity::Queue(Rival::Idle, None),
                self.tasks[place].waiting.stack,
            );
            self.followed.push(Piece::whole(self.tasks[place].cursor_ns..wait.end, cause));
            self.spend(place, cause, wait.end);
        }
        let task = &mut self.tasks[place];
        let paused_ns =
            self.pauses.until(wait.end).saturating_sub(task.paused_ns).min(wait.end - wait.start);
        if paused_ns == 0 || !task.wanted {
            return;
        }
        // The target's own work cannot have filled a pause, and waits for locks are counted already.
        let can_explain = |piece: &&Piece| match self.causes.get(piece.cause) {
            Cause { activity: Activity::Queue(Rival::Idle, _), .. } => false,
            Cause { activity: Activity::Unknown, .. } => false,
            cause => cause.outsider || !cause.activity.is_busy(),
        };
        let all_ns: u64 =
            self.followed.iter().filter(can_explain).map(|piece| piece.spent_ns).sum();
        for piece in self.followed.iter().filter(can_explain) {
            *task.claims.entry(piece.cause).or_default() +=
                scale(piece.spent_ns, paused_ns, all_ns);
        }
    }
}
