//! The scheduler analyzers on real kernels, against the kernel's own account and against perf.

mod live;
mod recorded;
mod under_way;

use std::path::PathBuf;

use perfscope_testkit::{Value, Workload};

fn workload() -> PathBuf {
    Workload::c("sched-work", include_str!("workload.c"))
        .flags(["-pthread", "-O1", "-fno-optimize-sibling-calls"])
        .build()
}

fn sum<'a>(rows: impl IntoIterator<Item = &'a Value>, column: &str) -> f64 {
    rows.into_iter()
        .map(|row| row[column].as_f64().unwrap_or_else(|| panic!("no {column} in {row}")))
        .sum()
}

#[track_caller]
#[allow(clippy::print_stderr, reason = "the figures are of interest when a test passes too")]
fn assert_near(what: &str, ours: f64, known: f64, tolerance: f64) {
    let error = (ours - known) / known;
    eprintln!("{what}: {ours} against {known}, {:+.3}%", 100.0 * error);
    assert!(error.abs() <= tolerance, "{what}: {ours} is not within {tolerance} of {known}");
}
