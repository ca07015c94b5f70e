//! Who was on the CPU while a task waited for it.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::{Interval, MAX_CPUS, PerTask, State, TaskId, Thread};

/// The latest runs kept for each CPU.
const RUNS_KEPT: usize = 8192;
/// The latest migrations kept for each waiting task.
const MOVES_KEPT: usize = 64;

#[derive(Clone, Copy, Debug)]
struct Run {
    start_ns: u64,
    end_ns: u64,
    /// `None` is the idle task.
    thread: Option<Thread>,
}

#[derive(Debug, Default)]
struct Cpu {
    runs: VecDeque<Run>,
    /// The thread that is on it, or `None` for the idle task, and since when.
    current: Option<(Option<Thread>, u64)>,
}

/// What took a part of a wait.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Holder {
    Task(Thread),
    /// The CPU was idle: it was slow to wake, or the task's cgroup had used up its quota.
    Idle,
    /// That part is older than what is kept, or its switches were not seen.
    Unseen,
}

/// The recent past of every CPU.
#[derive(Debug, Default)]
pub(crate) struct CpuHistory {
    cpus: Vec<Cpu>,
    /// When a task left a CPU's queue, and which.
    moves: PerTask<VecDeque<(u64, u32)>>,
}

impl CpuHistory {
    /// Notes a switch. `left` and `came` are `None` for the idle task.
    pub(crate) fn switch(
        &mut self,
        cpu: u32,
        time_ns: u64,
        left: Option<(&Interval, &Thread)>,
        came: Option<&Thread>,
    ) {
        if cpu >= MAX_CPUS {
            return;
        }
        if cpu as usize >= self.cpus.len() {
            self.cpus.resize_with(cpu as usize + 1, Cpu::default);
        }
        let cpu = &mut self.cpus[cpu as usize];
        let before = cpu.current.replace((came.copied(), time_ns));
        let (start_ns, thread) = match (left, before) {
            (Some((run, thread)), _) if run.state == State::Running => {
                (run.start_ns, Some(*thread))
            }
            (None, Some((None, since_ns))) => (since_ns, None),
            _ => return,
        };
        if cpu.runs.len() == RUNS_KEPT {
            cpu.runs.pop_front();
        }
        cpu.runs.push_back(Run { start_ns, end_ns: time_ns, thread });
    }

    pub(crate) fn migrated(&mut self, task: TaskId, time_ns: u64, from_cpu: u32) {
        let moves = self.moves.of(task);
        if moves.len() == MOVES_KEPT {
            moves.pop_front();
        }
        moves.push_back((time_ns, from_cpu));
    }

    /// After a gap, nobody knows who is on a CPU.
    pub(crate) fn lost(&mut self) {
        self.cpus.iter_mut().for_each(|cpu| cpu.current = None);
    }

    /// Divides a wait that has just ended among its holders, longest first. The parts add up to it.
    pub(crate) fn divide(&mut self, wait: &Interval, parts: &mut Vec<(Holder, u64)>) {
        parts.clear();
        let moves = self.moves.of(wait.task);
        let overflowed = moves.len() == MOVES_KEPT && moves[0].0 > wait.start_ns;
        let mut from_ns = if overflowed { moves[0].0 } else { wait.start_ns };
        for (until_ns, cpu) in moves.drain(..).chain([(wait.end_ns, wait.cpu)]) {
            let until_ns = until_ns.clamp(from_ns, wait.end_ns.max(from_ns));
            if let Some(cpu) = self.cpus.get(cpu as usize) {
                let open = cpu.current.map(|(thread, start_ns)| Run {
                    start_ns,
                    end_ns: u64::MAX,
                    thread,
                });
                let runs = open.iter().chain(cpu.runs.iter().rev());
                for run in runs.take_while(|run| run.end_ns > from_ns) {
                    let held_ns =
                        run.end_ns.min(until_ns).saturating_sub(run.start_ns.max(from_ns));
                    if held_ns > 0 {
                        parts.push((run.thread.map_or(Holder::Idle, Holder::Task), held_ns));
                    }
                }
            }
            from_ns = until_ns;
        }
        let key = |holder: &Holder| match holder {
            Holder::Task(thread) => Some(thread.id),
            Holder::Idle | Holder::Unseen => None,
        };
        parts.sort_unstable_by_key(|(holder, _)| key(holder));
        parts.dedup_by(|later, first| {
            let same = key(&later.0) == key(&first.0);
            first.1 += if same { later.1 } else { 0 };
            same
        });
        let seen_ns = parts.iter().map(|&(_, held_ns)| held_ns).sum();
        let unseen_ns = (wait.end_ns - wait.start_ns).saturating_sub(seen_ns);
        parts.extend((unseen_ns > 0).then_some((Holder::Unseen, unseen_ns)));
        parts.sort_unstable_by_key(|(holder, held_ns)| (Reverse(*held_ns), key(holder)));
    }
}
