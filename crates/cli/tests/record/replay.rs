//! A replay gives the tables of the run that was recorded.

use std::path::Path;

use perfscope_testkit::{Value, require, scratch};

use crate::record::rig::{CALLS, RETURNS, ours, worker};

/// Runs an analyzer live and again on its recording, and gives the rows that both printed.
fn live_and_replayed(folder: &Path, analyzer: &str) -> Vec<Value> {
    over_rounds(folder, analyzer, "20")
}

fn over_rounds(folder: &Path, analyzer: &str, rounds: &str) -> Vec<Value> {
    let run = |words| ours(folder, analyzer).words("--format json").words(words);
    let live = run("--record run.data --").arg(worker()).arg(rounds).success().json();
    let replayed = run("--input run.data").success().json();
    assert_eq!(replayed.iter().zip(&live).find(|(replayed, live)| replayed != live), None);
    assert_eq!(replayed.len(), live.len());
    live
}

fn rows_of<'a>(rows: &'a [Value], table: &'a str) -> impl Iterator<Item = &'a Value> {
    rows.iter().filter(move |row| row["table"] == table)
}

#[test]
fn host_trace_replays_with_its_stacks() {
    require!(tracepoint(CALLS));
    let rows = live_and_replayed(
        scratch().path(),
        &format!("trace -g -e {CALLS},sched:sched_switch/prev_pid>1/"),
    );
    assert_eq!(rows_of(&rows, "event").filter(|row| row["event"] == CALLS).count(), 40);
}

#[test]
fn live_profile_replays_with_its_unwound_stacks() {
    require!(perf_events());
    // A round takes a tenth of a sampling period on a fast CPU.
    let rows = over_rounds(scratch().path(), "profile -g -F 1000", "300");
    assert!(rows_of(&rows, "function").any(|row| row["symbol"] == "round_of_work"));
}

#[test]
fn host_multi_trace_replays_interval_by_interval() {
    require!(tracepoint(CALLS));
    let rows = live_and_replayed(
        scratch().path(),
        &format!("multi-trace -e {CALLS} -e {RETURNS} -k common_pid -i 5ms"),
    );
    let counts: Vec<_> =
        rows_of(&rows, "latency").map(|row| row["count"].as_u64().unwrap()).collect();
    assert!(counts.len() > 1);
    assert_eq!(counts.iter().sum::<u64>(), 40);
}

#[test]
fn an_input_that_lacks_an_event_says_how_to_record_it() {
    let run = perfscope_testkit::perfscope!().words("trace -e sched:sched_switch --input -");
    run.stdin(crate::record::round_trip::FIXTURE)
        .exits(1)
        .says("lacks sched:sched_switch")
        .says("perfscope record -e sched:sched_switch");
}

#[test]
fn host_rotated_files_each_have_names_and_mappings() {
    require!(tracepoint(CALLS));
    for rotation in ["--record-size 12K", "--record-time 10ms"] {
        let folder = scratch();
        let trace = ours(folder.path(), "trace -g --format json --record run.data -e").arg(CALLS);
        let live = trace.words(rotation).arg(worker()).arg("100").success().table("event");
        let names =
            (0..).map(
                |number| if number == 0 { "run.data".into() } else { format!("run.data.{number}") },
            );
        let names: Vec<String> =
            names.take_while(|name| folder.path().join(name).exists()).take(5).collect();
        assert!(names.len() > 1);
        let replay = |name| {
            ours(folder.path(), "trace --format json --input").arg(name).success().table("event")
        };
        let replayed: Vec<_> = names.iter().flat_map(replay).collect();
        assert!(replayed.len() >= names.len() - 1 && live.len() == 200);
        assert!(names.len() == 5 || replayed.len() == 200);
        assert_eq!(replayed, live[..replayed.len()]);
    }
}
