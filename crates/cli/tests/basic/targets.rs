//! Whose events are reported.

use std::io::Write;
use std::process::Command;

use perfscope_testkit::{Output, Run, Running, Signal, Workload, perfscope, require, wait_until};

use crate::basic::workload::{GETPPID, program, summary};

/// A workload that has done `first`, and does `then` once it is given a byte.
fn waiting(first: &str, then: &str) -> Running {
    let running =
        Run::new(program()).words(first).words("await 0").words(then).pipe_stdin().spawn();
    running.wait_for_stderr("ready");
    running
}

/// Starts a trace, lets the workloads go once it runs, and gives what it saw.
fn attached(trace: Run, workloads: Vec<Running>, ends_by_itself: bool) -> Output {
    release(trace.words("--format json -e").arg(GETPPID).spawn(), workloads, ends_by_itself)
}

pub(crate) fn wait_until_running(trace: &Running) {
    // It answers this signal only between batches, and has set its handler by the time that it starts this thread.
    let has_keeper = || {
        let mut threads =
            std::fs::read_dir(format!("/proc/{}/task", trace.pid())).unwrap().flatten();
        threads.any(|thread| {
            std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"perfscope-keep\n")
        })
    };
    wait_until("the trace to set up", || has_keeper() || trace.has_exited());
    trace.signal(Signal::USR2);
    trace.wait_for_stderr("state:");
}

pub(crate) fn release(trace: Running, workloads: Vec<Running>, ends_by_itself: bool) -> Output {
    wait_until_running(&trace);
    for mut workload in workloads {
        workload.take_stdin().write_all(b"x").unwrap();
        workload.wait().success();
    }
    if ends_by_itself { trace.wait() } else { trace.interrupt() }.success()
}

#[test]
fn live_a_process_is_followed_into_new_threads_and_children() {
    require!(tracepoints(), program("cc"));
    let (target, bystander) =
        (waiting("idlers 3", "calls 10 thread 20 child 30"), waiting("", "calls 500"));
    let output = attached(
        perfscope!("trace", "-p", target.pid().to_string()),
        vec![bystander, target],
        true,
    );
    let events = output.table("event");
    assert_eq!((events.len(), summary(&output, "lost")), (60, 0));
    assert!(events.iter().all(|event| event["comm"] == "basic"), "{}", events[59]);
}

#[test]
fn live_short_of_descriptors_the_target_is_picked_from_all_tasks() {
    require!(tracepoints(), program("cc"), program("prlimit"), cpus(2));
    let (target, bystander) =
        (waiting("idlers 60", "calls 10 thread 20 child 30"), waiting("", "calls 500"));
    let trace = Run::new("prlimit")
        .arg("--nofile=150")
        .arg(env!("CARGO_BIN_EXE_perfscope"))
        .words("trace -p")
        .arg(target.pid().to_string());
    let output = attached(trace, vec![bystander, target], true).says("descriptors are needed");
    assert_eq!(output.table("event").len(), 60);
}

#[test]
fn a_target_carries_only_the_events_that_its_threads_inherit() {
    require!(tracepoints(), program("cc"));
    let run = perfscope!("trace", "-e", GETPPID, "--", program(), "await", "0");
    let running = run.pipe_stdin().spawn();
    running.wait_for_stderr("ready");
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", running.pid())).unwrap();
    let targets = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    // Each CPU has three rings with one event each, of which only the traced one is on the target. One more there
    // would slow every switch of its threads.
    assert_eq!(
        targets.filter(|target| target.ends_with("anon_inode:[perf_event]")).count(),
        6 * perfscope_core::CpuSet::online().unwrap().len()
    );
    running.wait().success();
}

#[test]
fn live_cpus_narrow_a_command() {
    require!(tracepoints(), program("cc"), cpus(2));
    let run = |event: &str, options| {
        perfscope!("trace", "-e", event).words(options).words("--format json --").arg(program())
    };
    let steps = "cpu 0 calls 10 cpu 1 calls 25";
    assert_eq!(run(GETPPID, "-C 1").words(steps).success().table("event").len(), 25);
    assert_eq!(
        run(&format!("{GETPPID}//cpus=0/"), "").words(steps).success().table("event").len(),
        10
    );
}

#[test]
fn guest_a_cgroup_counts_once_and_alone() {
    require!(guest(), cpus(2));
    std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+pids").unwrap();
    std::fs::create_dir_all("/sys/fs/cgroup/web.slice/inner").unwrap();
    let (member, bystander) = (waiting("", "calls 10 child 30"), waiting("", "calls 500"));
    std::fs::write("/sys/fs/cgroup/web.slice/inner/cgroup.procs", member.pid().to_string())
        .unwrap();
    let output =
        attached(perfscope!("trace", "--cgroups", "web.*,inner"), vec![bystander, member], false);
    assert_eq!(output.table("event").len(), 40);
    perfscope!("trace", "-e", GETPPID, "--cgroups", "web.slyce")
        .exits(1)
        .says("did you mean 'web.slice'");
}

#[test]
fn guest_the_machine_is_traced_without_our_own_calls() {
    require!(guest());
    let output = perfscope!(
        "trace",
        "-a",
        "-e",
        "raw_syscalls:sys_enter",
        "--format",
        "json",
        "--",
        program(),
        "calls",
        "50"
    )
    .success();
    let events = output.table("event");
    assert_eq!(
        events
            .iter()
            .filter(|event| event["comm"] == "basic" && event["fields"]["id"] == libc::SYS_getppid)
            .count(),
        50
    );
    assert!(events.iter().all(|event| event["comm"] != "perfscope-out"));
}

#[test]
fn guest_an_offline_cpu_is_left_out() {
    require!(guest(), cpus(2));
    let online =
        |state: &str| std::fs::write("/sys/devices/system/cpu/cpu1/online", state).unwrap();
    online("0");
    let traced =
        perfscope!("trace", "-e", GETPPID, "--format", "json", "--", program(), "calls", "10")
            .run();
    let refused = perfscope!("profile", "-C", "1").run();
    online("1");
    assert_eq!(traced.success().table("event").len(), 10);
    refused.exits(1).says("CPU 1 is not online");
}

#[test]
fn a_run_that_ends_first_takes_its_command_along() {
    require!(perf_events());
    let output = perfscope!(
        "profile",
        "--duration",
        "0.2",
        "--format",
        "json",
        "--",
        "sh",
        "-c",
        "echo $$ >&2; exec sleep 100"
    )
    .success();
    assert_eq!(summary(&output, "duration_ns"), 200_000_000);
    let pid = output.stderr.lines().find(|line| line.parse::<u32>().is_ok()).unwrap();
    assert!(
        !Command::new("sh")
            .args(["-c", &format!("test -e /proc/{pid}")])
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn a_thread_has_names_for_code_that_its_sibling_loads() {
    require!(perf_events(), program("cc"));
    let source = r#"
        #include <dlfcn.h>
        #include <pthread.h>
        #include <stdio.h>
        #include <time.h>
        void *load(void *unused) {
            fputs("ready\n", stderr);
            getchar();
            return dlsym(dlopen("libm.so.6", RTLD_NOW), "tgamma");
        }
        int main(void) {
            pthread_t sibling;
            double (*function)(double);
            pthread_create(&sibling, 0, load, 0);
            pthread_join(sibling, (void **)&function);
            for (clock_t end = clock() + 100000; clock() < end;)
                for (int i = 0; i < 10000; i++) function(3.3);
        }"#;
    let target = Run::new(Workload::c("sibling", source).build()).pipe_stdin().spawn();
    target.wait_for_stderr("ready");
    let profile = perfscope!("profile", "--format", "json", "-t", target.pid().to_string());
    let rows = release(profile.spawn(), vec![target], true).table("function");
    assert!(rows.iter().any(|row| row["module"] == "libm.so.6"), "{rows:?}");
}
