//! `syscalls` on events written by hand.

use perfscope_analyzers::requests::Syscalls;
use perfscope_analyzers::{Run, TypedEvent};
use perfscope_core::{Loss, Mapping, Script, SideBand, Target};

use crate::requests::played::Played;

const READ: i64 = 0;
const WRITE: i64 = 1;
const SIGRETURN: i64 = 15;
const NANOSLEEP: i64 = 35;
const RESTART: i64 = 219;
const CLONE: i64 = 56;
const EXIT_GROUP: i64 = 231;

struct Calls(Script);

impl Calls {
    fn on(arch: &str) -> Self {
        let mut script = Script::default();
        script.origin_mut().arch = arch.into();
        script.define("raw_syscalls:sys_enter", &["id", "args"]).expect("a format");
        script.define("raw_syscalls:sys_exit", &["id", "ret"]).expect("a format");
        Self(script)
    }

    fn enter(&mut self, time_ns: u64, (cpu, tid): (u32, u32), id: i64, argument: i64) {
        let fields = [("id", id.into()), ("args", argument.into())];
        self.0.event("raw_syscalls:sys_enter", time_ns, cpu, tid, &fields).expect("an event");
    }

    fn exit(&mut self, time_ns: u64, (cpu, tid): (u32, u32), id: i64, result: i64) {
        let fields = [("id", id.into()), ("ret", result.into())];
        self.0.event("raw_syscalls:sys_exit", time_ns, cpu, tid, &fields).expect("an event");
    }

    /// A call of 10 ns.
    fn call(&mut self, time_ns: u64, tid: u32, id: i64, argument: i64, result: i64) {
        self.enter(time_ns, (0, tid), id, argument);
        self.exit(time_ns + 10, (0, tid), if id == SIGRETURN { -1 } else { id }, result);
    }
}

#[test]
fn errors_are_counted_by_name_and_large_results_are_none() {
    let mut calls = Calls::on("x86_64");
    for (time, result) in (0..).step_by(100).zip([-2, -2, -13, 0, -4095, -4096]) {
        calls.call(time, 7, READ, 0, result);
    }
    calls.call(900, 7, 9999, 0, -38);
    let played = Played::new(calls.0, Syscalls::new());
    assert_eq!(
        played.rows("syscall", "name count total_ns errors"),
        ["read 6 60 4", "syscall_9999 1 10 1"]
    );
    assert_eq!(
        played.rows("error", "name error count"),
        ["read ENOENT 2", "read EACCES 1", "read errno_4095 1", "syscall_9999 ENOSYS 1"]
    );
    played.assert_no_notes();
}

#[test]
fn threads_are_kept_apart_across_cpus() {
    let mut calls = Calls::on("x86_64");
    calls.enter(0, (0, 7), READ, 0);
    calls.enter(10, (0, 8), READ, 0);
    calls.exit(100, (1, 7), READ, 0);
    calls.exit(1010, (0, 8), READ, 0);
    let played = Played::new(calls.0, Syscalls::new().per_thread(true).slower_than_ns(100));
    assert_eq!(played.rows("syscall", "tid total_ns than"), ["7 100 0", "8 1000 1"]);
    assert_eq!(played.rows("slow", "tid name time_ns latency_ns"), ["8 read 10 1000"]);
}

#[test]
fn a_call_that_leaves_the_chosen_cpus_ends_where_it_ends() {
    let mut calls = Calls::on("x86_64");
    calls.enter(0, (0, 7), READ, 0);
    calls.exit(10, (1, 7), READ, 0);
    calls.enter(5000, (1, 7), READ, 0);
    calls.exit(5010, (0, 7), READ, 0);
    let mut target = Target::machine();
    target.cpus = Some("0".parse().expect("a CPU"));
    let played = Played::by(Run::new(target), calls.0, Syscalls::new());
    assert_eq!(played.rows("syscall", "count total_ns"), ["1 10"]);
}

#[test]
fn filters_on_both_events_make_no_false_pair() {
    let mut calls = Calls::on("x86_64");
    calls.call(0, 7, READ, 3, 0);
    calls.call(5000, 7, READ, 4, -9);
    calls.call(6000, 7, READ, 3, -5);
    let list = "raw_syscalls:sys_enter/args==3/,raw_syscalls:sys_exit/ret<0/";
    let events = TypedEvent::parse_list(list, "syscalls", &[]).expect("events");
    let played = Played::new(calls.0, Syscalls::new().events(events).expect("its events"));
    assert_eq!(played.rows("syscall", "count total_ns errors"), ["1 10 1"]);
    played.assert_no_notes();
}

#[test]
fn an_interrupted_call_is_a_restart_or_one_eintr() {
    let mut calls = Calls::on("x86_64");
    // Restarted after a handler.
    calls.call(0, 7, READ, 3, -512);
    calls.call(20, 7, SIGRETURN, 0, READ);
    calls.call(40, 7, READ, 3, 1);
    // Failed, after a handler that makes the same call itself.
    calls.call(100, 7, WRITE, 3, -512);
    calls.call(120, 7, WRITE, 2, 1);
    calls.call(140, 7, SIGRETURN, 0, -4);
    // Failed outright: the handler's return is no second failure.
    calls.call(200, 7, WRITE, 3, -4);
    calls.call(220, 7, SIGRETURN, 0, -4);
    // Stopped and continued.
    calls.call(300, 7, NANOSLEEP, 3, -516);
    calls.call(320, 7, RESTART, 0, 0);
    let mut rows =
        Played::new(calls.0, Syscalls::new()).rows("syscall", "name count errors restarts");
    rows.sort();
    assert_eq!(rows, ["nanosleep 2 0 1", "read 2 0 1", "rt_sigreturn 3 0 0", "write 3 2 0"]);
}

#[test]
fn calls_that_never_return_have_no_time_and_a_new_thread_inherits_none() {
    let mut calls = Calls::on("x86_64");
    calls.enter(0, (0, 7), EXIT_GROUP, 0);
    calls.enter(10, (0, 8), CLONE, 0);
    calls.0.side_band(20, SideBand::Fork { pid: 8, tid: 8, parent_pid: 1, parent_tid: 1 });
    calls.enter(30, (0, 9), WRITE, 0);
    calls.exit(1030, (0, 8), CLONE, 0);
    let played = Played::new(calls.0, Syscalls::new());
    assert_eq!(played.rows("syscall", "name count untimed max_ns"), ["exit_group 1 1 null"]);
    assert_eq!(played.rows("unfinished", "tid name at_least_ns"), ["9 write 1000"]);
    played.assert_note("1 calls were dropped");
}

#[test]
fn no_call_spans_lost_events() {
    let mut calls = Calls::on("x86_64");
    calls.enter(0, (0, 7), READ, 0);
    calls.0.lost(Loss::new(1_000_000, 4_000_000, 0, 12));
    calls.enter(2_000_000, (1, 8), READ, 0);
    calls.exit(5_000_000, (0, 7), READ, 0);
    calls.exit(5_000_001, (0, 8), READ, 0);
    calls.call(9_999_990, 7, READ, 0, 0);
    let played = Played::new(calls.0, Syscalls::new());
    assert_eq!(played.rows("syscall", "count max_ns"), ["1 10"]);
    played.assert_note("covers 7.000 ms of 10.000 ms");
    played.assert_note("2 pairs were dropped");
}

#[test]
fn a_32_bit_program_and_its_children_use_their_own_numbers() {
    let mut calls = Calls::on("aarch64");
    let mut vdso = Mapping::default();
    (vdso.pid, vdso.tid, vdso.start, vdso.len, vdso.path) = (7, 7, 0xf7f0_0000, 4096, b"[vdso]");
    calls.0.side_band(0, SideBand::Map(vdso));
    calls.0.side_band(0, SideBand::Fork { pid: 8, tid: 8, parent_pid: 7, parent_tid: 7 });
    calls.call(0, 8, 64, 0, 0);
    calls.0.side_band(50, SideBand::Name { pid: 8, tid: 8, name: b"wide", exec: true });
    calls.call(100, 8, 64, 0, 0);
    assert_eq!(
        Played::new(calls.0, Syscalls::new()).rows("syscall", "name count"),
        ["getppid 1", "write 1"]
    );
}

#[test]
fn the_newest_calls_and_arm64s_have_the_kernels_names() {
    for (arch, number, name) in [
        ("x86_64", 471, "rseq_slice_yield"),
        ("aarch64", 470, "listns"),
        ("aarch64", 79, "newfstatat"),
        ("i686", 17, "break"),
    ] {
        let mut calls = Calls::on(arch);
        calls.call(0, 7, number, 0, 0);
        assert_eq!(Played::new(calls.0, Syscalls::new()).rows("syscall", "name"), [name]);
    }
}

#[test]
fn only_a_return_whose_entry_cannot_have_been_missed_is_seccomps() {
    let mut calls = Calls::on("x86_64");
    // The first may have begun before the run, and the first after a gap inside it.
    calls.exit(10, (0, 7), READ, -1);
    calls.exit(20, (0, 7), READ, -1);
    calls.0.lost(Loss::new(30, 40, 0, 1));
    calls.exit(50, (0, 7), READ, -1);
    calls.0.side_band(60, SideBand::Fork { pid: 8, tid: 8, parent_pid: 7, parent_tid: 7 });
    calls.exit(70, (0, 8), CLONE, 0);
    calls.exit(80, (0, 8), WRITE, WRITE);
    let played = Played::new(calls.0.clone(), Syscalls::new());
    assert_eq!(played.rows("error", "name error count"), ["read EPERM 1", "write SIGSYS 1"]);
    assert_eq!(played.rows("syscall", "count untimed refused"), ["1 1 1"; 2]);

    let writes =
        TypedEvent::parse_list("raw_syscalls:sys_enter/id==1/", "syscalls", &[]).expect("an event");
    let played = Played::new(calls.0, Syscalls::new().events(writes).expect("a filter"));
    assert_eq!(played.rows("syscall", "name count"), ["write 1"]);
}
