//! The memory and whole-machine analyzers, and the options that keep any analyzer running unattended.

mod counts;
mod kernel;
mod leaks;
mod overhead;
mod scripted;

use perfscope_testkit::{Run, Value, perfscope};

/// `perfscope` with the words of `line`, printing JSON.
fn json(line: &str) -> Run {
    perfscope!().words(line).words("--format json")
}

#[track_caller]
fn sum(rows: &[Value], column: &str) -> u64 {
    rows.iter().map(|row| row[column].as_u64().unwrap_or_else(|| panic!("{column} of {row}"))).sum()
}
