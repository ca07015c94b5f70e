//! Time added to a program by a line for each of its system calls, beside strace and perf trace.

use std::fs;

use anyhow::Result;

use crate::measure::{Bench, Cmd, inputs, median, same_answer};

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let lines = bench.scratch("calls.txt");
    let tracing = |tool: Cmd| tool.arg("-o").arg(&lines).arg("--").arg(inputs::files());
    let tracers = [
        tracing(bench.perfscope()?.pin(inputs::TOOL_CPU).words("trace --engine bpf")),
        // It is at its fastest without -y, and where the scheduler puts it.
        tracing(Cmd::new("strace").arg("-T")),
        tracing(Cmd::new("perf").pin(inputs::TOOL_CPU).words("trace -m 16384")),
    ];
    let seconds = |command: &Cmd| -> Result<f64> {
        Ok(command.output()?.figure("workload", "wall_ns")? / 1e9)
    };
    // They take turns, so that a drift in the machine's speed falls on all alike.
    let mut times = [const { Vec::new() }; 4];
    for _ in 0..bench.runs() {
        times[0].push(seconds(&Cmd::new(inputs::files()))?);
        let mut opens = Vec::new();
        for (tracer, all) in tracers.iter().zip(&mut times[1..]) {
            all.push(seconds(tracer)?);
            let text = String::from_utf8_lossy(&fs::read(&lines)?).into_owned();
            opens.push(text.matches(r#""/usr/include/stdio.h", O_RDONLY) = 3"#).count() as u64);
            fs::remove_file(&lines)?;
        }
        // perf trace shows no path without a probe or an eBPF program of its own.
        same_answer("opens of the file", &opens[..2], &[inputs::FILES_ROUNDS; 2][..])?;
    }
    let [alone, traced @ ..] = times.map(median);
    let per_call = |seconds: f64| seconds * 1e6 / (5 * inputs::FILES_ROUNDS) as f64;
    let [ours, strace, perf] = traced.map(|seconds| per_call(seconds - alone));
    bench.at_most("time added to each call by trace, over strace's", ours / strace, 0.1, "of it");
    bench.note(
        "time added to each call",
        format!(
            "{ours:.2} us to {:.2} us; by strace {strace:.2} us; by perf trace {perf:.2} us",
            per_call(alone)
        ),
    );
    Ok(())
}
