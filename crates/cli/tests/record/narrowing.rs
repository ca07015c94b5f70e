//! A replay that asks for more than was recorded says so, and gives no false number.

use perfscope_testkit::{Output, require, scratch};

use crate::record::rig::{CALLS, ours, perf, worker};

fn samples(output: &Output) -> u64 {
    output.table("function").iter().map(|row| row["self"].as_u64().unwrap()).sum()
}

#[test]
fn what_the_samples_lack_cannot_pick_them() {
    require!(program("perf"), perf_events());
    let folder = scratch();
    let record = perf(folder.path(), "record -e cpu-clock:u --no-timestamp -o perf.data");
    record.arg(worker()).arg("20").success();
    let run = |words| ours(folder.path(), words);
    run("profile --input perf.data -C 0").exits(1).says("--sample-cpu");
    run("profile --input perf.data --exclude-user").exits(1).says("without the kernel");
    run("profile --input perf.data --duration 10ms").exits(1).says("without its time");
    run("script -i perf.data --time 1,2").exits(1).says("without its time");
    run("profile --input perf.data -p 1").success().says("fired no event");
    run("script -i perf.data --symfs nowhere").exits(2).says("no such folder");
    run("sched timehist -i perf.data --symfs nowhere").exits(2).says("no such folder");
    run("report -i perf.data --kallsyms nowhere").exits(2).says("no such file");
    run("report -i perf.data --export own.folded").success();
    run("report -i own.folded --export own.folded").exits(2).says("would replace the input");
    run("profile --input perf.data --symfs nowhere").exits(2).says("no such folder");
    run("record -e cpu-clock:k --all-user true").exits(2).says("nothing to sample");
}

#[test]
fn a_profile_counts_each_moment_once_at_the_recorded_rate() {
    require!(perf_events(), tracepoint(CALLS));
    let folder = scratch();
    let run = |words| ours(folder.path(), words);
    run("record -e task-clock:u,cpu-clock -c 500000").arg(worker()).arg("50").success();
    let taken = run("script -i perf.data").success().stdout.matches(" cpu-clock:").count() as u64;
    let profile = |words| run("profile --input perf.data").words(words).success();
    assert!(taken > 0);
    assert_eq!(samples(&profile("--format json")), taken);
    assert_eq!(samples(&profile("--format json --exclude-host")), 0);
    let text = profile("-F 99").says("-F cannot change").stdout;
    assert!(text.contains(&format!("{taken} samples of cpu-clock at 2000 Hz")), "{text}");
}

#[test]
fn events_that_were_recorded_in_part_are_named() {
    require!(tracepoint(CALLS), cpus(2));
    let folder = scratch();
    let run = |words: &str| ours(folder.path(), words);
    run(&format!("record -e {CALLS} -c 3")).arg(worker()).arg("10").success();
    run(&format!("top --input perf.data -e {CALLS}")).success().says("recorded with -c 3");

    run("record -C 0 -e sched:sched_wakeup,sched:sched_switch true").success();
    run("trace --input perf.data -e sched:sched_switch -C 1").exits(1).says("only with -C 0");

    run("record -e sched:sched_wakeup,sched:sched_switch").arg(worker()).arg("2").success();
    run("multi-trace --input perf.data -k pid -e sched:sched_wakeup")
        .words("-e sched:sched_switch//key=next_pid/")
        .success()
        .says("record with -a");
}

#[test]
fn levels_that_are_picked_from_one_event_keep_their_names() {
    require!(program("perf"), perf_events());
    let folder = scratch();
    perf(folder.path(), "record -e page-faults -c 1 -o perf.data true").success();
    let line = "stat --input perf.data --format json -e page-faults:u,page-faults:k,page-faults";
    let output = ours(folder.path(), line).success();
    let count = |event| output.row_where("counter", "event", event)["count"].as_u64().unwrap();
    assert_eq!(count("page-faults:u") + count("page-faults:k"), count("page-faults"));
}
