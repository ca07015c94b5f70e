//! Repeats, hooks, intervals, recordings and refusals.

use perfscope_testkit::{Workload, perfscope, require, scratch};

use crate::stat::{GETPPID, planted};

#[test]
fn repeats_give_the_mean_and_its_spread_between_the_hooks() {
    require!(tracepoint("syscalls:sys_enter_chdir"));
    let folder = scratch();
    // The first run changes folder once and the second three times: 2 +- 1.
    let work = "cd .; if [ -e seen ]; then cd .; cd .; fi; : > seen; echo run >> log";
    let output = perfscope!("stat", "--pre", "echo pre >> log", "--post", "echo post >> log")
        .words("-r 2 -e syscalls:sys_enter_chdir --format json sh -c")
        .arg(work)
        .current_dir(folder.path())
        .success();
    let row = output.row("counter");
    assert!(row["count"] == 2 && row["spread"] == 0.5, "{row}");
    let log = std::fs::read_to_string(folder.path().join("log")).unwrap();
    assert_eq!(log, "pre\nrun\npost\n".repeat(2));
    assert_eq!(output.table("summary").len(), 1);
}

#[test]
fn each_interval_has_its_time() {
    require!(perf_events());
    let output =
        perfscope!().words("stat -I 200 --interval-count 2 -x; -e task-clock sleep 60").success();
    let times: Vec<_> = output.stdout.lines().filter_map(|line| line.split(';').next()).collect();
    // A machine that holds us up for a whole interval merges it into the one before.
    assert!(times == ["0.200000000", "0.400000000"] || times == ["0.200000000"], "{times:?}");
}

#[test]
fn a_replay_gives_the_live_count() {
    require!(tracepoint(GETPPID), program("cc"));
    let folder = scratch();
    let stat = || perfscope!("stat", "-e", GETPPID, "--format", "json").current_dir(folder.path());
    assert_eq!(
        stat().words("--record calls.data").arg(planted()).success().row("counter")["count"],
        75
    );
    assert_eq!(stat().words("--input calls.data").success().row("counter")["count"], 75);
}

#[test]
fn the_status_is_the_commands() {
    require!(perf_events());
    assert!(perfscope!("stat", "-d", "sh", "-c", "exit 7").exits(7).stdout.contains("LLC-loads"));
    perfscope!("stat", "no-such-program").exits(127);
    perfscope!("stat", "--pre", "false", "true").exits(1).says("--pre");
}

#[test]
fn live_each_thread_of_a_command_has_its_own_line() {
    require!(tracepoint("syscalls:sys_enter_chdir"), program("cc"));
    let source = r#"#define _GNU_SOURCE
        #include <pthread.h>
        #include <sched.h>
        #include <stdlib.h>
        #include <unistd.h>
        static void *work(void *name) {
            pthread_setname_np(pthread_self(), name);
            for (int turn = atoi(name); turn > 0 && !chdir("."); turn--) sched_yield();
            return NULL;
        }
        int main(void) {
            pthread_t one, two;
            pthread_create(&one, NULL, work, "20"), pthread_create(&two, NULL, work, "30");
            work("10");
            return pthread_join(one, NULL) + pthread_join(two, NULL);
        }"#;
    let workload = Workload::c("three-threads", source).flag("-pthread").build();
    let run = perfscope!("stat").words("--per-thread --format json -e syscalls:sys_enter_chdir");
    let output = run.arg(workload).success();
    assert_eq!(output.table("counter").len(), 3, "{output}");
    for count in [10, 20, 30] {
        assert_eq!(output.row_where("counter", "comm", count.to_string())["count"], count);
    }
    assert!(output.table("note").is_empty(), "{output}");
}

#[test]
fn by_intervals_a_command_s_threads_share_a_line_and_it_says_so() {
    require!(tracepoint("syscalls:sys_enter_chdir"));
    let run = perfscope!("stat").words("--per-thread -i 100 -e syscalls:sys_enter_chdir true");
    run.success().says("includes all the threads");
}

#[test]
fn mistakes_are_refused_with_the_fix() {
    require!(tracepoint("sched:sched_switch"));
    for (options, expected) in [
        ("-e cylces", "did you mean 'cycles'"),
        ("-e sched:sched_swich", "sched_switch"),
        ("-e sched:sched_switch/nxt_pid>1/", "next_pid"),
        ("-e faults/period=5/", "no stack, period or frequency"),
        ("-i 100 --period 30ms", "whole periods"),
        ("-x, --format json", "give one"),
        ("-a --per-thread", "needs tasks"),
        ("--flame-graph out", "no stacks"),
        ("--export out.svg", "export .html or .parquet"),
        ("--export out.pftrace", "export .html or .parquet"),
        ("--export out.json.gz", "export .html or .parquet"),
    ] {
        perfscope!("stat").words(options).arg("true").exits(2).says(expected);
    }
}
