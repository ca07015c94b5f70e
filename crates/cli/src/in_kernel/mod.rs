//! The options that put work into the kernel with eBPF.

mod filters;

use perfscope_analyzers::in_kernel::{Engine, InKernel, Summable};
use perfscope_analyzers::{Analyzer, Finished, Output, Run};

pub(crate) use self::filters::FilterOptions;
use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum EngineName {
    /// eBPF where it gives the same answer and the kernel allows it; -v says which, and why
    #[default]
    Auto,
    /// Sum in the kernel, at a fraction of the cost; percentiles are within 4%
    Bpf,
    /// Read every event; percentiles are within 1%
    Ring,
}

#[derive(clap::Args, Default, PartialEq)]
pub(crate) struct EngineOptions {
    /// Where events are paired
    #[arg(long, value_enum, default_value_t, help_heading = "Engine")]
    pub(crate) engine: EngineName,
    /// eBPF's room for threads, and for sums [default: 32768, or twice the machine's threads]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 24), help_heading = "Engine")]
    pub(crate) bpf_entries: Option<u32>,
}

impl EngineOptions {
    /// As [`Shared::run`].
    pub(crate) fn run(&self, analyzer: impl Summable, shared: &Shared) -> Outcome {
        self.run_through(analyzer, shared, InKernel::live)
    }

    /// As `run`, and `live` makes a run on this machine's kernel.
    pub(crate) fn run_through(
        &self,
        mut analyzer: impl Summable,
        shared: &Shared,
        live: impl FnOnce(
            InKernel,
            Run,
            &mut dyn Analyzer,
            &mut dyn Output,
        ) -> perfscope_core::Result<Finished>,
    ) -> Outcome {
        let in_kernel =
            InKernel::new(&analyzer).engine(self.choose(shared)?).entries(self.bpf_entries);
        shared.run_by(&mut analyzer, None, |run, analyzer, output| {
            live(in_kernel, run, analyzer, output)
        })
    }

    /// As `run`, for an analyzer of single system calls.
    pub(crate) fn run_calls(&self, mut analyzer: impl Analyzer, shared: &Shared) -> Outcome {
        let engine = self.choose(shared)?;
        shared.run_by(&mut analyzer, None, |run, analyzer, output| {
            run.call_engine(engine, self.bpf_entries).live(analyzer, output)
        })
    }

    fn choose(&self, shared: &Shared) -> Result<Engine, Failure> {
        // To size its maps is to ask for eBPF.
        let engine = match (self.engine, self.bpf_entries) {
            (EngineName::Auto, None) => Engine::Auto,
            (EngineName::Ring, None) => Engine::Ring,
            (EngineName::Ring, Some(_)) => {
                return Err(Failure::usage(
                    "rings have no use for --bpf-entries; -m sets their size",
                ));
            }
            _ => Engine::Bpf,
        };
        if engine == Engine::Bpf && shared.files.input.is_some() {
            return Err(Failure::usage("eBPF runs in a live kernel, so it cannot read --input"));
        }
        Ok(engine)
    }
}
