//! The program that the tests watch.

use std::path::PathBuf;

use perfscope_testkit::{Output, Workload};

pub(crate) const GETPPID: &str = "syscalls:sys_enter_getppid";
pub(crate) const SLEEP: [&str; 4] =
    ["-e", "syscalls:sys_enter_clock_nanosleep", "-e", "syscalls:sys_exit_clock_nanosleep"];

pub(crate) fn program() -> PathBuf {
    Workload::c("basic", include_str!("workload.c")).build()
}

/// A number of the `summary` table.
pub(crate) fn summary(output: &Output, column: &str) -> u64 {
    output.row("summary")[column].as_u64().unwrap()
}
