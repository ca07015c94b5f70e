//! Synthetic texts, where every answer is exact.

use perfscope_analyzers::samples::{Filter, StackText};
use perfscope_testkit::{Run, perfscope, scratch};
use serde_json::{Value, json};

use crate::report::{folded, write};

const SCRIPT: &str = "\
# a comment
Pool 2 10/11 [000] 5.000000: 30 cycles:u: \n\
\t 4005 parse(char const*)+0x5 (/bin/app)
\t 4100 main+0x10 (/bin/app)

dd 20/20 [001] 6.000000: 10 cycles:u: \n\
\tffffffff81000000 copy+0x1 ([kernel.kallsyms])
\t 7f00 [unknown] (/lib/libc.so (deleted))

dd 20/20 [001] 7.000000: 1 page-faults:  4200 touch+0x2 (/bin/dd)
";
const SCRIPT_FOLDED: &str = "Pool_2;main;parse 30\ndd;[libc.so (deleted)];copy 10\n";
const STACKS: &str = "main;walk;walk;leaf 60\nmain;leaf 30\nmain 10\n";

fn report(text: impl Into<Vec<u8>>, options: &str) -> Run {
    perfscope!("report", "-i", "-").words(options).stdin(text)
}

fn pick(rows: &[Value], columns: &[&str]) -> Value {
    rows.iter()
        .map(|row| columns.iter().map(|&column| row[column].clone()).collect::<Value>())
        .collect()
}

#[test]
fn events_are_reported_apart_and_shares_go_by_period() {
    let rows = report(SCRIPT, "--format json --no-children").success().table("function");
    assert_eq!(
        pick(&rows, &["event", "module", "symbol", "self", "self_share"]),
        json!([
            ["cycles:u", "app", "parse", 1, 0.75],
            ["cycles:u", "[kernel.kallsyms]", "copy", 1, 0.25],
            ["page-faults", "dd", "touch", 1, 1.0]
        ])
    );
    assert_eq!(folded(report(SCRIPT, "-e page-faults")), "dd;touch 1\n");
}

#[test]
fn a_function_that_perf_calls_inlined_keeps_its_samples() {
    let text = "app 1 1.0: cycles:\n\t10 tiny (inlined)\n\t10 write (inlined)\n\t20 main (/app)\n";
    let rows = report(text, "--format json --no-children").success().table("function");
    assert_eq!(pick(&rows, &["symbol", "self"]), json!([["write", 1]]));
}

#[test]
fn filters_choose_samples() {
    for (options, expected) in [
        ("--pid 10", json!([["parse", 0.75]])),
        ("--comms dd --percentage relative", json!([["copy", 1.0]])),
        ("--dsos app", json!([["parse", 0.75]])),
        ("--cpu 1", json!([["copy", 1.0]])),
        ("--time ,5.5", json!([["parse", 1.0]])),
    ] {
        let output =
            report(SCRIPT, "--format json --no-children -e cycles").words(options).success();
        assert_eq!(
            pick(&output.table("function"), &["symbol", "self_share"]),
            expected,
            "{options}"
        );
    }
    report(STACKS, "--pid 1").exits(1).says("do not carry");
    report(SCRIPT, "-e cycels").exits(1).says("cycles:u, page-faults");
}

#[test]
fn line_ends_and_encodings_change_nothing() {
    let utf16 = |text: String| {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    for (text, expected) in [(SCRIPT, SCRIPT_FOLDED), ("a;b c 2\n\nmain 1\n", "a;b c 2\nmain 1\n")]
    {
        let forms: [Vec<u8>; 6] = [
            text.into(),
            text.replace('\n', "\r\n").into(),
            text.replace('\n', "\r").into(),
            text.trim_end().into(),
            format!("\u{feff}{text}").into(),
            utf16(text.replace('\n', "\r\n")),
        ];
        for form in forms {
            assert_eq!(folded(report(form, "")), expected);
        }
    }
}

#[test]
fn recursion_counts_once_and_trees_go_both_ways() {
    let rows = report(STACKS, "--format json").success().table("function");
    let expected = json!([["main", 10, 100], ["leaf", 90, 90], ["walk", 0, 60]]);
    assert_eq!(pick(&rows, &["symbol", "self", "total"]), expected);
    let tree = |options: &str| {
        let rows = report(STACKS, "--format json").words(options).success().table("call_tree");
        let line = |row: &Value| {
            let share = 100.0 * row["share"].as_f64().unwrap();
            format!("{}:{} {share:.0}", row["depth"], row["symbol"].as_str().unwrap())
        };
        rows.iter().map(line).collect::<Vec<_>>().join(", ")
    };
    let callees = "0:main 100, 1:walk 60, 2:walk 60, 3:leaf 60, 1:leaf 30";
    assert_eq!(tree("-g graph,caller --percent-limit 95"), callees);
    assert_eq!(
        tree("-g fractal,50,callee --no-children"),
        "0:leaf 90, 1:walk 67, 2:walk 100, 3:main 100"
    );
}

#[test]
fn a_damaged_text_gives_what_can_be_read_and_fails() {
    let output = report("a;b 1\na;c 2\noops\na 3\n", "--format json").exits(1).says("line 3");
    assert_eq!(output.row_where("function", "symbol", "a")["total"], 6);
    report("hello\nworld\n", "").exits(1).says("folded stacks");
}

#[test]
fn a_text_that_is_cut_anywhere_in_its_last_sample_says_so() {
    let whole = "app 1 1.0: 5 c:\n\t10 f+0x1 (/a)\n\t20 main (/a)\n\n";
    let last = "app 1 2.0: 70 c:\n\t10 f+0x1 (/a)\n\t20 main (/a)\n\n";
    let read =
        |kept| StackText::read(format!("{whole}{}", &last[..kept]).as_bytes(), &Filter::default());
    for kept in 0..=last.len() {
        let text = read(kept).unwrap();
        let is_told = text.damage.is_some() || !text.notices.is_empty();
        assert_eq!(is_told, kept != 0 && kept != last.len(), "{:?}", &last[..kept]);
        assert_eq!(text.samples.len(), 1, "{:?}", &last[..kept]);
    }
    let cut = format!("{whole}{}", last.trim_end_matches("in (/a)\n\n"));
    let output = report(cut, "--format json").exits(1).says("cut short in line 7");
    assert_eq!(
        pick(&output.table("function"), &["symbol", "total"]),
        json!([["f", 1], ["main", 1]])
    );
    report("a;b 10\na;c 2", "").success().says("if it was cut short");
}

#[test]
fn an_endless_line_ends_the_text_and_too_many_events_are_refused() {
    let text = format!("a;b 3\na;c 4\na {}", "5".repeat(17 << 20));
    let output = report(text, "--format json").within(256, 120).exits(1).says("line 3");
    assert_eq!(output.says("longer than 16 MiB").row_where("function", "symbol", "a")["total"], 7);

    let events =
        |count| (0..count).map(|n| format!("app 1 1.0: e{n}: 10 f (/a)\n")).collect::<String>();
    let output = report(events(4096), "--format json -e e4095").within(256, 120).success();
    assert_eq!(output.row("function")["self"], 1);
    report(events(4097), "").within(256, 120).exits(1).says("more than 4096 events");
}

#[test]
fn ftrace_text_that_ends_in_numbers_is_not_taken_for_folded_stacks() {
    let text = "  sync-77 [001] 12.000001: ext4_sync_fs: dev 8,1 wait 500\n";
    assert_eq!(report(text, "--format json").success().row("summary")["events"], 1);
}

#[test]
fn hostile_names_stay_text() {
    let output = report(&b"main;\x1b[2J\xff 1\n"[..], "-g").success();
    assert!(output.stdout.contains(r"\x1b[2J\xff") && !output.stdout.contains('\x1b'));
}

#[test]
fn diff_compares_shares_of_runs_of_different_lengths() {
    let folder = scratch();
    let before = write(folder.path(), "before", "main;a 50\nmain;b 40\nmain;gone 10\n");
    let after = write(folder.path(), "after", "main;a 150\nmain;b 50\n");
    let picture = folder.path().join("diff.svg");
    let output =
        perfscope!("diff", before, after, "--format", "json", "--export", picture).success();
    let rows = output.table("diff");
    assert_eq!(
        pick(&rows, &["symbol", "before", "after"]),
        json!([["a", 50, 150], ["b", 40, 50], ["gone", 10, 0]])
    );
    assert!(rows[0]["delta"] == 0.25 && rows[2]["delta"] == -0.1, "{rows:?}");
    assert!(std::fs::read_to_string(picture).unwrap().contains("its share grew"));
    assert_eq!(
        folded(perfscope!("diff", before, after)),
        "main;a 50 150\nmain;b 40 50\nmain;gone 10 0\n"
    );
    perfscope!("report", "-i", before, "-o", before).exits(2).says("input");
}

#[test]
fn diff_goes_by_the_keys_that_both_runs_have() {
    let folder = scratch();
    let before = write(folder.path(), "before", "main;parse 3\ncopy 1\n");
    let after = write(folder.path(), "after", SCRIPT.replace("page-faults", "PERF_RECORD_X"));
    let rows = perfscope!("diff", before, after, "--format", "json").success().table("diff");
    assert_eq!(pick(&rows, &["symbol", "delta"]), json!([["parse", 0.0], ["copy", 0.0]]));
    perfscope!("diff", before, after, "--sort", "dso").exits(1).says("--sort symbol");
}

#[test]
fn a_task_s_name_can_look_like_a_comment_or_a_heading() {
    let script = "#comment\n#w 7 1.0: 5 c:\n\t12 f (/a)\n\nx 1 io: y 8 2.0: 3 c:\n\t13 g (/a)\n";
    let stacks = "#made 2024\n# a;b 1\n#w;f 5\nx_1_io:_y;g 3\n";
    for text in [script, stacks] {
        assert_eq!(folded(report(text, "")), "\\x23w;f 5\nx_1_io:_y;g 3\n");
    }
}

#[test]
fn mangled_names_are_demangled_and_operators_keep_their_signs() {
    for (printed, shown) in [
        ("_RNvCs1234_4shop4ring", "shop::ring"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_ZN2fnclEi", "fn::operator()"),
        ("fn::operator()", "fn::operator()"),
        ("fn::operator()(int) const", "fn::operator()"),
        ("a::operator<(a const&)", "a::operator<"),
        ("a::operator->()", "a::operator->"),
        ("run(int)::{lambda()#1}::operator()() const", "run(int)::{lambda()#1}::operator()"),
        ("call<fn(u8) -> (u8, u8)>", "call<fn(u8) -> (u8, u8)>"),
    ] {
        let text = format!("app 1 1.0: 1 c:\n\t10 {printed}+0x1 (/a)\n\n");
        assert_eq!(folded(report(text, "")), format!("app;{shown} 1\n"));
    }
    assert_eq!(folded(report("main;_ZN5shape4areaEi_[i] 2\n", "")), "main;shape::area_[i] 2\n");
}

#[test]
fn a_folded_stack_can_be_empty() {
    for text in [" 2\na;b 6\n", "a;b 6\n 2\n"] {
        let rows = report(text, "--format json --no-children").success().table("function");
        assert_eq!(
            pick(&rows, &["symbol", "self_share"]),
            json!([["b", 0.75], ["[unknown]", 0.25]])
        );
    }
}

#[test]
fn a_folded_first_line_can_have_any_length_below_the_cap() {
    for bytes in [(1 << 20) - 8, 1 << 20, 15 << 20] {
        let text = format!("main;{};leaf 7\n", "f 1".repeat(bytes / 3));
        let output = report(text, "--format json --no-children").success();
        assert_eq!(pick(&output.table("function"), &["symbol", "self"]), json!([["leaf", 7]]));
    }
    report(format!("{} 1\n", "f".repeat(17 << 20)), "").exits(1).says("longer than 16 MiB");
}

#[test]
fn a_stack_of_millions_of_frames_is_refused_and_a_deep_tree_is_cut() {
    let folded = format!("{}f 1\n", "f;".repeat(3_000_000));
    let script = format!("app 1 1.0: c:\n{}", "\t1 f\n".repeat(3_000_000));
    for text in [folded, script] {
        report(text, "").within(128, 60).exits(1).says("more than 524288 frames");
    }
    let output = report(format!("{}f 1\n", "f;".repeat(100_000)), "-g --format json")
        .within(128, 60)
        .success();
    assert_eq!(output.table("call_tree").len(), 1025);
    assert!(output.stdout.contains("the trees end at 1024 levels"));
}
