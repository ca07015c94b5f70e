//! What `multi-trace` pairs, and what it prints around a slow pair.

use perfscope_analyzers::Run;
use perfscope_analyzers::pairing::{Measure, MultiTrace};
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_core::{Loss, Script, SideBand, Target};
use serde_json::{Value, json};

/// Each event is a name, a time, a CPU, the firing thread and the field `id`.
fn script(events: &[(&str, u64, u32, u32, i64)]) -> Script {
    let mut script = Script::default();
    ["t:a", "t:b", "t:c", "t:x"].iter().for_each(|name| script.define(name, &["id"]).unwrap());
    extend(&mut script, events);
    script
}

fn extend(script: &mut Script, events: &[(&str, u64, u32, u32, i64)]) {
    for &(name, time_ns, cpu, tid, id) in events {
        script.event(&format!("t:{name}"), time_ns, cpu, tid, &[("id", id.into())]).unwrap();
    }
}

fn by_id(stages: &[&str]) -> MultiTrace {
    MultiTrace::parse(stages, false).unwrap().key("id")
}

fn printed(run: Run, mut script: Script, mut pairs: MultiTrace, format: Format) -> String {
    let mut output = Renderer::new(Vec::new(), format);
    run.source(&mut script, &mut pairs, &mut output).unwrap();
    String::from_utf8(output.get_ref().clone()).unwrap()
}

/// Some columns of each row of a table.
fn rows_of(run: Run, script: Script, pairs: MultiTrace, table: &str, columns: &[&str]) -> Value {
    let text = printed(run, script, pairs, Format::Json);
    let rows = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|row| row["table"] == table);
    rows.map(|row| columns.iter().map(|&column| row[column].clone()).collect::<Value>()).collect()
}

fn rows(script: Script, pairs: MultiTrace, table: &str, columns: &[&str]) -> Value {
    rows_of(Run::new(Target::machine()), script, pairs, table, columns)
}

fn latencies(script: Script, pairs: MultiTrace) -> Value {
    rows(script, pairs, "latency", &["start", "end", "count", "total_ns"])
}

#[test]
fn three_stages_give_two_rows_and_a_newer_start_replaces_an_older() {
    let events = script(&[
        ("a", 1, 0, 1, 7),
        ("a", 10, 0, 1, 7),
        ("a", 11, 0, 1, 8),
        ("b", 30, 1, 2, 7),
        ("c", 100, 0, 3, 7),
        ("c", 200, 0, 3, 7),
    ]);
    assert_eq!(
        latencies(events, by_id(&["t:a", "t:b", "t:c"])),
        json!([["t:a", "t:b", 1, 20], ["t:b", "t:c", 1, 70]])
    );
}

#[test]
fn with_no_key_pairs_stay_on_their_cpu() {
    let events =
        script(&[("a", 1, 0, 1, 0), ("a", 2, 1, 2, 0), ("b", 12, 1, 1, 0), ("b", 101, 0, 2, 0)]);
    let pairs = MultiTrace::parse(&["t:a", "t:b"], false).unwrap().per_key(true);
    assert_eq!(rows(events, pairs, "latency", &["key", "total_ns"]), json!([[0, 100], [1, 10]]));
}

#[test]
fn a_threads_row_has_its_latest_name() {
    let mut events = script(&[]);
    for (time_ns, name) in [(10, &b"launcher"[..]), (20, b"worker")] {
        events.side_band(time_ns, SideBand::Name { pid: 7, tid: 7, name, exec: true });
        extend(&mut events, &[("a", time_ns + 1, 0, 7, 0), ("b", time_ns + 2, 0, 7, 0)]);
    }
    let pairs = MultiTrace::parse(&["t:a", "t:b"], false).unwrap().key("common_pid").per_key(true);
    assert_eq!(rows(events, pairs, "latency", &["comm", "count"]), json!([["worker", 2]]));
}

#[test]
fn an_event_pairs_with_its_successor_and_never_with_itself() {
    let events = || {
        script(&[("a", 10, 0, 1, 1), ("a", 30, 0, 1, 2), ("a", 70, 0, 1, 0), ("a", 150, 0, 1, 2)])
    };
    assert_eq!(
        latencies(events(), MultiTrace::parse(&["t:a"], true).unwrap()),
        json!([["t:a", "t:a", 3, 140]])
    );
    assert_eq!(
        latencies(events(), MultiTrace::parse(&["t:a", "t:a"], false).unwrap()),
        json!([["t:a", "t:a", 3, 140]])
    );
    assert_eq!(
        latencies(events(), MultiTrace::parse(&["t:a//role=id/"], true).unwrap()),
        json!([["t:a", "t:a", 1, 20]])
    );
}

#[test]
fn a_gap_voids_what_is_open_and_what_begins_inside_it() {
    let mut events = script(&[("a", 0, 0, 1, 1), ("b", 5, 0, 1, 1), ("a", 10, 0, 1, 2)]);
    events.lost(Loss::new(20, 1_000_020, 0, 9));
    extend(
        &mut events,
        &[("a", 30, 1, 1, 3), ("b", 2_000_000, 0, 1, 2), ("b", 2_000_000, 0, 1, 3)],
    );
    assert_eq!(latencies(events.clone(), by_id(&["t:a", "t:b"])), json!([["t:a", "t:b", 1, 5]]));
    let text = printed(
        Run::new(Target::machine()),
        events,
        by_id(&["t:a", "t:b"]).slower_than_ns(8),
        Format::Text,
    );
    for expected in [
        "covers 1.000 ms of 2.000 ms",
        "2 pairs were dropped",
        "lost 9 events",
        ">= 10 ns, event2 may be lost",
    ] {
        assert!(text.contains(expected), "{expected} in {text}");
    }
}

#[test]
fn a_reused_tid_inherits_no_open_pair() {
    let mut events = script(&[("a", 1, 0, 5, 0)]);
    events.side_band(2, SideBand::Exit { pid: 5, tid: 5 });
    events.side_band(3, SideBand::Fork { pid: 5, tid: 5, parent_pid: 1, parent_tid: 1 });
    extend(&mut events, &[("b", 4, 0, 5, 0)]);
    assert_eq!(
        latencies(events, MultiTrace::parse(&["t:a", "t:b"], false).unwrap().key("common_pid")),
        json!([])
    );
}

#[test]
fn a_target_keeps_what_it_began_wherever_that_ends() {
    let events =
        script(&[("a", 1, 0, 5, 1), ("a", 2, 0, 6, 2), ("b", 11, 1, 9, 1), ("b", 50, 1, 5, 2)]);
    assert_eq!(
        rows_of(
            Run::new(Target::process(5)),
            events,
            by_id(&["t:a", "t:b"]),
            "latency",
            &["count", "total_ns"]
        ),
        json!([[1, 10]])
    );
}

#[test]
fn the_wakeup_of_a_running_task_starts_nothing() {
    let mut events = Script::default();
    events.define("sched:sched_wakeup", &["pid", "target_cpu"]).unwrap();
    events.define("sched:sched_switch", &["prev_pid", "next_pid"]).unwrap();
    let steps = [(1, 0, 7), (2, 1, 7), (900, 0, 8), (1000, 0, 7), (1100, 1, 8), (1130, 0, 8)];
    for (time_ns, is_wakeup, pid) in steps {
        let (name, field) = if is_wakeup == 1 {
            ("sched:sched_wakeup", "pid")
        } else {
            ("sched:sched_switch", "next_pid")
        };
        events.event(name, time_ns, is_wakeup, 3, &[(field, pid.into())]).unwrap();
    }
    let pairs =
        MultiTrace::parse(&["sched:sched_wakeup", "sched:sched_switch//key=next_pid/"], false)
            .unwrap()
            .key("pid");
    assert_eq!(rows(events, pairs, "latency", &["count", "total_ns"]), json!([[1, 30]]));
}

#[test]
fn unpaired_starts_are_counted_and_printed() {
    let events =
        || script(&[("a", 1, 0, 1, 1), ("a", 2, 0, 1, 1), ("b", 3, 0, 1, 1), ("a", 4, 0, 1, 2)]);
    let pairs = || by_id(&["t:a", "t:b"]).measure(Measure::Pair);
    assert_eq!(rows(events(), pairs(), "pair", &["end", "count"]), json!([["t:b", 1], [null, 2]]));
    assert_eq!(rows(events(), pairs(), "event", &["time_ns"]), json!([[1], [4]]));
}

#[test]
fn than_lower_and_only_than_pick_pairs_and_intervals() {
    let events = || {
        script(&[
            ("a", 0, 0, 1, 1),
            ("b", 5, 0, 1, 1),
            ("a", 100, 0, 1, 1),
            ("b", 150, 0, 1, 1),
            ("a", 200, 0, 1, 1),
            ("b", 220, 0, 1, 1),
        ])
    };
    let pairs = || by_id(&["t:a", "t:b"]);
    assert_eq!(
        rows(events(), pairs().slower_than_ns(20).faster_than_ns(20), "event", &["time_ns"]),
        json!([[0], [5], [100], [150]])
    );
    let every_100 = || Run::new(Target::machine()).interval_ns(100);
    assert_eq!(
        rows_of(every_100(), events(), pairs(), "latency", &["total_ns"]),
        json!([[5], [50], [20]])
    );
    assert_eq!(
        rows_of(
            every_100(),
            events(),
            pairs().slower_than_ns(20).only_slow(true),
            "latency",
            &["total_ns", "than"]
        ),
        json!([[50, 1]])
    );
}

#[test]
fn a_trigger_prints_the_table_so_far() {
    let events = script(&[
        ("a", 0, 0, 1, 1),
        ("b", 5, 0, 1, 1),
        ("x", 6, 0, 1, 0),
        ("a", 10, 0, 1, 1),
        ("b", 17, 0, 1, 1),
    ]);
    assert_eq!(
        rows(events, by_id(&["t:a,t:x//untraced/trigger/", "t:b"]), "latency", &["total_ns"]),
        json!([[5], [7]])
    );
}

#[test]
fn each_form_of_detail_picks_its_events() {
    let shown = |detail: &str| {
        let events = script(&[
            ("x", 80, 0, 9, 0),
            ("x", 95, 0, 9, 0),
            ("a", 100, 0, 1, 7),
            ("x", 110, 0, 9, 0),
            ("x", 120, 1, 9, 0),
            ("x", 122, 2, 2, 0),
            ("x", 140, 2, 9, 7),
            ("b", 200, 1, 2, 7),
            ("x", 205, 0, 9, 0),
            ("x", 300, 0, 9, 0),
        ]);
        let pairs = by_id(&["t:a", "t:b,t:x//untraced/key=id/"])
            .slower_than_ns(50)
            .detail(Some(detail.parse().unwrap()));
        let times = rows(events, pairs, "event", &["time_ns"]);
        times.as_array().unwrap().iter().map(|row| row[0].as_u64().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(shown(""), [100, 110, 120, 122, 140, 200]);
    assert_eq!(shown("-10,+10,samecpu"), [95, 100, 110, 120, 200, 205]);
    assert_eq!(shown("samecpu,2"), [100, 120, 200]);
    assert_eq!(shown("sametid"), [100, 122, 200]);
    assert_eq!(shown("samepid,1,samekey"), [100, 140, 200]);
    assert_eq!(shown("hide<5"), [100, 110, 120, 140, 200]);
}

#[test]
fn a_failing_key_is_counted_and_a_late_event_too() {
    let events = script(&[("a", 10, 0, 1, 0), ("a", 9, 0, 1, 0)]);
    let text = printed(
        Run::new(Target::machine()),
        events,
        by_id(&["t:a//key=(1/id)/", "t:b"]),
        Format::Json,
    );
    assert!(text.contains("failed for 2 events"), "{text}");
    assert!(
        text.lines()
            .last()
            .unwrap()
            .starts_with(r#"{"table":"summary","events":2,"lost":0,"late":1,"#)
    );
}
