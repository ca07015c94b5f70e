//! Profile a warm CPython at 99 Hz, beside py-spy: its slowdown, our CPU and memory, and the time to attach.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use perfscope_testkit::need::which;
use perfscope_testkit::{Run, Running};

use crate::measure::{Bench, Cmd, close_answer, inputs, median};

const SECONDS: u32 = 20;
/// Splits its time 75:25 under 30 frames, and prints its rounds and the time at each SIGUSR1.
const SERVER: &str = r#"
import os, signal, sys, time
os.sched_setaffinity(0, [int(sys.argv[1])])
rounds = 0
def spin():
    for _ in range(2000): pass
def heavy(): spin(); spin(); spin()
def light(): spin()
def descend(depth):
    global rounds
    while depth == 0:
        heavy(); light(); rounds += 1
    descend(depth - 1)
signal.signal(signal.SIGUSR1, lambda *_: print(rounds, time.monotonic(), flush=True))
print("warm", flush=True)
descend(30)
"#;

/// The server's rounds a second while `work` runs.
pub(super) fn pace<T>(server: &Running, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let read = || {
        let before = server.stdout().len();
        server.signal(perfscope_testkit::Signal::USR1);
        perfscope_testkit::wait_until("the server's count", || {
            server.stdout()[before..].ends_with('\n')
        });
        let text = server.stdout();
        let (rounds, time) = text[before..].trim().split_once(' ').context("no count")?;
        anyhow::Ok((rounds.parse::<f64>()?, time.parse::<f64>()?))
    };
    let (start, outcome, end) = (read()?, work()?, read()?);
    Ok(((end.0 - start.0) / (end.1 - start.1), outcome))
}

pub(super) fn heavy_share(folded: &Path) -> Result<f64> {
    let text = fs::read_to_string(folded)?;
    let weight = |name: &str| -> f64 {
        let lines = text.lines().filter(|line| line.contains(name));
        lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    };
    Ok(weight("heavy") / weight(""))
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let server =
        Run::new("/usr/bin/python3").args(["-c", SERVER, &inputs::WORKLOAD_CPU.to_string()]);
    let server = server.timeout(std::time::Duration::from_secs(3600)).spawn();
    server.wait_for_stdout("warm\n");
    let (pid, folded) = (server.pid(), bench.scratch("python.folded"));
    let profile = bench.perfscope()?.pin(inputs::TOOL_CPU).words(&format!("profile -g -p {pid}"));
    let ours = profile.clone().words(&format!("-F 99 --duration {SECONDS} --export")).arg(&folded);
    let peer = Cmd::new("py-spy").pin(inputs::TOOL_CPU);
    let peer = peer.words(&format!("record -p {pid} -r 99 -d {SECONDS} -f raw -o")).arg(&folded);
    let idle = Cmd::new("sleep").arg("5");

    let attach = bench.time(&profile.words("-N 1"))?;
    bench.at_most("python: attach, take one stack and report", 1e3 * attach.wall, 200.0, "ms");
    for (name, command) in [("perfscope", ours), ("py-spy", peer)] {
        if name == "py-spy" && which(name).is_none() {
            bench.note("python at 99 Hz, py-spy", "it is not installed; run `pip install py-spy`");
            continue;
        }
        let mut figures = Vec::new();
        for _ in 0..bench.runs() {
            let (alone, _) = pace(&server, || idle.time_once())?;
            let (watched, usage) = pace(&server, || command.time_once())?;
            close_answer(&format!("{name}'s share of heavy"), heavy_share(&folded)?, 0.75, 0.06)?;
            let cpu = 100.0 * usage.cpu / usage.wall;
            figures.push([100.0 * (1.0 - watched / alone), cpu, usage.peak_mb]);
        }
        let rows =
            [("the target's loss", 1.0, "%"), ("CPU", 1.0, "% of a core"), ("memory", 100.0, "MB")];
        for (column, (what, limit, unit)) in rows.into_iter().enumerate() {
            let work = format!("python at 99 Hz, {name}: {what}");
            let figure = median(figures.iter().map(|run| run[column]));
            match name {
                "perfscope" => bench.at_most(&work, figure, limit, unit),
                _ => bench.note(&work, format!("{figure:.2} {unit}")),
            }
        }
    }
    Ok(())
}
