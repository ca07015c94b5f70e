//! Counts what a command costs, as `perf stat` does: `cargo run --example count -- [COMMAND]...`
#![allow(clippy::print_stdout, clippy::print_stderr)]

use perfscope_core::counters::{CounterSource, Pmus};
use perfscope_core::{ErrorKind, Result, Target};

fn main() -> Result<()> {
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        command.push("true".into());
    }

    // The events in braces are a group: they are on the CPU's counters together or not at all.
    let counters = Pmus::this_machine().parse("task-clock,page-faults,{cycles,instructions}:u")?;
    let mut source = match CounterSource::builder(Target::command(command)).open(&counters) {
        Err(error) if error.kind() == ErrorKind::Permission => {
            eprintln!("{error}");
            return Ok(());
        }
        other => other?,
    };

    // An event that the machine lacks prints as "<not supported>", never as 0.
    let tallies = source.totals()?;
    for (counter, tally) in source.counters().iter().zip(tallies) {
        println!("{:>16}  {}", tally.count(), counter.name());
    }
    Ok(())
}
