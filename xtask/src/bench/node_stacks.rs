//! Profile a warm Node.js at 99 Hz: its slowdown, our CPU and memory, and the time to attach.

use anyhow::Result;
use perfscope_testkit::Run;

use super::python_stacks::{heavy_share, pace};
use crate::measure::{Bench, Cmd, close_answer, inputs, median};

const SECONDS: u32 = 20;
/// Splits its time 75:25 under 30 frames, and prints its rounds and the time at each SIGUSR1.
const SERVER: &str = r"
let rounds = 0, x = 3;
function heavy(x) { for (let i = 0; i < 3 * 8000; i++) x = Math.imul(x, x) ^ i; return x; }
function light(x) { for (let i = 0; i < 8000; i++) x = Math.imul(x, x) ^ i; return x; }
function descend(depth) {
  if (depth) return descend(depth - 1) + 1;
  for (let round = 0; round < 200; round++, rounds++) x = light(heavy(x));
  return 0;
}
function serve() {
  descend(30);
  if (rounds === 10000) console.log('warm');
  setImmediate(serve);
}
process.on('SIGUSR1', () => console.log(`${rounds} ${performance.now() / 1000}`));
serve();
";

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let cpu = inputs::WORKLOAD_CPU.to_string();
    let server = Run::new("taskset").args(["-c", &cpu, "node", "-e", SERVER]);
    let server = server.timeout(std::time::Duration::from_secs(3600)).spawn();
    server.wait_for_stdout("warm\n");
    let (pid, folded) = (server.pid(), bench.scratch("node.folded"));
    let profile = bench.perfscope()?.pin(inputs::TOOL_CPU).words(&format!("profile -g -p {pid}"));
    let ours = profile.clone().words(&format!("-F 99 --duration {SECONDS} --export")).arg(&folded);
    let idle = Cmd::new("sleep").arg("5");

    let attach = bench.time(&profile.words("-N 1"))?;
    bench.at_most("node: attach, take one stack and report", 1e3 * attach.wall, 200.0, "ms");
    let mut figures = Vec::new();
    for _ in 0..bench.runs() {
        let (alone, _) = pace(&server, || idle.time_once())?;
        let (watched, usage) = pace(&server, || ours.time_once())?;
        close_answer("the share of heavy", heavy_share(&folded)?, 0.75, 0.06)?;
        let cpu = 100.0 * usage.cpu / usage.wall;
        figures.push([100.0 * (1.0 - watched / alone), cpu, usage.peak_mb]);
    }
    let rows =
        [("the target's loss", 1.0, "%"), ("CPU", 1.0, "% of a core"), ("memory", 100.0, "MB")];
    for (column, (what, limit, unit)) in rows.into_iter().enumerate() {
        let figure = median(figures.iter().map(|run| run[column]));
        bench.at_most(&format!("node at 99 Hz: {what}"), figure, limit, unit);
    }
    Ok(())
}
