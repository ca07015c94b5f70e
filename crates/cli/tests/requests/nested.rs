//! `nested-trace`.

use perfscope_analyzers::requests::{NestedTrace, NestedView};
use perfscope_analyzers::{Run, TypedEvent};
use perfscope_core::{Loss, Script, Target};
use perfscope_testkit::require;

use crate::requests::played::Played;
use crate::requests::syscalls::calls;
use crate::requests::{json, number};

/// Each word is one event, 10 ns after the last: a capital enters and a small letter leaves. A digit
/// changes the CPU, and `!` is a gap. Only the idle task runs.
fn script(words: &str) -> Script {
    let mut script = Script::default();
    for name in ["A", "a", "B", "b"] {
        script.define(&format!("x:{name}"), &[]).expect("a format");
    }
    let (mut cpu, mut time_ns) = (0, 0);
    for word in words.split(' ') {
        if let Ok(number) = word.parse() {
            cpu = number;
            continue;
        }
        match word {
            "!" => script.lost(Loss::new(time_ns, time_ns + 5, cpu, 2)),
            _ => script.event(&format!("x:{word}"), time_ns, cpu, 0, &[]).expect("an event"),
        }
        time_ns += 10;
    }
    script
}

fn trace() -> NestedTrace {
    let parse = |list| TypedEvent::parse_list(list, "nested-trace", &[]).expect("events");
    NestedTrace::new(vec![parse("x:A,x:a"), parse("x:B,x:b")]).expect("two pairs")
}

#[test]
fn callees_hang_from_their_callers_with_their_own_times() {
    let words = "A B b B A a b a B b";
    let played = Played::new(script(words), trace());
    assert_eq!(
        played.rows("call", "depth path count total_ns self_ns recursive"),
        [
            "0 x:A 1 70 30 false",
            "1 x:A;x:B 2 40 30 false",
            "2 x:A;x:B;x:A 1 10 10 true",
            "0 x:B 1 10 10 false"
        ]
    );
    played.assert_no_notes();
    let flat = Played::new(script(words), trace().view(NestedView::Flat));
    assert_eq!(flat.rows("latency", "start end count total_ns"), ["x:A x:a 2 80", "x:B x:b 3 50"]);
}

#[test]
fn each_cpu_has_its_own_idle_task() {
    let played = Played::new(script("A 1 B 0 a 1 b"), trace().per_instance(true));
    assert_eq!(played.rows("call", "cpu path total_ns"), ["0 x:A 20", "1 x:B 20"]);
}

#[test]
fn entries_without_exits_and_gaps_give_no_times() {
    let played = Played::new(script("b A B a b A ! a"), trace());
    assert_eq!(played.rows("call", "path count total_ns"), ["x:A 1 20"]);
    played.assert_note("1 entries were dropped");
    played.assert_note("events were lost while they were open");
}

#[test]
fn a_callee_keeps_its_caller_in_an_interval_that_the_caller_outlasts() {
    let run = Run::new(Target::machine()).interval_ns(25);
    let played = Played::by(run, script("A B b a"), trace().view(NestedView::Calls));
    assert_eq!(played.rows("call", "path count"), ["x:A 0", "x:A;x:B 1", "x:A 1"]);
}

#[test]
fn calls_nest_within_their_own_thread() {
    require!(tracepoint("syscalls:sys_enter_fchdir"), program("cc"));
    // The outer pair spans the main thread, which makes 77 of the failing calls; a second thread makes the rest.
    let outer = "syscalls:sys_exit_clone3/ret>0/alias=work/,syscalls:sys_enter_exit_group";
    let failing = "syscalls:sys_enter_fchdir//alias=fail/,syscalls:sys_exit_fchdir";
    let sleeping = "syscalls:sys_enter_nanosleep//alias=nap/,syscalls:sys_exit_nanosleep";
    let run = json("nested-trace").args(["-e", outer, "-e", failing, "-e", sleeping]);
    let output = run.arg("--").arg(calls()).arg("known").success();
    let row = |path| output.row_where("call", "path", path);
    let paths = ["work", "work;fail", "work;nap", "fail"];
    assert_eq!(paths.map(|path| number(&row(path), "count")), [1, 77, 5, 700]);
    let [work, fail, nap, _] = paths.map(|path| number(&row(path), "total_ns"));
    assert!((100_000_000..=number(&output.row("own"), "total_ns")).contains(&nap), "{output}");
    assert_eq!(number(&row("work"), "self_ns"), work - fail - nap);
}
