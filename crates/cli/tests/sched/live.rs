//! Known answers, live.

use perfscope_testkit::{
    Doubt, Output, Run, Signal, Value, perfscope, require, scratch, undisturbed,
};

use crate::sched::{assert_near, sum, workload};

fn command(options: &str, work: &str) -> Run {
    perfscope!().words(options).words("--format json --").arg(workload()).words(work)
}

fn analyze(options: &str, work: &str) -> Output {
    with_every_switch(|| command(options, work))
}

fn with_every_switch(command: impl Fn() -> Run) -> Output {
    undisturbed(|| whole(command()))
}

/// Some kernels fire no events while certain tasks are on a CPU. A run with such a hole has no known answer.
fn whole(run: Run) -> Result<Output, Doubt> {
    let output = run.success();
    assert_eq!(output.row("summary")["lost"], 0);
    let coverage = output.table("coverage");
    match sum(&coverage, "missed_switches") + sum(&coverage, "missed_wakeups") {
        0.0 => Ok(output),
        _ => Err(Doubt::MissedSwitches(output.to_string())),
    }
}

/// The worker's life is longer than it can see itself, and shorter than its creator can.
#[track_caller]
fn assert_lifetime(output: &Output, ours: f64, tolerance: f64) {
    let [least, most] = ["least_ns", "most_ns"].map(|bound| sum(&output.table("life"), bound));
    assert_near(
        &format!("lifetime, from {least} to {most}"),
        ours,
        ours.clamp(least, most),
        tolerance,
    );
}

fn has_frame(row: &Value, column: &str, function: &str) -> bool {
    row[column].as_array().unwrap().iter().any(|name| name == function)
}

#[test]
fn live_two_spinners_wait_as_long_as_schedstat_says_and_behind_each_other() {
    require!(tracepoint("sched:sched_switch"), program("cc"), path("/proc/self/schedstat"));
    undisturbed(|| check_spinners(&whole(command("rundelay --perins --than 1ns", "spin 300"))?));
}

fn check_spinners(output: &Output) -> Result<(), Doubt> {
    for (name, other) in [("spinner-a", "spinner-b"), ("spinner-b", "spinner-a")] {
        let (kernel, ours) =
            (output.row_where("thread", "name", name), output.row_where("rundelay", "comm", name));
        assert_eq!(ours["tid"], kernel["tid"]);
        // The thread goes on waiting, on its way out, after it has read its own account.
        let waits = output.table("slow_wait");
        let later = |wait: &&Value| {
            wait["tid"] == ours["tid"] && wait["time_ns"].as_u64() > kernel["time_ns"].as_u64()
        };
        let delay = sum([&ours], "total_ns") - sum(waits.iter().filter(later), "wait_ns");
        // A virtual CPU can be stopped between the scheduler's reading of its clock and the tracepoint.
        let known = sum([&kernel], "delay_ns");
        if let off_ns @ 1.. = ((delay - known).abs() - 0.05 * known) as u64 {
            return Err(Doubt::Stall(
                off_ns,
                format!("{name} waited {delay} ns, and has {kernel}"),
            ));
        }
        let held = sum(
            [&output.row_where(
                "holder",
                "tid",
                output.row_where("thread", "name", other)["tid"].clone(),
            )],
            "held_ns",
        );
        assert!(held > 200e6, "{other} held the CPU for {held} ns");
    }
    assert_eq!(sum(&output.table("holder"), "held_ns"), sum(&output.table("slow_wait"), "wait_ns"));
    Ok(())
}

#[test]
fn live_a_threads_states_add_up_to_its_lifetime() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let output = analyze("task-state --perins", "work 50");
    let tid = output.row("thread")["tid"].clone();
    let states: Vec<_> =
        output.table("state").into_iter().filter(|row| row["tid"] == tid).collect();
    assert_lifetime(&output, sum(&states, "total_ns"), 0.01);
    let sleeps = states.iter().find(|row| row["state"] == "S").unwrap();
    let naps = output.table("nap");
    // It may block once more, on its way out.
    let blocked = sum(&naps, "blocked")..=sum([&output.row("thread")], "blocked") + 1.0;
    assert!(blocked.contains(&sum([sleeps], "count")), "{sleeps} against {blocked:?}");
    let mut lengths: Vec<_> = naps.iter().map(|nap| sum([nap], "wall_ns")).collect();
    lengths.sort_by(f64::total_cmp);
    let most_ns = 1.01 * lengths[lengths.len() / 2 + 1];
    assert!((19e6..=most_ns).contains(&sum([sleeps], "p50_ns")), "{sleeps} against {most_ns}");
}

#[test]
fn live_oncpu_agrees_with_the_threads_clocks() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let output = analyze("oncpu", "spin 200");
    let unbroken = |name| sum([&output.row_where("spin", "name", name)], "unbroken_ns");
    for (name, other) in [("spinner-a", "spinner-b"), ("spinner-b", "spinner-a")] {
        // They share one CPU, so each had it for no longer than the other left it.
        let bounds = unbroken(name)..=sum([&output.row("life")], "most_ns") - unbroken(other);
        let ran = sum([&output.row_where("oncpu", "comm", name)], "run_ns");
        assert!(bounds.contains(&ran), "{name} ran {ran} ns, and its clock says {bounds:?}");
        assert!(unbroken(name) > 100e6, "{name} measured too little to tell: {output}");
    }
    assert!(output.table("cpu").iter().all(|cpu| sum([cpu], "share") <= 1.0));
}

#[test]
fn a_process_that_was_there_before_is_followed() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let spinners = Run::new(workload()).words("spin 60000").spawn();
    let options = format!("task-state --duration 0.5 --format json -p {}", spinners.pid());
    let states = perfscope!().words(&options).success().table("state");
    let awake = states.iter().filter(|row| row["state"] == "R" || row["state"] == "RD");
    assert!(sum(awake, "spent_ns") > 250e6, "{states:?}");
}

#[test]
fn in_a_pid_namespace_threads_have_their_own_numbers() {
    require!(tracepoint("sched:sched_switch"), program("cc"), program("unshare"));
    let output = with_every_switch(|| {
        let inside = Run::new("unshare")
            .words("--pid --fork --mount-proc")
            .arg(env!("CARGO_BIN_EXE_perfscope"));
        inside.words("task-state --perins --format json --").arg(workload()).words("work 20")
    });
    let tid = output.row("thread")["tid"].clone();
    let states: Vec<_> =
        output.table("state").into_iter().filter(|row| row["tid"] == tid).collect();
    assert!(
        states.iter().all(|row| row["comm"] == "worker" && row["host_tid"] != tid),
        "{states:?}"
    );
    assert_lifetime(&output, sum(&states, "spent_ns"), 0.05);
}

#[test]
fn after_lost_events_a_sleep_is_still_one_nap_long() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let options = "task-state -S -m 1 --filter worker -i 100ms --format json --";
    let running = perfscope!().words(options).arg(workload()).words("work 60").spawn();
    running.wait_for_stdout("coverage");
    running.signal(Signal::STOP);
    // Each of these fills a part of the one-page rings.
    (0..100).for_each(|_| std::thread::sleep(std::time::Duration::from_millis(3)));
    running.signal(Signal::CONT);
    let output = running.wait().success();
    let coverage = output.table("coverage");
    assert!(sum(&output.table("summary"), "lost") > 0.0);
    assert!(
        sum(&coverage, "covered_ns") < sum(&coverage, "span_ns")
            && output.stdout.contains("this covers")
    );
    let longest =
        |table, column| output.table(table).iter().filter_map(|row| row[column].as_u64()).max();
    assert!(longest("state", "max_ns") <= longest("nap", "wall_ns"), "{}", output.stdout);
}

#[test]
fn live_every_migration_is_counted() {
    require!(tracepoint("sched:sched_migrate_task"), program("cc"), cpus(2));
    let output = analyze("sched-migrate", "hop 25");
    assert_eq!(output.row_where("migration_task", "comm", "hopper")["count"], 25);
}

#[test]
fn live_offcpu_finds_the_sleeps_and_their_wakers() {
    require!(tracepoint("sched:sched_waking"), program("cc"));
    let output = analyze("offcpu --wakers", "work 10");
    let rows = output.table("offcpu");
    let naps = || {
        rows.iter().filter(|row| has_frame(row, "stack", "nap") && row["waker"] == "[interrupt]")
    };
    let (napped, measured) = (sum(naps(), "total_ns"), sum(&output.table("nap"), "wall_ns"));
    assert!(napped > 150e6 && napped <= measured, "{napped} ns of {measured}");
    let read = rows.iter().find(|row| has_frame(row, "stack", "await_byte")).unwrap();
    assert!(read["waker"] == "worker" && has_frame(read, "waker_stack", "send_byte"), "{read}");
    assert!(sum([read], "total_ns") > 200e6, "{read}");
}

#[test]
fn a_wall_clock_profile_adds_up_to_the_lifetime() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let folder = scratch();
    let name = folder.path().join("wall").display().to_string();
    let output = analyze(&format!("offcpu --wall-clock --flame-graph {name}"), "work 30");
    let folded = std::fs::read_to_string(format!("{name}.folded")).unwrap();
    let weight = |part: &str| -> f64 {
        let lines =
            folded.lines().filter(|line| line.starts_with("worker;") && line.contains(part));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    assert_lifetime(&output, weight(""), 0.1);
    assert!(weight(";burn") > 100e6 && weight(";nap;") > 550e6, "{folded}");
}

#[test]
fn long_waits_come_with_stacks_heat_maps_and_timelines() {
    require!(tracepoint("sched:sched_switch"), program("cc"));
    let folder = scratch();
    let place = folder.path().display();
    let options = format!(
        "task-state -S --than 15ms --filter worker -g --heatmap {place}/h --export {place}/t.pftrace"
    );
    let output = analyze(&options, "work 10");
    let naps = output
        .table("slow_wait")
        .iter()
        .filter(|row| row["stack"].to_string().contains("nanosleep"))
        .count();
    assert!((8..=10).contains(&naps), "{}", output.stdout);
    let points = std::fs::read_to_string(folder.path().join("h-S.lat")).unwrap();
    assert_eq!(output.row("state")["count"], points.lines().count());
    let timeline = std::fs::read(folder.path().join("t.pftrace")).unwrap();
    assert!(String::from_utf8_lossy(&timeline).contains("sleeping"));
}

#[test]
fn options_that_cannot_be_honoured_are_refused() {
    perfscope!("rundelay", "-e", "sched:sched_switch/prev_pid==1/").exits(2).says("--filter NAMES");
    perfscope!("task-state", "--filter", "a-name-that-is-too-long")
        .exits(2)
        .says("'a-name-that-is-'");
    perfscope!("task-state", "--exclude-user").exits(2);
    perfscope!("sched", "record", "-p", "1").exits(2).says("whole machine");
    perfscope!("oncpu", "--prio", "140").exits(2);
    perfscope!("sched", "timehist", "--time", "5,4").exits(2).says("ends before");
}
