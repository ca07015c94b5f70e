//! Counts the events of a perf.data, trace.dat or ftrace text file, by name.
//!
//! Run it with the file's path, or with none for a small built-in trace.

#![allow(clippy::print_stdout)]

use perfscope_core::recording::{self, Recording};
use perfscope_core::{Error, Source};

const SYNTHETIC_TRACE: &str = "\
bash-42 [001] d..2 5.000123: sched_wakeup: comm=cat pid=43 prio=120 target_cpu=001
bash-42 [001] d..2 5.000456: sched_wakeup: comm=cat pid=43 prio=120 target_cpu=001
";

fn main() -> Result<(), Error> {
    let mut recording = match std::env::args_os().nth(1) {
        Some(path) => recording::open(path)?,
        None => Recording::from_bytes(SYNTHETIC_TRACE.as_bytes(), "the built-in trace")?,
    };
    // The catalog travels with the file, and an event's index points into it.
    let mut counts = vec![0u64; recording.catalog().events.len()];
    let totals = recording.for_each(|event| counts[event.index] += 1)?;

    for (event, count) in recording.catalog().events.iter().zip(counts) {
        println!("{count:>10}  {}", event.name);
    }
    println!("{} events, {} lost, {} late", totals.events, totals.lost, totals.late);
    Ok(())
}
