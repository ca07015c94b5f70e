//! Profile a warm Node.js at 99 Hz: its slowdown, our CPU and memory, and the time to attach.

use anyhow::Result;

use crate::measure::Bench;
use crate::measure::warm_server::WarmServer;

/// It works under 30 frames.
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
    WarmServer::start(|run| run.args(["node", "-e", SERVER])).profile_split(bench, "node")
}
