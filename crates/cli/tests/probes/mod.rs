//! Probes on real programs and kernels. Probes on the kernel or on system files, and lasting ones, run in guests.

#[cfg(target_arch = "x86_64")]
mod altered;
#[cfg(target_arch = "x86_64")]
mod boundaries;
mod families;
mod files;
mod go;
mod heap;
#[cfg(target_arch = "x86_64")]
mod heap_engines;
mod kernel;
mod kills;
mod limits;
mod listing;
#[cfg(target_arch = "x86_64")]
mod returns;
#[cfg(target_arch = "x86_64")]
mod static_operands;
mod static_probes;
mod values;

use std::path::{Path, PathBuf};

use perfscope_testkit::{Output, Value, Workload, perfscope};

const ORDERS: &str = include_str!("workloads/orders.c");

fn orders(compiler: &str, flags: &[&str]) -> PathBuf {
    let workload = Workload::c("orders", ORDERS).compiler(compiler);
    workload.flag("-D_SDT_HAS_SEMAPHORES").flags(flags).build()
}

/// The number of the line that holds `text`.
fn line_of(source: &str, text: &str) -> usize {
    source.lines().position(|line| line.contains(text)).expect("the source has the text") + 1
}

/// Traces `program` with probes on its own file.
fn trace(program: &Path, probes: &[&str]) -> Output {
    let events =
        probes.iter().flat_map(|probe| ["-e".into(), format!("{probe}@\"{}\"", program.display())]);
    perfscope!("trace", "--format", "json").args(events).arg("--").arg(program).run()
}

/// One field of the events whose names start with `event`.
fn field(output: &Output, event: &str, name: &str) -> Vec<Value> {
    let is_it = |row: &Value| row["event"].as_str().is_some_and(|own| own.starts_with(event));
    output.table("event").into_iter().filter(is_it).map(|row| row["fields"][name].clone()).collect()
}

fn ten<T: Into<Value>>(value: impl Fn(i64) -> T) -> Vec<Value> {
    (0..10).map(|call| value(call).into()).collect()
}
