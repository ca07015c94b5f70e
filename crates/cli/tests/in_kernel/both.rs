//! Two runs on one process at one time. The rings' run is also the other tracer that must lose nothing.

use std::ffi::OsStr;

use perfscope_testkit::{Doubt, Output, Run, Running, Signal, Value, guest_kernel};

use crate::in_kernel::{json, number, workload};

/// The workload, waiting for the end of its input.
pub(crate) fn gated(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Running {
    let work = Run::new(workload()).args(words).pipe_stdin().spawn();
    work.wait_for_stderr("ready");
    work
}

/// Waits until a run with `-v` is counting. Only then does it answer SIGUSR2.
pub(crate) fn started(run: Running) -> Running {
    run.wait_for_stderr("watching");
    run.signal(Signal::USR2);
    run.wait_for_stderr("state:");
    run
}

/// What eBPF and the rings made of `work`. Either can be given more words of its own.
pub(crate) fn both(lines: [&str; 2], work: Running) -> [Output; 2] {
    both_and_own(lines, work).0
}

/// As [`both`], with what the workload printed.
pub(crate) fn both_and_own(lines: [&str; 2], work: Running) -> ([Output; 2], Output) {
    let runs = lines.map(|line| json(line).words(&format!("-v -p {}", work.pid())).spawn());
    let runs = runs.map(started);
    let own = work.wait().success();
    let [bpf, ring] = runs.map(|run| run.wait().success());
    for output in [&bpf, &ring] {
        assert_eq!(output.row("summary")["lost"], 0, "{output}");
    }
    ([bpf, ring.says("engine: ring")], own)
}

/// These columns of each row, in an order that does not depend on times.
pub(crate) fn columns(rows: &[Value], names: &str) -> Vec<String> {
    let words =
        |row: &Value| names.split(' ').map(|name| row[name].to_string()).collect::<Vec<_>>();
    let mut lines: Vec<_> = rows.iter().map(|row| words(row).join(" ")).collect();
    lines.sort();
    lines
}

/// Times must be within the engines' errors of each other. They read the clock one after the other, and a virtual
/// CPU can be stopped in between.
pub(crate) fn agree(bpf: &Value, ring: &Value, names: &str) -> Result<(), Doubt> {
    let between_clocks_ns = if guest_kernel().is_some() { 1_000_000 } else { 50_000 };
    let excess_ns = |name| {
        let [bpf, ring] = [bpf, ring].map(|row| number(row, name));
        bpf.abs_diff(ring).saturating_sub(ring / 20 + between_clocks_ns)
    };
    match names.split(' ').map(excess_ns).max() {
        Some(off_ns @ 1..) => Err(Doubt::Stall(off_ns, format!("{bpf}\n{ring}"))),
        _ => Ok(()),
    }
}
