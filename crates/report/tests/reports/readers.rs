//! Each binary export, opened by a reader that others wrote.

use perfscope_report::Notice;
use perfscope_report::export::Exporter;
use perfscope_report::model::{Frame, Profile, Report, Unit};
use perfscope_testkit::{Run, Value, json, require, scratch};

use crate::synthetic::{self, export};

#[test]
fn pprof_shows_the_planted_shares() {
    require!(program("go"));
    let folder = scratch();
    let path = export(folder.path(), "out.pb.gz", 0, &synthetic::report());
    let pprof = |view: &str| {
        let run = Run::new("go").args(["tool", "pprof", view]).arg(&path);
        let output = run.env("HOME", folder.path()).success();
        output
            .stdout
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n")
            .collect::<String>()
    };
    let top = pprof("-top");
    for line in [
        "File: app",
        "Duration: 2s, Total samples = 100",
        "75 75.00% 75.00% 75 75.00% next (inline)",
        "20 20.00% 95.00% 20 20.00% vfs_read",
        "0 0% 100% 95 95.00% main",
    ] {
        assert!(top.contains(line), "no `{line}` in\n{top}");
    }
    assert!(!top.contains('\x1b') && pprof("-tags").contains("(95.00%): app"));

    let mut profile = Profile::new("cpu", Unit::Samples);
    let modules = ["[kernel.kallsyms]", "/bin/server", "/lib/libc.so.6"];
    profile.add_frames(modules.map(|module| Frame::new("f").module(module)), 1);
    export(folder.path(), "out.pb.gz", 0, &Report::new().with(profile));
    assert!(pprof("-top").contains("File: server"), "the first mapping is the main program");
}

#[test]
fn perfetto_protos_decode_events_spans_and_samples() {
    require!(python("perfetto"), python("google.protobuf"));
    let folder = scratch();
    let path = export(folder.path(), "out.pftrace", 3, &synthetic::report());
    let script = "import json, sys
from google.protobuf.json_format import MessageToDict
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
trace = Trace.FromString(open(sys.argv[1], 'rb').read())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, 'a field is not in the schema'
for packet in trace.packet: print(json.dumps(MessageToDict(packet)))";
    let packets = Run::new("python3").args(["-c", script]).arg(path).success().json();
    let all = |kind: &'static str| packets.iter().filter(move |packet| packet.get(kind).is_some());

    let events: Vec<_> = all("trackEvent").collect();
    assert_eq!(events[2]["timestamp"], "1000002000");
    let annotations = &events[2]["trackEvent"]["debugAnnotations"];
    assert_eq!(annotations[1], json!({"name": "id", "uintValue": "2"}));
    assert_eq!(annotations[3]["arrayValues"][0]["intValue"], "-1");
    assert_eq!(events[3]["trackEvent"]["name"], "running");
    assert_eq!(
        (&events[4]["trackEvent"]["type"], &events[4]["timestamp"]),
        (&json!("TYPE_SLICE_END"), &json!("1030000000"))
    );
    for event in events {
        let track = &event["trackEvent"]["trackUuid"];
        assert!(all("trackDescriptor").any(|packet| packet["trackDescriptor"]["uuid"] == *track));
    }

    let interned = &all("internedData").next().unwrap()["internedData"];
    let find = |list: &str, id: &Value| {
        interned[list].as_array().unwrap().iter().find(|e| e["iid"] == *id).unwrap()
    };
    let leaf = |packet: &Value| {
        let frames = find("callstacks", &packet["perfSample"]["callstackIid"])["frameIds"]
            .as_array()
            .unwrap();
        find("functionNames", &find("frames", frames.last().unwrap())["functionNameId"])["str"]
            .clone()
    };
    // "next", in the base 64 that protobuf's JSON uses for bytes.
    let in_next = all("perfSample").filter(|packet| leaf(packet) == "bmV4dA==").count();
    assert_eq!((in_next, all("perfSample").count()), (75, 100));
}

#[test]
fn a_firefox_profile_keeps_weights_below_a_millisecond() {
    let mut profile = Profile::new("off-CPU", Unit::Nanoseconds);
    let stack = profile.add_frames([Frame::new("wait"), Frame::new("main")], 250_000);
    profile.add_sample(stack, 500_000, 9, 1, 2);
    let folder = scratch();
    let file =
        std::fs::File::open(export(folder.path(), "out.json.gz", 2, &Report::new().with(profile)));
    let profile: Value =
        serde_json::from_reader(flate2::read::GzDecoder::new(file.unwrap())).unwrap();
    let [untimed, timed, events] = &profile["threads"].as_array().unwrap()[..] else {
        panic!("{profile}")
    };
    assert_eq!(
        (&untimed["samples"]["weight"], &timed["samples"]["weight"]),
        (&json!([0.25]), &json!([0.5]))
    );
    let steps = [("stackTable", "frame"), ("frameTable", "func"), ("funcTable", "name")];
    let index = |value: &Value| value.as_u64().unwrap() as usize;
    let name = steps.iter().fold(&timed["samples"]["stack"][0], |at, (table, column)| {
        &timed[table][column][index(at)]
    });
    assert_eq!(timed["stringArray"][index(name)], "wait");
    assert_eq!(events["markers"]["length"], 2);
}

#[cfg(feature = "parquet")]
#[test]
fn duckdb_queries_events_and_each_table() {
    use perfscope_report::model::{Cell, Column, Table};
    use perfscope_report::row;

    require!(python("duckdb"));
    let columns = ["mixed", "real", "large", "wide", "flag", "stack"].map(Column::key);
    let mut query = Table::new("query").with_columns(columns);
    query.push(row![1, -1, 1, -1, true, Cell::stack([""; 0])]);
    query.push(row!["a", 0.5, u64::MAX, u64::MAX, Cell::Null, Cell::Null]);
    let folder = scratch();
    // Enough for two row groups.
    export(folder.path(), "out.parquet", 45_000, &synthetic::report().with(query));
    let script = "import duckdb, json, sys
for query in sys.argv[1:]: print(json.dumps({'rows': duckdb.sql(query).fetchall()}))";
    let cases = [
        (
            "select count(*), sum((fields->>'id')::int), max(time_ns), min(stack), max(right(comm, 4)) from 'out.parquet'",
            json!([[45_000, 44_999 * 22_500, 1_044_999_000, ["read", "[unknown]"], "\\xff"]]),
        ),
        ("select max(row_group_id) > 0 from parquet_metadata('out.parquet')", json!([[true]])),
        (
            "select count, p99_ns from 'out.syscall.parquet' where name = 'read'",
            json!([[50, 20_000_000]]),
        ),
        ("select sum(weight) from 'out.profile.parquet' where 'main' in stack", json!([[95]])),
        ("select lost from 'out.summary.parquet'", json!([[2]])),
        (
            "select * exclude (report_end_ns) from 'out.query.parquet'",
            json!([
                ["1", -1.0, 1, "-1", true, []],
                ["a", 0.5, u64::MAX, u64::MAX.to_string(), null, null]
            ]),
        ),
    ];
    let run = Run::new("python3").args(["-c", script]).args(cases.iter().map(|case| case.0));
    let answers = run.current_dir(folder.path()).success().json();
    for (index, (query, rows)) in cases.iter().enumerate() {
        assert_eq!(answers[index]["rows"], *rows, "{query}");
    }
}

#[test]
fn pprof_and_pictures_show_a_loss_however_many_remarks_came_first() {
    require!(program("go"));
    let folder = scratch();
    let [pprof, svg] = ["out.pb.gz", "out.svg"].map(|name| {
        let mut exporter = Exporter::new(folder.path().join(name)).unwrap();
        (0..300).for_each(|n| exporter.notice(&Notice::new("remark", format!("remark {n}"))));
        exporter.notice(&Notice::loss("events_lost", "lost 7 events"));
        exporter.report(&synthetic::report()).unwrap();
        exporter.finish().unwrap().paths.remove(0)
    });
    let run = Run::new("go").args(["tool", "pprof", "-comments"]).arg(pprof);
    let comments = run.env("HOME", folder.path()).success().stdout;
    let comments: Vec<_> = comments.lines().collect();
    assert_eq!(comments[..2], ["lost 7 events [events_lost]", "remark 0 [remark]"]);
    assert_eq!(comments[200..], ["101 more notices are left out [too_many_notices]"]);
    assert!(std::fs::read_to_string(svg).unwrap().contains(">lost 7 events</text>"));
}
