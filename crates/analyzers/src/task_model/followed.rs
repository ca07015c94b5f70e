//! One task's change of state, and the interval that it ends.

use perfscope_core::TargetTasks;

use super::tasks::Task;
use super::{Cause, Interval, State};

pub(super) struct Followed<'a> {
    pub(super) task: &'a mut Task,
    pub(super) intervals: &'a mut Vec<Interval>,
    /// No time before this may be reported any more.
    pub(super) reported_ns: u64,
    pub(super) target: &'a TargetTasks,
}

impl Followed<'_> {
    /// Tells of the task's current state up to `end_ns`, and says whether that was wanted.
    #[inline(always)]
    pub(super) fn tell(&mut self, next: State, end_ns: u64, end_seen: bool) -> bool {
        let task = &mut *self.task;
        let known = task.state != State::Unknown;
        let end_ns = if known { end_ns.max(task.since_ns) } else { end_ns };
        let wanted = task.is_wanted() && self.target.has_cpu(task.cpu);
        self.intervals.push(Interval {
            task: task.thread.id,
            state: task.state,
            next,
            start_ns: if known { task.since_ns } else { end_ns },
            end_ns,
            fresh_ns: if known { end_ns.saturating_sub(task.reported_ns) } else { 0 },
            whole: known & task.start_seen & end_seen,
            cpu: task.cpu,
            cause: task.cause,
            waker: task.waker,
            wanted,
        });
        task.reported_ns = task.reported_ns.max(end_ns).max(self.reported_ns);
        wanted
    }

    /// Ends the task's state and begins the next. `seen` says that an event marks the change.
    #[inline(always)]
    pub(super) fn change(&mut self, next: State, time_ns: u64, seen: bool) -> bool {
        let wanted = self.tell(next, time_ns, seen);
        let task = &mut *self.task;
        task.since_ns = task.since_ns.max(time_ns);
        (task.state, task.start_seen, task.cause) = (next, seen, Cause::Unknown);
        wanted
    }
}
