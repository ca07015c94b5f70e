//! Slowdown of programs that are not the target, while another process is profiled on whole CPUs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use perfscope_testkit::Workload;

use crate::measure::{Bench, Cmd, inputs, median, same_answer};

const SPAWNER: &str = r#"#include "timed.h"
#include <sys/wait.h>
#include <unistd.h>
static void work(long count)
{
	while (count--) {
		if (!fork())
			_exit(execl("/bin/true", "true", NULL));
		wait(NULL);
	}
}
"#;

/// Forks, execs and mappings are what every run hears of from all tasks.
fn spawner() -> PathBuf {
    Workload::c("spawner", SPAWNER)
        .file("timed.h", include_str!("../measure/workloads/timed.h"))
        .flags([format!("-DWORKLOAD_CPU={}", inputs::WORKLOAD_CPU), "-DDEFAULT_COUNT=2000".into()])
        .build()
}

/// In percent. The target is this process, which sleeps meanwhile; the command only times the run.
fn slowdown(bench: &mut Bench, program: &Path) -> Result<f64> {
    let line = format!("profile -g --format json -p {} --", std::process::id());
    let beside = bench.perfscope()?.pin(inputs::TOOL_CPU).words(&line).arg(program);
    let mut slowdowns = Vec::new();
    for _ in 0..bench.runs() {
        let (alone, run) = (Cmd::new(program).output()?, beside.output()?);
        same_answer("samples of the sleeping target", run.figure("summary", "events")?, 0.0)?;
        let ratio = run.figure("workload", "wall_ns")? / alone.figure("workload", "wall_ns")?;
        slowdowns.push(100.0 * (ratio - 1.0));
    }
    Ok(median(slowdowns))
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let percent = slowdown(bench, &inputs::storm())?;
    bench.at_most("bystander: slowdown of storm", percent, 3.0, "%");
    for (name, program) in [("pingpong", inputs::pingpong()), ("forks and execs", spawner())] {
        let percent = slowdown(bench, &program)?;
        bench.note(&format!("bystander: slowdown of {name}"), format!("{percent:.1}%"));
    }
    Ok(())
}
