//! One collector under 500 simulated agents for 5 minutes, and the cost of an agent at 99 Hz.
//!
//! `PERFSCOPE_BENCH_FLEET_SECONDS` shortens it.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use perfscope_testkit::{Run, Running, Workload};

use crate::measure::{Bench, median, same_answer};

const AGENTS: u64 = 500;
const INTERVAL_SECONDS: u64 = 10;

/// Wanders through 4,096 call paths of 12 frames for argv[1] seconds, so nearly every sample has a new stack.
const WANDERER: &str = r#"
#include <stdlib.h>
#include <time.h>
static volatile unsigned sum;
static void left(unsigned), right(unsigned);
#define STEP(name, salt) __attribute__((noipa)) static void name(unsigned path) { \
    if (path < 2) for (int i = 0; i < 100000; i++) sum += salt; else if (path & 1) left(path / 2); else right(path / 2); \
    sum++; }
STEP(left, 3) STEP(right, 5)
int main(int argc, char **argv) {
    for (time_t end = time(0) + atol(argv[1]); time(0) < end;) left(4096 + rand() % 4096);
}"#;

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let seconds =
        std::env::var("PERFSCOPE_BENCH_FLEET_SECONDS").map_or(Ok(300), |text| text.parse())?;
    ensure!(seconds >= 3 * INTERVAL_SECONDS, "the run needs three intervals");
    let program =
        Workload::c("wanderer", WANDERER).flags(["-O2", "-g", "-fno-omit-frame-pointer"]).build();
    let (binary, spool) = (bench.binary()?, bench.scratch("fleet-spool"));
    let patience = Duration::from_secs(seconds * 2 + 600);
    let collector = Run::new(&binary).words("collector --listen 127.0.0.1:0 --store");
    let collector = collector.arg(bench.scratch("fleet-store")).timeout(patience).spawn();
    let log = collector.wait_for_stderr("\n");
    let url = log
        .split_whitespace()
        .find(|word| word.starts_with("http://"))
        .context("no URL was logged")?;
    let client = |command: &str| {
        Run::new(&binary).arg(command).words("--format json --collector").arg(url).timeout(patience)
    };
    let agent = |options: &str| client("agent").arg("--spool").arg(&spool).words(options);

    let options = format!("--simulate {AGENTS} --host-name simulated --duration {seconds} --");
    let fleet = agent(&options).arg(&program).arg(INTERVAL_SECONDS.to_string()).spawn();
    let mut resident = Vec::new();
    while !fleet.has_exited() {
        resident.push(megabytes(&collector, "VmRSS:")?);
        sleep(Duration::from_secs(1));
    }
    let row = fleet.wait().success().row("simulation");
    same_answer(
        "profiles acknowledged",
        row["profiles"].as_u64(),
        Some(AGENTS * (seconds / INTERVAL_SECONDS)),
    )?;
    // In its first interval the fleet is still connecting.
    let steady = &resident[resident.len().saturating_sub((seconds - INTERVAL_SECONDS) as usize)..];
    let quarter = steady.len() / 4;
    let early = median(steady[..quarter].iter().copied());
    let late = median(steady[steady.len() - quarter..].iter().copied());
    let work = format!("collector, {AGENTS} agents for {seconds} s");
    bench.at_most(&format!("{work}: memory, last quarter over first"), late / early, 1.1, "x");
    bench.note(&format!("{work}: memory"), format_args!("{early:.0} MB, then {late:.0} MB"));
    let share = 100.0 * cpu_seconds(&collector)? / seconds as f64;
    bench.note(&format!("{work}: CPU"), format_args!("{share:.1}% of a core"));
    let slow_ms = row["p99_ns"].as_f64().context("no p99_ns")? / 1e6;
    let stacks = &row["stacks_each"];
    bench.note(&format!("{work}: p99 to store {stacks} stacks"), format_args!("{slow_ms:.0} ms"));

    let started = Instant::now();
    let summary = client("report").success().row("summary");
    same_answer("samples sent and reported", &summary["events"], &row["samples"])?;
    let taken = started.elapsed().as_secs_f64();
    bench.note(
        &format!("report on those {} profiles", row["profiles"]),
        format_args!("{taken:.1} s"),
    );

    let watched = Run::new(&program).arg(patience.as_secs().to_string()).spawn();
    let measured = Duration::from_secs((seconds / 10).next_multiple_of(INTERVAL_SECONDS));
    for method in ["fp", "dwarf"] {
        let agent = agent(&format!("-F 99 --call-graph {method} -p {}", watched.pid())).spawn();
        // The first profile also reads the kernel's symbols.
        sleep(Duration::from_secs(INTERVAL_SECONDS + 2));
        let before = cpu_seconds(&agent)?;
        sleep(measured);
        let share = 100.0 * (cpu_seconds(&agent)? - before) / measured.as_secs_f64();
        let peak = megabytes(&agent, "VmHWM:")?;
        let summary = agent.interrupt().success().row("summary");
        ensure!(
            summary["events"].as_u64() > Some(0) && summary["lost"] == 0,
            "the agent missed samples: {summary}"
        );
        bench.at_most(
            &format!("agent at 99 Hz on one busy CPU, {method} stacks"),
            share,
            1.0,
            "% of a core",
        );
        bench.note(
            &format!("agent, {method} stacks: start and peak memory"),
            format_args!("{before:.2} s, {peak:.0} MB"),
        );
    }
    collector.interrupt().success();
    Ok(())
}

fn megabytes(process: &Running, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid()))?;
    let kibibytes =
        |line: &str| line.strip_prefix(field)?.split_whitespace().next()?.parse::<f64>().ok();
    Ok(status.lines().find_map(kibibytes).with_context(|| format!("no {field}"))? * 1024.0 / 1e6)
}

/// User and system time, of all threads.
fn cpu_seconds(process: &Running) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid()))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks: u64 = after_name.skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
