//! `locks` on events written by hand. The task 1 is named `t1`, and so on.

use perfscope_analyzers::Run;
use perfscope_analyzers::sched::{LockFamily, Locks};
use perfscope_core::{Loss, Script, SideBand, Target, UnderWay};

use crate::requests::played::Played;

const ENTER: &str = "syscalls:sys_enter_futex";
const EXIT: &str = "syscalls:sys_exit_futex";
const FILE: &str = "filelock:posix_lock_inode";
const WORD: i64 = 0x1000;
const ROW: &str = "kind comm count total_ns max_ns waiting holder_comm";

struct Scene(Script, LockFamily);

impl Scene {
    fn new(family: LockFamily) -> Self {
        let mut script = Script::default();
        script.origin_mut().arch = "x86_64".into();
        let file = "s_dev i_ino fl_start fl_end owner type ret";
        for (event, fields) in [
            (ENTER, "uaddr op val"),
            (EXIT, "ret"),
            (FILE, file),
            ("filelock:flock_lock_inode", file),
            ("syscalls:sys_exit_flock", "ret"),
            ("syscalls:sys_exit_fcntl", "ret"),
            ("lock:contention_begin", "lock_addr flags"),
            ("lock:contention_end", "lock_addr"),
            ("go:lock_wait", "g address again"),
            ("go:lock_wait_end", "g"),
        ] {
            script.define(event, &Vec::from_iter(fields.split(' '))).unwrap();
        }
        for (tid, name) in (1..).zip([b"t1", b"t2", b"t3"]) {
            script.side_band(0, SideBand::Name { pid: tid, tid, name, exec: false });
        }
        let mut scene = Self(script, family);
        scene.pass(1);
        scene
    }

    fn fire(&mut self, event: &str, time_ns: u64, tid: u32, fields: &[(&str, i64)]) -> &mut Self {
        let fields: Vec<_> = fields.iter().map(|&(name, value)| (name, value.into())).collect();
        self.0.event(event, time_ns, 0, tid, &fields).unwrap();
        self
    }

    /// Lets the run last until then.
    fn pass(&mut self, time_ns: u64) -> &mut Self {
        self.back(time_ns, 9, 0)
    }

    fn wait(&mut self, time_ns: u64, tid: u32, value: i64) -> &mut Self {
        self.fire(ENTER, time_ns, tid, &[("uaddr", WORD), ("val", value)])
    }

    fn wake(&mut self, time_ns: u64, tid: u32, count: i64) -> &mut Self {
        self.fire(ENTER, time_ns, tid, &[("uaddr", WORD), ("op", 1), ("val", count)])
            .back(time_ns, tid, 1)
    }

    fn back(&mut self, time_ns: u64, tid: u32, result: i64) -> &mut Self {
        self.fire(EXIT, time_ns, tid, &[("ret", result)])
    }

    /// The type 1 locks ten bytes and 2 lets them go. The result 1 is a wait.
    fn file(&mut self, time_ns: u64, tid: u32, start: i64, action: i64, result: i64) -> &mut Self {
        let place =
            [("s_dev", 8 << 20 | 1), ("i_ino", 77), ("fl_start", start), ("fl_end", start + 9)];
        let rest = [("owner", tid.into()), ("type", action), ("ret", result)];
        self.fire(FILE, time_ns, tid, &[&place[..], &rest[..]].concat())
    }

    fn play_by(&mut self, run: Run, locks: Locks) -> Played {
        Played::by(run, std::mem::take(&mut self.0), locks.only(&[self.1]))
    }

    fn play(&mut self) -> Played {
        Played::new(std::mem::take(&mut self.0), Locks::new().only(&[self.1]))
    }
}

fn convoy() -> Scene {
    let mut scene = Scene::new(LockFamily::Futex);
    scene.wait(1000, 2, 2).wait(2000, 3, 2).wake(10_000, 1, 1);
    scene.back(10_100, 2, 0).wake(10_200, 2, 1).back(10_300, 3, 0).wake(10_400, 3, 1);
    scene
}

#[test]
fn a_wait_is_put_down_to_the_longest_holder_and_not_to_the_waker() {
    let played = convoy().play();
    assert_eq!(
        played.rows("lock", ROW),
        ["mutex t2 1 9100 9100 0 t1", "mutex t3 1 8300 8300 0 t1"]
    );
    assert_eq!(played.rows("lock_total", "object count total_ns max_ns"), ["0x1000 2 17400 9100"]);
    let slow = convoy().play_by(Run::new(Target::machine()), Locks::new().slower_than_ns(9000));
    assert_eq!(slow.rows("lock", "comm total_ns"), ["t2 9100"]);
}

#[test]
fn sleeps_for_one_turn_are_one_wait_and_a_call_that_never_slept_is_none() {
    let mut scene = Scene::new(LockFamily::Futex);
    scene.wait(100, 3, 2).back(150, 3, -11);
    scene.wait(1000, 2, 2).wake(2000, 1, 1).back(2000, 2, 0).wait(2010, 2, 2).back(3010, 2, -4);
    scene.wait(3020, 2, 2).wake(4020, 1, 1).back(4020, 2, 0).wake(4030, 2, 1);
    scene.wait(5000, 2, 2).wake(5500, 1, 1).back(5500, 2, 0);
    assert_eq!(scene.play().rows("lock", ROW), ["mutex t2 2 3500 3000 0 t1"]);
}

#[test]
fn semaphores_condition_variables_and_barriers_are_no_locks() {
    let mut scene = Scene::new(LockFamily::Futex);
    for (round, value) in (1..).zip([0, 0, 1, 3, 5]) {
        let time_ns = 1000 * round;
        scene.wait(time_ns, 2, value).wait(time_ns, 3, value).wake(time_ns + 500, 1, 1);
        scene.back(time_ns + 500, 2, 0).wake(time_ns + 600, 1, 1).back(time_ns + 600, 3, 0);
    }
    // A count passes through the value of a mutex, but its waiters are woken together.
    scene.wait(7000, 2, 2).wake(8000, 1, i32::MAX.into()).back(8000, 2, 0).pass(9000);
    assert_eq!(scene.play().rows("lock", ROW), [""; 0]);
}

#[test]
fn a_wait_across_reports_counts_once_and_gives_each_its_own_time() {
    let mut scene = Scene::new(LockFamily::Futex);
    scene.wait(501, 2, 2).pass(2501);
    let played = scene.play_by(Run::new(Target::machine()).interval_ns(1000), Locks::new());
    assert_eq!(
        played.rows("lock", "count total_ns max_ns waiting"),
        ["1 500 500 1", "0 1000 1500 1", "0 500 2000 1"]
    );
}

#[test]
fn a_report_between_two_sleeps_of_one_wait_does_not_make_it_two() {
    let mut scene = Scene::new(LockFamily::Futex);
    scene.wait(501, 2, 2).back(991, 2, -110).wait(1011, 2, 2).wake(1511, 1, 1).back(1511, 2, 0);
    let played = scene.play_by(Run::new(Target::machine()).interval_ns(1000), Locks::new());
    assert_eq!(played.rows("lock", "count total_ns max_ns"), ["1 490 490", "0 500 990"]);
}

#[test]
fn a_thread_that_is_found_waiting_has_waited_since_the_start() {
    let mut scene = Scene::new(LockFamily::Futex);
    let mut thread = UnderWay::default();
    (thread.pid, thread.tid, thread.state) = (2, 2, b'S');
    thread.call = Some((202, [WORD as u64, 0, 2, 0, 0, 0]));
    scene.0.side_band(300, SideBand::UnderWay(thread));
    scene.wake(1001, 1, 1).back(1001, 2, 0).pass(5000);
    assert_eq!(scene.play().rows("lock", ROW), ["mutex t2 1 1000 1000 0 t1"]);
}

#[test]
fn no_wait_lasts_across_a_gap() {
    let mut scene = Scene::new(LockFamily::Futex);
    scene.wait(1000, 2, 2).pass(1500).0.lost(Loss::new(1500, 8000, 0, 4));
    let played = scene.back(9000, 2, 0).play();
    assert_eq!(played.rows("lock", "count total_ns"), ["1 500"]);
    played.assert_note("lost");
}

#[test]
fn a_file_lock_is_put_down_to_whoever_has_those_bytes() {
    let mut scene = Scene::new(LockFamily::File);
    scene
        .file(100, 1, 0, 1, 0)
        .file(200, 3, 50, 1, 0)
        .file(1000, 2, 5, 1, 1)
        .file(2000, 3, 50, 2, 0);
    scene.file(4000, 1, 0, 2, 0).file(4100, 2, 5, 1, 0).file(4200, 3, 5, 1, -11);
    let played = scene.play();
    assert_eq!(played.rows("lock", ROW), ["fcntl t2 1 3100 3100 0 t1"]);
    assert_eq!(played.rows("lock_total", "object"), ["08:01:77"]);
}

#[test]
fn the_kernels_waits_nest_and_a_mutex_that_spins_first_is_one_wait() {
    let mut scene = Scene::new(LockFamily::Kernel);
    for (time_ns, address, flags) in
        [(100, 8, 33), (200, 16, 1), (250, 16, 0), (300, 8, 32), (900, 8, 0)]
    {
        match flags {
            0 => scene.fire("lock:contention_end", time_ns, 1, &[("lock_addr", address)]),
            _ => scene.fire(
                "lock:contention_begin",
                time_ns,
                1,
                &[("lock_addr", address), ("flags", flags)],
            ),
        };
    }
    assert_eq!(
        scene.play().rows("lock", "kind count total_ns"),
        ["kernel-mutex 1 800", "kernel-spin 1 50"]
    );
}

#[test]
fn goroutines_of_one_thread_wait_side_by_side() {
    let mut scene = Scene::new(LockFamily::Go);
    for (time_ns, goroutine, again) in
        [(100, 1, 0), (200, 2, 0), (500, 1, -1), (510, 1, 1), (910, 1, -1)]
    {
        match again {
            -1 => scene.fire("go:lock_wait_end", time_ns, 1, &[("g", goroutine)]),
            _ => scene.fire(
                "go:lock_wait",
                time_ns,
                1,
                &[("g", goroutine), ("address", WORD), ("again", again)],
            ),
        };
    }
    assert_eq!(
        scene.pass(1200).play().rows("lock", "kind count total_ns max_ns waiting"),
        ["go 2 1800 1000 1"]
    );
}
