//! Slowdown under locks, of threads that never meet at their mutexes and of threads that share one.

use anyhow::{Context, Result};
use perfscope_testkit::Workload;

use crate::measure::{Bench, Cmd, Finished, inputs, median, same_answer};

const THREADS: &str = r#"#include "timed.h"
#include <pthread.h>
static pthread_mutex_t mutexes[4];
static long rounds;
static void *take_turns(void *mutex)
{
	for (long left = rounds; left; left--) {
		pthread_mutex_lock(mutex);
		for (volatile int step = 0; step < 2000; step++) {}
		pthread_mutex_unlock(mutex);
	}
	return 0;
}
static void work(long count)
{
	pthread_t threads[4];
	rounds = count;
	for (int at = 0; at < 4; at++)
		pthread_create(threads + at, 0, take_turns, mutexes + at % MUTEXES);
	for (int at = 0; at < 4; at++)
		pthread_join(threads[at], 0);
}
"#;

fn wall_ns(run: &Finished) -> Result<f64> {
    let rows = run.table("workload");
    rows.first().and_then(|row| row["wall_ns"].as_f64()).context("the workload gave no time")
}

/// In percent. The two take turns, so that drift falls on both.
fn slowdown(bench: &mut Bench, mutexes: u32) -> Result<f64> {
    let program = Workload::c("turns", THREADS)
        .file("timed.h", include_str!("../measure/workloads/timed.h"))
        .flag(format!("-DWORKLOAD_CPU={}", inputs::WORKLOAD_CPU))
        .flags([format!("-DMUTEXES={mutexes}"), "-DDEFAULT_COUNT=100000".into()])
        .build();
    let watched =
        bench.perfscope()?.pin(inputs::TOOL_CPU).words("locks --format json --").arg(&program);
    let mut slowdowns = Vec::new();
    for _ in 0..bench.runs() {
        let (alone, run) = (Cmd::new(&program).output()?, watched.output()?);
        let rows = run.table("lock");
        let is_found = rows
            .iter()
            .any(|row| row["waiter"].to_string().contains("take_turns") && row["kind"] == "mutex");
        same_answer("whether a mutex is contended", is_found, mutexes == 1)?;
        slowdowns.push(100.0 * (wall_ns(&run)? / wall_ns(&alone)? - 1.0));
    }
    Ok(median(slowdowns))
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let percent = slowdown(bench, 4)?;
    bench.at_most("locks: slowdown without contention", percent, 3.0, "%");
    let percent = slowdown(bench, 1)?;
    bench.note("locks: slowdown of four threads at one mutex", format!("{percent:.1}%"));
    Ok(())
}
