//! Recordings: ours against the live run, and `sched` against perf.

use perfscope_testkit::{Run, corpus, perfscope, require, scratch};

use crate::sched::{assert_near, sum, workload};

#[test]
fn a_recording_gives_the_same_answer_as_the_run() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let folder = scratch();
    let run = |words: &str| perfscope!().words(words).current_dir(folder.path());
    for (analyzer, table) in
        [("task-state --perins", "state"), ("offcpu --call-graph fp", "offcpu")]
    {
        let live = run(analyzer)
            .words("--format json --record run.data --")
            .arg(workload())
            .words("work 5")
            .success();
        let again = run(analyzer).words("--format json --input run.data").success();
        assert!(!live.table(table).is_empty());
        assert_eq!(live.table(table), again.table(table));
    }
}

/// How often a thread's events are out of turn: it is woken, comes on a CPU, and goes off it.
fn holes_in(script: &str, tid: &str) -> f64 {
    let (mut state, mut holes) = ("asleep", 0.0);
    for line in script.lines() {
        let has = |field: &str| line.contains(&format!(" {field}={tid} "));
        let (before, after) = if has("next_pid") {
            ("runnable", "running")
        } else if has("prev_pid") {
            ("running", if line.contains("prev_state=R") { "runnable" } else { "asleep" })
        } else if has("pid") && line.contains("sched:sched_wak") && state == "asleep" {
            ("asleep", "runnable")
        } else {
            continue;
        };
        holes += f64::from(u8::from(std::mem::replace(&mut state, after) != before));
    }
    holes
}

#[test]
fn latency_and_timehist_agree_with_perf_on_one_recording() {
    require!(tracepoint("sched:sched_switch"), program("cc"), program("perf"));
    let folder = scratch();
    let ours = |words: &str| perfscope!("sched").words(words).current_dir(folder.path());
    let perf = |words: &str| {
        Run::new("perf").arg("sched").words(words).current_dir(folder.path()).success().stdout
    };
    let recorded = ours("record -q --").arg(workload()).words("work 20").success();
    let tid = recorded.row("thread")["tid"].clone();

    let latency = ours("latency -p --format json").success();
    let row = latency.row_where("sched_latency", "tid", tid.clone());
    // Where the kernel gave no event, perf counts no wait, and we may infer one. perf's own listing shows where.
    let holes = holes_in(&perf("script"), &tid.to_string());
    let table = perf("latency -p");
    let line = table.lines().find(|line| line.contains(&format!(":{tid} "))).expect(&table);
    let theirs = |column: usize| {
        let mut words = line.split('|').nth(column).unwrap().split_whitespace();
        words.find_map(|word| word.parse::<f64>().ok()).unwrap()
    };
    assert_near("run time", sum([&row], "runtime_ns"), 1e6 * theirs(1), 0.01);

    // perf's latency leaves out the waits after a preemption in the kernel.
    let script = ours("script").success().stdout;
    let left = || script.lines().filter(|line| line.contains(&format!(" prev_pid={tid} ")));
    let preempted = left().filter(|line| line.contains("prev_state=R+")).count() as f64;
    let (waits, perf_waits) = (sum([&row], "switches"), theirs(2));
    assert!(
        (perf_waits - 1.0 - holes..=perf_waits + preempted + holes).contains(&waits),
        "{row} and {line}, with {preempted} R+"
    );
    assert!(sum([&row], "max_delay_ns") >= 1e6 * theirs(4) - 1e3, "{row} and {line}");
    if preempted + holes == 0.0 {
        assert_near(
            "delay",
            sum([&row], "delay_ns"),
            1e6 * theirs(3) * perf_waits,
            0.02 + 1e-3 / theirs(3),
        );
    }

    let lines = ours(&format!("timehist -t {tid} --format json")).success().table("timehist");
    assert_eq!(lines.len(), left().count());
    assert!(ours("map").success().stdout.contains(&format!("=> worker:{tid}")));
    let pid = row["pid"].to_string();
    let replay = ours("replay -r 1 --format json -p").arg(pid).success();
    assert!(
        sum(&replay.table("replay"), "cpu_ns") > 90e6
            && sum(&replay.table("replay"), "wall_ns") > 450e6
    );
}

#[test]
fn traces_of_other_kernels_are_understood() {
    // This one has switches alone.
    let path = corpus!("trace-dat/lisa-rtapp.dat");
    let runs = perfscope!("sched", "timehist", "-s", "--format", "json", "-i", path).success();
    assert!(sum(&runs.table("run_summary"), "run_ns") > 0.0);
    for file in ["ftrace-text/lisa-trace.txt", "ftrace-text/trappy-trace_surfaceflinger.html"] {
        let path = corpus!().join(file);
        let output = perfscope!("task-state", "--format", "json", "--input", path).success();
        let states = output.table("state");
        assert!(
            ["R", "RD", "S"].iter().all(|state| states.iter().any(|row| row["state"] == *state)),
            "{file}"
        );
        assert!(states.iter().all(|row| row["state"] != "?"), "{file}");
    }
}
