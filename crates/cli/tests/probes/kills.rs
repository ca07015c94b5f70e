//! What SIGKILL leaves behind.

use std::fs;
use std::time::{Duration, Instant};

use perfscope_testkit::{Signal, perfscope, require, wait_until};
use perfscope_tracefs::TraceFs;

use crate::probes::limits::functions;
use crate::probes::orders;

/// Whether a process group has a member that has not ended.
fn is_alive(group: u32) -> bool {
    let stats = fs::read_dir("/proc").unwrap().flatten();
    stats.filter_map(|process| fs::read_to_string(process.path().join("stat")).ok()).any(|stat| {
        let words: Vec<_> = stat.rsplit(')').next().unwrap().split_whitespace().take(3).collect();
        matches!(words[..], [state, _, own] if state != "Z" && own == group.to_string())
    })
}

#[test]
fn a_run_killed_at_any_moment_leaves_no_child_and_the_next_sweeps_its_probes() {
    require!(tracepoints(), program("gcc"));
    let (program, tracefs) = (orders("gcc", &["-O0"]), TraceFs::find_or_mount().unwrap());
    let events = format!("uprobe:parse@{0},uretprobe:parse@{0}", program.display());
    let trace = || perfscope!("trace", "-e", &events, "--", &program);
    let left_by = |pid: u32| {
        let is_its = |group: &str| group.split('_').nth(2) == Some(&format!("{pid:x}"));
        tracefs.probes().unwrap().iter().any(|probe| probe.is_temporary() && is_its(&probe.group))
    };
    let mut killed = Vec::new();
    // From the first probe's coming, through the command's wait to start, to its end.
    for delay_ms in [0, 1, 3, 10, 30, 100] {
        let (running, start) = (trace().spawn(), Instant::now());
        while !left_by(running.pid()) && !running.has_exited() && start.elapsed().as_secs() < 60 {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(Duration::from_millis(delay_ms));
        running.signal(Signal::KILL);
        wait_until("the command has gone too", || !is_alive(running.pid()));
        killed.push(running.pid());
    }
    wait_until("a later run has swept", || {
        trace().success();
        !killed.iter().any(|&pid| left_by(pid))
    });
}

#[test]
fn guest_a_killed_probe_command_adds_all_places_or_none() {
    require!(kernel("6.12"), tracepoints());
    let tracefs = TraceFs::find_or_mount().unwrap();
    let places = || {
        let mut probes = tracefs.probes().unwrap();
        probes.retain(|probe| probe.name == "many");
        probes
    };
    let running = perfscope!("probe", "-x", functions(), "many=f_1??").spawn();
    while places().is_empty() && !running.has_exited() {
        std::thread::yield_now();
    }
    running.signal(Signal::KILL);
    let output = running.wait();
    let added = places();
    assert_eq!(added.len(), 100, "{output}");
    tracefs.remove_probe(&added[0]).unwrap();
}
