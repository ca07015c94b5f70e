//! Keeps the host listed, and runs the tasks that come back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use perfscope_base::proc;
use perfscope_core::{Error, ErrorKind, Notice, Result, Target};

use super::sampler::{Batch, Plan, sample};
use super::{Agent, Teller};
use crate::Task;
use crate::task::is_chosen_process;
use crate::wire::{self, Host, TaskProgress};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const MAX_RUNNING: usize = 4;
/// More than a collector runs at once, so that none that has ended here is started again.
const MAX_REMEMBERED: usize = 128;
const MAX_ERROR_CHARS: usize = 200;

struct Running<'scope> {
    id: String,
    stop: Arc<AtomicBool>,
    thread: ScopedJoinHandle<'scope, Result<()>>,
}

struct Tasks<'scope> {
    running: Vec<Running<'scope>>,
    ended: VecDeque<TaskProgress>,
}

/// Beats until the other end of `alive` is dropped.
pub(super) fn beat(
    agent: &Agent,
    host: Host,
    alive: &Receiver<()>,
    batches: &Sender<Batch>,
    teller: &Teller,
) {
    std::thread::scope(|scope| {
        let mut tasks = Tasks { running: Vec::new(), ended: VecDeque::new() };
        let send = |tasks: &Tasks<'_>| {
            let running = tasks
                .running
                .iter()
                .map(|task| TaskProgress { id: task.id.clone(), ..Default::default() });
            let host = Host {
                tasks: running.chain(tasks.ended.iter().cloned()).collect(),
                ..host.clone()
            };
            agent.heartbeat(host)
        };
        let mut pause = if host.takes_tasks { Duration::ZERO } else { LONGEST_PAUSE };
        while alive.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            pause = agent.interval.min(LONGEST_PAUSE);
            tasks.reap(false, teller);
            match send(&tasks) {
                // The agent's own word counts, whatever the collector sends.
                Ok(due) if host.takes_tasks => {
                    tasks.follow(&due.tasks, scope, agent, batches, teller)
                }
                Ok(_) => {}
                Err(status) => teller.notice(Notice::new(
                    "collector_unreachable",
                    agent.client.error(&status).to_string(),
                )),
            }
        }
        if !tasks.running.is_empty() {
            tasks.running.iter().for_each(|task| task.stop.store(true, Ordering::Relaxed));
            tasks.reap(true, teller);
            let _ = send(&tasks);
        }
    });
}

impl<'scope> Tasks<'scope> {
    fn reap(&mut self, waits: bool, teller: &Teller) {
        let over: Vec<_> =
            self.running.extract_if(.., |task| waits || task.thread.is_finished()).collect();
        for Running { id, thread, .. } in over {
            self.end(id, super::join(thread), teller);
        }
    }

    fn end(&mut self, id: String, outcome: Result<()>, teller: &Teller) {
        let error = outcome.err().map(|error| error.to_string());
        teller.notice(Notice::progress(
            "task",
            match &error {
                Some(error) => format!("task {id} failed: {error}"),
                None => format!("task {id} has ended"),
            },
        ));
        let mut error = error.unwrap_or_default();
        error.truncate(error.floor_char_boundary(MAX_ERROR_CHARS));
        self.ended.push_front(TaskProgress { id, ended: true, error });
        self.ended.truncate(MAX_REMEMBERED);
    }

    fn follow<'env>(
        &mut self,
        due: &[wire::Task],
        scope: &'scope Scope<'scope, 'env>,
        agent: &'env Agent,
        batches: &'env Sender<Batch>,
        teller: &'env Teller,
    ) {
        for task in self.running.iter().filter(|task| due.iter().all(|due| due.id != task.id)) {
            task.stop.store(true, Ordering::Relaxed);
        }
        for task in due.iter().filter(|task| wire::check_name("an id", &task.id).is_ok()) {
            let mut known = self
                .running
                .iter()
                .map(|task| &task.id)
                .chain(self.ended.iter().map(|task| &task.id));
            if known.any(|id| *id == task.id) {
                continue;
            }
            let plan = match self.running.len() {
                ..MAX_RUNNING => plan(task, agent.interval),
                _ => {
                    Err(Error::usage(format!("the agent was running {MAX_RUNNING} tasks already")))
                }
            };
            match plan {
                Ok(plan) => {
                    teller.notice(Notice::progress("task", format!("task {} starts", task.id)));
                    let stop = Arc::<AtomicBool>::default();
                    let flag = Arc::clone(&stop);
                    let thread =
                        scope.spawn(move || sample(agent, &plan, &flag, batches, teller).map(drop));
                    self.running.push(Running { id: task.id.clone(), stop, thread });
                }
                Err(error) => self.end(task.id.clone(), Err(error), teller),
            }
        }
    }
}

fn plan(order: &wire::Task, interval: Duration) -> Result<Plan> {
    let Task { pids, processes, cgroups, rate, max_depth, duration, .. } =
        Task::from_wire(order).map_err(Error::input)?;
    let mut target = Target::machine();
    (target.pids, target.cgroups) = (pids, cgroups);
    if !processes.is_empty() {
        let found = processes_named(&processes);
        if found.is_empty() {
            return Err(Error::new(
                ErrorKind::NoTarget,
                format!("no process is called {}", processes.join(" or ")),
            ));
        }
        target.pids.extend(found);
        target.pids.sort_unstable();
        target.pids.dedup();
    }
    Ok(Plan {
        target,
        rate,
        max_depth,
        duration: Some(duration),
        interval: Some(interval),
        task: order.id.clone(),
    })
}

fn processes_named(globs: &[String]) -> Vec<u32> {
    let is_named = |&pid: &u32| proc::name(pid).is_some_and(|name| is_chosen_process(globs, &name));
    proc::processes().into_iter().filter(is_named).collect()
}
