//! `hrcount`, `hrtimer`, `percpu-stat`, `cpu-util` and `event-care` on planted work.

use std::path::PathBuf;

use perfscope_analyzers::system::EventCare;
use perfscope_analyzers::{Collected, Run, TypedEvent};
use perfscope_core::{Loss, Script, Target};
use perfscope_testkit::{Signal, Workload, perfscope, require, scratch, wait_until};

use crate::system::{json, sum};

pub(crate) fn planted() -> PathBuf {
    Workload::c("planted", include_str!("planted.c")).build()
}

/// A descriptor that nothing else on the machine closes, and the event that counts those calls.
fn own_closes(test: u32) -> (String, String) {
    let id = 100_000_000 + test * 10_000_000 + std::process::id();
    (id.to_string(), format!("syscalls:sys_enter_close/fd=={id}/alias=closes/"))
}

#[test]
fn live_slices_add_up_to_the_last_call_and_replay_alike() {
    require!(tracepoint("syscalls:sys_enter_close"), program("cc"));
    let (folder, (id, event)) = (scratch(), own_closes(1));
    let run = |options: &str| json(&format!("hrcount -e {event} {options}")).current_dir(&folder);
    let live = run("--period 20ms -i 100 --perins --record counts.data");
    let live = live.arg("--").arg(planted()).args(["close", &id]).success();
    let (cpu, mut rows) = (live.row("planted")["cpu"].clone(), live.table("hrcount"));
    assert_eq!(sum(&rows, "count"), 3000, "{live}");
    rows.retain(|row| row["cpu"] == cpu);
    let slices: Vec<_> = rows.iter().flat_map(|row| row["slices"].as_array().unwrap()).collect();
    assert_eq!(slices.iter().filter_map(|slice| slice.as_u64()).sum::<u64>(), 3000);
    assert!(slices.iter().filter(|&&slice| slice == 0).count() >= 3, "the pauses show: {slices:?}");
    assert!(rows.iter().rev().skip(1).all(|row| row["slices"].as_array().unwrap().len() <= 5));

    let coarser = run("--period 40ms --input counts.data").success();
    assert_eq!(sum(&coarser.table("hrcount"), "count"), 3000);
    let counted = json("stat -e syscalls:sys_enter_close --input counts.data").current_dir(&folder);
    assert_eq!(counted.success().row("counter")["count"], 3000);
    run("--period 30ms --input counts.data").exits(2).says("--period 20000000ns");
}

#[test]
fn host_only_the_ticks_that_meet_the_condition_are_printed() {
    require!(tracepoint("syscalls:sys_enter_close"), program("cc"));
    let (id, event) = own_closes(2);
    let timer = json(&format!("hrtimer -e {event} --period 5ms -g closes>0&&period>0"));
    let output = timer.arg("--").arg(planted()).args(["close", &id, "linger"]).success();
    let (ticks, totals) = (output.table("event"), output.row("hrtimer"));
    let counts: Vec<_> = ticks.iter().map(|tick| tick["counts"].clone()).collect();
    assert_eq!(sum(&counts, "closes"), 3000, "{output}");
    assert!(counts.iter().all(|counts| counts["closes"] != 0));
    assert!(ticks.iter().all(|tick| tick["cpu"] == output.row("planted")["cpu"]));
    assert_eq!(totals["matched"], ticks.len());
    assert!(totals["ticks"].as_u64().unwrap() > ticks.len() as u64);
}

#[test]
fn host_faults_and_calls_are_counted_on_their_cpu() {
    require!(tracepoint("raw_syscalls:sys_enter"), program("cc"));
    let folder = scratch();
    let run = |line: &str| json(line).current_dir(&folder);
    let live = run("percpu-stat --syscalls --record counts.data");
    let live = live.arg("--").arg(planted()).words("fault 20000").success();
    let own = live.row_where("percpu_stat", "cpu", live.row("planted")["cpu"].clone());
    for row in [own, live.row_where("percpu_stat", "cpu", "all")] {
        for column in ["minflt", "syscalls"] {
            assert!((20_000..20_300).contains(&row[column].as_u64().unwrap()), "{column} of {row}");
        }
        assert_eq!(row["idle"], 0);
    }
    let replayed = run("percpu-stat --syscalls --input counts.data").success();
    assert_eq!(replayed.table("percpu_stat"), live.table("percpu_stat"));
}

#[test]
fn host_cpu_time_is_split_between_the_program_and_the_kernel() {
    require!(root(), program("cc"));
    let output = json("cpu-util -F 997").arg("--").arg(planted()).arg("spin").success();
    let all = output.row_where("cpu_util", "cpu", "all");
    let milliseconds = |column: &str| all[column].as_u64().unwrap() / 1_000_000;
    assert!((225..375).contains(&milliseconds("user_ns")), "{all}");
    assert!((100..225).contains(&milliseconds("system_ns")), "{all}");
    assert_eq!(all["guest_user_ns"], 0);
}

#[test]
fn guest_an_idle_machine_is_mostly_idle() {
    require!(kernel("6.12"));
    let output = json("cpu-util -i 300 --duration 1.5").success();
    let rows = output.table("cpu_util");
    assert!(rows.iter().any(|row| row["busy_share"].as_f64().unwrap() < 0.5), "{output}");
}

#[test]
fn host_every_call_is_either_read_or_counted_as_lost() {
    require!(tracepoint("syscalls:sys_enter_close"), program("cc"));
    let (folder, (id, event)) = (scratch(), own_closes(3));
    let script =
        format!("echo ready >&2; until [ -e go ]; do sleep 0.01; done; $0 close {id}; : >end");
    let care = json(&format!("event-care -e {event} -m 1")).current_dir(&folder);
    let running = care.args(["--", "sh", "-c", &script]).arg(planted()).spawn();
    running.wait_for_stderr("ready");
    running.signal(Signal::STOP);
    std::fs::write(folder.path().join("go"), "").unwrap();
    wait_until("the calls are made", || folder.path().join("end").exists());
    running.signal(Signal::CONT);
    let output = running.wait().success().says("lost");
    let (read, lost) = (sum(&output.table("order"), "events"), sum(&output.table("loss"), "lost"));
    assert!(read > 0 && lost > 0 && read + lost == 3000, "{output}");
}

#[test]
fn an_event_behind_a_later_one_is_out_of_order() {
    let mut script = Script::default();
    script.define("t:e", &[]).unwrap();
    for time_ns in [10, 30, 23, 30, 28] {
        script.event("t:e", time_ns, 0, 1, &[]).unwrap();
    }
    script.lost(Loss::new(40, 90, 0, 15));
    let mut care = EventCare::new(TypedEvent::parse_list("t:e", "event-care", &[]).unwrap());
    let mut output = Collected::default();
    Run::new(Target::machine()).source(&mut script, &mut care, &mut output).unwrap();
    let get =
        |table, column| output.table(table).unwrap().get(0, column).unwrap().as_f64().unwrap();
    assert_eq!([get("order", "out_of_order"), get("order", "furthest_ns")], [2.0, 7.0]);
    assert_eq!([get("loss", "share"), get("loss", "gaps_ns")], [0.75, 50.0]);
}

#[test]
fn what_a_count_cannot_give_is_refused() {
    require!(tracepoint("sched:sched_wakeup"));
    for (line, says) in [
        ("hrcount -e sched:sched_wakeup -p 1", "whole CPUs"),
        ("hrcount -e sched:sched_wakeup --period 50", "20us or more"),
        ("hrcount -e sched:sched_wakeup --period 30ms -i 100", "whole periods"),
        ("hrcount -e sched:sched_wakeup//stack/", "only counted"),
        ("hrcount -e sched:sched_wakeup/pid<prio/", "cannot be filtered afterwards"),
        ("hrcount -e sched:sched_wakeup --exclude-user", "every tick"),
        ("hrcount -e sched:sched_wakeup --exclude_pid 1", "would look late"),
        ("hrtimer -e sched:sched_wakeup wakeups>1", "sched_wakeup"),
        ("percpu-stat --exclude-user", "split by level"),
        ("percpu-stat -N 5", "takes no samples"),
    ] {
        perfscope!().words(line).exits(2).says(says);
    }
}

#[test]
fn periods_too_short_and_slices_too_many_are_refused() {
    for (line, says) in [
        ("hrcount -e t:a --period 19us", "20us or more"),
        ("hrcount -e t:a -i 19us", "20us or more"),
        ("hrtimer -F 50001", "50000"),
        ("irq-off --period 19us", "20us or more"),
        ("watchdog --period 19us", "20us or more"),
        ("hrcount -e t:a --period 20us -i 200020us", "1 to 10000 whole periods"),
        ("stat -e t:a --period 99us", "100us or more"),
        ("stat -e t:a --period 100us -i 1000100us", "1 to 10000 whole periods"),
    ] {
        perfscope!().words(line).words("--input absent.data").within(64, 60).exits(2).says(says);
    }
}
