//! Time that no event shows: before a task's first, and on CPUs that a recording left out.

use perfscope_analyzers::Run;
use perfscope_analyzers::sched::{OffCpu, Replay, RunDelay, TaskState};
use perfscope_core::{SideBand, Target};

use crate::scene::{DEAD, R, S, Scene};

const MS: u64 = 1_000_000;

/// We watch every CPU from 1000 on, when task 9 gets CPU 0.
fn watched() -> Scene {
    let mut scene = Scene::new();
    scene.script.origin_mut().reader_pid = Some(999);
    scene.switch(1000, 0, 0, R, 9);
    scene
}

fn states(scene: &Scene, tids: &[u32]) -> String {
    let mut target = Target::machine();
    target.tids = tids.into();
    scene
        .run_as(Run::new(target), TaskState::new().per_thread(true))
        .of("state", "tid state count spent_ns")
}

#[test]
fn a_found_sleep_counts_from_the_start_and_has_no_length() {
    let mut scene = watched();
    scene.found(1010, 1, b'D', 0).found(1010, 2, b'S', 1).wake(1400, 9, 2).switch(1500, 1, 0, R, 2);
    scene.switch(2000, 0, 9, S, 0);
    assert_eq!(states(&scene, &[1, 2]), "1 D 0 1000; 2 R 0 500; 2 RD 1 100; 2 S 0 400");
    assert_eq!(
        scene
            .run_as(Run::new(Target::machine()).interval_ns(600), OffCpu::new())
            .of("offcpu", "state total_ns stack"),
        "D 600 [pipe_read]; S 400 [pipe_read]; D 400 [pipe_read]"
    );
}

#[test]
fn events_outrank_what_was_found_and_a_gap_needs_another_look() {
    let mut scene = watched();
    scene.wake(1005, 9, 2).found(1010, 2, b'S', 1).found(1010, 1, b'S', 0);
    scene.lose(1200, 1300).found(1250, 3, b'S', 0).found(1800, 1, b'S', 0).switch(2000, 0, 9, S, 0);
    assert_eq!(states(&scene, &[1, 2, 3]), "1 S 0 900; 2 RD 0 195");
}

#[test]
fn a_runnable_task_has_waited_unless_it_turns_out_to_have_run() {
    let mut scene = watched();
    scene.found(1010, 1, b'R', 0).found(1010, 2, b'R', 1).found(1010, 3, b'R', 1);
    scene.switch(1600, 1, 2, S, 3).switch(2000, 1, 3, S, 0);
    assert_eq!(
        states(&scene, &[1, 2, 3]),
        "1 RD 0 1000; 2 R 0 600; 2 S 0 400; 3 R 1 400; 3 RD 0 600"
    );
    let slow = scene.run(RunDelay::new().slower_than_ns(100));
    assert_eq!(slow.of("slow_wait", "tid wait_ns finished"), "3 600 false; 1 1000 false");
}

/// Only CPU 0 of two is recorded. Task 1 gets it at 1 ms.
fn on_one_cpu() -> Scene {
    let mut scene = Scene::new();
    let origin = scene.script.origin_mut();
    (origin.online_cpus, origin.target_cpus) = ("0-1".parse().unwrap(), "0".parse().ok());
    scene.of_some_tasks = true;
    scene.switch(MS, 0, 0, R, 1);
    scene
}

#[test]
fn time_on_a_cpu_that_was_left_out_is_no_run_delay() {
    let delays = |play: &dyn Fn(&mut Scene)| {
        let mut scene = on_one_cpu();
        play(scene.switch(2 * MS, 0, 1, R, 9));
        let rows = scene.run(RunDelay::new().comms(vec!["t1".into()]));
        assert!(rows.mention("left CPUs out"));
        rows.of("rundelay", "count spent_ns")
    };
    let back = |scene: &mut Scene| _ = scene.switch(500 * MS, 0, 9, S, 1);
    assert_eq!(delays(&back), "1 498000000");
    // It is sent there, it is fetched from there, or it is woken although it seemed to be waiting.
    assert_eq!(delays(&|scene| back(scene.migrate(3 * MS, 1, 0, 1))), "0 0");
    assert_eq!(delays(&|scene| back(scene.migrate(499 * MS, 1, 1, 0))), "0 0");
    assert_eq!(delays(&|scene| back(scene.wake(499 * MS, 9, 1))), "1 1000000");
    // The CPU has nothing to run, or the task never comes back.
    assert_eq!(
        delays(&|scene| _ = scene.switch(3 * MS, 0, 9, S, 0).switch(500 * MS, 0, 0, R, 1)),
        "0 0"
    );
    assert_eq!(delays(&|scene| _ = scene.switch(500 * MS, 0, 9, S, 8)), "0 0");
}

#[test]
fn a_sleep_whose_wakeup_was_left_out_has_no_length() {
    let mut scene = on_one_cpu();
    scene.switch(2 * MS, 0, 1, S, 0).wake(5 * MS, 0, 1).switch(5 * MS, 0, 0, R, 1);
    scene.switch(6 * MS, 0, 1, S, 0).switch(500 * MS, 0, 0, R, 1);
    assert_eq!(scene.run(OffCpu::new()).of("offcpu", "count total_ns"), "1 3000000");
}

#[test]
fn replay_keeps_the_wakeup_of_a_task_that_has_exited_by_then() {
    let mut scene = Scene::with_wakeups(&["sched:sched_waking", "sched:sched_wakeup"]);
    scene.switch(0, 0, 1, S, 2).wake(100, 2, 1).switch(110, 0, 2, DEAD, 0);
    scene.fire("sched:sched_wakeup", 120, 0, 1, 0x08).switch(130, 1, 0, R, 1);
    assert_eq!(scene.run(Replay::new()).of("replay_workload", "wakeups"), "1");
}

#[test]
fn a_command_has_no_time_before_its_exec() {
    let mut scene = watched();
    let origin = scene.script.origin_mut();
    (origin.target_tids, origin.awaited_exec) = (Some(vec![1]), Some(1));
    scene.wake(1100, 9, 1).switch(1200, 1, 0, R, 1);
    scene.script.side_band(1500, SideBand::Name { pid: 1, tid: 1, name: b"app", exec: true });
    scene.switch(2000, 0, 9, S, 0);
    let rows = scene.run(TaskState::new().per_thread(true));
    assert_eq!(rows.of("state", "comm state spent_ns"), "app R 500");
}
