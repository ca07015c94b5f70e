//! `--usage-self`, `--sampling-limit` and `--perfeval-*` on a real kernel.

use perfscope_testkit::{perfscope, require};

use crate::system::counts::planted;
use crate::system::{json, sum};

#[test]
fn host_the_sample_rate_is_reported_and_a_limit_ends_the_run() {
    require!(tracepoint("syscalls:sys_enter_close"), program("cc"));
    let run = |options: &str| {
        let top = json(&format!("top -e syscalls:sys_enter_close/fd==99999999/ {options}"));
        top.arg("--").arg(planted()).words("close 99999999")
    };
    let cpus = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    let output = run(&format!("--perfeval-cpus {cpus}")).success();
    assert_eq!(sum(&output.table("sample_rate"), "samples"), 3000);
    run("--sampling-limit 10").exits(1).says("more than 10 samples");
}

#[test]
fn its_own_use_is_told_while_it_runs() {
    require!(perf_events());
    let running = perfscope!().words("profile --usage-self 20 -- sleep 600").spawn();
    running.wait_for_stderr("KiB resident");
    running.interrupt().says("% of a CPU");
}
