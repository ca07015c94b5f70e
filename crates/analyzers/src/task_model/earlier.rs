//! States that began before the run, or in a gap, and that no event has shown.

use perfscope_core::{Event, TargetTasks, UnderWay};

use super::machine::{Machine, Occupant};
use super::{Cause, State, Thread};
use crate::Context;

impl Machine {
    /// Takes a thread's state from `/proc`, unless events have told it, and gives the thread if it is blocked.
    pub(super) fn found(
        &mut self,
        time_ns: u64,
        record: &UnderWay<'_>,
        cx: &Context<'_>,
    ) -> Option<Thread> {
        let (target, state) = (cx.target(), State::from_letter(record.state));
        let is_watched = self.from_start && time_ns >= self.gaps.until_ns;
        if !is_watched || !target.has_thread(record.tid) || state == State::Dead {
            return None;
        }
        let place = self.place_of_found(record.tid, state, cx)?;
        let sighted_ns = self.gaps.until_ns.max(self.reported_ns).min(time_ns);
        let task = &mut self.tasks.all[place];
        if task.state != State::Unknown {
            return None;
        }
        // Every switch has been watched since then, and it has had none.
        let is_unmoved = task.since_ns <= sighted_ns && sighted_ns > 0;
        let since_ns = if is_unmoved { sighted_ns } else { time_ns };
        (task.since_ns, task.cpu, task.cause) = (since_ns, record.cpu, Cause::Earlier);
        (task.thread.pid, task.followed) = (Some(record.pid), true);
        if state != State::Runnable {
            self.adopt(place, state, target);
            return Some(self.tasks.all[place].thread);
        }
        match self.cpus.get(record.cpu as usize) {
            None | Some(Occupant::Unknown) => self.maybe_running.push(task.thread.id),
            _ => self.adopt(place, state, target),
        }
        None
    }

    /// In a pid namespace, the number that tracepoints give a thread is not known until it fires an event itself.
    /// A blocked one has a stand-in until then.
    fn place_of_found(&mut self, tid: u32, state: State, cx: &Context<'_>) -> Option<usize> {
        if !cx.origin().in_pid_namespace {
            let known = self.tasks.find(tid);
            return Some(
                known.unwrap_or_else(|| self.tasks.sight(tid, &cx.task_name(tid), cx.target())),
            );
        }
        let all = &self.tasks.all;
        let known = all.iter().position(|it| it.thread.tid == Some(tid) && it.state != State::Dead);
        if known.is_some() || state == State::Runnable {
            return known;
        }
        let place = self.tasks.sight(Thread::stand_in(tid), &cx.task_name(tid), cx.target());
        (self.tasks.all[place].thread.tid, self.tasks.all[place].member) = (Some(tid), true);
        self.tasks.seen_members.insert(tid);
        self.has_stand_ins = true;
        Some(place)
    }

    /// Gives a task the state that it was found in, if nothing has been learned of it since.
    pub(super) fn adopt(&mut self, place: usize, state: State, target: &TargetTasks) {
        let task = &self.tasks.all[place];
        if (task.state, task.cause) == (State::Unknown, Cause::Earlier) {
            let since_ns = task.since_ns;
            self.follow(place, target).change(state, since_ns, false);
            self.tasks.all[place].cause = Cause::Earlier;
        }
    }

    /// It is now known who had a CPU, so the others that were found on it were waiting.
    #[cold]
    pub(super) fn adopt_waiting(&mut self, cpu: u32, target: &TargetTasks) {
        let mut found = std::mem::take(&mut self.maybe_running);
        found.retain(|&id| {
            let task = &self.tasks.all[id.place()];
            let (is_alive, is_here) = (task.thread.id == id, task.cpu == cpu);
            if is_alive && is_here {
                self.adopt(id.place(), State::Runnable, target);
            }
            is_alive && !is_here
        });
        self.maybe_running = found;
    }

    /// A thread has shown itself, on this CPU if that is known. Its stand-in slept until it got there.
    #[cold]
    pub(super) fn retire_stand_in(
        &mut self,
        tid: u32,
        cpu: u32,
        time_ns: u64,
        target: &TargetTasks,
    ) {
        let stand_in = self.tasks.find(Thread::stand_in(tid));
        let Some(place) = stand_in.filter(|_| tid != Event::UNKNOWN) else { return };
        let woken_ns = match self.cpus.get(cpu as usize) {
            Some(Occupant::Task(running)) => self.tasks.all[running.place()].since_ns,
            _ => time_ns,
        };
        if self.tasks.all[place].state.is_blocked() {
            self.follow(place, target).change(State::Dead, woken_ns, false);
        }
        self.tasks.bury(place);
    }
}
