//! `kvm-exit`, and `bpf:kvm_exit`, which adds the scheduler's share of each slow exit.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use perfscope_analyzers::render::Renderer;
use perfscope_analyzers::report::{Cell, Report, Table};
use perfscope_analyzers::requests::KvmExits;
use perfscope_analyzers::{Output, Wants};
use perfscope_core::{Error, Notice, Result};

use crate::analyze::Shared;
use crate::failure::Outcome;
use crate::in_kernel::{EngineName, EngineOptions};
use crate::values::nanoseconds;

#[derive(clap::Args)]
pub(crate) struct KvmExitArgs {
    /// Only the exits that pass this test on the fields of kvm:kvm_exit
    #[arg(long, value_name = "FILTER")]
    filter: Option<String>,
    /// Print each exit that takes longer, but for an idle guest's (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    /// Rows for each virtual CPU
    #[arg(long)]
    perins: bool,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    shared: Shared,
}

impl KvmExitArgs {
    pub(super) fn run(self) -> Outcome {
        let exits = KvmExits::new().filter(self.filter).slower_than_ns(self.than);
        self.engine.run(exits.per_vcpu(self.perins), &self.shared)
    }
}

#[derive(clap::Args)]
pub(crate) struct BpfKvmExitArgs {
    /// Only longer exits leave the kernel, to be printed (a bare number is nanoseconds) [default: --than, or 1ms]
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    threshold: Option<u64>,
    /// The same; with both, the longer holds
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    /// Rows for each virtual CPU
    #[arg(long, visible_alias = "detail")]
    perins: bool,
    /// Write the slow exits to this file, apart from the tables
    #[arg(long, value_name = "FILE")]
    output2: Option<PathBuf>,
    /// The room for threads, and for sums [default: 32768, or twice the machine's threads]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    bpf_entries: Option<u32>,
    #[command(flatten)]
    shared: Shared,
}

impl BpfKvmExitArgs {
    pub(super) fn run(self) -> Outcome {
        const DEFAULT_THRESHOLD_NS: u64 = 1_000_000;
        let than_ns = self.threshold.max(self.than).or(Some(DEFAULT_THRESHOLD_NS));
        let exits = KvmExits::new().slower_than_ns(than_ns).per_vcpu(self.perins).scheduling(true);
        let engine = EngineOptions { engine: EngineName::Bpf, bpf_entries: self.bpf_entries };
        engine.run_through(exits, &self.shared, |in_kernel, run, analyzer, output| {
            let Some(path) = &self.output2 else { return in_kernel.live(run, analyzer, output) };
            if self.shared.output.file.as_ref() == Some(path) {
                return Err(Error::usage("-o and --output2 need different files"));
            }
            let file = crate::results::create(path)?;
            let rows = Renderer::new(BufWriter::new(file), self.shared.output.format);
            let mut split = RowsApart { rows, rest: output };
            let finished = in_kernel.live(run, analyzer, &mut split)?;
            split.flush().map(|()| finished)
        })
    }
}

struct RowsApart<'a, W: Write> {
    rows: Renderer<W>,
    rest: &'a mut dyn Output,
}

impl<W: Write> Output for RowsApart<'_, W> {
    fn report(&mut self, report: &Report) -> Result<()> {
        self.rest.report(report)
    }

    fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) -> Result<()> {
        Output::row(&mut self.rows, schema, cells)
    }

    fn notice(&mut self, notice: &Notice) {
        self.rest.notice(notice);
    }

    fn flush(&mut self) -> Result<()> {
        Output::flush(&mut self.rows).and_then(|()| self.rest.flush())
    }

    fn wants(&self) -> Wants {
        self.rest.wants()
    }
}
