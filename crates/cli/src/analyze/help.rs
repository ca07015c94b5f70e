//! The word `help` after an analyzer: the events that it would watch, with their fields.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use perfscope_analyzers::session::event_formats;
use perfscope_core::{EventRequest, Source};

use crate::failure::Outcome;
use crate::results::open_output;

pub(super) fn print(
    requests: Vec<EventRequest>,
    recording: Option<&dyn Source>,
    file: Option<&Path>,
) -> Outcome {
    let formats = event_formats(requests, recording)?;
    let mut out = open_output(file)?;
    let analyzer = std::env::args_os().nth(1).unwrap_or_default();
    let skeleton: Vec<_> =
        formats.iter().map(|(name, _)| format!("{name}/FILTER/ATTRIBUTE/")).collect();
    let events =
        if formats.is_empty() { String::new() } else { format!(" -e '{}'", skeleton.join(",")) };
    writeln!(
        out,
        "perfscope {0}{events} [OPTIONS] [-- COMMAND]\n`perfscope {0} --help` lists the options.",
        analyzer.display()
    )?;
    for (name, format) in formats {
        writeln!(out, "\n{name}")?;
        for line in format.text().trim_ascii_end().split(|&byte| byte == b'\n') {
            let cells: Vec<_> = line
                .split(|&byte| byte == b'\t')
                .map(perfscope_analyzers::render::printable)
                .collect();
            writeln!(out, "{}", cells.join("\t"))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
