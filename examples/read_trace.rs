//! Counts who was woken in a trace.dat or a text trace: `cargo run --example read_trace -- trace.dat`.
#![allow(clippy::print_stdout)]

use std::collections::BTreeMap;

use perfscope_tracefs::recording::{Entry, Reader};

/// Synthetic, for when no file is named.
const SAMPLE: &str = "\
bash-42 [001] 5.000123: sched_wakeup: comm=cat pid=43 prio=120 target_cpu=000
 cat-43 [000] 5.000456: sched_wakeup: comm=bash pid=42 prio=120 target_cpu=001
bash-42 [001] 5.000789: sched_wakeup: comm=cat pid=43 prio=120 target_cpu=000
";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut reader = match std::env::args_os().nth(1) {
        Some(path) => Reader::open(path)?,
        None => Reader::from_bytes(SAMPLE.into())?,
    };
    // Ids and offsets differ from kernel to kernel, so events and fields are found by name, once.
    let metadata = reader.metadata().clone();
    let wakeup = metadata.formats().iter().position(|format| format.name() == "sched_wakeup");
    let wakeup = wakeup.ok_or("the recording has no sched_wakeup")?;
    let woken = metadata.formats()[wakeup].int_field("pid")?;

    let mut counts = BTreeMap::<i32, u64>::new();
    while let Some(entry) = reader.next_entry()? {
        match entry {
            Entry::Event(event) if event.format == wakeup => {
                *counts.entry(woken.read(event.payload) as i32).or_default() += 1;
            }
            Entry::Missed(gap) => {
                println!("CPU {} lost events, so the counts are too low", gap.cpu)
            }
            _ => {}
        }
    }
    for (tid, count) in counts {
        println!("{count:8} {}-{tid}", metadata.task_name(tid).unwrap_or(b"?").escape_ascii());
    }
    Ok(())
}
