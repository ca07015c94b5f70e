//! Breakpoints, stalls, clocks and hardware counters.

mod breakpoints;
mod clocks;
mod counters;
mod kernel;
mod refusals;

use perfscope_testkit::{Run, Value, perfscope};

/// `perfscope` with the words of `line`, printing JSON.
fn json(line: &str) -> Run {
    perfscope!().words(line).words("--format json")
}

#[track_caller]
fn number(row: &Value, column: &str) -> u64 {
    row[column].as_u64().unwrap_or_else(|| panic!("no number '{column}' in {row}"))
}

fn calls(row: &Value, function: &str) -> bool {
    row["stack"].as_array().unwrap().iter().any(|name| name == function)
}
