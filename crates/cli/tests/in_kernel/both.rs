//! Two runs on one process at one time. The rings' run is also the other tracer that must lose nothing.

use std::ffi::OsStr;

use perfscope_testkit::{Output, Run, Running, Signal, Value, guest_kernel};

use crate::{json, number, workload};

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
    let runs = lines.map(|line| json(line).words(&format!("-v -p {}", work.pid())).spawn());
    let runs = runs.map(started);
    work.wait().success();
    let [bpf, ring] = runs.map(|run| run.wait().success());
    for output in [&bpf, &ring] {
        assert_eq!(output.row("summary")["lost"], 0, "{output}");
    }
    [bpf, ring.says("engine: ring")]
}

/// These columns of each row, in an order that does not depend on times.
pub(crate) fn columns(rows: &[Value], names: &str) -> Vec<String> {
    let words =
        |row: &Value| names.split(' ').map(|name| row[name].to_string()).collect::<Vec<_>>();
    let mut lines: Vec<_> = rows.iter().map(|row| words(row).join(" ")).collect();
    lines.sort();
    lines
}

/// Whether times are within the engines' errors of each other. They also read the clock one after the other.
pub(crate) fn are_near(bpf: &Value, ring: &Value, names: &str) -> bool {
    let between_clocks_ns = if guest_kernel().is_some() { 1_000_000 } else { 50_000 };
    names.split(' ').all(|name| {
        let [bpf, ring] = [bpf, ring].map(|row| number(row, name));
        bpf.abs_diff(ring) <= ring / 20 + between_clocks_ns
    })
}

/// Runs `attempt` until it gives no excuse. A CPU can stall between the two engines' looks at one event.
pub(crate) fn undisturbed(mut attempt: impl FnMut() -> Result<(), String>) {
    let excuses: Vec<_> = (0..8).map_while(|_| attempt().err()).collect();
    assert!(excuses.len() < 8, "{}", excuses.join("\n\n"));
}
