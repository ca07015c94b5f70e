//! `sched`: perf's commands on a recording of the scheduler.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args as _, FromArgMatches};
use perfscope_analyzers::report::{Cell, Column, Table};
use perfscope_analyzers::sched::{Latency, LatencyOrder, Replay, SwitchMap, TimeHistory};
use perfscope_analyzers::{Analyzer, Collected, Output, Run, row};
use perfscope_core::{CpuSet, Source};

use crate::analyze::{OutputOptions, Shared, stop_on_signals};
use crate::failure::{Failure, Outcome};
use crate::record::{RecordArgs, ScriptArgs, files};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The recording to read: perf.data, trace.dat or ftrace text; - is stdin [default: perf.data]
    #[arg(short, long, value_name = "FILE", global = true)]
    input: Option<PathBuf>,
    /// Read a file of any owner (always done)
    #[arg(short = 'f', long = "force", global = true)]
    _force: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Record the whole machine's scheduler; takes the options of `perfscope record`
    #[command(disable_help_flag = true)]
    Record(Passed),
    /// Print the events; takes the options of `perfscope script`
    #[command(disable_help_flag = true)]
    Script(Passed),
    /// Each task's run time and waits for a CPU
    Latency(LatencyArgs),
    /// Who is on each CPU after every switch
    Map(MapArgs),
    /// Every run, with the waits before it
    Timehist(TimehistArgs),
    /// Run threads that work, sleep and wake each other as the recorded ones did
    Replay(ReplayArgs),
}

impl Args {
    pub(super) fn run(self) -> Outcome {
        let input = &self.input.clone().unwrap_or_else(files::usual_input);
        match self.command {
            Command::Record(_) if self.input.is_some() => {
                Err(Failure::usage("record reads no file; -o names the one that it writes"))
            }
            Command::Record(passed) => passed.record(),
            Command::Script(passed) => passed.script(self.input),
            Command::Latency(args) => args.run(input),
            Command::Map(args) => args.run(input),
            Command::Timehist(args) => args.run(input),
            Command::Replay(args) => args.run(input),
        }
    }
}

/// Words for another command to read.
#[derive(clap::Args)]
struct Passed {
    #[arg(value_name = "OPTIONS", trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

impl Passed {
    fn record(self) -> Outcome {
        // The glob finds sched_waking where the kernel has it, beside sched_wakeup and sched_wakeup_new.
        const EVENTS: &str = "sched:sched_switch,sched:sched_wak[ie][nu]*,sched:sched_migrate_task,\
                              sched:sched_stat_runtime,sched:sched_process_fork";
        let command = RecordArgs::augment_args(clap::Command::new("perfscope sched record"));
        let mut command =
            command.after_help(None::<&str>).no_binary_name(true).args_override_self(true);
        let typed =
            command.try_get_matches_from_mut(&self.words).unwrap_or_else(|error| error.exit());
        if ["pid", "tid", "cgroup"].iter().any(|option| typed.contains_id(option)) {
            return Err(Failure::usage(
                "a task is woken and switched in by others, so the whole machine is recorded; choose \
                 tasks when reading, as in `sched timehist -p PID`, or use `task-state -p PID --record FILE`",
            ));
        }
        let words = ["-a", "-e", EVENTS].map(OsString::from).into_iter().chain(self.words);
        RecordArgs::from_arg_matches(&command.get_matches_from(words))?.run()
    }

    fn script(self, input: Option<PathBuf>) -> Outcome {
        let command = ScriptArgs::augment_args(clap::Command::new("perfscope sched script"));
        let input = input.into_iter().flat_map(|path| ["-i".into(), path.into_os_string()]);
        let matches = command.no_binary_name(true).get_matches_from(input.chain(self.words));
        ScriptArgs::from_arg_matches(&matches)?.run()
    }
}

fn open(input: &Path, output: &OutputOptions) -> Result<Box<dyn Source>, Failure> {
    let mut file = files::FileOptions::default();
    file.input = Some(input.into());
    file.refuse_overwriting(output.file.as_deref())?;
    Ok(Box::new(files::with_progress(perfscope_core::recording::open(input)?)))
}

fn shared(output: OutputOptions, cpus: Option<CpuSet>) -> Result<Shared, Failure> {
    if output.heatmap.is_some() {
        return Err(Failure::usage(
            "for a heat map of the waits, use `rundelay --input FILE --heatmap NAME`",
        ));
    }
    let mut shared = Shared::default();
    (shared.output, shared.target.cpus) = (output, cpus);
    Ok(shared)
}

fn analyze(shared: &Shared, input: &Path, mut analyzer: impl Analyzer) -> Outcome {
    shared.run_with(&mut analyzer, Some(open(input, &shared.output)?))
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SortKey {
    Runtime,
    Switch,
    Avg,
    Max,
}

#[derive(clap::Args)]
struct LatencyArgs {
    /// Only these CPUs
    #[arg(short = 'C', long = "CPU", alias = "cpu", value_name = "LIST")]
    cpus: Option<CpuSet>,
    /// A row for each thread, not for each name
    #[arg(short, long)]
    pids: bool,
    /// What to sort by [default: avg,max,switch,runtime]
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',')]
    sort: Vec<SortKey>,
    #[command(flatten)]
    output: OutputOptions,
}

impl LatencyArgs {
    fn run(self, input: &Path) -> Outcome {
        let order = self.sort.iter().map(|key| match key {
            SortKey::Runtime => LatencyOrder::Runtime,
            SortKey::Switch => LatencyOrder::Switches,
            SortKey::Avg => LatencyOrder::Average,
            SortKey::Max => LatencyOrder::Maximum,
        });
        let analyzer = Latency::new().per_thread(self.pids).order(order.collect());
        analyze(&shared(self.output, self.cpus)?, input, analyzer)
    }
}

#[derive(clap::Args)]
struct MapArgs {
    /// Only these CPUs
    #[arg(short = 'C', long, value_name = "LIST")]
    cpus: Option<CpuSet>,
    /// Leave out CPUs until they switch
    #[arg(long)]
    compact: bool,
    /// Mark these threads or processes with !
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    color_pids: Vec<u32>,
    /// Mark whatever runs on these CPUs with !
    #[arg(long, value_name = "LIST")]
    color_cpus: Option<CpuSet>,
    #[command(flatten)]
    output: OutputOptions,
}

impl MapArgs {
    fn run(self, input: &Path) -> Outcome {
        let map = SwitchMap::new().compact(self.compact);
        let map = map.marked(self.color_pids, self.color_cpus.unwrap_or_default());
        analyze(&shared(self.output, self.cpus)?, input, map)
    }
}

#[derive(clap::Args)]
struct TimehistArgs {
    /// Only these CPUs
    #[arg(short = 'C', long = "cpu", value_name = "LIST")]
    cpus: Option<CpuSet>,
    /// Only these processes
    #[arg(short, long = "pid", value_name = "LIST", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Only these threads
    #[arg(short, long = "tid", value_name = "LIST", value_delimiter = ',')]
    tids: Vec<u32>,
    /// Only the summary of each thread's runs
    #[arg(short, long, conflicts_with_all = ["wakeups", "migrations", "next", "state", "cpu_visual"])]
    summary: bool,
    /// The lines, then the summary
    #[arg(short = 'S', long, conflicts_with = "summary")]
    with_summary: bool,
    /// A line for each wakeup too
    #[arg(short, long)]
    wakeups: bool,
    /// A line for each migration too
    #[arg(short = 'M', long)]
    migrations: bool,
    /// Show the task that runs next
    #[arg(short, long)]
    next: bool,
    /// Show the state in which each task leaves the CPU
    #[arg(long)]
    state: bool,
    /// Show a picture with a place for each CPU
    #[arg(short = 'V', long)]
    cpu_visual: bool,
    /// Only switches to and from the idle task; a summary then says who left the CPUs idle
    #[arg(short = 'I', long)]
    idle_hist: bool,
    /// Only between these times in seconds, as START,END; either may be left out
    #[arg(long, value_name = "SPAN", value_parser = window)]
    time: Option<RangeInclusive<u64>>,
    /// Show stacks if the recording has them (the default)
    #[arg(short = 'g', long = "call-graph", overrides_with = "no_call_graph")]
    _call_graph: bool,
    /// Show no stacks
    #[arg(long)]
    no_call_graph: bool,
    /// Frames to show of each stack
    #[arg(long, value_name = "N", default_value_t = 5)]
    max_stack: usize,
    /// Look for binaries and debug files under this folder
    #[arg(long, value_name = "DIR", value_parser = crate::analyze::StackArgs::folder)]
    symfs: Option<PathBuf>,
    #[command(flatten)]
    output: OutputOptions,
}

fn window(text: &str) -> Result<RangeInclusive<u64>, String> {
    let time = |text: &str, default| match text {
        "" => Ok(default),
        _ => perfscope_core::parse_duration_ns(text, perfscope_core::TimeUnit::Seconds)
            .map_err(|error| error.to_string()),
    };
    let (start, end) = text.split_once(',').ok_or("write START,END in seconds, as 102.5,103")?;
    let window = time(start, 0)?..=time(end, u64::MAX)?;
    if window.is_empty() { Err("it ends before it starts".into()) } else { Ok(window) }
}

impl TimehistArgs {
    fn run(self, input: &Path) -> Outcome {
        let history = TimeHistory::new()
            .lines(!self.summary)
            .summary(self.summary || self.with_summary)
            .wakeups(self.wakeups)
            .migrations(self.migrations)
            .next(self.next)
            .state(self.state)
            .visual(self.cpu_visual)
            .only_idle(self.idle_hist)
            .max_depth((!self.no_call_graph).then_some(self.max_stack))
            .window_ns(self.time.unwrap_or(0..=u64::MAX));
        let mut shared = shared(self.output, self.cpus)?;
        (shared.target.pids, shared.target.tids) = (self.pids, self.tids);
        shared.stacks.symfs = self.symfs;
        analyze(&shared, input, history)
    }
}

#[derive(clap::Args)]
struct ReplayArgs {
    /// How many times; -1 goes on until interrupted
    #[arg(short, long, value_name = "N", default_value_t = 10, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    repeat: i64,
    /// Only these processes
    #[arg(short, long = "pid", value_name = "LIST", value_delimiter = ',')]
    pids: Vec<u32>,
    #[command(flatten)]
    output: OutputOptions,
}

impl ReplayArgs {
    fn run(self, input: &Path) -> Outcome {
        let mut shared = shared(self.output, None)?;
        shared.output.refuse_unfillable(perfscope_analyzers::Gives::TABLES)?;
        shared.target.pids = self.pids;
        let (mut replay, mut learned) = (Replay::new(), Collected::default());
        Run::new(shared.target.with_command(&[])?).source(
            &mut *open(input, &shared.output)?,
            &mut replay,
            &mut learned,
        )?;
        stop_on_signals(&shared.stop)?;
        let mut outputs = shared.output.open(false, false)?;
        learned.notices.iter().for_each(|notice| outputs.notice(notice));
        let summary = learned.reports.pop();
        learned.reports.iter().try_for_each(|report| outputs.report(report))?;

        let columns = ["run", "wall_ns", "mean_wall_ns", "cpu_ns"].map(Column::gauge);
        let schema = Table::new("replay").with_columns(columns.map(|column| column.width(14)));
        let mut all_ns = 0;
        for run in 1..=u64::try_from(self.repeat).unwrap_or(u64::MAX) {
            outputs.flush()?;
            let Some(played) = replay.play(&shared.stop)? else { break };
            all_ns += played.wall_ns;
            let [wall, mean, cpu] = [played.wall_ns, all_ns / run, played.cpu_ns].map(Cell::Nanos);
            outputs.row(&schema, &row![run, wall, mean, cpu])?;
        }
        summary.iter().try_for_each(|report| outputs.report(report))?;
        outputs.close()?;
        Ok(ExitCode::SUCCESS)
    }
}
