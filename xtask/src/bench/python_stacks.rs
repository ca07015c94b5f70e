//! Profile a warm CPython at 99 Hz, beside py-spy: its slowdown, our CPU and memory, and the time to attach.

use anyhow::Result;
use perfscope_testkit::need::which;

use crate::measure::warm_server::{SECONDS, WarmServer, check_split};
use crate::measure::{Bench, Cmd, inputs};

/// It works under 30 frames.
const SERVER: &str = r#"
import signal, time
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

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let server = WarmServer::start(|run| run.args(["/usr/bin/python3", "-c", SERVER]));
    server.profile_split(bench, "python")?;
    let work = "python at 99 Hz, py-spy";
    if which("py-spy").is_none() {
        bench.note(work, "it is not installed; run `pip install py-spy`");
        return Ok(());
    }
    let (pid, folded) = (server.pid(), bench.scratch("py-spy.folded"));
    let peer = Cmd::new("py-spy").pin(inputs::TOOL_CPU);
    let peer = peer.words(&format!("record -p {pid} -r 99 -d {SECONDS} -f raw -o")).arg(&folded);
    let [loss, cpu, memory] = server.cost(bench, &peer, || check_split(&folded))?;
    bench.note(work, format!("the target loses {loss:.2}%; {cpu:.2}% of a core; {memory:.0} MB"));
    Ok(())
}
