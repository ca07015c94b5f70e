//! Single calls from the rings' events, where the answer is exact.

use perfscope_analyzers::CallTrace;
use perfscope_core::{Loss, Script, SideBand};

use crate::requests::played::Played;

const READ: i64 = 0;
const CLONE: i64 = 56;
const GETPPID: i64 = 110;

/// Each step is a time, a thread, a call, and for an exit its result.
fn play(script: &mut Script, steps: &[(u64, u32, i64, Option<i64>)]) {
    for &(time_ns, tid, number, result) in steps {
        let mut fields = vec![("id", number.into())];
        fields.extend(result.map(|result| ("ret", result.into())));
        let name =
            if result.is_some() { "raw_syscalls:sys_exit" } else { "raw_syscalls:sys_enter" };
        script.event(name, time_ns, 0, tid, &fields).expect("an event");
    }
}

fn script() -> Script {
    let mut script = Script::default();
    script.origin_mut().arch = "x86_64".into();
    script.define("raw_syscalls:sys_enter", &["id"]).expect("a format");
    script.define("raw_syscalls:sys_exit", &["id", "ret"]).expect("a format");
    play(
        &mut script,
        &[
            (100, 1, CLONE, None),
            (130, 2, CLONE, Some(0)),
            (150, 1, CLONE, Some(2)),
            (200, 2, 999, None),
            (210, 2, 999, Some(-38)),
            (300, 1, READ, None),
        ],
    );
    script.lost(Loss::new(310, 400, 0, 2));
    play(&mut script, &[(500, 1, READ, Some(7)), (600, 1, READ, None), (700, 2, GETPPID, None)]);
    script.side_band(900, SideBand::Exit { pid: 2, tid: 2 });
    script
}

#[test]
fn no_time_spans_a_gap_and_a_call_without_an_end_has_no_result() {
    let played = Played::new(script(), CallTrace::new());
    assert_eq!(
        played.rows("event", "time_ns tid event ret error duration_ns at_least_ns"),
        [
            "100 1 clone 2 null 50 null",
            "200 2 syscall_999 -38 ENOSYS 10 null",
            "500 1 read 7 null null null",
            "700 2 getppid null null null null",
            "600 1 read null null null 300",
        ]
    );
    assert_eq!(played.rows("event", "fields")[2], r#"{"buf":null,"count":null,"fd":null}"#);
    played.assert_note("only eBPF can read them");
}

#[test]
fn a_threshold_keeps_the_calls_that_are_known_to_pass_it() {
    let names = |trace| Played::new(script(), trace).rows("event", "event");
    assert_eq!(names(CallTrace::new().slower_than_ns(49)), ["clone", "read"]);
    assert_eq!(names(CallTrace::new().slower_than_ns(50)), ["read"]);
    assert_eq!(names(CallTrace::new().only_failed(true)), ["syscall_999"]);
}
