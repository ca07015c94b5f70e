//! The `doctor` command.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::row;
use perfscope_core::doctor::{self, Check, Status};

use crate::failure::Outcome;
use crate::results::open_output;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Try what this kernel and user can do, and show the command that mends each lack
    Doctor {
        /// text, json or csv
        #[arg(long, default_value_t)]
        format: Format,
        /// Write to this file instead of stdout
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        let Self::Doctor { format, output } = self;
        let writer = open_output(output.as_deref())?;
        let (mut writer, checks) = (BufWriter::new(writer), doctor::examine()?);
        if format == Format::Text {
            print_text(&checks, &mut writer)?;
            writer.flush()?;
        } else {
            let mut renderer = Renderer::new(writer, format);
            renderer.report(&Report::new().with(table(&checks)))?;
            renderer.flush()?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn table(checks: &[Check]) -> Table {
    let mut table = Table::new("check")
        .column(Column::key("check"))
        .with_columns(["status", "detail", "needed_by", "fix"].map(Column::detail));
    for Check { name, status, detail, needed_by, fix, .. } in checks {
        table.push(row![*name, &status.to_string(), detail, *needed_by, fix.as_ref()]);
    }
    table
}

fn print_text(checks: &[Check], out: &mut impl Write) -> io::Result<()> {
    for Check { name, status, detail, needed_by, fix, .. } in checks {
        writeln!(out, "{status:8} {name:15} {detail}")?;
        if matches!(status, Status::Limited | Status::Lacking) {
            writeln!(out, "{:24} for: {needed_by}", "")?;
        }
        fix.iter().try_for_each(|fix| writeln!(out, "{:24} fix: {fix}", ""))?;
    }
    if checks.iter().any(|check| check.fix.as_ref().is_some_and(|fix| fix.contains("sysctl"))) {
        writeln!(
            out,
            "\nA sysctl holds for every user, until the next boot. Running perfscope with sudo changes nothing else."
        )?;
    }
    Ok(())
}
