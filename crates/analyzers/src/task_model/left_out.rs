//! Recordings that lack some CPUs. A task that may have been on one of those has no known state.

use perfscope_core::{Event, TargetTasks};

use super::machine::{Machine, Occupant};
use super::{Cause, State};

/// A CPU that was given a task and shows no switch for this long may not have been recorded.
pub(super) const SILENCE_NS: u64 = 10_000_000;
/// No CPU has this number.
const SOME_OTHER_CPU: u16 = u16::MAX;

impl Machine {
    /// Whether a CPU is not recorded or, if the recording does not say, has shown no switch so far.
    #[inline(always)]
    pub(super) fn is_left_out(&self, cpu: u32) -> bool {
        match &self.recorded_cpus {
            Some(cpus) => !cpus.contains(cpu),
            None => matches!(self.cpus.get(cpu as usize), None | Some(Occupant::Unknown)),
        }
    }

    /// Whether a task was sent to such a CPU.
    pub(super) fn is_away(&self, place: usize) -> bool {
        self.tasks.all[place].sent_to.is_some_and(|cpu| self.is_left_out(cpu.into()))
    }

    /// Drops the state of a task that has been on such a CPU. It may have run there, and slept, any number of times.
    pub(super) fn stray(&mut self, place: usize, time_ns: u64) {
        let task = &mut self.tasks.all[place];
        (task.sent_to, task.roams) = (None, true);
        self.contradict(place, time_ns);
    }

    /// Notes the CPU whose queue a task has joined.
    pub(super) fn send(&mut self, place: usize, cpu: u32, time_ns: u64) {
        if self.is_left_out(cpu) && self.tasks.all[place].is_wanted() {
            self.silent_since_ns.entry(cpu).or_insert(time_ns);
            self.tasks.all[place].sent_to = Some(cpu as u16);
        } else if self.lacks_cpus && self.tasks.all[place].state == State::Runnable {
            self.tasks.all[place].cpu = cpu;
        }
    }

    pub(super) fn migrate(
        &mut self,
        event: &Event<'_>,
        tid: u32,
        (from, to): (u32, u32),
        target: &TargetTasks,
    ) {
        let Some(place) = self.tasks.find(tid).filter(|_| self.may_lack_cpus) else { return };
        if self.lacks_cpus && (self.is_left_out(from) || self.is_away(place)) {
            self.stray(place, event.time_ns);
        } else if self.lacks_cpus
            && self.is_left_out(to)
            && self.tasks.all[place].state.is_blocked()
        {
            // Only a wakeup moves a sleeper, and the rest of it may fire there.
            self.follow(place, target).change(State::Runnable, event.time_ns, true);
        }
        self.send(place, to, event.time_ns);
    }

    /// Looks at a switch in a recording that is known to lack CPUs, once the tasks have taken it.
    pub(super) fn note_departure(
        &mut self,
        event: &Event<'_>,
        left: Option<usize>,
        came: Option<usize>,
    ) {
        match (left, came) {
            (_, None) => _ = self.went_idle_ns.insert(event.cpu, event.time_ns),
            // That thread takes a CPU in order to move the task that had it.
            (Some(left), Some(came))
                if self.tasks.all[came].thread.name.starts_with(b"migration/") =>
            {
                self.tasks.all[left].sent_to = Some(SOME_OTHER_CPU);
            }
            _ => {}
        }
    }

    /// In such a recording, whether a task that gets a CPU may have been elsewhere since it was last seen.
    pub(super) fn may_have_strayed(&self, place: usize) -> bool {
        let task = &self.tasks.all[place];
        let was_passed_over =
            self.went_idle_ns.get(&task.cpu).is_some_and(|&ns| ns >= task.since_ns);
        match task.state {
            // A CPU takes a waiting task from another without any event on that one.
            State::Runnable => was_passed_over || task.roams && task.cause == Cause::Preemption,
            state => state.is_blocked() && task.waker.is_none(),
        }
    }

    /// Whether a state that has not ended can be reported up to `time_ns`. One that is in doubt for long is dropped.
    pub(super) fn vouch_for(&mut self, place: usize, time_ns: u64) -> bool {
        let task = &self.tasks.all[place];
        if task.state == State::Running {
            return true;
        }
        if self.is_away(place) && time_ns.saturating_sub(task.since_ns) >= SILENCE_NS {
            self.stray(place, time_ns);
        }
        !self.lacks_cpus
    }
}
