//! The three analyzers with default options.

use perfscope_testkit::{Doubt, Output, Run, perfscope, require, scratch, undisturbed};

use crate::basic::workload::{GETPPID, SLEEP, program, summary};

fn total(output: &Output, symbol: &str) -> f64 {
    output.row_where("function", "symbol", symbol)["total"].as_f64().unwrap()
}

pub(crate) fn check_split(perfscope: impl Fn() -> Run) {
    undisturbed(|| {
        let run = perfscope().words("profile -g --format json --").arg(program());
        let output = run.words("split 800").success();
        let (large, small) = (total(&output, "three_quarters"), total(&output, "one_quarter"));
        assert!(total(&output, "main") >= large + small);
        assert!(output.row_where("function", "symbol", "main")["self"].as_u64() < Some(20));
        assert_eq!(summary(&output, "lost"), 0);
        // A CPU that is stopped takes no samples, though the program's clock may run on.
        match (large / (large + small) - 0.75).abs() - 0.05 {
            ..=0.0 => Ok(()),
            off => Err(Doubt::Stall((off * 800e6) as u64, format!("{large} against {small}"))),
        }
    });
}

pub(crate) fn check_sleeps(perfscope: Run) {
    let output = perfscope
        .arg("multi-trace")
        .args(SLEEP)
        .words("--format json --")
        .arg(program())
        .words("sleeps 50")
        .success();
    let (row, slept) = (output.row("latency"), output.row("slept")["total_ns"].as_f64().unwrap());
    let time = |column: &str| row[column].as_f64().unwrap();
    assert_eq!(row["count"], 50);
    let shortest = output.row("slept")["min_ns"].as_f64().unwrap();
    assert!((20e6..=shortest).contains(&time("min_ns")), "{row} against {shortest}");
    assert!((0.9 * slept..=slept).contains(&time("total_ns")), "{row} against {slept}");
}

pub(crate) fn check_burst(perfscope: Run) {
    let output = perfscope
        .words("trace --format csv -e")
        .arg(GETPPID)
        .arg("--")
        .arg(program())
        .words("calls 20000")
        .success();
    assert_eq!(output.stdout.lines().filter(|line| line.starts_with("event,")).count(), 20_000);
    assert!(output.stdout.lines().last().unwrap().starts_with("summary,20000,0,"));
}

#[test]
fn live_a_75_25_split_is_measured_as_such() {
    require!(perf_events(), program("cc"));
    check_split(|| perfscope!());
}

#[test]
fn live_50_sleeps_pair_as_50_near_20_ms() {
    require!(tracepoints(), program("cc"));
    check_sleeps(perfscope!());
}

#[test]
fn live_a_burst_is_traced_whole() {
    require!(tracepoints(), program("cc"));
    check_burst(perfscope!());
}

#[test]
fn live_pairs_that_change_cpu_are_all_found() {
    require!(tracepoints(), program("cc"), cpus(2));
    let events = "-e syscalls:sys_enter_sched_setaffinity -e syscalls:sys_exit_sched_setaffinity";
    let output = perfscope!("multi-trace")
        .words(events)
        .words("--than 0 --format json --")
        .arg(program())
        .words("hops 100")
        .success();
    assert_eq!(output.row("latency")["count"], 100);
    let moved = output
        .table("event")
        .chunks(2)
        .skip(1)
        .filter(|pair| pair[0]["cpu"] != pair[1]["cpu"])
        .count();
    assert_eq!(moved, 99);

    // With one CPU as the target, the ends on the other still close their pairs.
    let output = perfscope!("multi-trace")
        .words(events)
        .words("-C 0 --format json --")
        .arg(program())
        .words("cpu 0 hops 100")
        .success();
    assert!([50, 51].contains(&output.row("latency")["count"].as_u64().unwrap()));
}

#[test]
fn live_a_wakeup_fired_elsewhere_is_the_target_s() {
    require!(tracepoints(), program("cc"));
    let output = perfscope!(
        "multi-trace",
        "-e",
        "sched:sched_wakeup,sched:sched_wakeup_new",
        "-e",
        "sched:sched_switch//key=next_pid/"
    )
    .words("-k pid --order --than 4ms --detail --perins --format json --")
    .arg(program())
    .words("sleeps 20")
    .success();
    // One row: no other task's wakeups are counted. A slow guest also wakes it for its page faults,
    // and some kernels fire no events while certain tasks are on the CPU.
    assert!(output.row("latency")["count"].as_u64().unwrap() >= 15);
}

#[test]
fn live_a_filter_gives_the_same_in_the_kernel_and_in_user_space() {
    require!(tracepoints(), program("cc"));
    let run = |filter: &str| {
        let event = format!("raw_syscalls:sys_enter/{filter}/");
        perfscope!("trace", "-e", event, "--format", "json", "--", program(), "calls", "30")
            .success()
    };
    let number = libc::SYS_getppid;
    let (kernel, user) =
        (run(&format!("id=={number}")), run(&format!("id*2=={number}*2")).says("in userspace"));
    assert_eq!((kernel.table("event").len(), summary(&kernel, "events")), (30, 30));
    assert_eq!(user.table("event").len(), 30);
    assert!(summary(&user, "events") > 30);
}

#[test]
fn overwrite_keeps_the_newest_and_exit_n_the_first() {
    require!(tracepoints(), program("cc"));
    let run = |options| {
        perfscope!("trace", "-e", GETPPID).words(options).words("--format json --").arg(program())
    };
    let output = run("--overwrite -m 1").words("calls 100 child 40").success();
    let events = output.table("event");
    assert_eq!((events.len(), summary(&output, "events")), (40, 140));
    assert!(events.iter().all(|event| event["pid"] == events[39]["pid"]));
    assert_eq!(run("-N 7").words("calls 100 sleeps 1000").success().table("event").len(), 7);
}

#[test]
fn intervals_add_up_to_the_run() {
    require!(tracepoints(), program("cc"));
    let output = perfscope!("multi-trace")
        .args(SLEEP)
        .words("-i 100 --format json --")
        .arg(program())
        .words("sleeps 22")
        .success();
    let counts: Vec<u64> =
        output.table("latency").iter().map(|row| row["count"].as_u64().unwrap()).collect();
    assert!(counts.len() >= 4 && counts.iter().all(|&count| count <= 5), "{counts:?}");
    assert_eq!(counts.iter().sum::<u64>(), 22);
}

#[test]
fn a_flame_graph_holds_every_sample() {
    require!(perf_events(), program("cc"));
    let folder = scratch();
    let output = perfscope!(
        "profile",
        "--flame-graph",
        "cpu",
        "--format",
        "json",
        "--",
        program(),
        "split",
        "200"
    );
    let output = output.current_dir(folder.path()).success();
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let counted: u64 = read("cpu.folded")
        .lines()
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum();
    assert_eq!(counted, summary(&output, "events"));
    assert!(
        read("cpu.folded").contains(";three_quarters")
            && read("cpu.svg").contains("three_quarters")
    );
}

#[test]
fn a_flame_graph_of_pairs_is_weighted_by_their_time() {
    require!(tracepoints(), program("cc"));
    let folder = scratch();
    let run = perfscope!("multi-trace").args(SLEEP).words("--flame-graph pairs --format json --");
    let output = run.arg(program()).words("sleeps 5").current_dir(folder.path()).success();
    let folded = std::fs::read_to_string(folder.path().join("pairs.folded")).unwrap();
    let weights =
        folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    assert_eq!(output.row("latency")["total_ns"], weights.sum::<u64>());
}

#[test]
fn the_demo_shows_its_workload() {
    require!(tracepoints());
    let folder = scratch();
    let output = perfscope!("demo").current_dir(folder.path()).success();
    assert!(output.stdout.contains("parse_request"), "{}", output.stdout);
    let row = output.stdout.lines().find(|line| line.starts_with("syscalls:sys_enter")).unwrap();
    assert_eq!(row.split_whitespace().nth(2), Some("50"));
    assert!(folder.path().join("perfscope-demo.svg").exists());
}

#[test]
fn host_a_profile_shows_what_ran_during_a_slow_pair() {
    require!(tracepoints(), program("cc"));
    let output = perfscope!(
        "multi-trace",
        "-e",
        GETPPID,
        "-e",
        "syscalls:sys_enter_clock_nanosleep,profile/-F 500 -g/untraced/"
    )
    .words("--than 50ms --detail=sametid --format json --")
    .arg(program())
    .words("calls 1 split 200 sleeps 1")
    .success();
    assert_eq!(output.row("latency")["than"], 1);
    let between = output.table("event").into_iter().filter(|event| event["pair"] == "between");
    let spinning = between.filter(|event| event["stack"].to_string().contains("quarter")).count();
    assert!(spinning >= 30, "{spinning} samples");
}

#[test]
fn each_impl_reaches_its_analyzer() {
    require!(tracepoints(), program("cc"));
    let run = |options: &str| {
        perfscope!("multi-trace")
            .words(options)
            .words("--format json --")
            .arg(program())
            .words("calls 77")
            .success()
    };
    let calls = run("--impl syscalls -e raw_syscalls:sys_enter -e raw_syscalls:sys_exit");
    assert_eq!(calls.row_where("syscall", "name", "getppid")["count"], 77);
    let memory = run(&format!(
        "--impl kmemprof -k common_pid -e {GETPPID}//size=1000/stack/ -e syscalls:sys_exit_getppid"
    ));
    assert!(memory.stdout.contains(":77000,"), "{}", memory.stdout);
    for view in ["call", "call-delay"] {
        assert_eq!(
            run(&format!("--impl {view} -e {GETPPID},syscalls:sys_exit_getppid")).json()[0]["count"],
            77
        );
    }
    assert_eq!(
        run(&format!("--impl pair -e {GETPPID} -e syscalls:sys_exit_getppid")).row("pair")["count"],
        77
    );
}

#[test]
fn live_a_tracepoints_stack_has_its_leaf_once() {
    require!(tracepoints(), program("cc"));
    let run = perfscope!().words("trace -e sched:sched_switch -g --format json --");
    let events = run.arg(program()).words("sleeps 2").success().table("event");
    assert!(!events.is_empty());
    for event in events {
        let frames = event["stack"].as_array().unwrap();
        assert_eq!(frames.iter().filter(|name| *name == "__schedule").count(), 1, "{event}");
    }
}
