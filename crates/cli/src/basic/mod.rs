//! The first commands to reach for: `profile`, `trace`, `multi-trace` and `demo`.

mod call_trace;
mod demo;
mod multi_trace;

use perfscope_analyzers::export::ExportFormat;
use perfscope_analyzers::views::LiveProfile;
use perfscope_analyzers::{CpuProfile, Trace};

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Profile a built-in workload, draw its flame graph and time its sleeps
    Demo(demo::DemoArgs),
    /// Sample the CPU and rank the hot functions
    Profile(ProfileArgs),
    /// Print system calls, as strace does, or with -e any events, as they happen
    Trace(TraceArgs),
    /// Pair events by a key, and time the pairs
    MultiTrace(multi_trace::MultiTraceArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Demo(args) => args.run(),
            Self::Profile(args) => args.run(),
            Self::Trace(args) => args.run(),
            Self::MultiTrace(args) => args.run(),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct ProfileArgs {
    /// Samples a second
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = CpuProfile::DEFAULT_HZ, value_parser = clap::value_parser!(u64).range(1..))]
    freq: u64,
    /// Sample this event in place of CPU time, as cache-misses or a vendor's name
    #[arg(short, long, value_name = "EVENT", conflicts_with = "than")]
    event: Option<String>,
    /// Count a CPU, or a target thread, only once it has been this busy within a second
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    than: Option<f64>,
    /// With -i, print each table, even on a terminal
    #[arg(long)]
    stdio: bool,
    #[command(flatten)]
    shared: Shared,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number
        .filter(|number| (0.0..=100.0).contains(number))
        .ok_or("here it is a percentage, from 0 to 100")
}

impl ProfileArgs {
    fn run(self) -> Outcome {
        let draws = self.shared.wants_stacks() || !self.shared.output.export.is_empty();
        let profile = CpuProfile::new(self.freq).stacks(draws).busier_than(self.than);
        let profile =
            self.event.iter().try_fold(profile, |profile, event| profile.of_event(event))?;
        run_profile(profile, &self.shared, self.stdio || self.shared.interval.is_none())
    }
}

/// On a terminal it redraws in place, unless it `prints`.
pub(crate) fn run_profile(profile: CpuProfile, shared: &Shared, prints: bool) -> Outcome {
    let mut exports = shared.output.export.iter().flat_map(ExportFormat::of);
    let profile = profile.by_clock(exports.any(|format| format == ExportFormat::Pprof));
    match shared.screen(prints) {
        Some(screen) => {
            shared.run(LiveProfile::new(profile, screen).has_interval(shared.interval.is_some()))
        }
        None => shared.run(profile),
    }
}

#[derive(clap::Args)]
pub(crate) struct TraceArgs {
    /// Events, as system:name/FILTER/ATTRIBUTE/,...; repeatable
    #[arg(short, long = "event", value_name = "LIST")]
    events: Vec<String>,
    /// Keep only the newest events (40 for each page of -m, by default 10,000), and print them at the end or every -i
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    calls: call_trace::CallTraceOptions,
    #[command(flatten)]
    shared: Shared,
}

impl TraceArgs {
    fn run(mut self) -> Outcome {
        const EVENTS_IN_A_PAGE: usize = 40;
        const DEFAULT_KEPT: usize = 10_000;
        let is_live = !self.shared.wants_help() && self.shared.files.input.is_none();
        if self.calls.adopt(&mut self.events)? || self.events.is_empty() && is_live {
            if self.overwrite {
                return Err(Failure::usage("--overwrite is for the events that -e names"));
            }
            return self.calls.run(self.shared);
        }
        let mut trace = Trace::new(self.shared.events(&self.events, "trace", &[])?);
        if self.overwrite {
            // The rings keep their own size: one that small would drop the newest events, not the oldest.
            trace = trace.overwrite(
                self.shared
                    .mmap_pages
                    .take()
                    .map_or(DEFAULT_KEPT, |pages| pages.saturating_mul(EVENTS_IN_A_PAGE)),
            );
        }
        self.shared.run(trace)
    }
}
