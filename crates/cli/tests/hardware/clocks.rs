//! Printed times against a program's own readings of each clock.

use std::path::PathBuf;

use perfscope_core::counters::GuestClock;
use perfscope_testkit::{Run, Workload, perfscope, require, scratch, wait_until};

use crate::hardware::{json, number};

const TRACE: &str = "trace -e syscalls:sys_enter_getppid";

fn clocks() -> PathBuf {
    Workload::c("clocks", include_str!("clocks.c")).build()
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_call_is_stamped_between_the_programs_own_tsc_readings() {
    require!(tracepoint("syscalls:sys_enter_getppid"), program("cc"));
    /// Some 10 µs.
    const SLACK: u64 = 30_000;
    const OFFSET: u64 = 1 << 60;
    let traced = json(&format!("{TRACE} --tsc --clock-offset {OFFSET:#x}"));
    let output = traced.arg("--").arg(clocks()).success().says("cycles");
    let (planted, stamp) =
        (output.row("planted"), number(&output.row("event"), "time_ns") - OFFSET);
    let bracket = number(&planted, "before") - SLACK..number(&planted, "after") + SLACK;
    assert!(bracket.contains(&stamp), "{stamp} is not in {bracket:?}");
}

#[test]
fn an_offset_moves_printed_times_and_not_the_recording() {
    require!(tracepoint("sched:sched_process_exit"));
    let folder = scratch();
    let time = |options: &str| {
        let run =
            perfscope!().words("trace -e sched:sched_process_exit --format json").words(options);
        number(&run.current_dir(&folder).success().row("event"), "time_ns")
    };
    let live = time("--monotonic --clock-offset 0xff --record exit.data -- true");
    assert_eq!(time("--input exit.data"), live - 255);
    assert_eq!(time("--input exit.data --clock-offset -45"), live - 300);
    perfscope!().words(TRACE).words("--tsc --input exit.data").exits(2);
    perfscope!().words(TRACE).words("--kvmclock no-such-guest").exits(1).says("shows no guest");
}

#[test]
fn a_guests_clock_follows_the_published_formula() {
    let mut clock = GuestClock::default();
    // A counter of 2.5 GHz: half the cycles, times 0.8.
    (clock.tsc_shift, clock.tsc_to_system_mul) = (-1, 0xcccc_cccd);
    (clock.tsc_offset, clock.tsc_timestamp, clock.system_time) = (-1_000, 4_000, 9_000_000_000);
    assert_eq!(clock.time_ns(5_000 + 2_500_000_000), 10_000_000_000);
    assert_eq!(clock.time_ns(5_000 - 2_500), 8_999_998_999);
}

#[test]
fn guest_a_call_is_stamped_by_the_kvm_clock_of_a_virtual_machine() {
    require!(kernel("6.12"));
    const UUID: &str = "0a1b2c3d-0000-4000-8000-000000000001";
    const SLACK_NS: u64 = 2_000_000;
    Run::new("modprobe").arg("kvm_amd").success();
    let machine = Run::new(clocks()).args(["-uuid", UUID]).spawn();
    machine.wait_for_stdout("planted");
    let output = json(&format!("{TRACE} --kvmclock {UUID} -N 1 -p {}", machine.pid())).success();
    let stamp = number(&output.row("event"), "time_ns");
    let brackets = || {
        let rows = machine.stdout().lines().flat_map(serde_json::from_str).collect::<Vec<_>>();
        rows.iter()
            .map(|row| number(row, "before") - SLACK_NS..number(row, "after") + SLACK_NS)
            .collect::<Vec<_>>()
    };
    let printed = brackets().len();
    wait_until("the call is printed", || brackets().len() > printed);
    assert!(brackets().iter().any(|bracket| bracket.contains(&stamp)), "{stamp}: {:?}", brackets());
}
