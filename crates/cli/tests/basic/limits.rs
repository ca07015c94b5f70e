//! The caps on rings, waiting output, CPU ids and heat maps.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use perfscope_testkit::{perfscope, require, scratch, wait_until};

use crate::basic::workload::{GETPPID, program};

const MIB: u64 = 1 << 20;

/// A figure of a file in `/proc` that gives them in kB.
fn bytes_of(path: &str, name: &str) -> u64 {
    let text = fs::read_to_string(path).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
}

#[test]
fn a_ring_sizes_itself_up_to_its_cap_and_a_larger_one_is_refused() {
    require!(tracepoints(), program("cc"));
    let cpus = perfscope_core::CpuSet::online().unwrap().len() as u64;
    let share = (bytes_of("/proc/meminfo", "MemTotal:") / 32).min(512 * MIB) / cpus;
    // Without a cap, these would want 75 MB and 5 GB.
    for (method, cap) in [("fp", 32 * MIB), ("dwarf", 128 * MIB)] {
        let run = perfscope!("trace", "-e", GETPPID, "--call-graph", method, "--", program());
        let running = run.words("await 0").within(128, 60).pipe_stdin().spawn();
        running.wait_for_stderr("ready");
        let maps = fs::read_to_string(format!("/proc/{}/maps", running.pid())).unwrap();
        let size = |line: &str| {
            let mut ends = line.split(['-', ' ']).map(|end| u64::from_str_radix(end, 16).unwrap());
            ends.next().unwrap().abs_diff(ends.next().unwrap())
        };
        let largest = maps.lines().filter(|line| line.ends_with("[perf_event]")).map(size).max();
        let header = rustix::param::page_size() as u64;
        assert_eq!(largest, Some(cap.min(1 << share.ilog2()) + header));
        running.wait().success();
    }
    for words in ["profile -m 524288 -- true", "record -o /dev/null -m 262145 true"] {
        perfscope!().words(words).within(64, 60).exits(2).says("up to 262144");
    }
}

#[test]
fn past_64_mib_of_unread_output_events_are_lost_and_counted() {
    require!(tracepoints(), program("cc"));
    // 1,118 lines of this length make 64 MiB. The ring holds some 1,600 more.
    let event = format!("{GETPPID}//alias={}/", "x".repeat(60_000));
    let pages = ((128 << 10) / rustix::param::page_size()).to_string();
    let run = perfscope!("trace", "-e", event, "-m", pages, "--format", "json", "--", program());
    let run = run.words("calls 1200 await 0 calls 5000 await 0").within(96, 120);
    let mut running = run.pipe_stdin().pipe_stdout().spawn();
    let status = format!("/proc/{}/status", running.pid());
    wait_until("the output to pile up", || bytes_of(&status, "RssAnon:") >= 64 * MIB);
    running.take_stdin().write_all(b"x").unwrap();
    running.wait_for_stderr("ready\nready\n");

    let (mut lines, mut last) = (0, String::new());
    for line in BufReader::with_capacity(1 << 16, running.take_stdout()).lines() {
        (lines, last) = (lines + 1, line.unwrap());
    }
    let summary: serde_json::Value = serde_json::from_str(&last).unwrap();
    let [seen, lost] = ["events", "lost"].map(|column| summary[column].as_u64().unwrap());
    // The note of the loss and the summary follow the events.
    assert_eq!((seen + lost, lines), (6200, seen + 2));
    assert!((2000..3000).contains(&seen), "{summary}");
    running.wait().success().says(&format!("lost {lost} events"));
}

#[test]
fn a_cpu_s_id_ends_at_16383() {
    let profile = |cpus| perfscope!("profile", "-C", cpus).within(64, 60);
    profile("16383").exits(1).says("CPU 16383 is not online");
    for cpus in ["16384", "0-4294967295"] {
        profile(cpus).exits(2).says("with ids below 16384");
    }
}

#[test]
fn an_export_draws_64_heat_maps_and_counts_the_points_of_the_rest_even_when_quiet() {
    let line = |at: u32| format!("app-7 [000] d..2 5.{at:06}: step_{at}: id=1\n");
    let trace: String = (0..67).map(line).collect();
    let stages = (0..67).flat_map(|at| ["-e".into(), format!("*:step_{at}")]);
    let folder = scratch();
    let run = perfscope!().words("multi-trace -q --input - --export out.svg").args(stages);
    let output = run.stdin(trace).current_dir(&folder).within(128, 60).success();
    output.says("draws 64 heat maps, so 2 points of further series were left out");
}
