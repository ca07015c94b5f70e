//! Recordings that version 0.1 made, which every later one has to read alike.
//!
//! They are of `record -g` in a guest, on a program that calls `getppid` 50 times and sleeps five times for 20 ms.

use perfscope_testkit::perfscope;

use crate::record::rig::CALLS;

const SLEEPS: &str = "-e syscalls:sys_enter_clock_nanosleep -e syscalls:sys_exit_clock_nanosleep";

#[test]
fn recordings_of_0_1_give_their_counts_times_names_and_stacks() {
    // The sums are those of the times that perf prints.
    for (bytes, slept_ns) in [
        (&include_bytes!("../stored/0.1/calls.data")[..], 103_383_283),
        (&include_bytes!("../stored/0.1/calls.zstd.data")[..], 103_357_066),
    ] {
        let run = |words: &str| perfscope!().words(words).words("--input -").stdin(bytes).success();
        let sleeps = run(&format!("multi-trace {SLEEPS} --format json"));
        let (pairs, summary) = (sleeps.row("latency"), sleeps.row("summary"));
        assert!(pairs["count"] == 5 && pairs["total_ns"] == slept_ns, "{pairs}");
        assert!(summary["events"] == 60 && summary["lost"] == 0, "{summary}");
        let calls = run(&format!("trace -e {CALLS} --format json")).table("event");
        assert_eq!(calls.len(), 50);
        assert!(calls.iter().all(|call| call["comm"] == "app"));
        assert!(calls.iter().all(|call| call["fields"]["__syscall_nr"] == 110));
        assert_eq!(run("script -F ip,dso").stdout.matches("162d (/tmp/u/app)").count(), 50);
    }
}
