//! `list`.

use perfscope_testkit::{perfscope, require};

fn names(pattern: &str) -> Vec<String> {
    let rows = perfscope!("list", "--format", "json", pattern).success().table("event");
    rows.iter().map(|row| row["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn host_patterns_pick_tracepoints_and_one_alone_shows_its_fields() {
    require!(tracepoint("sched:sched_switch"));
    assert_eq!(names("sched:sched_wakeup*"), ["sched:sched_wakeup", "sched:sched_wakeup_new"]);
    let output = perfscope!("list", "--format", "json", "sched:sched_switch").success();
    let field = output.row_where("field", "field", "next_pid");
    assert!(field["type"] == "pid_t" && field["size"] == 4, "{field}");
    perfscope!("list", "sched:sched_swich").exits(1).says("sched_switch");
}

#[test]
fn every_software_event_that_is_listed_can_be_counted() {
    require!(root());
    let listed = names("sw");
    assert!(
        listed.contains(&"context-switches".to_owned()) && !listed.contains(&"cycles".to_owned())
    );
    let rows = perfscope!("stat", "--format", "json", "-e", listed.join(","), "true")
        .success()
        .table("counter");
    assert_eq!(rows.iter().filter(|row| row["count"].is_u64()).count(), listed.len());
}
