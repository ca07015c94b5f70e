//! Task states for a user who may not trace the scheduler, from the records of their own threads' switches.
//!
//! These tell when a thread ran and whether it was preempted, but not when or by whom it was woken.

use rustc_hash::FxHashMap;

use crate::TaskName;
use crate::task_model::{Cause, Interval, State, Thread};

#[derive(Debug, Default)]
pub(super) struct SwitchRecords {
    /// Each live thread, its state, and the time up to which that has been told.
    threads: FxHashMap<u32, (Thread, State, u64)>,
    /// What the last calls ended.
    pub(super) intervals: Vec<(Thread, Interval)>,
}

impl SwitchRecords {
    pub(super) fn state(&self, tid: u32) -> State {
        self.threads.get(&tid).map_or(State::Unknown, |&(_, state, _)| state)
    }

    pub(super) fn change(&mut self, pid: u32, tid: u32, name: TaskName, next: State, time_ns: u64) {
        let thread =
            Thread { kernel_tid: tid, tid: Some(tid), pid: Some(pid), name, ..Thread::default() };
        let before = match next {
            State::Dead => self.threads.remove(&tid),
            _ => self.threads.insert(tid, (thread, next, time_ns)),
        };
        let (state, since_ns) =
            before.map_or((State::Unknown, time_ns), |(_, state, since)| (state, since));
        self.intervals.push((thread, interval(state, next, since_ns, time_ns)));
    }

    /// Tells of every open interval. At a gap, the states are forgotten too.
    pub(super) fn cut(&mut self, time_ns: u64, is_gap: bool) {
        for (thread, state, since_ns) in self.threads.values_mut() {
            let next = if is_gap { State::Unknown } else { *state };
            self.intervals.push((*thread, interval(*state, next, *since_ns, time_ns)));
            (*state, *since_ns) = (next, time_ns.max(*since_ns));
        }
    }
}

pub(super) fn interval(state: State, next: State, start_ns: u64, end_ns: u64) -> Interval {
    let end_ns = end_ns.max(start_ns);
    Interval {
        task: Default::default(),
        state,
        next,
        start_ns,
        end_ns,
        fresh_ns: if state == State::Unknown { 0 } else { end_ns - start_ns },
        whole: state != next && state != State::Unknown && next != State::Unknown,
        cpu: perfscope_core::Event::UNKNOWN,
        cause: Cause::Unknown,
        waker: None,
        wanted: true,
    }
}
