//! What each analyzer adds to the model.

use std::sync::atomic::AtomicBool;

use perfscope_analyzers::render::Format;
use perfscope_analyzers::sched::{
    Caches, Latency, Migrations, OffCpu, OnCpu, Replay, RunDelay, States, SwitchMap, TaskState,
    TimeHistory,
};
use perfscope_analyzers::{Collected, Run};
use perfscope_core::Target;

use crate::scene::{D, DEAD, PREEMPTED, R, S, Scene};

/// Task 1 waits behind 2 and 3 on CPU 0, is moved to CPU 1, and waits behind 4 and the idle task.
fn contended() -> Scene {
    let mut scene = Scene::new();
    scene
        .switch(0, 0, 1, S, 2)
        .switch(0, 1, 0, R, 4)
        .wake(100, 2, 1)
        .switch(300, 0, 2, PREEMPTED, 3);
    scene.migrate(350, 1, 0, 1).switch(380, 1, 4, D, 0).switch(390, 1, 0, R, 1);
    scene.switch(400, 0, 3, DEAD, 2).switch(500, 1, 1, S, 0);
    scene
}

#[test]
fn a_slow_wait_names_who_held_each_cpu() {
    let rows = contended().run(RunDelay::new().slower_than_ns(200));
    assert_eq!(rows.of("rundelay", "count total_ns slow"), "2 390 1");
    assert_eq!(rows.of("rundelay_cause", "cause total_ns"), "wakeup 290; preemption 100");
    assert_eq!(rows.of("slow_wait", "tid cpu wait_ns"), "1 1 290");
    assert_eq!(rows.of("holder", "comm held_ns"), "t2 200; t3 50; t4 30; [idle] 10");
    assert_eq!(rows.of("event", "time_ns"), "100; 390");
}

#[test]
fn detail_shows_the_events_inside_a_slow_wait() {
    let times = |options: &str| {
        let analyzer =
            RunDelay::new().slower_than_ns(200).detail(options.parse().unwrap(), Vec::new());
        contended().run(analyzer).of("event", "time_ns")
    };
    assert_eq!(times(""), "100; 300; 350; 380; 390");
    assert_eq!(times("sametid,+200"), "100; 350; 390; 500");
}

#[test]
fn a_dead_holder_has_one_row() {
    let mut scene = Scene::new();
    scene.switch(0, 0, 1, R, 2).wake(0, 2, 5).switch(100, 0, 2, DEAD, 3).born(110, 3, 4);
    scene.switch(120, 0, 3, S, 4).switch(150, 0, 4, S, 1).switch(200, 0, 1, S, 5);
    assert_eq!(
        scene.run(RunDelay::new().slower_than_ns(50)).of("holder", "tid held_ns"),
        "2 200; 4 60; 1 50; 3 40"
    );
}

#[test]
fn names_threads_and_cpus_narrow_the_report() {
    let waits = |target: Target, analyzer: RunDelay| {
        contended()
            .run_as(Run::new(target), analyzer.per_thread(true))
            .of("rundelay", "tid total_ns")
    };
    assert_eq!(waits(Target::machine(), RunDelay::new().comms(vec!["t[2-9]".into()])), "2 100");
    assert_eq!(waits(Target::process(1), RunDelay::new()), "1 290");
    let mut cpu = Target::machine();
    cpu.cpus = Some("0".parse().unwrap());
    assert_eq!(waits(cpu, RunDelay::new()), "2 100");
}

#[test]
fn a_wait_that_never_ends_is_still_reported() {
    let rows = contended().run(TaskState::new().states(States::Uninterruptible).slower_than_ns(50));
    assert_eq!(rows.of("state", "state count spent_ns"), "D 0 120");
    assert_eq!(rows.of("slow_wait", "tid state wait_ns finished"), "4 D 120 false");
}

#[test]
fn oncpu_divides_each_cpu_among_its_tasks() {
    let rows = contended().run(OnCpu::new());
    assert_eq!(
        rows.of("oncpu", "cpu tid run_ns runs"),
        "0 2 400 1; 0 3 100 1; 1 4 380 1; 1 1 110 1"
    );
    assert_eq!(rows.of("cpu", "cpu share"), "0 1.0; 1 0.98");
    assert_eq!(
        contended().run(OnCpu::new().priorities(Some(102..=103))).of("task", "tid run_ns"),
        "2 400; 3 100"
    );
    let filtered = OnCpu::new().filter(Some("prev_state == 2".into())).by_name(true);
    assert_eq!(contended().run(filtered).of("task", "comm run_ns"), "t4 380");
}

#[test]
fn migrations_are_sorted_by_the_caches_that_they_keep() {
    let folder = tempfile::tempdir().unwrap();
    for (cpu, core, socket) in
        [(0, "0-1", "0-1,16"), (1, "0-1", "0-1,16"), (16, "16", "0-1,16"), (32, "32", "32")]
    {
        for (index, kind, level, shared) in
            [(1, "Instruction", 4, "0-32"), (2, "Unified", 2, core), (3, "Unified", 3, socket)]
        {
            let cache = folder.path().join(format!("cpu{cpu}/cache/index{index}"));
            std::fs::create_dir_all(&cache).unwrap();
            for (file, text) in
                [("type", kind), ("level", &level.to_string()), ("shared_cpu_list", shared)]
            {
                std::fs::write(cache.join(file), format!("{text}\n")).unwrap();
            }
        }
    }
    let mut scene = Scene::new();
    scene
        .migrate(1, 1, 0, 1)
        .migrate(2, 1, 1, 16)
        .migrate(3, 1, 16, 32)
        .migrate(4, 2, 0, 1)
        .migrate(5, 2, 1, 1);
    let rows = scene.run(Migrations::new(Caches::read(folder.path())).detail(true));
    assert_eq!(rows.of("migration", "count same_llc same_l2"), "4 3 2");
    assert_eq!(rows.of("event", "shared_cache"), "L2; LLC; none; L2");
    // The script comes from no machine, so this one's caches say nothing about it.
    assert_eq!(
        scene.run(Migrations::new(Caches::this_machine())).of("migration", "count same_llc"),
        "4 null"
    );
}

#[test]
fn offcpu_tells_a_waking_task_from_an_interrupt() {
    const HARDIRQ: i64 = 8;
    let mut scene = Scene::with_wakeups(&["sched:sched_waking", "sched:sched_wakeup"]);
    scene.switch(0, 1, 0, R, 2).switch(0, 0, 1, S, 0).wake(300, 2, 1);
    // The second half of a wakeup from another CPU runs in an interrupt.
    scene
        .fire("sched:sched_wakeup", 310, 0, 1, HARDIRQ)
        .switch(320, 0, 0, R, 1)
        .switch(400, 0, 1, S, 0);
    scene.fire("sched:sched_waking", 500, 2, 1, HARDIRQ).fire(
        "sched:sched_wakeup",
        500,
        2,
        1,
        HARDIRQ,
    );
    let rows = scene.switch(510, 0, 0, R, 1).run(OffCpu::new().wakers(true));
    assert_eq!(rows.of("offcpu", "comm waker total_ns"), "t1 t2 310; t1 [interrupt] 100");
}

#[test]
fn offcpu_names_a_waker_that_exits_before_its_wakeup_arrives() {
    let mut scene = Scene::with_wakeups(&["sched:sched_waking", "sched:sched_wakeup"]);
    scene.switch(0, 1, 0, R, 2).switch(0, 0, 1, S, 0).wake(300, 2, 1).switch(305, 1, 2, DEAD, 0);
    scene.fire("sched:sched_wakeup", 310, 0, 1, 0).switch(320, 0, 0, R, 1);
    let rows = scene.run(OffCpu::new().wakers(true));
    assert_eq!(rows.of("offcpu", "comm waker total_ns"), "t1 t2 310");
}

#[test]
fn latency_has_each_tasks_worst_wait() {
    let rows = contended().run(Latency::new().per_thread(true));
    assert_eq!(
        rows.of("sched_latency", "tid runtime_ns switches max_delay_ns max_start_ns"),
        "1 110 1 290 100; 2 400 1 100 300; 4 380 0 null null; 3 100 0 null null"
    );
}

#[test]
fn timehist_has_a_line_for_each_run() {
    let rows = contended().run(TimeHistory::new().summary(true).window_ns(385..=500));
    assert_eq!(
        rows.of("timehist", "time_ns tid wait_ns delay_ns run_ns state other_tid"),
        "390 0 null null 5 null 1; 400 3 null null 15 X 2; 500 1 390 290 110 S 0"
    );
    assert_eq!(rows.of("run_summary", "tid runs migrations"), "1 1 1; 3 1 0");
    let inside_one_run = contended().run(TimeHistory::new().summary(true).window_ns(420..=450));
    assert_eq!(inside_one_run.of("run_summary", "tid runs run_ns"), "1 1 30");
    let rows = contended()
        .run(TimeHistory::new().summary(true).wakeups(true).migrations(true).only_idle(true));
    assert_eq!(rows.of("idle", "cpu idle_ns"), "0 0; 1 10");
    assert_eq!(rows.of("timehist", "event"), "switch; wakeup; migration; switch; switch; switch");
}

#[test]
fn idle_time_is_put_down_to_the_thread_that_left_the_cpu() {
    let mut scene = Scene::new();
    scene.switch(100, 0, 1, S, 0).switch(130, 0, 0, R, 2).switch(140, 0, 2, S, 1);
    scene
        .switch(150, 0, 1, S, 0)
        .switch(200, 0, 0, R, 2)
        .switch(210, 0, 2, S, 0)
        .switch(215, 0, 0, R, 1);
    let rows = scene.run(TimeHistory::new().summary(true).only_idle(true));
    assert_eq!(
        rows.of("idle_summary", "tid count idle_ns min_ns max_ns"),
        "1 2 80 30 50; 2 1 5 5 5"
    );
    assert_eq!(rows.of("idle", "cpu idle_ns"), "0 85");
}

#[test]
fn the_map_has_a_column_for_each_cpu() {
    let text = contended().render(Run::new(Target::machine()), SwitchMap::new(), Format::Text);
    let columns: Vec<_> = text.lines().skip(1).take(6).map(|line| &line[..7]).collect();
    assert_eq!(columns, [" A0 *B0", "*C0  B0", " C0 *. ", " C0 *D0", "*A0  D0", " A0 *. "]);
    assert!(text.contains("D0 => t1:1"), "{text}");
}

#[test]
fn a_replay_keeps_the_work_and_the_order() {
    const MS: u64 = 1_000_000;
    let mut scene = Scene::new();
    // 1 works, then 2 works and sleeps on a timer, then 1 works again: nothing overlaps.
    scene.switch(0, 1, 2, S, 0).switch(0, 0, 0, R, 1).wake(10 * MS, 1, 2).switch(
        10 * MS,
        0,
        1,
        S,
        2,
    );
    scene.switch(20 * MS, 0, 2, S, 0).wake(50 * MS, 0, 2).switch(50 * MS, 0, 0, R, 2);
    scene.wake(50 * MS, 2, 1).switch(50 * MS, 0, 2, DEAD, 1).switch(60 * MS, 0, 1, DEAD, 0);
    let (mut replay, mut output) = (Replay::new(), Collected::default());
    Run::new(Target::machine()).source(&mut scene.script, &mut replay, &mut output).unwrap();
    let workload = output.table("replay_workload").unwrap();
    let counts =
        ["tasks", "wakeups", "run_ns"].map(|name| workload.get(0, name).unwrap().as_u64().unwrap());
    assert_eq!(counts, [2, 2, 30 * MS]);
    let played = replay.play(&AtomicBool::new(false)).unwrap().unwrap();
    assert!(played.cpu_ns >= 30 * MS && played.wall_ns >= 58 * MS, "{played:?}");
    assert!(replay.play(&AtomicBool::new(true)).unwrap().is_none());
}
