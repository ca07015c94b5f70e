//! `cargo xtask bench`. Every other file in this folder is a row: see [`crate::measure`].

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::measure::Bench;

struct Row {
    name: &'static str,
    about: &'static str,
    run: fn(&mut Bench) -> Result<()>,
}

include!(concat!(env!("OUT_DIR"), "/rows.rs"));

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Rows to run [default: all]
    #[arg(value_name = "ROW")]
    rows: Vec<String>,
    /// List the rows
    #[arg(long)]
    list: bool,
    /// Measure this binary instead of making a release build
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Runs of each command, of which the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.list {
        ROWS.iter().for_each(|row| println!("{:<20} {}", row.name, row.about));
        return Ok(());
    }
    let find = |name: &String| {
        let row = ROWS.iter().find(|row| row.name == name.replace('_', "-"));
        row.with_context(|| format!("there is no row {name}; see cargo xtask bench --list"))
    };
    let mut rows = options.rows.iter().map(find).collect::<Result<Vec<_>>>()?;
    if rows.is_empty() {
        rows.extend(ROWS);
    }

    let mut bench = Bench::new(options.binary.as_deref(), options.runs.into())?;
    let mut failed = Vec::new();
    for row in rows {
        println!("\n=== {}: {}", row.name, row.about);
        if let Err(error) = (row.run)(&mut bench) {
            println!("FAILED: {error:#}");
            failed.push(row.name);
        }
    }
    let missed = bench.print_results();
    ensure!(failed.is_empty(), "these rows failed: {}", failed.join(", "));
    ensure!(missed == 0, "targets missed: {missed}");
    Ok(())
}
