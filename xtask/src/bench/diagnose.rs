//! Slowdown of a CPU-bound program, and of storms of system calls and of switches, under diagnose.

use std::path::Path;

use anyhow::{Context, Result};
use perfscope_testkit::Workload;

use crate::measure::{Bench, Cmd, Finished, inputs, median, same_answer};

const COMPUTE: &str = r#"#include "timed.h"
static void work(long count)
{
	unsigned long state = 1;
	while (count--) {
		state = state * 6364136223846793005 + 1;
		__asm__ volatile("" : "+r"(state));
	}
}
"#;

fn wall_ns(run: &Finished) -> Result<f64> {
    let rows = run.table("workload");
    rows.first().and_then(|row| row["wall_ns"].as_f64()).context("the workload gave no time")
}

/// In percent. The two take turns, so that drift falls on both.
fn slowdown(bench: &mut Bench, program: &Path, kind: Option<&str>) -> Result<f64> {
    let watched =
        bench.perfscope()?.pin(inputs::TOOL_CPU).words("diagnose --format json --").arg(program);
    let mut slowdowns = Vec::new();
    for _ in 0..bench.runs() {
        let (alone, run) = (Cmd::new(program).output()?, watched.output()?);
        let findings = run.table("finding");
        let first = findings.first().and_then(|row| row["kind"].as_str());
        same_answer("the first finding", first, kind.or(first))?;
        slowdowns.push(100.0 * (wall_ns(&run)? / wall_ns(&alone)? - 1.0));
    }
    Ok(median(slowdowns))
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let compute = Workload::c("compute", COMPUTE)
        .file("timed.h", include_str!("../measure/workloads/timed.h"))
        .flags([
            format!("-DWORKLOAD_CPU={}", inputs::WORKLOAD_CPU),
            "-DDEFAULT_COUNT=1500000000".into(),
        ])
        .build();
    let percent = slowdown(bench, &compute, Some("cpu"))?;
    bench.at_most("diagnose: slowdown of a CPU-bound program", percent, 3.0, "%");
    let percent = slowdown(bench, &inputs::storm(), Some("syscall"))?;
    bench.note("diagnose: slowdown of storm", format!("{percent:.1}%"));
    let percent = slowdown(bench, &inputs::pingpong(), None)?;
    bench.note("diagnose: slowdown of pingpong", format!("{percent:.1}%"));
    Ok(())
}
