//! Works out instructions a cycle and the top-down shares of a command:
//! `cargo run --example work_out_metrics -- [COMMAND]...`
#![allow(clippy::print_stdout, clippy::print_stderr)]

use perfscope_core::counters::{CounterSource, Pmus};
use perfscope_core::{ErrorKind, Result, Target};

fn main() -> Result<()> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        command.push("true".into());
    }

    // Each metric adds the events that it needs. Top-down needs the vendor's own, which not every processor has.
    let (pmus, mut counters) = (Pmus::this_machine(), Vec::new());
    let mut metrics = pmus.add_metrics("ipc", false, &mut counters)?;
    match pmus.add_metrics("TopdownL1", false, &mut counters) {
        Ok(more) => metrics.extend(more),
        Err(error) => eprintln!("{error}"),
    }
    let mut source = match CounterSource::builder(Target::command(command)).open(&counters) {
        Err(error) if error.kind() == ErrorKind::Permission => {
            eprintln!("{error}");
            return Ok(());
        }
        other => other?,
    };

    let tallies = source.totals()?;
    let counted = source.counters().iter().zip(tallies);
    let counts: Vec<_> =
        counted.filter_map(|(counter, tally)| Some((counter, tally.count().value()?))).collect();
    for metric in metrics {
        match metric.value(&counts) {
            Some(value) => println!("{:<16} {value:.2} {}", metric.name, metric.unit),
            None => println!("{:<16} needs counters that this machine lacks", metric.name),
        }
    }
    Ok(())
}
