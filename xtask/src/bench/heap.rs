//! Time added to each malloc and free by `kmemleak --malloc`, beside the rings, bpftrace and heaptrack.

use anyhow::{Context, Result};

use crate::measure::{Bench, Cmd, Finished, inputs, median, same_answer};

/// What bcc's memleak does. Its stacks follow frame pointers, and its return probe rewrites return addresses.
const MEMLEAK: &str = "uprobe:libc:malloc /pid == cpid/ { @size[tid] = arg0; } \
    uretprobe:libc:malloc /@size[tid]/ { @bytes[retval] = @size[tid]; @stack[retval] = ustack; delete(@size[tid]); } \
    uprobe:libc:free /pid == cpid/ { delete(@bytes[arg0]); delete(@stack[arg0]); } \
    END { clear(@stack); }";

fn nanoseconds_a_block(run: &Finished) -> Result<f64> {
    Ok(run.figure("workload", "cpu_ns")? / inputs::CHURN_BLOCKS as f64)
}

fn our_leaks(run: &Finished) -> u64 {
    let rows = run.table("leak").into_iter().filter(|row| row["caller"] == "leak");
    rows.filter_map(|row| row["objects"].as_u64()).sum()
}

/// The blocks of the leak's size. A few of the others may have it too.
fn peers_leaks(run: &Finished) -> Result<u64> {
    let mut maps = run.stdout.lines().filter_map(|line| serde_json::from_str(line).ok());
    let map = maps.find(|map: &serde_json::Value| map["data"]["@bytes"].is_object());
    let map = map.context("bpftrace printed no blocks")?;
    let sizes = map["data"]["@bytes"].as_object().into_iter().flat_map(|map| map.values());
    Ok(sizes.filter(|size| **size == 100).count() as u64)
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let (churn, leaks) = (inputs::churn(), inputs::CHURN_BLOCKS.div_ceil(1000));
    let ours = bench.perfscope()?.pin(inputs::TOOL_CPU).words("kmemleak --malloc --format json");
    let ours = |options| ours.clone().words(options).arg("--").arg(&churn);
    let commands = [
        Cmd::new(&churn),
        ours("--engine bpf"),
        ours("--engine bpf --sample-bytes 512K"),
        ours("--engine ring"),
        Cmd::new("bpftrace")
            .pin(inputs::TOOL_CPU)
            .words("-f json -e")
            .arg(MEMLEAK)
            .arg("-c")
            .arg(&churn),
        Cmd::new("heaptrack")
            .pin(inputs::TOOL_CPU)
            .arg("-o")
            .arg(bench.scratch("heap"))
            .arg(&churn),
    ];
    // They take turns, so that a drift in the machine's speed falls on all alike.
    let (mut times, mut lost) = ([const { Vec::new() }; 6], 0.0);
    for _ in 0..bench.runs() {
        let runs = commands.iter().map(Cmd::output).collect::<Result<Vec<_>>>()?;
        let peers_are_all = peers_leaks(&runs[4])?.checked_sub(leaks).is_some_and(|more| more < 64);
        same_answer("leaked blocks", (our_leaks(&runs[1]), peers_are_all), (leaks, true))?;
        lost += runs[3].figure("summary", "lost")?;
        for (all, run) in times.iter_mut().zip(&runs) {
            all.push(nanoseconds_a_block(run)?);
        }
    }
    let [alone, traced @ ..] = times.map(median);
    let [bpf, sampled, ring, bpftrace, heaptrack] = traced.map(|time| time - alone);
    bench.at_most("time added to a malloc and free, over the rings'", bpf / ring, 0.5, "of it");
    bench.at_most("time added to a malloc and free, over bpftrace's", bpf / bpftrace, 1.0, "of it");
    bench.note(
        "time added to a malloc and free",
        format!(
            "{bpf:.0} ns to {alone:.0} ns; sampled {sampled:.0} ns; by rings {ring:.0} ns, losing {lost} events; \
             by bpftrace {bpftrace:.0} ns; by heaptrack, which is loaded into the program, {heaptrack:.0} ns"
        ),
    );
    Ok(())
}
