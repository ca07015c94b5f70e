//! Follow pingpong's task states live, from rings.

use anyhow::Result;

use crate::measure::{Bench, inputs, median, same_answer};

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let command = bench.perfscope()?.pin(inputs::TOOL_CPU).words("task-state --format json --");
    let (mut shares, mut costs) = (Vec::new(), Vec::new());
    for run in bench.repeat(&command.arg(inputs::pingpong()))? {
        same_answer("lost events", run.figure("summary", "lost")?, 0.0)?;
        let states = run.table("state");
        let runs =
            states.iter().find(|row| row["state"] == "R").and_then(|row| row["count"].as_u64());
        same_answer(
            "both threads run in each round",
            runs >= Some(2 * inputs::PINGPONG_ROUNDS),
            true,
        )?;
        shares.push(100.0 * run.usage.own_cpu * 1e9 / run.figure("workload", "cpu_ns")?);
        costs.push(run.usage.own_cpu * 1e9 / run.figure("summary", "events")?);
    }
    let work = "task-state on pingpong: reader's CPU";
    bench.at_most(&format!("{work} over the workload's"), median(shares), 3.0, "%");
    bench.note(&format!("{work} an event, start-up included"), format!("{:.1} ns", median(costs)));
    Ok(())
}
