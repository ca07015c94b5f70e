//! Results as lines for people, or as a table for programs.

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::{Format, Renderer, printable};
use perfscope_analyzers::report::{Cell, Column, Report, Table};

use crate::failure::{Failure, Outcome};
use crate::notices;

#[derive(clap::Args)]
pub(super) struct OutputArgs {
    /// text, json or csv
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    format: Format,
    /// Write the results to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// One result in both forms.
pub(super) struct Results {
    table: Table,
    lines: Vec<String>,
}

impl Results {
    pub(super) fn new(name: &'static str, columns: &[&'static str]) -> Self {
        let table = Table::new(name).with_columns(columns.iter().copied().map(Column::detail));
        Self { table, lines: Vec::new() }
    }

    pub(super) fn line(&mut self, text: impl AsRef<str>) {
        self.lines.push(printable(text.as_ref().as_bytes()));
    }

    pub(super) fn row(&mut self, cells: Vec<Cell<'_>>) {
        self.table.push(cells);
    }
}

impl OutputArgs {
    /// Opens the output before `work` changes anything, and prints what it did even if it then fails.
    pub(super) fn print(
        &self,
        work: impl FnOnce(&mut Vec<Results>) -> Result<(), Failure>,
    ) -> Outcome {
        let writer = crate::results::open_output(self.output.as_deref())?;
        let (mut writer, mut results) = (BufWriter::new(writer), Vec::new());
        let outcome = work(&mut results);
        if self.format == Format::Text {
            let mut lines = results.iter().flat_map(|results| &results.lines);
            lines.try_for_each(|line| writeln!(writer, "{line}"))?;
            writer.flush()?;
        } else {
            let report =
                results.into_iter().fold(Report::new(), |report, one| report.with(one.table));
            let mut renderer = Renderer::new(writer, self.format);
            notices::write(&mut renderer)?;
            renderer.report(&report)?;
            renderer.flush()?;
        }
        outcome.map(|()| ExitCode::SUCCESS)
    }
}
