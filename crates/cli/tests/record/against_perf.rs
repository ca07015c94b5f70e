//! Files go both ways between us and real perf.

use std::collections::BTreeSet;

use perfscope_testkit::{Output, require, scratch};

use crate::record::rig::{CALLS, assert_same_text, ours, perf, worker};

/// User code alone, since the names that perf and we prefer among a kernel function's aliases can differ.
const KINDS: [&str; 4] = [
    "-e cpu-clock:u -F 2000",
    "-e cpu-clock:u -F 2000 -g -z",
    "-e syscalls:sys_enter_getppid -g",
    "-e syscalls:sys_enter_getppid -e sched:sched_switch -e sched:sched_process_exit -e page-faults:u -c 1",
];

#[test]
fn script_prints_the_same_whoever_recorded_and_whoever_reads() {
    require!(program("perf"), tracepoint(CALLS));
    let (folder, worker) = (scratch(), worker());
    let folder = folder.path();
    let compare = |kind: &str, file: &str| {
        let options = if file.starts_with("ours") {
            "--ns -F +pid --max-stack 2"
        } else {
            "-G -F comm,tid,event,ip,sym"
        };
        for words in ["", options] {
            let words = format!("script -i {file} {words}");
            let text = ours(folder, &words).success();
            assert_same_text(&text, &perf(folder, &words).success());
            let calls = text.stdout.matches(CALLS).count();
            assert_eq!(calls, if kind.contains(CALLS) { 100 } else { 0 });
        }
    };
    std::thread::scope(|scope| {
        for (number, kind) in KINDS.into_iter().enumerate() {
            let (worker, compare) = (&worker, &compare);
            scope.spawn(move || {
                for (name, tool) in [("ours", ours as fn(&_, &_) -> _), ("perfs", perf)] {
                    let file = format!("{name}-{number}.data");
                    tool(folder, "record -o")
                        .arg(&file)
                        .words(kind)
                        .arg(worker)
                        .arg("50")
                        .success();
                    compare(kind, &file);
                }
            });
        }
    });
}

#[test]
fn pipes_go_both_ways() {
    require!(program("perf"), tracepoint(CALLS));
    let folder = scratch();
    for tool in [ours, perf] {
        let record = tool(folder.path(), "record -z -o - -e").args([
            CALLS,
            "--",
            "sh",
            "-c",
            "echo noise; exec $0 50",
        ]);
        let bytes = record.arg(worker()).success().says("noise").stdout_bytes;
        let text = ours(folder.path(), "script").stdin(bytes.clone()).success();
        assert_same_text(&text, &perf(folder.path(), "script -i -").stdin(bytes).success());
        assert_eq!(text.stdout.matches(" worker ").count(), 100);
    }
}

#[test]
fn perf_reports_on_our_recording_and_finds_its_build_ids() {
    require!(program("perf"), root(), perf_events());
    let (folder, worker) = (scratch(), worker());
    let folder = folder.path();
    ours(folder, "record -e cpu-clock -F 2000").arg(&worker).arg("100").success();
    let samples = ours(folder, "script -i perf.data -F ip,sym").success().stdout;
    let in_spin = samples.lines().filter(|line| line.ends_with(" spin")).count();
    let report = perf(folder, "report -i perf.data --stdio -F sample,sym").success().stdout;
    let counts = report
        .lines()
        .filter_map(|line| Some((line, line.split_whitespace().next()?.parse().ok()?)));
    let counts: Vec<(_, usize)> = counts.collect();
    assert_eq!(counts.iter().map(|row| row.1).sum::<usize>(), samples.lines().count());
    assert!(
        in_spin > 0
            && counts.iter().any(|&(line, count)| line.contains("] spin") && count == in_spin)
    );

    let lines = |output: Output| output.stdout.lines().map(str::to_owned).collect::<BTreeSet<_>>();
    let listed = lines(perf(folder, "buildid-list -i perf.data").success());
    let id = |words: &str| perf(folder, words).success().stdout.trim().to_owned();
    let of_worker = id(&format!("buildid-list -i {}", worker.display()));
    assert!(listed.contains(&format!("{of_worker} {}", worker.display())), "{listed:?}");
    assert!(listed.contains(&format!("{} [kernel.kallsyms]", id("buildid-list -k"))), "{listed:?}");
}

#[test]
fn perf_unwinds_the_stacks_that_we_copied() {
    require!(program("perf"), tracepoint(CALLS));
    let folder = scratch();
    ours(folder.path(), "record --call-graph dwarf -e")
        .arg(CALLS)
        .arg(worker())
        .arg("10")
        .success();
    let words = "script -i perf.data --no-inline";
    let text = ours(folder.path(), words).success();
    assert_same_text(&text, &perf(folder.path(), words).success());
    assert_eq!(text.stdout.matches(" round_of_work+0x").count(), 20);
}

#[test]
fn what_perf_lost_is_counted_once() {
    require!(program("perf"), tracepoint(CALLS));
    let folder = scratch();
    // The workload stops perf, so that its small ring overflows.
    let source = "#include <signal.h>\n#include <unistd.h>\nint main(void) { int perf = getppid(); kill(perf, SIGSTOP);
        for (int i = 0; i < 5000; i++) getppid();
        kill(perf, SIGCONT); usleep(200000); getppid(); }";
    let flood = perfscope_testkit::Workload::c("flood", source).build();
    perf(folder.path(), "record -o perf.data -m 2 -e").arg(CALLS).arg(flood).success();
    let summary = ours(folder.path(), "script -i perf.data --format json")
        .success()
        .says("lost ")
        .row("summary");
    let (events, lost) = (summary["events"].as_u64().unwrap(), summary["lost"].as_u64().unwrap());
    // perf's count takes in the record of the exit, if that was lost too.
    assert!(lost > 1000 && (5002..=5003).contains(&(events + lost)), "{summary}");
}
