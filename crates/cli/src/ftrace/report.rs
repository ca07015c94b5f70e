//! `ftrace report`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use perfscope_analyzers::ftrace::{FtraceReport, Style};
use perfscope_analyzers::render::Format;
use perfscope_analyzers::session::Console;
use perfscope_base::files::is_same;
use perfscope_tracefs::recording::Reader;

use super::setup::{Cpus, cpu_list};
use crate::failure::{Failure, Outcome};
use crate::notices::Terminal;
use crate::results::open_output;

#[derive(clap::Args)]
pub(crate) struct Report {
    /// A trace.dat or a text trace; - is stdin [default: trace.dat]
    #[arg(short, long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// The same as -i
    #[arg(conflicts_with = "input")]
    file: Option<PathBuf>,
    /// Show only EVENT, or "EVENT: FILTER"; repeatable
    #[arg(short = 'F', long = "filter", value_name = "EVENT[: FILTER]")]
    filters: Vec<String>,
    /// Show the events that -F does not match
    #[arg(short = 'v', long, requires = "filters")]
    invert: bool,
    /// Show only these CPUs
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    cpu: Option<Cpus>,
    #[command(flatten)]
    style: StyleArgs,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
struct StyleArgs {
    /// Print function_graph's events one by one, not as a tree
    #[arg(short = 'N', long)]
    flat: bool,
    /// Print fields as name=value, ignoring the event's own format
    #[arg(short = 'R', long)]
    raw: bool,
    /// Show whether interrupts and preemption were off
    #[arg(short, long)]
    latency: bool,
    /// Give times to the nanosecond
    #[arg(short = 't', long)]
    nanoseconds: bool,
}

impl Report {
    fn open(&self) -> Result<Reader, Failure> {
        let path = self.input.as_deref().or(self.file.as_deref()).unwrap_or(Path::new("trace.dat"));
        if self.output.as_ref().is_some_and(|output| is_same(output, path)) {
            return Err(Failure::usage(
                "-o names the input, which would be destroyed; choose another file",
            ));
        }
        let reader = if path == Path::new("-") {
            Reader::from_stream(io::stdin().lock())
        } else {
            Reader::open(path)
        };
        reader.map_err(|error| match error {
            perfscope_tracefs::Error::Malformed { .. } => {
                Failure::new(format!("{}: {error}", path.display()))
            }
            other => other.into(),
        })
    }

    pub(super) fn run(self) -> Outcome {
        if self.format != Format::Text && self.style != StyleArgs::default() {
            return Err(Failure::usage(
                "-N, -R, -l and -t shape text, and do not go with --format json or csv",
            ));
        }
        let mut style = Style::default();
        StyleArgs {
            flat: style.flat,
            raw: style.raw,
            latency: style.latency,
            nanoseconds: style.nanoseconds,
        } = self.style;
        let cpus = self.cpu.as_ref().map(|cpus| cpus.0.iter().copied().collect());
        let report = FtraceReport::new(self.open()?).style(style).format(self.format);
        let report = self.filters.iter().try_fold(report, |report, text| report.filter(text))?;
        let out = open_output(self.output.as_deref())?;
        report.invert(self.invert).cpus(cpus).write(out, &mut |notice| Terminal.tell(notice))?;
        Ok(ExitCode::SUCCESS)
    }
}
