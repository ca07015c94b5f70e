//! `doctor` is held to what the commands then do.

use std::path::Path;

use perfscope_testkit::{Output, Run, need, perfscope, require};

const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";

fn examine(run: Run) -> Output {
    run.words("doctor --format json").success()
}

fn is_ok(output: &Output, check: &str) -> bool {
    output.row_where("check", "check", check)["status"] == "ok"
}

#[test]
fn host_doctor_agrees_with_the_commands_for_root_and_for_an_ordinary_user() {
    require!(tracepoints());
    for user in [|run| run, Run::unprivileged] {
        let verdict = examine(user(perfscope!()));
        for (check, line) in [
            ("own-programs", "profile -- true"),
            ("all-tasks", "profile -a -- true"),
            ("tracepoints", "trace -e sched:sched_process_exec -- true"),
            ("uprobes", "trace -e uprobe:malloc@libc -- true"),
            ("ebpf", "syscalls --engine bpf -- true"),
            ("sample-filters", "profile --nr_running_min 1 -- true"),
        ] {
            let output = user(perfscope!()).words(line).run();
            assert_eq!(is_ok(&verdict, check), output.code() == 0, "{check}\n{verdict}\n{output}");
        }
        assert_eq!(is_ok(&verdict, "btf"), Path::new("/sys/kernel/btf/vmlinux").exists());
    }
    let text = perfscope!("doctor").unprivileged().success().stdout;
    assert!(text.contains("uid 65534; none") && text.contains("fix: sudo "), "{text}");
}

#[test]
fn guest_doctor_tries_what_it_reports_and_leaves_nothing_changed() {
    require!(guest(), tracepoints());
    let files =
        "kprobe_events uprobe_events enabled_functions buffer_size_kb tracing_on current_tracer";
    let state = || {
        let list = Run::new("sh").arg("-c").arg(format!("ls instances; cat {files}"));
        list.current_dir("/sys/kernel/tracing").success().stdout
    };
    let before = state();
    let verdict = examine(perfscope!());
    assert_eq!(state(), before);
    let checks = ["uprobes", "kprobes", "ftrace", "btf", "sample-filters"];
    assert!(checks.iter().all(|check| is_ok(&verdict, check)), "{verdict}");
    // Linux 5.10 has BTF and root has the capabilities, and yet it refuses the programs.
    assert_eq!(is_ok(&verdict, "ebpf"), need::since("5.18").is_ok(), "{verdict}");

    const SWITCH: &str = "/proc/sys/kernel/ftrace_enabled";
    std::fs::write(SWITCH, "0").unwrap();
    let verdict = perfscope!("doctor", "--format", "json").run();
    std::fs::write(SWITCH, "1").unwrap();
    for check in ["kprobes", "ftrace"] {
        let fix = &verdict.row_where("check", "check", check)["fix"];
        assert_eq!(fix, "sudo sysctl kernel.ftrace_enabled=1", "{verdict}");
    }
    assert_eq!(state(), before);
}

/// Puts a guest back as the other tests expect it.
struct Restore(String);

impl Drop for Restore {
    fn drop(&mut self) {
        let _ = std::fs::write(PARANOID, &self.0);
        Run::new("mount").words("-o remount,gid=0,mode=700 /sys/kernel/tracing").run();
    }
}

#[test]
fn guest_doctor_knows_each_paranoid_level_and_its_fixes_work() {
    require!(kernel("6.12"), tracepoints());
    let _restore = Restore(std::fs::read_to_string(PARANOID).unwrap());
    let checks = ["own-programs", "kernel-samples", "all-tasks", "tracepoints"];
    std::fs::write(PARANOID, "3").unwrap();
    let root = examine(perfscope!());
    assert!(
        checks.iter().chain(&["kprobes", "ftrace", "kallsyms"]).all(|check| is_ok(&root, check)),
        "{root}"
    );

    // Each fix opens the next level, and no more.
    for (allowed, level) in ["3", "2", "1", "0", "-1"].into_iter().enumerate() {
        assert_eq!(std::fs::read_to_string(PARANOID).unwrap().trim(), level);
        let verdict = examine(perfscope!().unprivileged());
        let passed: Vec<_> = checks.into_iter().filter(|check| is_ok(&verdict, check)).collect();
        assert_eq!(passed, checks[..allowed], "at level {level}\n{verdict}");
        assert_eq!(is_ok(&verdict, "kallsyms"), allowed >= 2, "at level {level}\n{verdict}");
        if let Some(next) = checks.get(allowed) {
            let fix = verdict.row_where("check", "check", *next)["fix"]
                .as_str()
                .unwrap()
                .replace("sudo ", "");
            Run::new("sh").arg("-c").arg(format!("PATH=$PATH:/sbin:/usr/sbin; {fix}")).success();
        }
    }
    perfscope!().unprivileged().words("trace -m 1 -e sched:sched_process_exec -- true").success();
}
