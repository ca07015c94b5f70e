//! A parallel build and a server under load, where the findings must agree with the single analyzers.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use perfscope_testkit::{Output, Run, Value, perfscope, require, scratch, wait_until};

use crate::diagnose::rig::{Cgroup, can_plant, diagnose, number, share};

fn sum(output: &Output, table: &str, columns: &[&str]) -> f64 {
    output
        .table(table)
        .iter()
        .flat_map(|row| columns.iter().map(|column| number(row, column)))
        .sum()
}

/// `task-state` and `profile` read the very events that `diagnose` did, so the load of the moment is no matter.
fn assert_agrees(diagnosis: &Output, recording: &Path) {
    let states = perfscope!("task-state", "--format", "json", "--input", recording).success();
    let on_cpu = ["user_ns", "syscall_ns", "page_fault_ns", "kernel_ns"];
    let (all_ns, unknown_ns) =
        (sum(diagnosis, "thread", &["lifetime_ns"]), sum(diagnosis, "thread", &["unknown_ns"]));
    for (state, parts) in [("R", &on_cpu[..]), ("RD", &["run_queue_ns", "throttled_ns"])] {
        let row = states.row_where("state", "state", state);
        let (ours, theirs) = (sum(diagnosis, "thread", parts), number(&row, "spent_ns"));
        // `diagnose` begins a wait for a CPU with the waker's call, before the task is on a queue.
        let waking_ns = if state == "RD" { 50e3 * number(&row, "count") } else { 0.0 };
        let allowed = 0.05 * theirs + 0.02 * all_ns + unknown_ns;
        assert!(
            (-allowed..=allowed + waking_ns).contains(&(ours - theirs)),
            "{state}: {ours} and {theirs}\n{diagnosis}"
        );
    }
    let profile = perfscope!("profile", "--format", "json", "--input", recording).success();
    let functions = profile.table("function");
    let in_kernel = functions.iter().filter(|row| row["module"].to_string().contains("kernel"));
    let theirs = in_kernel.map(|row| number(row, "self")).sum::<f64>()
        / sum(&profile, "function", &["self"]);
    let ours = sum(diagnosis, "thread", &on_cpu[1..]) / sum(diagnosis, "thread", &on_cpu);
    // `diagnose` also gives the kernel the samples that land just after its return.
    assert!(
        (-0.05..0.15).contains(&(ours - theirs)),
        "the kernel has {ours} and {theirs}\n{diagnosis}"
    );
}

#[test]
fn host_a_parallel_build_is_its_compilers() {
    require!(
        that(can_plant() && Cgroup::available(), "needs root, tracefs, cc and cgroups"),
        program("make")
    );
    let (folder, group) = (scratch(), Cgroup::new());
    fs::write(folder.path().join("unit.c"), include_str!("planted.c")).unwrap();
    fs::write(
        folder.path().join("Makefile"),
        ".PHONY: all\nall: a.o b.o c.o d.o\n%.o: unit.c\n\t@gcc -O1 -c $< -o $@\n",
    )
    .unwrap();
    let output = diagnose()
        .words("--record build.data --")
        .args(group.entering())
        .words("make -j2")
        .current_dir(&folder)
        .success();
    // make and gcc only wait, and must not be blamed for it.
    let computing = output.row_where("finding", "kind", "cpu");
    assert_eq!(computing["comm"], "cc1", "{output}");
    assert!(share(&output, "sleep") + share(&output, "lock") < 0.05, "{output}");
    assert!(
        share(&output, "cpu") > share(&output, "syscall") + share(&output, "page-fault"),
        "{output}"
    );
    assert!(number(&output.row_where("thread", "comm", "make"), "task_share") > 0.7, "{output}");
    assert_agrees(&output, &folder.path().join("build.data"));
}

#[test]
fn host_redis_under_load_is_busy_with_its_sockets() {
    require!(
        that(can_plant(), "needs root, tracefs and cc"),
        program("redis-server"),
        program("redis-benchmark")
    );
    let folder = scratch();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let options = format!("--bind 127.0.0.1 --port {} --appendonly no --save", address.port());
    let server = Run::new("redis-server").words(&options).arg("").current_dir(&folder).spawn();
    wait_until("redis listens", || TcpStream::connect(address).is_ok());
    let load = format!("-h 127.0.0.1 -p {} -t set -c 50 -l -q", address.port());
    let _load = Run::new("redis-benchmark").words(&load).spawn();

    let target = format!("-p {} --duration", server.pid());
    let output =
        diagnose().words(&target).words("1 --record redis.data").current_dir(&folder).success();
    let main = output.row_where("thread", "tid", server.pid());
    assert!(number(&main, "syscall_ns") > number(&main, "user_ns"), "{output}");
    assert!(
        share(&output, "io") + share(&output, "lock") + share(&output, "throttle") < 0.02,
        "{output}"
    );
    assert_agrees(&output, &folder.path().join("redis.data"));

    let calls = perfscope!("syscalls", "--format", "json").words(&target).arg("0.3").success();
    let mut calls = calls.table("syscall");
    calls.sort_by_key(|row| std::cmp::Reverse(row["total_ns"].as_u64()));
    let dearest: Vec<_> = calls.iter().take(3).map(|row| row["name"].as_str().unwrap()).collect();
    let of_calls = output.table("cause").into_iter().filter(|row| row["kind"] == "syscall");
    let is_dear =
        |row: &Value| dearest.iter().any(|name| row["activity"].as_str().unwrap().ends_with(name));
    let explained: f64 = of_calls.filter(is_dear).map(|row| number(&row, "share")).sum();
    assert!(explained > 0.8 * share(&output, "syscall"), "{dearest:?}\n{output}");
}
