//! The workloads, and recordings of them that perf makes once.
//!
//! The C workloads pin themselves to [`WORKLOAD_CPU`], take an optional count, and end by printing
//! `{"table":"workload","count":N,"wall_ns":N,"cpu_ns":N}`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use perfscope_testkit::Workload;

use crate::places;
use crate::process::Checked;

/// Where the workloads run.
pub const WORKLOAD_CPU: usize = 1;
/// Where to [pin](super::Cmd::pin) a live tool, so that it does not take the workload's CPU.
pub const TOOL_CPU: usize = 0;
/// Calls that [`storm`] makes by default.
pub const STORM_CALLS: u64 = 3_000_000;
/// Rounds of five calls that [`files`] makes by default.
pub const FILES_ROUNDS: u64 = 20_000;
/// Round trips that [`pingpong`] makes by default.
pub const PINGPONG_ROUNDS: u64 = 300_000;
/// Blocks that [`churn`] allocates by default.
pub const CHURN_BLOCKS: u64 = 500_000;
/// The options of `perf record` that make [`sched_data`].
pub const SCHED_EVENTS: &str =
    "-R -c 1 -e sched:sched_switch -e sched:sched_wakeup -e sched:sched_wakeup_new";

const INTERPRETER_WORK: &str = include_str!("workloads/interpreter_work.py");

/// A program that calls `getppid` as fast as it can.
pub fn storm() -> PathBuf {
    workload("storm", include_str!("workloads/storm.c"), STORM_CALLS)
}

/// A program that opens, reads and closes a file, and looks for another, as fast as it can.
pub fn files() -> PathBuf {
    workload("files", include_str!("workloads/files.c"), FILES_ROUNDS)
}

/// A program whose two threads, on one CPU, pass a byte back and forth through pipes.
pub fn pingpong() -> PathBuf {
    workload("pingpong", include_str!("workloads/pingpong.c"), PINGPONG_ROUNDS)
}

/// A program that allocates, fills and frees blocks from ten frames down, and leaks one in a thousand.
pub fn churn() -> PathBuf {
    workload("churn", include_str!("workloads/churn.c"), CHURN_BLOCKS)
}

fn workload(name: &str, source: &str, count: u64) -> PathBuf {
    let flags = [
        "-O2".to_owned(),
        format!("-DWORKLOAD_CPU={WORKLOAD_CPU}"),
        format!("-DDEFAULT_COUNT={count}"),
    ];
    Workload::c(name, source)
        .file("timed.h", include_str!("workloads/timed.h"))
        .flags(flags)
        .build()
}

/// The switches and wakeups of [`pingpong`]: about a million events.
pub fn sched_data() -> Result<PathBuf> {
    record("sched.data", SCHED_EVENTS, &[&pingpong().to_string_lossy()])
}

/// About 200,000 frame-pointer stacks of [`python`] at JSON, regex and sorting work.
pub fn fp_data() -> Result<PathBuf> {
    record(
        "fp.data",
        "-e cpu-clock -c 50000 -g",
        &[&python()?.to_string_lossy(), "-c", INTERPRETER_WORK, "10.3"],
    )
}

/// About 16,000 copied stacks of the same work, to be unwound by DWARF.
pub fn dwarf_data() -> Result<PathBuf> {
    let options = "-e cpu-clock -c 250000 --call-graph dwarf";
    record("dwarf.data", options, &[&python()?.to_string_lossy(), "-c", INTERPRETER_WORK, "4"])
}

/// The interpreter that is recorded: `PERFSCOPE_BENCH_PYTHON`, or else `python3`. It should have debug information.
pub fn python() -> Result<PathBuf> {
    ask_python("import os, sys; print(os.path.realpath(sys.executable))")
}

/// The file that holds [`python`]'s code: its shared library, or the program itself if it has none.
pub fn libpython() -> Result<PathBuf> {
    let library = ask_python(
        "print(next((l.split()[-1] for l in open('/proc/self/maps') if '/libpython' in l), ''))",
    )?;
    if library.as_os_str().is_empty() { python() } else { Ok(library) }
}

fn ask_python(script: &str) -> Result<PathBuf> {
    let python = std::env::var_os("PERFSCOPE_BENCH_PYTHON").unwrap_or("python3".into());
    Ok(Command::new(python).args(["-c", script]).read()?.trim().into())
}

/// A recording of `command` alone by `perf record OPTIONS`, made once.
pub fn record(name: &str, options: &str, command: &[&str]) -> Result<PathBuf> {
    let folder = places::cached_folder(
        &format!("{name}-{}", places::fingerprint((options, command))),
        |folder| {
            eprintln!("recording {name}");
            let mut perf = Command::new("perf");
            perf.args(["record", "--no-buildid-cache", "-m", "64M", "-o"]).arg(folder.join(name));
            perf.args(options.split_whitespace())
                .arg("--")
                .args(command)
                .run()
                .context("recording needs perf, and root")
        },
    )?;
    Ok(folder.join(name))
}
