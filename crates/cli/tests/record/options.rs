//! The options of `record` and `script`.

use std::collections::BTreeSet;

use perfscope_core::recording;
use perfscope_testkit::{Workload, guest_kernel, perfscope, require, scratch};

use crate::record::rig::{CALLS, Log, RETURNS, ours, worker};

#[test]
fn live_a_filter_tests_the_events_before_it_and_a_period_thins_them() {
    require!(tracepoint(CALLS));
    let folder = scratch();
    let counts = |words: &str| {
        ours(folder.path(), "record").words(words).arg(worker()).arg("10").success();
        let text = ours(folder.path(), "script -i perf.data").success().stdout;
        [CALLS, RETURNS].map(|name| text.matches(name).count())
    };
    assert_eq!(counts(&format!("-e {RETURNS} --filter ret<0 -e {CALLS}")), [20, 0]);
    // Each of the two tasks has a counter on each CPU, so they get one CPU. A counter may keep a remainder, and some
    // kernels give two samples for its first event.
    let [thinned, _] = counts(&format!("-e {CALLS} -c 2 taskset -c 0"));
    assert!((9..=14).contains(&thinned), "{thinned}");
}

#[test]
fn a_delay_leaves_out_the_first_samples_and_keeps_the_names() {
    require!(tracepoint(CALLS), program("cc"));
    let source = r#"
        #include <stdio.h>
        #include <time.h>
        #include <unistd.h>
        int main(void) {
            struct timespec now;
            for (int round = 0; round < 20; round++) {
                clock_gettime(CLOCK_MONOTONIC, &now);
                printf("%ld%09ld\n", now.tv_sec, now.tv_nsec);
                getppid();
                usleep(10000);
            }
        }"#;
    let folder = scratch();
    let record = ours(folder.path(), "record -k mono -D 100 -e").arg(CALLS);
    let stamps = record.arg(Workload::c("stamper", source).build()).success().stdout;
    let stamps: Vec<u64> = stamps.lines().map(|line| line.parse().unwrap()).collect();
    let log = Log::of(&mut recording::open(folder.path().join("perf.data")).unwrap());
    let start_ns = log.start_ns.unwrap();
    assert!(start_ns <= stamps[0] + 100_000_000 && log.times[0] >= start_ns);
    // One call can be stamped before the delay ends, and made after it.
    let due = stamps.iter().filter(|&&stamp| stamp >= start_ns).count();
    assert!((due..=due + 1).contains(&log.times.len()), "{stamps:?} {log:?}");
    assert!(log.times.iter().rev().zip(stamps.iter().rev()).all(|(time, stamp)| time >= stamp));
    let names = ours(folder.path(), "script -i perf.data -F comm").success().stdout;
    assert!(names.lines().all(|name| name.trim() == "stamper"), "{names}");
    ours(folder.path(), "record -D 1h true").success().says("no sample was kept");
}

#[test]
fn a_clock_s_samples_have_the_period_that_the_kernel_keeps_to() {
    require!(perf_events());
    let folder = scratch();
    ours(folder.path(), "record -e cpu-clock -c 1000 true").success().says("every 10000 ns");
    let replay = ours(folder.path(), "script -i perf.data -F period").success();
    let periods = replay.says("when recorded: sampling the clock every 10000 ns").stdout;
    assert_eq!(periods.split_whitespace().collect::<BTreeSet<_>>(), ["10000"].into());
}

#[test]
fn live_two_events_of_one_software_kind_each_get_their_samples_or_are_refused() {
    require!(perf_events());
    check_two_events_of_one_kind();
}

#[test]
fn guest_a_kernel_that_mixes_up_two_software_events_gives_no_wrong_count() {
    require!(kernel("6.12"));
    check_two_events_of_one_kind();
}

fn check_two_events_of_one_kind() {
    let folder = scratch();
    let output = ours(folder.path(), "record -c 1 -e faults:u,page-faults:u true").run();
    if output.code() != 0 {
        assert!(guest_kernel().is_none_or(|kernel| kernel.starts_with("6.12")), "{output}");
        output.exits(1).says("keep one of the two");
        return;
    }
    let mut counts = [0; 2];
    let mut file = recording::open(folder.path().join("perf.data")).unwrap();
    file.for_each(|event| counts[event.index] += 1).unwrap();
    assert!(counts[0] > 10 && counts[0] == counts[1], "{counts:?}");
}

#[test]
fn the_status_is_the_commands() {
    require!(perf_events());
    let folder = scratch();
    ours(folder.path(), "record -q -- sh -c").arg("exit 7").exits(7);
    ours(folder.path(), "record -- ./no-such-program").exits(127);
}

#[test]
fn wrong_options_and_inputs_are_refused_with_the_reason() {
    let folder = scratch();
    std::fs::write(folder.path().join("perf.data"), crate::record::round_trip::FIXTURE).unwrap();
    std::fs::write(folder.path().join("empty"), "").unwrap();
    for (words, status, reason) in [
        ("record --filter pid==1 -e sched:sched_switch true", 2, "goes after the -e"),
        ("record -F 99 -c 5 true", 2, "cannot be used with"),
        ("record --switch-output 5 true", 2, "give a size"),
        ("record --call-graph deep true", 2, "the methods are"),
        ("record -k realtime true", 2, "always stamped with CLOCK_MONOTONIC"),
        ("script -F bogus", 2, "not one of the fields"),
        ("script -F comm,+pid", 2, "either name all"),
        ("script -F sym", 2, "add ip"),
        ("script -F addr", 1, "recorded without 'addr'"),
        ("script -F comm --format json", 2, "shape the text"),
        ("script -o perf.data", 2, "overwrite the recording"),
        ("script -i missing", 1, "cannot open missing"),
        ("script -i empty", 1, "empty: it is empty"),
        ("script -i .", 1, "is a folder"),
        ("script -i /dev/zero", 1, "it is not perf.data"),
        ("trace --input perf.data --record ./perf.data", 2, "the same file"),
        ("trace --input perf.data --record copy --record-size 0", 2, "above 0"),
    ] {
        ours(folder.path(), words).exits(status).says(reason);
    }
    assert_eq!(
        std::fs::read(folder.path().join("perf.data")).unwrap(),
        crate::record::round_trip::FIXTURE
    );
}

#[test]
fn script_picks_events_and_keeps_hostile_names_harmless() {
    let trace = "  a\x1b[2J-42 [001] d..2 5.000123: sched_wakeup: comm=cat pid=43 prio=120 target_cpu=001\n\
                 bash-50 [000] d..2 6.000000: sched_wakeup: comm=cat pid=43 prio=120 target_cpu=001\n";
    let script = |words| {
        perfscope!("script").words("-i - -F comm,tid").words(words).stdin(trace).success().stdout
    };
    assert_eq!(script("--tid 42").trim(), "a\\x1b[2J    42");
    for words in ["--pid 50", "--comms bash", "-C 0", "--time 5.5,"] {
        assert_eq!(script(words), "            bash    50 \n");
    }
}
