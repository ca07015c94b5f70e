//! `diagnose` on scripted events. Task 1 is the command, and times are in milliseconds.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use perfscope_analyzers::Run;
use perfscope_analyzers::diagnose::Diagnose;
use perfscope_analyzers::render::Format;
use perfscope_core::{SideBand, Target};

use crate::scene::{D, DEAD, R, Rows, S, Scene};

const MS: u64 = 1_000_000;
const HARD_INTERRUPT: i64 = 0x08;
const REFILL_FUNCTION: u64 = 0xffff_ffff_8100_0000;

struct Story(Scene);

impl Story {
    /// Task 1 gets CPU 0 at 1,000 ms, which is 0 from here on.
    fn of(target: &[u32]) -> Self {
        let mut scene = Scene::new();
        let script = &mut scene.script;
        script.define("block:block_bio_queue", &["dev"]).unwrap();
        script.define("timer:hrtimer_expire_entry", &["hrtimer", "function"]).unwrap();
        script.define("net:netif_rx", &["common_flags"]).unwrap();
        let name = b"sched_cfs_period_timer";
        script.side_band(
            0,
            SideBand::KernelSymbol { address: REFILL_FUNCTION, len: 64, name, removed: false },
        );
        script.origin_mut().target_tids = Some(target.into());
        script.origin_mut().reader_pid = Some(999);
        let mut story = Self(scene);
        story.switch(0, 0, 0, R, 1);
        story
    }

    fn at(ms: u64) -> u64 {
        (1000 + ms) * MS
    }

    fn switch(&mut self, ms: u64, cpu: u32, prev: u32, state: i64, next: u32) -> &mut Self {
        self.0.switch(Self::at(ms), cpu, prev, state, next);
        self
    }

    /// `waker` wakes `woken`, which gets an idle CPU at once. With no waker, an interrupt does.
    fn wake(&mut self, ms: u64, waker: u32, woken: u32, cpu: u32) -> &mut Self {
        let flags = if waker == 0 { HARD_INTERRUPT } else { 0 };
        self.0.fire("sched:sched_wakeup", Self::at(ms), waker, woken, flags);
        self.switch(ms, cpu, 0, R, woken)
    }

    fn fork(&mut self, ms: u64, parent: u32, child: u32, cpu: u32) -> &mut Self {
        let fork =
            SideBand::Fork { pid: child, tid: child, parent_pid: parent, parent_tid: parent };
        self.0.script.side_band(Self::at(ms), fork);
        self.0.born(Self::at(ms), parent, child);
        self.switch(ms, cpu, 0, R, child)
    }

    fn submit(&mut self, ms: u64, tid: u32) -> &mut Self {
        let device = [("dev", (8 << 20 | 16).into())];
        self.0.script.event("block:block_bio_queue", Self::at(ms), 1, tid, &device).unwrap();
        self
    }

    fn refill(&mut self, ms: u64) -> &mut Self {
        self.refill_by(77, ms)
    }

    fn refill_by(&mut self, timer: i64, ms: u64) -> &mut Self {
        let fields = [("hrtimer", timer.into()), ("function", (REFILL_FUNCTION as i64).into())];
        self.0.script.event("timer:hrtimer_expire_entry", Self::at(ms), 1, 0, &fields).unwrap();
        self
    }

    fn exit(&mut self, ms: u64) -> &mut Self {
        self.0.script.side_band(Self::at(ms), SideBand::Exit { pid: 1, tid: 1 });
        self.switch(ms, 0, 1, DEAD, 0)
    }

    fn run(&self) -> Rows {
        self.0.run(Diagnose::new())
    }
}

/// Task 1 works for 10 ms, waits 90 for task 2, which spends 60 of them on a disk, and has an idle helper, 3.
fn worker_on_a_disk() -> Story {
    let mut story = Story::of(&[1]);
    story.fork(0, 1, 3, 2).switch(0, 2, 3, S, 0);
    story.fork(10, 1, 2, 1).switch(10, 0, 1, S, 0);
    story.submit(30, 2).switch(30, 1, 2, D, 0).wake(90, 0, 2, 1);
    story.wake(100, 2, 1, 0).switch(100, 1, 2, DEAD, 0).exit(100);
    story
}

#[test]
fn a_wait_for_a_worker_on_a_disk_is_the_disk_and_each_budget_is_a_lifetime() {
    let rows = worker_on_a_disk().run();
    assert_eq!(rows.of("finding", "kind share comm"), "io 0.6 t2; cpu 0.4 t2");
    assert_eq!(
        rows.of("finding", "summary").split("; ").next(),
        Some("t2 waits for the disk 8:16.")
    );
    assert_eq!(
        rows.of("thread", "tid lifetime_ns user_ns disk_ns task_ns sleep_ns"),
        "2 90000000 30000000 60000000 0 0; 1 100000000 10000000 0 90000000 0; 3 100000000 0 0 0 100000000"
    );
}

#[test]
fn text_lists_the_findings_and_what_to_run_next() {
    let diagnose = Diagnose::new().target_words("--input a.data");
    let text = worker_on_a_disk().0.render(Run::new(Target::machine()), diagnose, Format::Text);
    let expected = "Where 100 ms went, along the critical path\n\
        1.  60.0% io         t2 waits for the disk 8:16.\n                     \
        60.0 ms; 1 wait of 60.0 ms\n                     \
        next: perfscope task-state --perins --input a.data\n";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn the_time_before_a_waker_was_born_is_its_parents() {
    let mut story = Story::of(&[1]);
    story.fork(0, 1, 2, 1).switch(0, 0, 1, S, 0);
    story
        .submit(0, 2)
        .switch(0, 1, 2, D, 0)
        .wake(70, 0, 2, 1)
        .fork(70, 2, 3, 2)
        .switch(70, 1, 2, S, 0);
    let rows = story.wake(100, 3, 1, 0).exit(100).run();
    assert_eq!(rows.of("finding", "kind share comm"), "io 0.7 t2; cpu 0.3 t3");
}

#[test]
fn the_path_leaves_the_target_through_a_packet_but_not_through_an_interrupt() {
    for (sends, expected) in [(true, "cpu t9 false"), (false, "sleep t1 true")] {
        let mut story = Story::of(&[1]);
        story.switch(0, 0, 1, S, 0).switch(0, 1, 0, R, 9);
        if sends {
            story.0.script.event("net:netif_rx", Story::at(100), 0, 9, &[]).unwrap();
        }
        story.0.fire("sched:sched_wakeup", Story::at(100), 9, 1, 0x10);
        let rows = story.switch(100, 0, 0, R, 1).exit(100).run();
        assert_eq!(rows.of("cause", "kind comm in_target"), expected);
    }
}

#[test]
fn waits_for_an_outsider_have_their_true_count_and_length() {
    let mut story = Story::of(&[1]);
    story.switch(0, 1, 0, R, 9);
    for start in (0..2000).step_by(100) {
        story.switch(start, 0, 1, S, 0);
        for part in [start, start + 50] {
            story.submit(part, 9).switch(part, 1, 9, D, 0).wake(part + 45, 0, 9, 1);
        }
        story.wake(start + 100, 9, 1, 0);
    }
    let rows = story.exit(2000).run();
    assert!(
        rows.of("finding", "kind evidence").starts_with("io [1.80 s,20 waits of up to 90.0 ms]"),
        "{}",
        rows.of("finding", "kind evidence")
    );
}

#[test]
fn a_thread_that_is_stuck_throughout_is_listed_and_is_a_finding() {
    let mut story = Story::of(&[1, 2, 3]);
    story.0.found(Story::at(1), 2, b'S', 1).found(Story::at(1), 3, b'D', 1);
    let rows = story.switch(10, 0, 1, S, 0).wake(100, 0, 1, 0).run();
    assert_eq!(
        rows.of("blocked", "tid state at_least_ns stack"),
        "3 D 100000000 [pipe_read]; 2 S 100000000 [pipe_read]"
    );
    assert_eq!(rows.of("finding", "kind spent_ns"), "sleep 100000000; cpu 10000000");
}

/// In each 100 ms, task 1 runs for 30 and then leaves its CPU to `rival` until the next.
fn held_back(rival: u32, refill_ms: u64) -> Rows {
    let mut story = Story::of(&[1]);
    for start in (0..1000).step_by(100) {
        story.switch(start + 30, 0, 1, R, rival).refill(start + refill_ms).switch(
            start + 100,
            0,
            rival,
            R,
            1,
        );
    }
    story.exit(1000).run()
}

#[test]
fn a_quota_is_told_from_a_rival_whether_or_not_the_cpu_is_idle() {
    assert_eq!(held_back(0, 100).of("finding", "kind share"), "throttle 0.7; cpu 0.3");
    let masked = held_back(9, 99);
    assert_eq!(masked.of("finding", "kind share"), "throttle 0.69; cpu 0.3; run-queue 0.01");
    assert_eq!(masked.of("thread", "throttled_ns run_queue_ns"), "690000000 10000000");
    // Some other cgroup's quota is refilled in the middle of each wait.
    let crowded = held_back(9, 65);
    assert_eq!(crowded.of("finding", "kind share"), "run-queue 0.7; cpu 0.3");
    assert!(crowded.of("finding", "summary").starts_with("t1 waits for a CPU behind t9 (pid 9)."));
}

/// Task 9 keeps task 1 from its CPU until each of `ends_ms`, while `timers` other quotas are refilled every 100 ms.
fn starved(ends_ms: &[u64], timers: u64) -> String {
    let (mut story, mut start) = (Story::of(&[1]), 0);
    for &end in ends_ms {
        story.switch(start + 1, 0, 1, R, 9);
        for ms in (start + 1..end).filter(|ms| ms % 100 < timers) {
            story.refill_by((ms % 100) as i64, ms);
        }
        story.switch(end, 0, 9, R, 1);
        start = end;
    }
    story.exit(start).run().of("finding", "kind")
}

#[test]
fn long_waits_behind_a_rival_are_not_put_down_to_other_cgroups_quotas() {
    // A wait of many periods always ends soon after a refill.
    assert_eq!(starved(&[1030, 2070, 3050, 4020, 5090], 1), "run-queue");
    // Of many timers, one always fires just before a wait ends.
    assert_eq!(starved(&[1050, 2052], 100), "run-queue");
    assert_eq!(starved(&[1001, 2001, 3001, 4001, 5001], 1), "throttle");
}

#[test]
fn a_thread_whose_last_switch_was_lost_ends_with_its_exit() {
    let mut story = Story::of(&[1]);
    story.fork(0, 1, 2, 1);
    story.0.lose(Story::at(30), Story::at(50));
    story.0.script.side_band(Story::at(40), SideBand::Exit { pid: 2, tid: 2 });
    let run = Run::new(Target::machine()).interval_ns(100 * MS);
    let rows = story.exit(150).0.run_as(run, Diagnose::new());
    let lifetimes = rows.of("thread", "tid lifetime_ns");
    assert_eq!(lifetimes, "1 100000000; 2 40000000; 1 50000000");
}

#[test]
fn a_target_that_does_little_but_switch_is_told_that_tracing_slowed_it() {
    for (apart_ns, is_told) in [(10_000, true), (200_000, false)] {
        let mut story = Story::of(&[1, 2]);
        for turn in 1..=2000 {
            let (time_ns, [from, to]) =
                (Story::at(0) + turn * apart_ns, [[2, 1], [1, 2]][turn as usize % 2]);
            story.0.wake(time_ns, from, to).switch(time_ns, 0, from, S, to);
        }
        assert_eq!(story.run().mention("it ran slower than it does alone"), is_told);
    }
}

#[test]
fn lost_events_become_no_finding() {
    let mut story = Story::of(&[1]);
    story.fork(10, 1, 2, 1).switch(10, 0, 1, S, 0);
    story.0.lose(Story::at(30), Story::at(50));
    let rows =
        story.switch(90, 1, 2, R, 0).switch(90, 1, 0, R, 2).wake(100, 2, 1, 0).exit(100).run();
    // The wait that the gap cut is unknown too: it is not seen who would have ended it.
    assert_eq!(rows.of("finding", "kind share"), "cpu 0.6");
    assert_eq!(
        rows.of("thread", "tid lifetime_ns unknown_ns"),
        "2 90000000 20000000; 1 100000000 40000000"
    );
    assert!(rows.mention("40% of the time was not seen") && rows.mention("events were lost"));
}

#[test]
fn a_path_that_is_mostly_lost_gives_way_to_the_busy_threads() {
    let mut story = Story::of(&[1]);
    story.fork(0, 1, 2, 1).switch(0, 0, 1, S, 0);
    story.0.lose(Story::at(90), Story::at(100));
    let rows = story.wake(100, 2, 1, 0).exit(100).run();
    assert_eq!(rows.of("finding", "kind share comm"), "cpu 0.9 t2");
    assert!(rows.mention("all busy threads count alike"));
}

/// Task 1 works for 10 ms in each 50 and sleeps for the rest. Task 2 only wakes now and then.
fn server() -> Story {
    let mut story = Story::of(&[1, 2]);
    for start in (0..200).step_by(50) {
        story.switch(start + 10, 0, 1, S, 0);
        story.wake(start + 30, 0, 2, 1).switch(start + 30, 1, 2, S, 0).wake(start + 50, 0, 1, 0);
    }
    story
}

#[test]
fn with_no_main_thread_a_pause_is_the_wait_of_the_thread_that_works() {
    assert_eq!(server().run().of("cause", "kind share comm"), "sleep 0.8 t1; cpu 0.2 t1");
}

#[test]
fn each_interval_has_its_own_findings_and_budgets() {
    let rows =
        server().0.run_as(Run::new(Target::machine()).interval_ns(125 * MS), Diagnose::new());
    assert_eq!(
        rows.of("finding", "kind spent_ns"),
        "sleep 95000000; cpu 30000000; sleep 65000000; cpu 10000000"
    );
    assert_eq!(
        rows.of("thread", "tid lifetime_ns"),
        "1 125000000; 2 125000000; 1 75000000; 2 75000000"
    );
}

#[test]
fn an_idle_machine_is_waiting_for_nothing() {
    let mut story = server();
    story.0.script.origin_mut().target_tids = None;
    assert_eq!(story.run().of("finding", "kind share spent_ns"), "cpu 1.0 40000000");
}

#[test]
fn a_long_path_keeps_its_shares_in_little_memory() {
    perfscope_testkit::within(64, 120, || {
        const TURNS: u64 = 20_000;
        let mut story = Story::of(&[1]);
        story.fork(0, 1, 2, 1).switch(0, 0, 1, S, 0);
        for start in (0..TURNS).map(|turn| 4 * turn) {
            story.submit(start + 1, 2).switch(start + 1, 1, 2, D, 0).wake(start + 4, 0, 2, 1);
        }
        story.wake(4 * TURNS, 2, 1, 0).exit(4 * TURNS);
        assert_eq!(story.run().of("finding", "kind share"), "io 0.75; cpu 0.25");
        let run = Run::new(Target::machine()).describe_flag(Arc::new(AtomicBool::new(true)));
        let notes = story.0.render(run, Diagnose::new(), Format::Text);
        let pieces = notes.split(" pieces").next().and_then(|text| text.rsplit(' ').next());
        assert!(pieces.unwrap().parse::<u64>().unwrap() < TURNS / 4, "{notes}");
    });
}

proptest::proptest! {
    /// Recordings can be damaged, and kernels leave events out.
    #[test]
    fn no_time_is_invented_from_events_that_make_no_sense(
        steps in proptest::collection::vec((0..9u8, 0..30u64, 0..2u32, 0..5u32, 0..5u32), 1..200),
        ends in proptest::bool::ANY,
    ) {
        let (mut story, mut ms) = (Story::of(&[1]), 0);
        for (action, later_ms, cpu, one, other) in steps {
            ms += later_ms;
            let _ = match action {
                0..4 => story.switch(ms, cpu, one, [R, S, D, S][usize::from(action)], other),
                4 => story.wake(ms, one, other, cpu),
                5 => story.fork(ms, one, other.max(2), cpu),
                6 => story.submit(ms, one).refill(ms),
                7 => story.switch(ms, cpu, one.max(2), DEAD, other),
                _ if one > 0 => story.switch(ms.saturating_sub(3), cpu, one, S, other),
                _ => {
                    story.0.lose(Story::at(ms), Story::at(ms + 20));
                    continue;
                }
            };
        }
        let rows = if ends { story.exit(ms).run() } else { story.run() };
        let numbers = |table, column| -> Vec<f64> {
            rows.of(table, column).split("; ").filter_map(|number| number.parse().ok()).collect()
        };
        assert!(numbers("finding", "share").iter().sum::<f64>() < 1.000_001);
        assert!(numbers("thread", "lifetime_ns").iter().all(|&ns| ns <= (ms * MS) as f64));
    }
}
