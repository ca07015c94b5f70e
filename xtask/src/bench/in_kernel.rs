//! Time added to storm by a syscall latency summary, beside bpftrace.

use anyhow::{Context, Result};

use crate::measure::{Bench, Cmd, Finished, inputs, median, same_answer};

const ENTER: &str = "tracepoint:raw_syscalls:sys_enter /pid == cpid/ { @start[tid] = nsecs; }";
/// What the table `syscall` holds: count, total, minimum, distribution, maximum and errors.
const TABLE: &str = "@stats[$id] = stats($ns); @min[$id] = min($ns); @max[$id] = max($ns); \
                     @hist[$id] = hist($ns); if (args->ret < 0) { @errors[$id] = count(); }";
const HISTOGRAM: &str = "@hist[$id] = hist($ns);";

fn bpftrace(sums: &str) -> Cmd {
    let exit = format!(
        "tracepoint:raw_syscalls:sys_exit /@start[tid]/ {{ $id = args->id; $ns = nsecs - @start[tid]; \
         {sums} delete(@start[tid]); }}"
    );
    let command = Cmd::new("bpftrace").pin(inputs::TOOL_CPU).words("-f json -e");
    command.arg(format!("{ENTER} {exit}")).arg("-c").arg(inputs::storm())
}

fn workload_seconds(run: &Finished) -> Result<f64> {
    let cpu_ns = run.table("workload").first().and_then(|row| row["cpu_ns"].as_f64());
    Ok(cpu_ns.context("storm did not report its time")? / 1e9)
}

/// The calls of `getppid` in bpftrace's histograms.
fn peers_count(run: &Finished) -> Option<u64> {
    let mut maps = run.stdout.lines().filter_map(|line| serde_json::from_str(line).ok());
    let map: serde_json::Value = maps.find(|map: &serde_json::Value| map["type"] == "hist")?;
    let buckets = map["data"]["@hist"][libc::SYS_getppid.to_string()].as_array()?;
    buckets.iter().map(|bucket| bucket["count"].as_u64()).sum()
}

fn our_count(run: &Finished) -> Option<u64> {
    run.table("syscall").iter().find(|row| row["name"] == "getppid")?["count"].as_u64()
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let ours = bench.perfscope()?.pin(inputs::TOOL_CPU).words("syscalls --format json --engine");
    let ours = |engine| ours.clone().args([engine, "--"]).arg(inputs::storm());
    let commands = [
        Cmd::new(inputs::storm()),
        ours("bpf"),
        ours("ring"),
        bpftrace(TABLE),
        bpftrace(HISTOGRAM),
    ];
    // They take turns, so that a drift in the machine's speed falls on all alike.
    let mut seconds = [const { Vec::new() }; 5];
    for _ in 0..bench.runs() {
        let runs = commands.iter().map(Cmd::output).collect::<Result<Vec<_>>>()?;
        let counts = [our_count(&runs[1]), peers_count(&runs[3]), peers_count(&runs[4])];
        same_answer("calls of getppid", counts, [Some(inputs::STORM_CALLS); 3])?;
        for (all, run) in seconds.iter_mut().zip(&runs) {
            all.push(workload_seconds(run)?);
        }
    }
    let [alone, traced @ ..] = seconds.map(median);
    let [bpf, ring, table, histogram] = traced.map(|seconds| seconds - alone);
    let work = "time added to storm, over bpftrace's for the same table";
    bench.at_most(work, bpf / table, 0.25, "of it");
    bench.note(
        "time added to storm",
        format!(
            "{bpf:.2} s to {alone:.2} s; by rings {ring:.2} s; by bpftrace {table:.2} s, or {histogram:.2} s for \
             a histogram alone"
        ),
    );
    Ok(())
}
