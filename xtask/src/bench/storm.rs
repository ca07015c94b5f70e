//! Pair storm's entries and exits live, from rings.

use anyhow::Result;

use crate::measure::{Bench, inputs, median, same_answer};

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let line = "multi-trace -e raw_syscalls:sys_enter -e raw_syscalls:sys_exit --format json --";
    let command = bench.perfscope()?.pin(inputs::TOOL_CPU).words(line).arg(inputs::storm());
    let (mut shares, mut costs) = (Vec::new(), Vec::new());
    for run in bench.repeat(&command)? {
        same_answer("lost events", run.figure("summary", "lost")?, 0.0)?;
        // Starting a program takes a few dozen calls more.
        let others = run.figure("latency", "count")? - inputs::STORM_CALLS as f64;
        same_answer("every call is paired", (0.0..100.0).contains(&others), true)?;
        shares.push(100.0 * run.usage.own_cpu * 1e9 / run.figure("workload", "cpu_ns")?);
        costs.push(run.usage.own_cpu * 1e9 / run.figure("summary", "events")?);
    }
    bench.at_most("pair storm live: reader's CPU over the workload's", median(shares), 4.5, "%");
    bench.note(
        "pair storm live: reader's CPU an event, start-up included",
        format!("{:.1} ns", median(costs)),
    );
    Ok(())
}
