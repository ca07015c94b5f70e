//! The kit's own promises, and the guest's.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use perfscope_testkit::{
    Doubt, Guard, Run, Signal, Workload, guest_kernel, kernel_module, require, scratch,
    undisturbed, wait_until,
};

#[test]
fn a_run_gives_status_streams_and_tables() {
    let script = r#"cat; echo plain; echo '{"table":"a","n":2}'; echo oops >&2; exit 3"#;
    let output = Run::new("sh")
        .args(["-c", script])
        .stdin("{\"table\":\"a\",\"n\":1}\n")
        .exits(3)
        .says("oops");
    assert_eq!(output.table("a").len(), 2);
    assert_eq!(output.row_where("a", "n", 2)["n"], 2);
}

#[test]
#[should_panic(expected = "killed after")]
fn a_run_past_its_limit_fails() {
    Run::new("sleep").arg("600").timeout(Duration::from_millis(50)).run();
}

#[test]
fn a_spawned_run_takes_signals() {
    let running = Run::new("sh").args(["-c", "echo ready; exec sleep 600"]).spawn();
    running.wait_for_stdout("ready");
    running.signal(Signal::TERM);
    assert_eq!(running.wait().status.signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn a_dropped_guard_ends_its_child() {
    let guard = Guard::spawn(Command::new("sleep").arg("600"));
    let entry = format!("/proc/{}", guard.pid());
    drop(guard);
    wait_until("the child is gone", || !Path::new(&entry).exists());
}

#[test]
fn live_an_unprivileged_run_is_not_root() {
    require!(program("cc"));
    let source = "#include <stdio.h>\n#include <unistd.h>\nint main(void) { printf(\"%d\", geteuid() != 0); }";
    assert_eq!(
        Run::new(Workload::c("whoami", source).build()).unprivileged().success().stdout,
        "1"
    );
}

#[test]
fn guest_a_workload_that_the_host_never_built_runs() {
    require!(guest);
    let source = "int main(void) { return STATUS; }";
    Run::new(Workload::c("guest-only", source).flag("-DSTATUS=7").build()).exits(7);
}

#[test]
fn guest_the_kernel_is_the_one_asked_for_and_its_disk_is_slow() {
    require!(guest, path("/dev/vda"));
    let release = Run::new("uname").arg("-r").success().stdout;
    assert!(
        release.starts_with(&format!("{}.", guest_kernel().unwrap().trim_end_matches("-rt"))),
        "{release}"
    );
    let (folder, start) = (scratch(), Instant::now());
    Run::new("dd")
        .words("if=/dev/vda of=copy iflag=direct bs=4k count=25")
        .current_dir(&folder)
        .success();
    assert!(start.elapsed() >= 25 * Duration::from_millis(20));
}

#[test]
fn guest_modules_load_from_source_and_from_the_kernel_package() {
    require!(guest);
    let source = "#include <linux/module.h>\nstatic int answer;\nmodule_param(answer, int, 0444);\nMODULE_LICENSE(\"Dual MIT/GPL\");\n";
    Run::new("insmod").arg(kernel_module("answer", source)).arg("answer=42").success();
    assert_eq!(std::fs::read_to_string("/sys/module/answer/parameters/answer").unwrap(), "42\n");
    Run::new("rmmod").arg("answer").success();
    Run::new("modprobe").arg("veth").success();
    assert!(Path::new("/sys/module/veth").exists());
}

#[test]
fn memory_past_the_limit_is_refused() {
    perfscope_testkit::within(64, 60, || {
        assert!(Vec::<u8>::new().try_reserve(16 << 20).is_ok());
        assert!(Vec::<u8>::new().try_reserve(128 << 20).is_err());
    });
}

#[test]
#[should_panic(expected = "a time is off by")]
fn an_error_that_no_stall_explains_is_not_measured_again() {
    undisturbed(|| Err::<(), _>(Doubt::Stall(3_600_000_000_000, "an hour".into())));
}

#[test]
fn guest_missing_switches_are_not_blamed_on_a_kernel_that_gave_them_all() {
    require!(kernel("6.12"));
    let mut runs = 0;
    let attempt = || {
        runs += 1;
        Run::new("true").success();
        Err::<(), _>(Doubt::MissedSwitches(String::new()))
    };
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| undisturbed(attempt)));
    assert!(outcome.is_err() && runs == 1, "{runs} runs");
}
