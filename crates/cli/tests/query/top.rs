//! `top` in a pipe.

use perfscope_analyzers::TypedEvent;
use perfscope_analyzers::query::Top;
use perfscope_core::Script;
use perfscope_testkit::{perfscope, require};

use crate::query::planted::{SEEK, calls, lines, play, seeker};

fn traffic() -> Script {
    let mut script = Script::default();
    script.define("app:send", &["port", "bytes", "comm"]).unwrap();
    script.define("app:drop", &["port"]).unwrap();
    for (time_ns, port, bytes, comm) in
        [(1, 80, 10, "a"), (2, 443, 70, "b"), (3, 80, -4, "b"), (12, -1, 0, "a")]
    {
        let fields = [("port", port.into()), ("bytes", bytes.into()), ("comm", comm.into())];
        script.event("app:send", time_ns, 0, 7, &fields).unwrap();
    }
    script.event("app:drop", 13, 1, 8, &[("port", 80.into())]).unwrap();
    script
}

fn top(list: &str) -> Top {
    Top::new(TypedEvent::parse_list(list, "top", Top::ATTRIBUTES).unwrap())
}

fn rows(mut top: Top) -> Vec<String> {
    lines(play(&traffic(), &mut top, None).unwrap().table("top").unwrap())
}

#[test]
fn rows_sort_by_top_by_before_the_other_sums() {
    let list = "app:send//top-add=1/top-by=bytes/comm=comm/alias=sends/,app:drop";
    let output = play(&traffic(), &mut top(list).key(Some("port".into())), None).unwrap();
    let table = output.table("top").unwrap();
    let headings: Vec<_> = table.columns().iter().map(|column| column.text_heading()).collect();
    assert_eq!(headings, ["PORT", "SENDS", "BYTES", "DROP", "COMM"]);
    assert_eq!(lines(table), ["443 1 70 0 b", "80 2 6 1 b", "-1 1 0 0 a"]);
    assert_eq!(table.title_text(), Some("sample 5 events"));
}

#[test]
fn keys_may_be_threads_text_labels_or_printed() {
    assert_eq!(rows(top("app:send,app:drop")), ["7 4 0 <...>", "8 0 1 <...>"]);
    assert_eq!(rows(top("app:send//key=comm/top-by=bytes/")), ["b 66", "a 10"]);
    assert_eq!(rows(top("app:send//comm=comm/top-by=bytes/").only_comm(true)), ["66 b", "10 a"]);
    assert_eq!(
        rows(top(
            r#"app:drop//key=(_cpu<<32)|port/printkey=printf("%03d %d", key>>32, (int)key)/"#
        )),
        ["4294967376 001 80 1"]
    );
}

#[test]
fn sums_do_not_wrap_and_a_fault_leaves_its_event_out() {
    assert_eq!(
        rows(top("app:send/port==80/key=port/top-by=0x7fffffffffffffff/")),
        ["80 18446744073709551614"]
    );
    let output =
        play(&traffic(), &mut top("app:send//key=1/top-by=1/top-add=(70/bytes)/"), None).unwrap();
    assert_eq!(lines(output.table("top").unwrap()), ["1 3 -9"]);
    assert!(output.notices[0].contains("division by zero"), "{:?}", output.notices);
}

#[test]
fn each_interval_starts_from_nothing() {
    let output = play(&traffic(), &mut top("app:send//key=port/"), Some(10)).unwrap();
    let tables: Vec<_> =
        output.reports.iter().filter_map(|report| report.table("top")).map(lines).collect();
    assert_eq!(tables, [vec!["80 2", "443 1"], vec!["-1 1"]]);
}

#[test]
fn mistakes_are_refused_with_their_fix() {
    for (list, fix) in [
        ("app:send//comm=port/", "comm_get"),
        ("app:send//top-by=comm/", "not a number"),
        ("app:send//key=port/,app:drop", "add key="),
        ("app:send//key=prot/", "port"),
        ("app:send//printkey=port/", "key"),
        ("app:send//stack/", "no use for stacks"),
    ] {
        let message = play(&traffic(), &mut top(list), None).unwrap_err().to_string();
        assert!(message.contains(fix), "{list}: {message}");
    }
}

#[test]
fn live_top_counts_every_call() {
    require!(tracepoint(SEEK), program("cc"));
    let list = format!("{SEEK}//alias=calls/,{SEEK}/fd==701/top-by=offset/");
    let output =
        perfscope!("top", "-e", list, "--format", "json", "--", seeker(), calls().to_string())
            .success();
    let row = output.row("top");
    assert_eq!((&row["calls"], &row["comm"]), (&calls().into(), &"seeker".into()));
    assert_eq!(row["offset"], (1..calls()).step_by(4).sum::<u64>());
}
