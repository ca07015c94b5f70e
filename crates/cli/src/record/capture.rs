//! `perfscope record`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use perfscope_analyzers::record::{Capture, CaptureOptions, Delayed};
use perfscope_analyzers::session::Session;
use perfscope_analyzers::{Run, Tap};
use perfscope_core::{CpuSet, Error, Rate, Result, StackRequest};

use super::event_lists::EventLists;
use super::files;
use crate::analyze::{TargetOptions, stop_on_signals};
use crate::failure::Outcome;
use crate::notices::Terminal;
use crate::values::{call_graph, milliseconds, seconds, size};

/// perf's default.
const STACK_COPY: u32 = 8192;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  perfscope record -g -- ./server
  perfscope record -a -e sched:sched_switch --filter 'prev_pid != 0' -- sleep 5
  perfscope record -p 1234 --call-graph dwarf -z --switch-output 100M")]
#[command(group = clap::ArgGroup::new("tasks").args(["pid", "tid", "command"]).multiple(true))]
pub(crate) struct RecordArgs {
    #[command(flatten)]
    events: EventLists,
    /// Samples a second, or `max` [default: 4000; every occurrence of a tracepoint]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = frequency, help_heading = "Events")]
    freq: Option<u64>,
    /// One sample in this many occurrences
    #[arg(short, long, value_name = "N", conflicts_with = "freq", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Events")]
    count: Option<u64>,
    /// Take stacks, by frame pointers
    #[arg(short = 'g', help_heading = "Events")]
    stacks: bool,
    /// Take stacks, by fp[,DEPTH], dwarf[,BYTES] or lbr
    #[arg(long, value_name = "METHOD", value_parser = stack_request, help_heading = "Events")]
    call_graph: Option<StackRequest>,
    /// Take the CPU's last branches with each sample
    #[arg(short, long, help_heading = "Events")]
    branch_any: bool,
    /// Take the data address of each sample, and where in the memory hierarchy the data came from
    #[arg(short, long, help_heading = "Events")]
    data: bool,
    /// Keep each event's count in every thread that begins and ends in the run, for `report -T`
    #[arg(short, long, conflicts_with_all = ["all_cpus", "cpu", "cgroup"], requires = "tasks", help_heading = "Events")]
    stat: bool,
    /// Sample only user code
    #[arg(long, alias = "exclude-kernel", conflicts_with = "all_kernel", help_heading = "Events")]
    all_user: bool,
    /// Sample only the kernel
    #[arg(long, alias = "exclude-user", help_heading = "Events")]
    all_kernel: bool,
    /// Take each sample's time, CPU, period and tracepoint fields (always done)
    #[arg(short = 'R', long = "raw-samples", short_aliases = ['T', 'P'], aliases = ["timestamp", "period", "sample-cpu"], action = clap::ArgAction::Count, help_heading = "Events")]
    _always_taken: u8,
    /// Stamp samples with this clock: monotonic, which is also the default
    #[arg(short = 'k', long, value_name = "CLOCK", value_parser = monotonic, help_heading = "Events")]
    clockid: Option<()>,

    /// The whole machine: the default, unless a command is given
    #[arg(short, long, conflicts_with_all = ["pid", "tid", "cgroup"], help_heading = "Target")]
    all_cpus: bool,
    /// Only these CPUs, as 0-3,7
    #[arg(short = 'C', long, value_name = "LIST", help_heading = "Target")]
    cpu: Option<CpuSet>,
    /// These processes, with their new threads and children
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', help_heading = "Target")]
    pid: Vec<u32>,
    /// These threads, with those that they create
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', help_heading = "Target")]
    tid: Vec<u32>,
    /// These cgroups, by path or regular expression
    #[arg(
        short = 'G',
        long,
        alias = "cgroups",
        value_name = "LIST",
        value_delimiter = ',',
        help_heading = "Target"
    )]
    cgroup: Vec<String>,
    /// Stop after this long (a bare number is seconds)
    #[arg(long, value_name = "TIME", value_parser = seconds, help_heading = "Target")]
    duration: Option<u64>,
    /// Keep no samples from this first part of the run (a bare number is milliseconds)
    #[arg(short = 'D', long, value_name = "TIME", value_parser = milliseconds, help_heading = "Target")]
    delay: Option<u64>,

    /// The file to write, or - for standard output; one that is in the way becomes FILE.old
    #[arg(short, long, value_name = "FILE", default_value = "perf.data", help_heading = "Output")]
    output: PathBuf,
    /// Compress with zstd, at level 1 or the level given as -z=3
    #[arg(short = 'z', long, value_name = "LEVEL", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = clap::value_parser!(i32).range(1..=22), help_heading = "Output")]
    compression_level: Option<i32>,
    /// Go on in FILE.1, FILE.2 ... at a size (100M) or after a time (10m); each file is complete
    #[arg(long, value_name = "SIZE|TIME", value_parser = rotation, help_heading = "Output")]
    switch_output: Option<Rotation>,
    /// Each CPU's ring, in pages or as a size such as 16M [default: sized to the events]
    #[arg(short, long, value_name = "PAGES", value_parser = ring_pages, help_heading = "Output")]
    mmap_pages: Option<usize>,
    /// Do not tell of the files that are written. What bears on the results is still told
    #[arg(short, long, help_heading = "Output")]
    quiet: bool,

    /// A command to launch and record
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy)]
enum Rotation {
    Size(u64),
    Period(u64),
}

/// As in perf, `M` is mebibytes and `m` minutes.
fn rotation(text: &str) -> Result<Rotation> {
    match text.chars().last() {
        Some('s' | 'm' | 'h') => seconds(text).map(Rotation::Period),
        Some('B' | 'K' | 'M' | 'G' | 'T') => size(text).map(Rotation::Size),
        _ => Err(Error::usage("give a size such as 100M, or a time such as 30s or 10m")),
    }
}

/// perf takes a clock's name, with or without `CLOCK_`, or its number.
fn monotonic(text: &str) -> Result<()> {
    match text.to_ascii_lowercase().trim_start_matches("clock_") {
        "monotonic" | "mono" | "1" => Ok(()),
        _ => Err(Error::usage(
            "samples are always stamped with CLOCK_MONOTONIC; the recording gives its distance from the wall clock",
        )),
    }
}

fn frequency(text: &str) -> Result<u64> {
    // The source lowers it to what the kernel allows.
    let hertz = if text == "max" { Some(u32::MAX.into()) } else { text.parse().ok() };
    hertz.filter(|&hertz| hertz > 0).ok_or_else(|| Error::usage("give a number above 0, or max"))
}

/// As in perf, the ring is rounded up to a power of two.
fn ring_pages(text: &str) -> Result<usize> {
    let page_size = rustix::param::page_size() as u64;
    let pages = text.parse().or_else(|_| size(text).map(|size| size.div_ceil(page_size)))?;
    let pages = usize::try_from(pages).ok().filter(|&pages| pages > 0);
    pages
        .and_then(usize::checked_next_power_of_two)
        .ok_or_else(|| Error::usage("that is no size for a ring"))
}

fn stack_request(text: &str) -> Result<StackRequest> {
    let (method, mut stack) = (call_graph(text, Some(STACK_COPY))?, StackRequest::default());
    (stack.unwind, stack.max_depth) = (method.unwind, method.max_depth);
    Ok(stack)
}

impl RecordArgs {
    pub(crate) fn run(self) -> Outcome {
        let mut options = TargetOptions::default();
        // As in perf, a command beside -C only times the run.
        options.all_cpus = self.all_cpus
            || self.cpu.is_some()
                && self.pid.is_empty()
                && self.tid.is_empty()
                && self.cgroup.is_empty();
        (options.cpus, options.pids) = (self.cpu.clone(), self.pid.clone());
        (options.tids, options.cgroups) = (self.tid.clone(), self.cgroup.clone());
        let target = options.with_command(&self.command)?;
        let mut options = CaptureOptions::default();
        options.rate = self.count.map(Rate::Period).or(self.freq.map(Rate::Frequency));
        options.stack = self.call_graph.or(self.stacks.then(StackRequest::default));
        (options.events, options.monotonic) = (self.events.0, self.clockid.is_some());
        (options.data, options.branches) = (self.data, self.branch_any);
        (options.all_user, options.all_kernel) = (self.all_user, self.all_kernel);
        options.thread_counts = self.stat;
        let mut capture = Capture::new(options)?;

        let recorder = files::recorder(&self.output, self.quiet)?.compress(self.compression_level);
        let recorder = match self.switch_output {
            Some(Rotation::Size(bytes)) => recorder.rotate_bytes(bytes),
            Some(Rotation::Period(period_ns)) => recorder.rotate_every_ns(period_ns),
            None => recorder,
        };
        let stop = Arc::default();
        stop_on_signals(&stop)?;
        let tap: Box<dyn Tap> = match self.delay {
            Some(delay_ns) => Box::new(Delayed::new(recorder, delay_ns)),
            None => Box::new(recorder),
        };
        let duration_ns = self.duration.map(|kept| kept.saturating_add(self.delay.unwrap_or(0)));
        let run =
            Run::new(target).duration_ns(duration_ns).ring_pages(self.mmap_pages).stop_flag(stop);
        // Standard output is the launched command's, or the recording's, so there are no results.
        let finished = Session::new(run.tap(tap)).console(Terminal).run(&mut capture)?;
        Ok(ExitCode::from(finished.exit_status.unwrap_or(0)))
    }
}
