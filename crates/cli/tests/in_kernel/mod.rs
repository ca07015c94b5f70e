//! eBPF: the kernel's sums against the rings' on the same workload at the same time, and the sample filters.

/// As `require!`, with what sums in the kernel need.
macro_rules! require_ebpf {
    ($($more:tt)*) => {
        perfscope_testkit::require!(
            tracepoint("sched:sched_switch"),
            since("5.18"),
            program("cc"),
            path("/sys/kernel/btf/vmlinux"),
            $($more)*
        )
    };
}

mod both;
mod choice;
mod filters;
mod kvm;
mod scheduler;
mod syscalls;

use std::path::PathBuf;

use perfscope_testkit::{Run, Value, Workload, perfscope};

/// `perfscope` with the words of `line`, printing JSON.
fn json(line: &str) -> Run {
    perfscope!().words(line).words("--format json")
}

fn workload() -> PathBuf {
    Workload::c("in-kernel", include_str!("workload.c"))
        .flags(["-fno-optimize-sibling-calls"])
        .build()
}

#[track_caller]
fn number(row: &Value, column: &str) -> u64 {
    row[column].as_u64().unwrap_or_else(|| panic!("no number '{column}' in {row}"))
}

fn sum<'a>(rows: impl IntoIterator<Item = &'a Value>, column: &str) -> u64 {
    rows.into_iter().map(|row| number(row, column)).sum()
}
