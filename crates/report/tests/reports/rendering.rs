use perfscope_report::model::{Cell, Column, EventRow, Report, Table, WallClock};
use perfscope_report::render::{Format, Renderer, printable};
use perfscope_report::row;
use perfscope_testkit::{Run, Value, allocations_during, json, require};
use proptest::prelude::*;

use crate::synthetic::{self, HOSTILE, with_event};

fn printed(format: Format, print: impl FnOnce(&mut Renderer<&mut Vec<u8>>)) -> String {
    let mut out = Vec::new();
    print(&mut Renderer::new(&mut out, format));
    String::from_utf8(out).unwrap()
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn leaks() -> Report {
    let mut table = Table::new("leak")
        .title("Leaks")
        .top(2)
        .column(Column::key("name"))
        .column(Column::counter("age_ns"))
        .column(Column::gauge("share"))
        .column(Column::key("id").hidden_in_text())
        .column(Column::detail("stack"));
    table.push(row![
        "漢字",
        Cell::Nanos(20_000_001),
        Cell::Share(0.755),
        1,
        Cell::stack(["leaf", "main"])
    ]);
    table.push(row!["b", -1500, Cell::Float(f64::NAN), 2, Cell::Null]);
    table.push(row!["c", Cell::Null, Cell::Null, Cell::Address(u64::MAX), Cell::Null]);
    table.note("2 events were lost.");
    let mut report = Report::new().with(table);
    report.wall_clock = Some(WallClock::from_unix_ns(1_767_330_783_539_772_000));
    report
}

#[test]
fn text_aligns_cuts_and_puts_stacks_under_their_row() {
    let expected = "\
2026-01-02 05:13:03.539772
Leaks
name      age   share
----  -------  ------
漢字   20.0ms  75.50%
    leaf
    main
b     -1.50us       -
... 1 more row (--format json or csv lists all)
2 events were lost.
";
    assert_eq!(Renderer::to_string(&leaks(), Format::Text), expected);
}

#[test]
fn a_time_takes_the_unit_that_suits_it_in_text_alone() {
    for (cell, shown) in [
        (Cell::Nanos(0), "0ns"),
        (Cell::Nanos(999), "999ns"),
        (Cell::Nanos(1000), "1.00us"),
        (Cell::Nanos(9_994), "9.99us"),
        (Cell::Nanos(9_995), "10.0us"),
        (Cell::Nanos(999_499), "999us"),
        (Cell::Nanos(999_500), "1.00ms"),
        (Cell::UInt(4_002_150_323), "4.00s"),
        (Cell::Nanos(86_400_000_000_000), "86400s"),
        (Cell::Nanos(u64::MAX), "18446744074s"),
        (Cell::Int(i64::MIN), "-9223372037s"),
        (Cell::Float(-20_071_000.5), "-20.1ms"),
        (Cell::Float(0.25), "0.250ns"),
    ] {
        let mut table = Table::new("t").column(Column::gauge("wait_ns"));
        table.push([cell.clone()]);
        let report = Report::new().with(table);
        let text = Renderer::to_string(&report, Format::Text);
        assert_eq!(text.split_whitespace().step_by(2).collect::<Vec<_>>(), ["wait", shown]);
        let rows = json_lines(&Renderer::to_string(&report, Format::Json));
        assert_eq!(rows[0]["wait_ns"].as_f64(), cell.as_f64());
    }
}

#[test]
fn json_lists_every_row_and_the_notes() {
    let rows = json_lines(&Renderer::to_string(&leaks(), Format::Json));
    let first = json!({"table": "leak", "name": "漢字", "age_ns": 20_000_001, "share": 0.755, "id": 1, "stack": ["leaf", "main"]});
    assert_eq!(rows[0], first);
    assert_eq!((&rows[1]["share"], &rows[2]["id"]), (&Value::Null, &json!("0xffffffffffffffff")));
    assert_eq!(rows[3], json!({"table": "note", "text": "2 events were lost.", "code": null}));
}

#[test]
fn repeated_column_names_and_depths_reach_json() {
    let mut table = Table::new("query").with_columns(["table", "a", "a"].map(Column::key));
    table.push(row![1, 2, "f"]).indent(3);
    let report = Report::new().with(table);
    let rows = json_lines(&Renderer::to_string(&report, Format::Json));
    assert_eq!(rows, [json!({"table": "query", "table_2": 1, "a": 2, "a_2": "f", "depth": 3})]);
    assert!(Renderer::to_string(&report, Format::Text).ends_with("2        f\n"));
}

#[test]
fn an_event_prints_in_each_format() {
    let print = |format| printed(format, |r| with_event(7, b"app", |e| r.event(e)).unwrap());
    let text = "             app      12 [001] 1.000007: sys:enter: id=7 path=app args=-1,2
    0000000000001234 read+0x13 (libc.so)
    0000000000000040 [unknown]
";
    assert_eq!(print(Format::Text), text);
    let row = json!({"table": "event", "time_ns": 1_000_007_000, "cpu": 1, "pid": 10, "tid": 12, "comm": "app",
        "event": "sys:enter", "fields": {"id": 7, "path": "app", "args": [-1, 2]}, "stack": ["read", "[unknown]"]});
    assert_eq!(json_lines(&print(Format::Json)), [row]);
    assert!(print(Format::Csv).starts_with(
        "table,time_ns,cpu,pid,tid,comm,event,fields,stack\nevent,1000007000,1,10,12,app,"
    ));
}

#[test]
fn python_reads_csv_of_several_tables_and_finds_no_formula() {
    require!(program("python3"));
    let text = printed(Format::Csv, |renderer| {
        (0..2).for_each(|n| with_event(n, HOSTILE, |event| renderer.event(event)).unwrap());
        renderer.report(&synthetic::report()).unwrap();
    });
    let script = "import csv, json, sys
for row in csv.reader(sys.stdin, strict=True):
    assert not any(field[:1] in ('=', '+', '@') for field in row), row
    if row[0] == 'table': names = row
    else: print(json.dumps(dict(zip(names, row, strict=True))))";
    let output = Run::new("python3").args(["-c", script]).stdin(text).success();
    assert_eq!(output.row_where("syscall", "name", "read")["p50_ns"], "20000000");
    let events = output.table("event");
    assert_eq!(events[1]["comm"], format!("'{}", printable(HOSTILE)));
    assert_eq!(json_lines(events[1]["fields"].as_str().unwrap())[0]["args"], json!([-1, 2]));
    assert_eq!(output.row("summary")["lost"], "2");
}

#[test]
fn streamed_rows_share_one_header_and_allocate_nothing() {
    let schema = Table::new("slow").with_columns([Column::key("comm"), Column::gauge("delay_ns")]);
    for format in [Format::Text, Format::Json, Format::Csv] {
        let mut renderer = Renderer::new(std::io::sink(), format);
        let mut print = |number| {
            with_event(number, HOSTILE, |event| renderer.event(event)).unwrap();
            renderer.row(&schema, &[HOSTILE.into(), Cell::Nanos(number)]).unwrap();
        };
        print(0);
        assert_eq!(allocations_during(|| (1..2000).for_each(&mut print)).1, 0, "{format}");
        let text = printed(format, |r| (0..3).for_each(|n| r.row(&schema, &row!["a", n]).unwrap()));
        assert_eq!(text.matches("delay").count(), if format == Format::Json { 3 } else { 1 });
    }
}

#[test]
fn text_histograms_show_a_lone_outlier() {
    let mut table = Table::new("latency").latency_columns();
    let mut latency = perfscope_report::model::Histogram::new();
    latency.record_n(1500, 1000);
    latency.record(5000);
    table.push_latency([], &latency);
    let mut renderer = Renderer::new(Vec::new(), Format::Text).histograms(true);
    renderer.report(&Report::new().with(table)).unwrap();
    let text = String::from_utf8_lossy(renderer.get_ref());
    assert!(text.contains("1.02 us .. 2.05 us    1000 |####"), "{text}");
    assert!(text.contains("4.10 us .. 8.19 us       1 |# "), "{text}");
}

#[test]
fn dates_are_right_around_leap_days_and_zones() {
    let date = |seconds: u64, offset| {
        WallClock::from_unix_ns(seconds * 1_000_000_000).with_utc_offset(offset).to_string()
    };
    assert_eq!(date(951_782_400, 0), "2000-02-29 00:00:00.000000");
    assert_eq!(date(4_107_542_400, -1), "2100-02-28 23:59:59.000000");
    assert_eq!(date(1_798_761_599, 19_800), "2027-01-01 05:29:59.000000");
}

fn hostile_bytes() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        any::<u8>().prop_map(|byte| vec![byte]),
        any::<char>().prop_map(|c| c.to_string().into_bytes()),
    ];
    prop::collection::vec(piece, 0..400).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_stay_one_line_of_text(bytes in hostile_bytes()) {
        let bytes = [b"<", &bytes[..], b">"].concat();
        let event = EventRow { comm: &bytes, text: Some(&|out| out.extend(&bytes)), ..EventRow::default() };
        for (format, lines) in [(Format::Text, 1), (Format::Json, 1), (Format::Csv, 2)] {
            let text = printed(format, |renderer| renderer.event(&event).unwrap());
            prop_assert_eq!(text.matches(char::is_control).count(), lines);
            if format == Format::Text {
                prop_assert_eq!(text.matches(&printable(&bytes)).count(), 2);
            }
        }
    }

    #[test]
    fn one_odd_byte_is_caught_at_any_place(length in 1..40usize, place: prop::sample::Index, odd: u8) {
        let mut bytes = vec![b'a'; length];
        bytes[place.index(length)] = odd;
        prop_assert_eq!(printable(&bytes).as_bytes() == bytes, (b' '..=b'~').contains(&odd));
        let event = EventRow { fields: Some(&|sink| sink.field("f", Cell::from(&bytes))), ..EventRow::default() };
        let [json, csv] = [Format::Json, Format::Csv].map(|f| printed(f, |r| r.event(&event).unwrap()));
        let quoted = &csv[csv.find('{').unwrap()..=csv.rfind('}').unwrap()];
        prop_assert!(!quoted.replace("\"\"", "").contains('"'));
        prop_assert_eq!(&json_lines(&quoted.replace("\"\"", "\""))[0], &json_lines(&json)[0]["fields"]);
    }

    #[test]
    fn quotes_and_backslashes_survive_json(text in r#"[a"\\]{1,40}"#) {
        let event = EventRow { comm: text.as_bytes(), ..EventRow::default() };
        prop_assert_eq!(&json_lines(&printed(Format::Json, |r| r.event(&event).unwrap()))[0]["comm"], &text);
    }

    #[test]
    fn json_gives_back_any_valid_text(text in prop::collection::vec(any::<char>(), 1..60)) {
        let text = String::from_iter(text);
        let event = EventRow { comm: text.as_bytes(), ..EventRow::default() };
        let rows = json_lines(&printed(Format::Json, |renderer| renderer.event(&event).unwrap()));
        prop_assert_eq!(&rows[0]["comm"], &text);
    }
}
