//! `list`.

use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::stat::EventList;

use crate::failure::Outcome;
use crate::notices::{self, tell};

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// hw, sw, cache, pmu, vendor, metric or tracepoint; a pattern such as 'sched:*'; or part of a name
    #[arg(value_name = "WHAT")]
    patterns: Vec<String>,
    /// Also show tracepoints' fields and PMUs' terms (always done for a single tracepoint)
    #[arg(short = 'v', long, aliases = ["details", "long-desc"])]
    fields: bool,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl ListArgs {
    pub(super) fn run(self) -> Outcome {
        let report = EventList::new(self.patterns).fields(self.fields).report(&mut tell)?;
        let out = crate::results::open_output(self.output.as_deref())?;
        let mut renderer = Renderer::new(out, self.format);
        notices::write(&mut renderer)?;
        renderer.report(&report)?;
        Ok(ExitCode::SUCCESS)
    }
}
