//! The `amd-pcm` command, with the flags of AMDuProf_exporter.

mod log;
mod parse_file;
mod serve;

use std::path::PathBuf;
use std::time::Duration;

use perfscope_analyzers::render::Format;
use perfscope_core::Error;

use crate::failure::{Failure, Outcome};
use crate::values;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Serve the memory bandwidth of an AMD EPYC machine to Prometheus, or read a report of AMDuProfPcm
    AmdPcm(Box<Options>),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        let Self::AmdPcm(options) = self;
        match &options.parse_file {
            Some(path) => parse_file::run(path, &options),
            // clap waives `requires` once an option that conflicts with the required one is given.
            None if options.format.is_some()
                || options.output.is_some()
                || !options.export.is_empty() =>
            {
                Err(Failure::usage("--format, -o and --export need --parse-file"))
            }
            None => serve::run(&options),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Port to serve /metrics on
    #[arg(long, default_value_t = 9836, conflicts_with = "parse_file")]
    port: u16,
    /// Address to listen on
    #[arg(long, default_value = "0.0.0.0", conflicts_with = "parse_file")]
    addr: String,
    /// Where samples come from
    #[arg(long, default_value = "uprof", conflicts_with = "parse_file")]
    source: Source,
    /// The AMDuProfPcm program [default: the one on PATH, or in /opt/AMDuProf*/bin]
    #[arg(long, env = "AMDUPROF_BIN", value_name = "PATH")]
    amduprof_bin: Option<PathBuf>,
    /// Metric groups, with commas between them (the tool's -m)
    #[arg(long, default_value = "memory", value_name = "GROUPS", conflicts_with = "parse_file")]
    metric: String,
    /// The tool's -t, or the time between samples with --source perf
    #[arg(long, default_value = "1000", value_name = "MS", value_parser = milliseconds, conflicts_with = "parse_file")]
    interval: u32,
    /// Do not pass --msr to the tool
    #[arg(long, conflicts_with = "parse_file")]
    no_msr: bool,
    /// Do not pass --verbose to the tool
    #[arg(long, conflicts_with = "parse_file")]
    no_verbose_tool: bool,
    /// More arguments for the tool, split at spaces outside quotes; no shell sees them
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, conflicts_with = "parse_file")]
    extra_args: Vec<String>,
    /// Serve every column, not only those about memory; --parse-file always prints them all
    #[arg(long)]
    all_metrics: bool,
    /// Stop serving a value once it is this old
    #[arg(long, default_value = "15", value_name = "SECONDS", value_parser = values::duration, conflicts_with = "parse_file")]
    staleness: Duration,
    /// What to log on stderr
    #[arg(long, default_value = "info", ignore_case = true, value_name = "LEVEL")]
    log_level: log::Level,
    /// Also copy the tool's output to stdout, or append it to FILE
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-", conflicts_with = "parse_file")]
    dump_raw: Option<PathBuf>,
    /// Print the values in a saved report and exit; `-` is stdin
    #[arg(long, value_name = "FILE")]
    parse_file: Option<PathBuf>,
    /// How to print them: text, json or csv [default: text]
    #[arg(long)]
    format: Option<Format>,
    /// Print them to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw the report's memory bandwidth over time; repeatable
    #[arg(long, value_name = "FILE.svg")]
    export: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Source {
    /// Run AMDuProfPcm
    Uprof,
    /// Read the kernel's amd_df or amd_umc PMUs (not yet run on hardware)
    Perf,
}

fn milliseconds(text: &str) -> perfscope_core::Result<u32> {
    let whole =
        u32::try_from(values::milliseconds(text)? / 1_000_000).ok().filter(|&whole| whole > 0);
    whole.ok_or_else(|| Error::usage("expected at least 1 ms and at most 49 days"))
}
