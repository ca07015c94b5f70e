//! The options that every analyzer takes, and the run that they describe.

pub(crate) mod forwarding;
mod help;
mod outputs;
pub(crate) mod signals;
mod snapshot;
mod stacks;
mod target;
mod time_zone;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use perfscope_analyzers::render::Format;
use perfscope_analyzers::session::Session;
use perfscope_analyzers::{Analyzer, Finished, Needs, Output, Run, TypedEvent};
use perfscope_core::{EventKind, Source, Target};
use signal_hook::consts::SIGUSR2;

pub(crate) use perfscope_analyzers::session::Outputs;

pub(crate) use self::outputs::OutputOptions;
pub(crate) use self::signals::stop_on_signals;
pub(crate) use self::stacks::{StackArgs, join_call_graph_method};
pub(crate) use self::target::TargetOptions;
use crate::failure::{Failure, Outcome};
use crate::notices::Terminal;
use crate::record::files::FileOptions;
use crate::terminal::Screen;
use crate::values::{milliseconds, seconds};

/// Flatten this last into an analyzer's arguments.
#[derive(clap::Args, Default)]
pub(crate) struct Shared {
    #[command(flatten)]
    pub(crate) target: TargetOptions,

    /// Report this often, and at the end (a bare number is milliseconds)
    #[arg(short, long, value_name = "TIME", value_parser = milliseconds, help_heading = "Run")]
    pub(crate) interval: Option<u64>,
    /// Stop after this long (a bare number is seconds)
    #[arg(long, value_name = "TIME", value_parser = seconds, help_heading = "Run")]
    pub(crate) duration: Option<u64>,
    /// Stop after this many events
    #[arg(short = 'N', long = "exit-N", value_name = "N", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Run")]
    pub(crate) max_events: Option<u64>,
    /// Pages in each CPU's ring, a power of two [default: sized to the events]
    #[arg(short, long, value_name = "PAGES", help_heading = "Run")]
    pub(crate) mmap_pages: Option<usize>,
    /// How full a ring gets before it wakes the reader; 0 for every event
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100), help_heading = "Run")]
    pub(crate) watermark: Option<u8>,
    /// Merge all CPUs into time order (always done)
    #[arg(long = "order", help_heading = "Run")]
    _order: bool,
    #[command(flatten)]
    clock: crate::hardware::ClockOptions,

    #[command(flatten)]
    pub(crate) stacks: StackArgs,
    #[command(flatten)]
    pub(crate) output: OutputOptions,
    #[command(flatten)]
    pub(crate) files: FileOptions,
    #[command(flatten)]
    snapshot: snapshot::SnapshotOptions,
    #[command(flatten)]
    overhead: crate::system::OverheadOptions,
    #[command(flatten)]
    pub(crate) filters: crate::in_kernel::FilterOptions,
    #[command(flatten)]
    forwarding: forwarding::ForwardOptions,

    /// A command to launch and watch, after `--`; or the word `help`, to see the events' fields
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    pub(crate) words: Vec<OsString>,

    /// Ends the run, with its report, when set.
    #[arg(skip)]
    pub(crate) stop: Arc<AtomicBool>,
}

impl Shared {
    /// The defaults, with a command to launch.
    pub(crate) fn launching(words: Vec<OsString>) -> Self {
        Self { words, ..Self::default() }
    }

    /// Whether `-g` was given, or an output that is made of stacks.
    pub(crate) fn wants_stacks(&self) -> bool {
        self.stacks.are_asked_for() || self.output.needs_stacks()
    }

    /// Whether the word `help` stands where the command would.
    pub(crate) fn wants_help(&self) -> bool {
        matches!(&self.words[..], [word] if word == "help")
    }

    /// Reads `-e` lists for an analyzer with attributes of its `own`. With `-g`, every event takes a stack.
    pub(crate) fn events(
        &self,
        lists: &[String],
        analyzer: &str,
        own: &[&str],
    ) -> Result<Vec<TypedEvent>, Failure> {
        let mut events = Vec::new();
        for list in lists {
            events.extend(TypedEvent::parse_list(list, analyzer, own)?);
        }
        // Events that ask for their own stacks are enough for a flame graph.
        let any_asks = events.iter().any(|event| event.request().stack.is_some());
        let for_all = self.stacks.are_asked_for() || self.output.needs_stacks() && !any_asks;
        Ok(events.into_iter().map(|event| event.with_stack(for_all)).collect())
    }

    /// The terminal, if a live run's text would go there and may fill it.
    pub(crate) fn screen(&self, stdio: bool) -> Option<Screen> {
        let output = &self.output;
        let is_plain = stdio
            || output.format != Format::Text
            || output.file.is_some()
            || output.prometheus.is_some()
            || output.verbose > 1
            || self.files.input.is_some();
        Screen::find(&self.stop, !self.words.is_empty()).filter(|_| !is_plain)
    }

    /// Runs the analyzer as the options say, and gives the exit status.
    pub(crate) fn run(&self, mut analyzer: impl Analyzer) -> Outcome {
        self.run_with(&mut analyzer, None)
    }

    /// As `run`, on `source` if one is given.
    pub(crate) fn run_with(
        &self,
        analyzer: &mut dyn Analyzer,
        source: Option<Box<dyn Source>>,
    ) -> Outcome {
        self.run_by(analyzer, source, Run::live)
    }

    /// As `run_with`, and `live` makes the run if it is on this machine's kernel.
    pub(crate) fn run_by(
        &self,
        analyzer: &mut dyn Analyzer,
        source: Option<Box<dyn Source>>,
        live: impl FnOnce(Run, &mut dyn Analyzer, &mut dyn Output) -> perfscope_core::Result<Finished>,
    ) -> Outcome {
        let target = self.target.with_command(if self.wants_help() { &[] } else { &self.words })?;
        crate::log::show_for(self.output.verbose);
        let needs = analyzer.needs(&target);
        self.files.refuse_overwriting(self.output.file.as_deref())?;
        let limit = self.overhead.tap(source.is_none())?;
        let source = match source {
            Some(_) if self.files.input.is_some() => {
                return Err(Failure::usage(
                    "this command has its own source, so --input does not apply",
                ));
            }
            Some(source) => Some(source),
            None => self.files.input()?,
        };
        if self.wants_help() && !needs.pulls().is_empty() {
            return Err(Failure::usage(
                "a pulled event has the fields of its own kernel; ask for help where it is pushed",
            ));
        } else if self.wants_help() {
            return help::print(needs.requests, source.as_deref(), self.output.file.as_deref());
        }
        self.refuse_unused(&needs, source.is_some())?;
        let run = self.describe_run(target)?.link(self.forwarding.link(&needs)?);
        let run = self.filters.apply(run, &needs, source.is_none())?;
        let taps = [self.files.tap(self.output.quiet)?, self.snapshot.tap(analyzer, self)?, limit];
        let run = taps.into_iter().flatten().fold(run, Run::tap);
        let mut destinations = self.output.destinations()?;
        destinations.has_intervals = self.interval.is_some();
        let session = Session::new(run).destinations(destinations).console(Terminal);
        let session = self.files.input.iter().fold(session, Session::input);
        let session = source.into_iter().fold(session, Session::source);
        let session = session.clock(self.clock.timebase(&self.stop)?);
        let _usage = self.overhead.tell_usage()?;
        Ok(ExitCode::from(session.run_by(analyzer, live)?.exit_status.unwrap_or(0)))
    }

    fn describe_run(&self, target: Target) -> Result<Run, Failure> {
        /// Prometheus is fed by reports, so it needs some.
        const METRICS_INTERVAL_NS: u64 = 1_000_000_000;
        let describe = Arc::default();
        stop_on_signals(&self.stop)?;
        signal_hook::flag::register(SIGUSR2, Arc::clone(&describe))?;
        let run = Run::new(target)
            .interval_ns(
                self.interval.or(self.output.prometheus.as_ref().map(|_| METRICS_INTERVAL_NS)),
            )
            .duration_ns(self.duration)
            .max_events(self.max_events)
            .ring_pages(self.mmap_pages)
            .wakeup_percent(self.watermark)
            .stacks(self.stacks.options())
            .symbols(self.stacks.symbols())
            .verbosity(self.output.verbose)
            .utc_offset_seconds(time_zone::utc_offset_seconds())
            .stop_flag(Arc::clone(&self.stop))
            .describe_flag(describe);
        Ok(match self.target.exclude()? {
            Some(exclude) => run.exclude(exclude),
            None => run,
        })
    }

    /// An option that would change nothing is refused, never ignored.
    fn refuse_unused(&self, needs: &Needs, is_recording: bool) -> Result<(), Failure> {
        let has_level = |kind: &EventKind| {
            matches!(kind, EventKind::CpuTime | EventKind::Pmu(_) | EventKind::Recorded)
        };
        let refusal = if self.wants_stacks()
            && needs.requests.iter().all(|request| request.stack.is_none())
        {
            "this analyzer takes no stacks here, so it has no use for -g or a flame graph"
        } else if self.target.exclude()?.is_some()
            && (needs.has_calls() || !needs.requests.iter().any(|request| has_level(&request.kind)))
        {
            "tracepoints have no privilege level to exclude; --no-user-callchain and --no-kernel-callchain trim their stacks"
        } else if is_recording && (self.mmap_pages.is_some() || self.watermark.is_some()) {
            "a recording has no rings, so -m and --watermark do not apply"
        } else {
            return Ok(());
        };
        Err(Failure::usage(refusal))
    }
}
