//! The scheduler analyzers.

mod locks;
mod recorded;
mod run_delay;

use perfscope_analyzers::sched::{Caches, Migrations, OffCpu, OnCpu, States, TaskState};
use perfscope_core::CpuSet;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::in_kernel::EngineOptions;
use crate::values::nanoseconds;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time spent running, waiting for a CPU and asleep
    TaskState(TaskStateArgs),
    /// How long runnable tasks wait for a CPU, and who holds it
    Rundelay(run_delay::Args),
    /// Who ran on each CPU
    Oncpu(OnCpuArgs),
    /// Blocked time by stack, or a wall-clock profile
    Offcpu(OffCpuArgs),
    /// Contended locks, with the stacks that wait and those that hold
    Locks(locks::Args),
    /// Moves between CPUs, and whether they keep a cache
    SchedMigrate(MigrateArgs),
    /// Record the scheduler, and study the recording as perf sched does
    Sched(recorded::Args),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::TaskState(args) => args.run(),
            Self::Rundelay(args) => args.run(),
            Self::Oncpu(args) => args.run(),
            Self::Offcpu(args) => args.run(),
            Self::Locks(args) => args.run(),
            Self::SchedMigrate(args) => args.run(),
            Self::Sched(args) => args.run(),
        }
    }
}

#[derive(clap::Args)]
struct StateArgs {
    /// Only interruptible sleep; with -D, both kinds of sleep
    #[arg(short = 'S', long)]
    interruptible: bool,
    /// Only uninterruptible sleep
    #[arg(short = 'D', long)]
    uninterruptible: bool,
    /// Everything but interruptible sleep
    #[arg(long, conflicts_with = "interruptible")]
    no_interruptible: bool,
}

impl StateArgs {
    fn states(&self) -> States {
        match (self.interruptible, self.uninterruptible) {
            (true, true) => States::Sleeps,
            (true, false) => States::Interruptible,
            (false, true) => States::Uninterruptible,
            (false, false) if self.no_interruptible => States::NotInterruptible,
            (false, false) => States::All,
        }
    }
}

/// A `--filter` glob. The kernel cuts names at 15 bytes, so a longer one would never match.
fn name_glob(text: &str) -> Result<String, String> {
    const LONGEST: usize = 15;
    match text.get(..LONGEST) {
        _ if text.is_empty() => Err("a name cannot be empty".into()),
        Some(kept) if text.len() > LONGEST && !text.contains(['*', '?', '[']) => {
            Err(format!("the kernel keeps {LONGEST} bytes of a task's name; write '{kept}'"))
        }
        _ => Ok(text.into()),
    }
}

fn refuse_exclusions(shared: &Shared) -> Result<(), Failure> {
    shared.filters.refuse("the scheduler's states are worked out from every event")?;
    match shared.target.exclude()? {
        Some(_) => Err(Failure::usage(
            "the scheduler does not tell user time from kernel time; `perfscope profile` does",
        )),
        None => Ok(()),
    }
}

#[derive(clap::Args)]
pub(crate) struct TaskStateArgs {
    #[command(flatten)]
    states: StateArgs,
    /// Print each wait that is longer (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    /// Only tasks with these names; globs are allowed
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = name_glob)]
    filter: Vec<String>,
    /// Rows for each thread
    #[arg(long)]
    perins: bool,
    #[command(flatten)]
    shared: Shared,
}

impl TaskStateArgs {
    fn run(self) -> Outcome {
        refuse_exclusions(&self.shared)?;
        let analyzer = TaskState::new().states(self.states.states()).comms(self.filter);
        let analyzer = analyzer.per_thread(self.perins).slower_than_ns(self.than);
        self.shared.run(analyzer.stacks(self.shared.wants_stacks()))
    }
}

#[derive(clap::Args)]
pub(crate) struct OnCpuArgs {
    /// Also a row for each task on each CPU, with its number of runs and the longest
    #[arg(long)]
    detail: bool,
    /// Merge tasks of the same name
    #[arg(long)]
    only_comm: bool,
    /// Only runs whose closing sched_switch passes this filter, as 'prev_comm ~ "java*"'
    #[arg(long)]
    filter: Option<String>,
    #[command(flatten)]
    shared: Shared,
}

impl OnCpuArgs {
    fn run(mut self) -> Outcome {
        // Here it chooses runs, which needs no eBPF.
        let priorities = self.shared.filters.prio.take();
        refuse_exclusions(&self.shared)?;
        let analyzer = OnCpu::new().detail(self.detail).by_name(self.only_comm).filter(self.filter);
        self.shared.run(analyzer.priorities(priorities.as_ref().map(CpuSet::iter)))
    }
}

#[derive(clap::Args)]
pub(crate) struct OffCpuArgs {
    #[command(flatten)]
    states: StateArgs,
    /// Only waits that are longer (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    /// Only tasks with these names; globs are allowed
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = name_glob)]
    filter: Vec<String>,
    /// Also the task and stack that ended each wait
    #[arg(long, alias = "waker")]
    wakers: bool,
    /// Add time on the CPU and waits for it, so that stacks add up to the wall clock
    #[arg(long, alias = "wall", conflicts_with_all = ["than", "interruptible", "uninterruptible", "no_interruptible"])]
    wall_clock: bool,
    /// Samples a second of time on the CPU [default: 499]
    #[arg(short = 'F', long, value_name = "HZ", requires = "wall_clock", value_parser = clap::value_parser!(u64).range(1..=50_000))]
    freq: Option<u64>,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    shared: Shared,
}

impl OffCpuArgs {
    fn run(self) -> Outcome {
        const DEFAULT_HZ: u64 = 499;
        refuse_exclusions(&self.shared)?;
        let analyzer = OffCpu::new().states(self.states.states()).comms(self.filter);
        let frequency = self.wall_clock.then(|| self.freq.unwrap_or(DEFAULT_HZ));
        let analyzer = analyzer.slower_than_ns(self.than).wakers(self.wakers).wall_clock(frequency);
        self.engine.run(analyzer.whole_stacks(self.shared.stacks.take_stacks), &self.shared)
    }
}

#[derive(clap::Args)]
pub(crate) struct MigrateArgs {
    /// Print each migration
    #[arg(long)]
    detail: bool,
    /// Only the sched_migrate_task events that pass this filter
    #[arg(long)]
    filter: Option<String>,
    #[command(flatten)]
    shared: Shared,
}

impl MigrateArgs {
    fn run(self) -> Outcome {
        if self.shared.output.heatmap.is_some() {
            return Err(Failure::usage("a migration has no length to draw in a heat map"));
        }
        // Only those two show stacks.
        let detail =
            self.detail || self.shared.stacks.are_asked_for() && !self.shared.output.needs_stacks();
        let analyzer = Migrations::new(Caches::this_machine()).filter(self.filter).detail(detail);
        self.shared.run(analyzer.stacks(self.shared.wants_stacks()))
    }
}
