//! Runs a table of counters, and the commands `percpu-stat`, `cpu-util`, `event-care` and `misc`.

use perfscope_analyzers::system::{CountTable, CpuUtil, EventCare, KernelChanges};
use perfscope_core::counters::{Counter, CounterSource};
use perfscope_core::{CpuSet, EventKind, Notice};

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::notices::tell;

/// Opens the table's counters, unless it is to read a recording.
pub(crate) fn run_counts(mut table: CountTable, shared: &Shared) -> Outcome {
    if shared.max_events.is_some() || shared.mmap_pages.is_some() || shared.watermark.is_some() {
        return Err(Failure::usage(
            "this command counts and takes no samples, so -N, -m and --watermark do not apply",
        ));
    }
    let (mut counters, exclude) = (table.counters().to_vec(), shared.target.exclude()?);
    let has_level = |counter: &Counter| {
        matches!(counter.request.kind, EventKind::Pmu(_)) && !counter.is_uncore()
    };
    if exclude.is_some() && (shared.files.input.is_some() || !counters.iter().all(has_level)) {
        return Err(Failure::usage(
            "these counts cannot be split by level, so none can be excluded",
        ));
    }
    if shared.files.input.is_some() || shared.wants_help() {
        return shared.run(table);
    }
    counters.iter_mut().for_each(|counter| counter.request.exclude = exclude.unwrap_or_default());
    let source =
        CounterSource::builder(shared.target.with_command(&shared.words)?).open(&counters)?;
    let lacked: Vec<_> = source.unsupported().map(Counter::name).collect();
    if lacked.len() == counters.len() {
        return Err(Failure::new(format!(
            "this machine has no hardware counter for {}; a virtual machine often has no PMU at all",
            lacked.join(" or ")
        )));
    } else if !lacked.is_empty() && !shared.output.quiet {
        tell(Notice::new(
            "counter_unsupported",
            format!("this machine has no counter for {}", lacked.join(" or ")),
        ));
    }
    shared.run_with(&mut table, Some(Box::new(source)))
}

#[derive(clap::Args)]
pub(crate) struct PercpuStatArgs {
    /// Count system calls too, which slows each of them a little
    #[arg(long)]
    syscalls: bool,
    #[command(flatten)]
    shared: Shared,
}

impl PercpuStatArgs {
    pub(super) fn run(mut self) -> Outcome {
        if self.shared.target.cpus.is_none() && self.shared.files.input.is_none() {
            self.shared.target.cpus = Some(CpuSet::online()?);
        }
        run_counts(CountTable::percpu_stat(self.syscalls)?, &self.shared)
    }
}

#[derive(clap::Args)]
pub(crate) struct CpuUtilArgs {
    /// Samples a second on each CPU
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = CpuUtil::DEFAULT_HZ, conflicts_with = "input", value_parser = clap::value_parser!(u64).range(1..=50_000))]
    freq: u64,
    /// Give each CPU its own row (always done)
    #[arg(long = "perins")]
    _perins: bool,
    #[command(flatten)]
    shared: Shared,
}

impl CpuUtilArgs {
    pub(super) fn run(self) -> Outcome {
        self.shared.run(CpuUtil::new(self.freq, self.shared.target.exclude()?.unwrap_or_default()))
    }
}

#[derive(clap::Args)]
pub(crate) struct EventCareArgs {
    /// The events to watch
    #[arg(short, long = "event", value_name = "LIST", required = true)]
    events: Vec<String>,
    #[command(flatten)]
    shared: Shared,
}

impl EventCareArgs {
    pub(super) fn run(self) -> Outcome {
        self.shared.run(EventCare::new(self.shared.events(&self.events, "event-care", &[])?))
    }
}

#[derive(clap::Args)]
pub(crate) struct MiscArgs {
    #[command(flatten)]
    shared: Shared,
}

impl MiscArgs {
    pub(super) fn run(self) -> Outcome {
        if self.shared.max_events.is_some() || self.shared.target.exclude()?.is_some() {
            return Err(Failure::usage(
                "misc takes no samples, so -N and --exclude-* do not apply",
            ));
        }
        self.shared.filters.refuse("misc takes no samples")?;
        self.shared.run(KernelChanges::default())
    }
}
