//! `sched replay`: threads that run, sleep and wake each other as the recorded tasks did.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use perfscope_core::{Error, Event, Loss, Result, Slot, Target};
use rustc_hash::FxHashMap;
use rustix::time::{ClockId, clock_gettime};

use crate::report::{Cell, Column, Report, Table};
use crate::task_model::{Interval, Model, PerTask, State, TaskId};
use crate::{Analyzer, Context, Needs, TaskName, row};

const MAX_THREADS: usize = 10_000;
const MAX_STEPS: u64 = 20_000_000;
/// How often a waiting thread looks at the stop flag.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Burn this much CPU time.
    Run(Nanos),
    /// Something that is not replayed, such as a timer or a disk, ends this sleep.
    Sleep(Nanos),
    Wait,
    Wake(usize),
}

type Nanos = u64;

#[derive(Debug, Default)]
struct Program {
    name: TaskName,
    steps: Vec<Step>,
    /// The recording up to here is in `steps`.
    until_ns: u64,
    running: bool,
}

impl Program {
    fn advance(&mut self, time_ns: u64, step: fn(Nanos) -> Step) {
        if time_ns > self.until_ns {
            self.steps.push(step(time_ns - self.until_ns));
            self.until_ns = time_ns;
        }
    }
}

/// What one replay took.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replayed {
    /// From the start of the first thread to the end of the last.
    pub wall_ns: u64,
    /// The CPU time of all threads.
    pub cpu_ns: u64,
}

/// Learns a workload from events, as an analyzer, and can then [play](Self::play) it any number of times.
#[derive(Debug, Default)]
pub struct Replay {
    model: Model,
    numbers: PerTask<Option<usize>>,
    /// By kernel tid. A waker may have exited by the time that its wakeup reaches another CPU.
    ended: FxHashMap<u32, usize>,
    programs: Vec<Program>,
    start_ns: Option<u64>,
    intervals: u64,
}

impl Replay {
    /// An empty workload.
    pub fn new() -> Self {
        Self::default()
    }

    fn number(&mut self, task: TaskId, start_ns: u64) -> usize {
        *self.numbers.of(task).get_or_insert_with(|| {
            self.programs.push(Program { until_ns: start_ns, ..Program::default() });
            self.programs.len() - 1
        })
    }

    /// The program of the task that ended a wait, if that task is replayed too.
    fn waker(&mut self, interval: &Interval) -> Option<usize> {
        let waker = interval.waker.filter(|waker| !waker.is_interrupt())?;
        match self.model.find(waker.kernel_tid()) {
            Some(task) => self.numbers.of(task.id).filter(|_| task.id != interval.task),
            None => self.ended.get(&waker.kernel_tid()).copied(),
        }
    }

    fn learn(&mut self, cx: &mut Context<'_>) {
        let start_ns = *self.start_ns.get_or_insert(cx.span().start);
        for position in 0..self.model.intervals().len() {
            let interval = self.model.intervals()[position];
            let thread = *self.model.thread(interval.task);
            if !self.model.is_wanted(&thread) {
                continue;
            }
            let own = self.number(interval.task, start_ns);
            self.ended.extend((interval.next == State::Dead).then_some((thread.kernel_tid, own)));
            let end_ns = interval.end_ns;
            // Each wait is added after all that its waker did before, so the threads cannot deadlock.
            let woken = interval.next == State::Runnable && interval.state != State::Runnable;
            let waker = if woken && interval.state != State::Running {
                self.waker(&interval)
            } else {
                None
            };
            if let Some(waker) = waker.map(|waker| &mut self.programs[waker]) {
                if waker.running {
                    waker.advance(end_ns, Step::Run);
                }
                waker.steps.push(Step::Wake(own));
            }
            let program = &mut self.programs[own];
            match interval.state {
                _ if waker.is_some() => program.steps.push(Step::Wait),
                State::Running if interval.wanted => program.advance(end_ns, Step::Run),
                // How long it waits for a CPU is for this machine's scheduler to decide.
                State::Runnable => {}
                _ => program.advance(end_ns, Step::Sleep),
            }
            program.until_ns = program.until_ns.max(end_ns);
            program.running = interval.next == State::Running && cx.target().has_cpu(interval.cpu);
            program.name = thread.name;
            self.intervals += 1;
        }
        if self.programs.len() > MAX_THREADS || self.intervals > MAX_STEPS {
            cx.fail(Error::input(format!(
                "the recording has more than {MAX_THREADS} tasks or {MAX_STEPS} steps to replay; narrow it with -p"
            )));
        }
    }

    /// Runs the workload once on this machine. It gives `None` if `stop` was set meanwhile.
    pub fn play(&self, stop: &AtomicBool) -> Result<Option<Replayed>> {
        let stage = Stage {
            doorbells: self.programs.iter().map(|_| Default::default()).collect(),
            stop,
            failed: AtomicBool::new(false),
        };
        thread::scope(|scope| {
            let (mut threads, stage) = (Vec::new(), &stage);
            for (own, program) in self.programs.iter().enumerate() {
                let name = String::from_utf8_lossy(&program.name).replace('\0', "");
                let builder = thread::Builder::new().name(format!(":{name}")).stack_size(128 << 10);
                let thread = builder.spawn_scoped(scope, move || stage.perform(own, program));
                threads.push(thread.map_err(|cause| {
                    stage.failed.store(true, Ordering::Relaxed);
                    Error::io(format!("start {} threads", self.programs.len()), cause)
                })?);
            }
            let started = Instant::now();
            (0..threads.len()).for_each(|own| stage.ring(own));
            let cpu_ns = threads.into_iter().map(|thread| thread.join().unwrap_or(0)).sum();
            let wall_ns = started.elapsed().as_nanos() as u64;
            Ok((!stage.is_over()).then_some(Replayed { wall_ns, cpu_ns }))
        })
    }
}

struct Stage<'a> {
    /// The wakeups that each thread has not taken yet.
    doorbells: Vec<(Mutex<u64>, Condvar)>,
    stop: &'a AtomicBool,
    failed: AtomicBool,
}

impl Stage<'_> {
    fn is_over(&self) -> bool {
        self.stop.load(Ordering::Relaxed) || self.failed.load(Ordering::Relaxed)
    }

    fn ring(&self, thread: usize) {
        let (count, bell) = &self.doorbells[thread];
        *count.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        bell.notify_one();
    }

    fn wait(&self, thread: usize) {
        let (count, bell) = &self.doorbells[thread];
        let mut count = count.lock().unwrap_or_else(PoisonError::into_inner);
        while *count == 0 && !self.is_over() {
            count = bell.wait_timeout(count, PATIENCE).unwrap_or_else(PoisonError::into_inner).0;
        }
        *count = count.saturating_sub(1);
    }

    /// Gives the CPU time that it took.
    fn perform(&self, own: usize, program: &Program) -> Nanos {
        self.wait(own);
        // The cost of sleeping and waking is inside the recorded runs, so it is not added to them.
        let start_ns = thread_cpu_ns();
        let mut due_ns = start_ns;
        for &step in program.steps.iter().take_while(|_| !self.is_over()) {
            match step {
                Step::Run(length_ns) => {
                    due_ns = due_ns.saturating_add(length_ns);
                    while thread_cpu_ns() < due_ns && !self.is_over() {}
                }
                Step::Sleep(length_ns) => {
                    let (began, length) = (Instant::now(), Duration::from_nanos(length_ns));
                    while let Some(left) =
                        length.checked_sub(began.elapsed()).filter(|_| !self.is_over())
                    {
                        thread::sleep(left.min(PATIENCE));
                    }
                }
                Step::Wait => self.wait(own),
                Step::Wake(other) => self.ring(other),
            }
        }
        thread_cpu_ns() - start_ns
    }
}

fn thread_cpu_ns() -> Nanos {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Analyzer for Replay {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events(self.model.watch.requests())
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.model.bind(slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.model.event(slot, event, cx);
        self.learn(cx);
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.model.lost(loss, cx);
        self.learn(cx);
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let coverage = self.model.flush(cx);
        self.learn(cx);
        let (mut runs, mut run_ns, mut sleeps, mut wakeups) = (0u64, 0u64, 0u64, 0u64);
        for step in self.programs.iter().flat_map(|program| &program.steps) {
            match *step {
                Step::Run(length_ns) => {
                    (runs, run_ns) = (runs + 1, run_ns.saturating_add(length_ns))
                }
                Step::Sleep(_) => sleeps += 1,
                Step::Wake(_) => wakeups += 1,
                Step::Wait => {}
            }
        }
        let columns = ["tasks", "runs", "timed_sleeps", "wakeups", "run_ns", "recorded_ns"];
        let mut table = Table::new("replay_workload").with_columns(columns.map(Column::gauge));
        let recorded_ns = cx.span().end.saturating_sub(self.start_ns.unwrap_or(0));
        let tasks = self.programs.len();
        table.push(row![
            tasks,
            runs,
            sleeps,
            wakeups,
            Cell::Nanos(run_ns),
            Cell::Nanos(recorded_ns)
        ]);
        coverage.report([table])
    }
}
