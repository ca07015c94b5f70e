//! `stat`.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use perfscope_analyzers::export::ExportFormat;
use perfscope_analyzers::probes::InstalledProbes;
use perfscope_analyzers::render::Format;
use perfscope_analyzers::report::Report;
use perfscope_analyzers::stat::{CpuGroup, MAX_SLICES, Split, Stat, Style};
use perfscope_analyzers::{Output, Run};
use perfscope_core::counters::{Counter, CounterBuilder, CounterSource, Metric};
use perfscope_core::{CpuSet, EventKind, Notice, Target};

use super::events::EventArgs;
use crate::analyze::{OutputOptions, Outputs, Shared, TargetOptions, stop_on_signals};
use crate::failure::{Failure, Outcome};
use crate::notices::tell;
use crate::record::files::FileOptions;
use crate::values::{milliseconds, nanoseconds, seconds};

const SECOND_NS: u64 = 1_000_000_000;

#[derive(clap::Args)]
#[command(mut_arg("exclude_host", |arg| arg.short(None)))]
#[command(mut_arg("exclude_user", |arg| arg.alias("all-kernel")))]
#[command(mut_arg("exclude_kernel", |arg| arg.alias("all-user")))]
#[command(mut_arg("flame_graph", |arg| arg.hide(true)), mut_arg("heatmap", |arg| arg.hide(true)))]
#[command(mut_arg("histogram", |arg| arg.hide(true)), mut_arg("verbose", |arg| arg.hide(true)))]
#[command(mut_arg("export", |arg| arg.help("Also write .html or .parquet; repeatable")))]
#[command(mut_arg("input", |arg| arg.requires("events")))]
#[command(mut_arg("record", |arg| arg.requires("events")))]
pub(crate) struct StatArgs {
    #[command(flatten)]
    events: EventArgs,
    /// Report this often, and at the end (a bare number is milliseconds)
    #[arg(short, long, visible_short_alias = 'I', alias = "interval-print", value_name = "TIME", value_parser = milliseconds)]
    interval: Option<u64>,
    /// Stop after this many intervals
    #[arg(long, value_name = "N", requires = "interval", conflicts_with_all = ["duration", "timeout"], value_parser = clap::value_parser!(u64).range(1..))]
    interval_count: Option<u64>,
    /// Also list the count of each slice of this length [default interval: about 1s]
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    period: Option<u64>,
    /// Stop after this long (a bare number is seconds)
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    duration: Option<u64>,
    /// The same, where a bare number is milliseconds
    #[arg(long, value_name = "TIME", value_parser = milliseconds, conflicts_with = "duration")]
    timeout: Option<u64>,
    /// Run the command this many times, and give the mean with its spread
    #[arg(short, long, value_name = "N", requires = "words", conflicts_with_all = ["interval", "period", "per_thread", "perins", "prometheus"], value_parser = clap::value_parser!(u32).range(1..))]
    repeat: Option<u32>,
    /// A shell command to run before each run
    #[arg(long, value_name = "COMMAND")]
    pre: Option<OsString>,
    /// A shell command to run after each run
    #[arg(long, value_name = "COMMAND")]
    post: Option<OsString>,
    /// Write dirty pages to disk before each run
    #[arg(short = 'S', long)]
    sync: bool,
    /// Give each CPU its own lines
    #[arg(short = 'A', long, alias = "per-cpu", group = "split")]
    no_aggr: bool,
    /// Give each core its own lines
    #[arg(long, group = "split", conflicts_with_all = ["input", "record"])]
    per_core: bool,
    /// Give each socket its own lines
    #[arg(long, group = "split", conflicts_with_all = ["input", "record"])]
    per_socket: bool,
    #[arg(skip)]
    cpu_groups: Vec<CpuGroup>,
    #[arg(skip)]
    named_metrics: Vec<Metric>,
    /// Give each thread of the target its own lines, with what it goes on to create
    #[arg(long, group = "split")]
    per_thread: bool,
    /// --per-thread for tasks, and -A otherwise
    #[arg(long, group = "split")]
    perins: bool,
    /// Leave out the threads and children that the target creates
    #[arg(long)]
    no_inherit: bool,
    /// Print bare fields with this between them
    #[arg(short = 'x', long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    field_separator: Option<String>,

    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    files: FileOptions,
    #[command(flatten)]
    output: OutputOptions,
    /// A command to launch and count
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    words: Vec<OsString>,
}

/// Keeps the table that ends each run, so that only the last is printed, and last.
struct HoldSummary<'a> {
    outputs: &'a mut Outputs,
    summary: Report,
    told: Vec<Notice>,
}

impl Output for HoldSummary<'_> {
    fn report(&mut self, report: &Report) -> perfscope_core::Result<()> {
        if report.table("summary").is_none() {
            return self.outputs.report(report);
        }
        self.summary = report.clone();
        Ok(())
    }

    fn raw(&mut self, bytes: &[u8]) -> perfscope_core::Result<()> {
        self.outputs.raw(bytes)
    }

    fn notice(&mut self, notice: &Notice) {
        if !self.told.contains(notice) {
            self.told.push(notice.clone());
            self.outputs.notice(notice);
        }
    }

    fn flush(&mut self) -> perfscope_core::Result<()> {
        self.outputs.flush()
    }
}

impl StatArgs {
    pub(super) fn run(mut self) -> Outcome {
        self.settle()?;
        let mut target = self.target.with_command(&self.words)?;
        target.all_tasks |= !self.events.cgroup.is_empty();
        // As in perf, CPUs and a command mean all that runs there while the command does.
        target.all_tasks |= target.cpus.is_some() && target.follows_command();
        let by_thread = target.is_tasks() && target.cgroups.is_empty();
        let is_by_cpu = self.no_aggr || self.perins || target.cpus.is_some();
        let whole_cores = !target.is_tasks() && self.events.cgroup.is_empty() && !is_by_cpu;
        let counters;
        (counters, self.named_metrics) =
            self.events.counters(by_thread, whole_cores, self.target.exclude()?)?;
        let split = match () {
            () if self.per_thread && !by_thread && self.files.input.is_none() => {
                return Err(Failure::usage("--per-thread needs tasks: -p, -t or a command"));
            }
            () if self.per_thread || self.perins && by_thread => Split::Thread,
            () if self.no_aggr || self.perins || self.per_core || self.per_socket => Split::Cpu,
            () => Split::Event,
        };
        if self.files.input.is_some() || self.files.record.is_some() || self.words == ["help"] {
            let stat = self.configure(Stat::of_samples(&counters), split, &target);
            return self.count_samples(stat, &counters);
        }
        let lumps = target.follows_command() && !self.no_inherit && self.interval.is_some();
        if split == Split::Thread && lumps {
            tell(Notice::new(
                "threads_lumped",
                "by intervals, the command's line includes all the threads that it creates; to tell them \
                 apart, leave out the interval, or use -p once they exist",
            ));
        }
        if split == Split::Cpu && target.cpus.is_none() {
            target.cpus = Some(CpuSet::online()?);
        }
        if let Some(cpus) = target.cpus.as_ref().filter(|_| self.per_core || self.per_socket) {
            self.cpu_groups = CpuGroup::of(cpus, self.per_core)?;
        }
        let stop = Arc::default();
        stop_on_signals(&stop)?;
        let mut probes = InstalledProbes::default();
        let mut placed = install(&counters, &target, &mut probes)?;
        let is_tracepoint =
            |counter: &Counter| matches!(counter.request.kind, EventKind::Tracepoint { .. });
        let awaits_files = probes.awaits_files() && !self.needs_live_counters();
        if (probes.needs_samples() || awaits_files) && placed.iter().all(is_tracepoint) {
            drop(probes);
            let stat = self.configure(Stat::of_samples(&counters), split, &target);
            return self.count_samples(stat, &counters);
        }
        probes.notices().iter().cloned().for_each(tell);
        let open = |builder: CounterBuilder, probes: &mut InstalledProbes| {
            // `--pre` may well have built the program again.
            if probes.are_outdated() {
                placed = install(&counters, &target, probes)?;
            }
            builder.open(&placed)
        };

        let mut outputs = self.output.open(self.interval.is_some(), true)?;
        let mut held =
            HoldSummary { outputs: &mut outputs, summary: Report::new(), told: Vec::new() };
        let status = self.count((&mut probes, open), &target, split, &stop, &mut held);
        probes.final_notices().into_iter().for_each(tell);
        let summarized = held.outputs.report(&held.summary);
        let closed = outputs.close().map_err(Failure::from);
        let status = status?;
        summarized?;
        closed.map(|()| ExitCode::from(status))
    }

    /// Fills in the times that follow from others, and refuses what would have no effect.
    fn settle(&mut self) -> Result<(), Failure> {
        let intervals =
            self.interval_count.zip(self.interval).map(|(n, each)| each.saturating_mul(n));
        self.duration = self.duration.or(self.timeout).or(intervals);
        if self.period.is_some_and(|period| period < 100_000) {
            return Err(Failure::usage(
                "--period must be 100us or more; a bare number is nanoseconds",
            ));
        }
        let usual = SECOND_NS.next_multiple_of(self.period.unwrap_or(1));
        let needs_interval = self.period.is_some() || self.output.prometheus.is_some();
        self.interval = self.interval.or(needs_interval.then_some(usual));
        let (output, slicing) = (&self.output, self.interval.zip(self.period));
        let mut exports = output.export.iter().flat_map(ExportFormat::of);
        let draws =
            exports.any(|format| !matches!(format, ExportFormat::Html | ExportFormat::Parquet));
        Err(Failure::usage(match () {
            () if slicing.is_some_and(|(all, one)| all % one != 0 || all / one > MAX_SLICES) => {
                format!("the interval must be 1 to {MAX_SLICES} whole periods")
            }
            () if self.field_separator.is_some() && output.format != Format::Text => {
                "-x and --format are two layouts; give one".into()
            }
            () if output.verbose > 0 => {
                "-v adds nothing to counts; --format json has all that is known".into()
            }
            () if draws || output.needs_stacks() || output.heatmap.is_some() || output.histogram => {
                "counts have no stacks, latencies or timeline to draw; export .html or .parquet, or try \
                 `perfscope profile`"
                    .into()
            }
            () => return Ok(()),
        }))
    }

    fn configure(&self, stat: Stat, split: Split, target: &Target) -> Stat {
        let list = |ids: &[u32]| ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let mut style = Style::default();
        style.subject = match (&self.files.input, &self.target.cpus) {
            (Some(path), _) => format!("'{}'", path.display()),
            _ if !target.pids.is_empty() => format!("process id '{}'", list(&target.pids)),
            _ if !target.tids.is_empty() => format!("thread id '{}'", list(&target.tids)),
            _ if !target.cgroups.is_empty() => format!("cgroups '{}'", target.cgroups.join(",")),
            _ if target.is_tasks() => format!("'{}'", target.command.join(" ".as_ref()).display()),
            (_, Some(cpus)) => format!("'CPU(s) {cpus}'"),
            _ => "'system wide'".into(),
        };
        style.separator = self.field_separator.as_ref().map(|text| text.replace("\\t", "\t"));
        style.group_digits = self.output.file.is_none() && std::io::stdout().is_terminal();
        style.by_interval = self.interval.is_some();
        stat.split(split)
            .metrics(self.named_metrics.clone())
            .cpu_groups(self.cpu_groups.clone())
            .period_ns(self.period)
            .style((self.output.format == Format::Text).then_some(style))
    }

    fn needs_live_counters(&self) -> bool {
        let has_hooks = self.pre.is_some() || self.post.is_some() || self.sync;
        has_hooks || self.repeat.is_some() || self.no_inherit || !self.events.cgroup.is_empty()
    }

    /// Gives the first exit status that is not 0.
    fn count(
        &self,
        (probes, mut open): (
            &mut InstalledProbes,
            impl FnMut(CounterBuilder, &mut InstalledProbes) -> perfscope_core::Result<CounterSource>,
        ),
        target: &Target,
        split: Split,
        stop: &Arc<AtomicBool>,
        output: &mut HoldSummary<'_>,
    ) -> Result<u8, Failure> {
        let (mut kept, mut status, mut failure) = (None, 0, None);
        for _ in 0..self.repeat.unwrap_or(1) {
            hook("--pre", self.pre.as_ref())?;
            if self.sync {
                rustix::fs::sync();
            }
            let builder = CounterSource::builder(target.clone()).period_ns(self.period);
            let builder = builder.per_thread(split == Split::Thread && self.interval.is_none());
            let mut source = open(builder.inherit(!self.no_inherit), probes)?;
            let stat = kept.get_or_insert_with(|| {
                let stat = self.configure(Stat::of_readings(source.counters()), split, target);
                if self.interval.is_some() { stat } else { stat.keep_runs() }
            });
            let run =
                Run::new(target.clone()).interval_ns(self.interval).duration_ns(self.duration);
            let run = run.stop_flag(Arc::clone(stop));
            let finished = run.source(&mut probes.guarding(&mut source), stat, output)?;
            stat.add_times(source.command_times().filter(|_| target.follows_command()));
            status = if status == 0 { finished.exit_status.unwrap_or(0) } else { status };
            drop(source);
            let is_cut = stop.load(Ordering::Relaxed);
            if is_cut {
                stat.drop_last_run();
            }
            failure = hook("--post", self.post.as_ref()).err();
            if is_cut || failure.is_some() {
                break;
            }
        }
        if let Some(stat) = kept.filter(|_| self.interval.is_none()) {
            stat.conclude(output.outputs)?;
        }
        failure.map_or(Ok(status), Err)
    }

    fn count_samples(self, stat: Stat, counters: &[Counter]) -> Outcome {
        let is_counter = |counter: &Counter| matches!(counter.request.kind, EventKind::Pmu(_));
        if self.files.record.is_some() && counters.iter().any(is_counter) {
            return Err(Failure::usage(
                "--record keeps tracepoints and probes; `perfscope record` samples other events",
            ));
        }
        if self.needs_live_counters() {
            return Err(Failure::usage(
                "--repeat, --pre, --post, --sync, --no-inherit and -G need live counters, not samples",
            ));
        }
        let mut shared = Shared::default();
        (shared.target, shared.output, shared.words) = (self.target, self.output, self.words);
        (shared.interval, shared.duration) = (self.interval, self.duration);
        shared.files = self.files;
        shared.run(stat)
    }
}

/// Replaces `probes` with those among `counters`, and gives the counters as the kernel knows them.
fn install(
    counters: &[Counter],
    target: &Target,
    probes: &mut InstalledProbes,
) -> perfscope_core::Result<Vec<Counter>> {
    let mut requests: Vec<_> = counters.iter().map(|counter| counter.request.clone()).collect();
    *probes = InstalledProbes::default();
    *probes = InstalledProbes::install_for(&mut requests, target)?;
    let mut placed = counters.to_vec();
    placed.iter_mut().zip(requests).for_each(|(counter, request)| counter.request = request);
    Ok(placed)
}

fn hook(option: &str, command: Option<&OsString>) -> Result<(), Failure> {
    let Some(command) = command else { return Ok(()) };
    match std::process::Command::new("sh").arg("-c").arg(command).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(Failure::new(format!("the {option} command failed ({status})"))),
        Err(cause) => Err(Failure::new(format!("cannot run sh for {option}: {cause}"))),
    }
}
