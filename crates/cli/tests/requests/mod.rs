//! `syscalls`, `nested-trace`, `blktrace`, `kvm-exit` and `kvmmmu`: exact answers on scripted events, and
//! planted ones on real kernels.

mod block;
mod block_scripted;
mod call_trace;
mod call_trace_scripted;
mod kvm;
mod nested;
pub(crate) mod played;
mod strace;
mod syscalls;
mod syscalls_scripted;

use perfscope_testkit::{Run, Value, perfscope};

/// Rings, and eBPF wherever the kernel has it.
const ENGINES: [&str; 2] = ["ring", "auto"];

/// `perfscope` with the words of `line`, printing JSON.
fn json(line: &str) -> Run {
    perfscope!().words(line).words("--format json")
}

#[track_caller]
fn number(row: &Value, column: &str) -> u64 {
    row[column].as_u64().unwrap_or_else(|| panic!("no number '{column}' in {row}"))
}
