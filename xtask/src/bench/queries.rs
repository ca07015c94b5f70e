//! Count the switches to each task in sched.data with top, sql and python, beside perf script and awk.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};

use crate::measure::{Bench, Cmd, inputs, same_answer};

const EVENTS: &str = "sched:sched_switch,sched:sched_wakeup";
const TOP_EVENTS: &str = "sched:sched_switch//key=next_pid/,sched:sched_wakeup//key=pid/";
const QUERY: &str = "SELECT next_pid AS key, count(*) AS sched_switch FROM sched_switch GROUP BY 1;
    SELECT pid AS key, count(*) AS sched_wakeup FROM sched_wakeup GROUP BY 1";
const SCRIPT: &str = "
from collections import defaultdict
switches, wakeups = defaultdict(int), defaultdict(int)
def sched__sched_switch(event): switches[event.next_pid] += 1
def sched__sched_wakeup(event): wakeups[event.pid] += 1
def __exit__():
    for pid, count in switches.items(): print('sched_switch', pid, count)
    for pid, count in wakeups.items(): print('sched_wakeup', pid, count)
";
/// Both events print their task as `pid=N` or `next_pid=N`, or with perf's plugin as `name:N [prio]`.
const PEER: &str = r#"perf script -F trace:event,trace -i "$1" | awk '
    function pid(word) { sub(/.*[=:]/, "", word); return word }
    /sched_switch:/ { switches[pid($(NF - 1))]++ }
    /sched_wakeup:/ { wakeups[pid($(NF - 2))]++ }
    END {
        for (task in switches) print "sched_switch", task, switches[task]
        for (task in wakeups) print "sched_wakeup", task, wakeups[task]
    }'"#;

/// Events by name and task.
type Counts = BTreeMap<(String, String), u64>;

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let data = inputs::sched_data()?;
    let script = bench.scratch("count.py");
    fs::write(&script, SCRIPT)?;
    let peer = Cmd::shell(PEER).arg(&data).pin(inputs::TOOL_CPU);
    let expected = from_lines(&peer.output()?.stdout)?;
    let events: u64 = expected.values().sum();
    let peer = bench.time(&peer)?;

    for (name, floor) in [("top", 5.0), ("sql", 1.0), ("python", 0.5)] {
        let ours = bench.perfscope()?.arg(name).arg("--input").arg(&data).pin(inputs::TOOL_CPU);
        let ours = match name {
            "top" => ours.args(["--format", "json", "-e", TOP_EVENTS]),
            "sql" => ours.args(["--format", "json", "-e", EVENTS, "--query", QUERY]),
            _ => ours.args(["-e", EVENTS]).arg(&script),
        };
        let output = ours.output()?;
        let counts = match name {
            "top" => from_rows(&output.table("top")),
            "sql" => from_rows(&output.table("query")),
            _ => from_lines(&output.stdout)?,
        };
        same_answer(&format!("{name}'s counts"), &counts, &expected)?;
        let ours = bench.time(&ours)?;
        let work = format!("{name} on {events} events, one core");
        bench.at_least(&work, events as f64 / ours.wall / 1e6, floor, "M events/s");
        let (ratio, ours, peer) = (peer.wall / ours.wall, ours.wall, peer.wall);
        bench.note(
            &format!("{name} beside perf script and awk"),
            format!("{ratio:.1}x: {ours:.3} s against {peer:.3} s"),
        );
    }
    Ok(())
}

fn from_lines(text: &str) -> Result<Counts> {
    let entry = |line: &str| {
        let [event, task, count] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        Some(((event.to_owned(), task.to_owned()), count.parse().ok()?))
    };
    text.lines().map(|line| entry(line).with_context(|| format!("cannot read '{line}'"))).collect()
}

fn from_rows(rows: &[serde_json::Value]) -> Counts {
    let cells =
        rows.iter().flat_map(|row| ["sched_switch", "sched_wakeup"].map(|event| (row, event)));
    let entry = |(row, event): (&serde_json::Value, &str)| {
        let count = row[event].as_u64().filter(|&count| count > 0)?;
        Some(((event.to_owned(), row["key"].to_string()), count))
    };
    cells.filter_map(entry).collect()
}
