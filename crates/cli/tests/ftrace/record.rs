use std::path::{Path, PathBuf};

use perfscope_testkit::{Run, Signal, Workload, perfscope, require, scratch};

use crate::ftrace::{events, ftrace, machine_state, trace_cmd_report};

/// Makes 500 calls, has a child make 250, and exits with 3.
pub(crate) fn caller() -> PathBuf {
    let source = "#include <unistd.h>\n#include <sys/wait.h>\n\
                  int main(void) { int child = fork(); for (int i = child ? 500 : 250; i; i--) getppid(); wait(0); return 3; }";
    Workload::c("ftrace_caller", source).build()
}

fn record(options: &str, file: &Path) -> Run {
    perfscope!("ftrace", "record", "-o", file).words(options)
}

#[test]
fn guest_a_command_is_recorded_whole_and_nothing_is_left() {
    require!(guest, program("trace-cmd"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let (before, file) = (machine_state(&tracefs), folder.path().join("trace.dat"));
    for (options, calls) in [("-F", 500), ("-F -c --compression zstd", 750)] {
        record("-e syscalls:sys_*_getppid -v -e sys_exit_getppid", &file)
            .words(options)
            .arg(caller())
            .exits(3);
        let report = trace_cmd_report(&file);
        assert_eq!(
            (report.matches("sys_enter_getppid").count(), report.lines().count()),
            (calls, calls + 1)
        );
    }
    assert_eq!(machine_state(&tracefs), before);
}

#[test]
fn guest_a_signal_saves_and_a_kill_is_swept_up() {
    require!(kernel("6.12"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let (before, file) = (machine_state(&tracefs), folder.path().join("trace.dat"));
    let start = || {
        let recorder = record("-e syscalls:sys_enter_getppid", &file).spawn();
        recorder.wait_for_stderr("recording");
        recorder
    };
    let killed = start();
    killed.signal(Signal::KILL);
    killed.wait();
    assert_eq!(tracefs.instances().unwrap().len(), 1);

    let recorder = start();
    assert_eq!((tracefs.instances().unwrap().len(), tracefs.sweep_instances().unwrap()), (1, 0));
    std::hint::black_box(std::os::unix::process::parent_id());
    recorder.signal(Signal::TERM);
    recorder.wait().success();
    assert!(
        events(&file)
            .iter()
            .any(|event| event["tid"] == rustix::thread::gettid().as_raw_nonzero().get())
    );
    assert_eq!(machine_state(&tracefs), before);
}

/// `record`, `extract` and `listen` take their signals alike, and this one needs no kernel.
#[test]
fn nohup_is_respected() {
    let folder = scratch();
    let listener = Run::new("nohup").arg(env!("CARGO_BIN_EXE_perfscope"));
    let listener = listener.words("ftrace listen -p 0").current_dir(folder.path()).spawn();
    listener.wait_for_stderr("listening");
    let status = std::fs::read_to_string(format!("/proc/{}/status", listener.pid())).unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    assert_eq!(u64::from_str_radix(ignored, 16).unwrap() & 1, 1, "SIGHUP is not ignored");
    assert_eq!(listener.interrupt().status.code(), Some(0));
}

#[test]
fn guest_function_graph_is_drawn_as_a_tree() {
    require!(guest);
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let (before, file) = (machine_state(&tracefs), folder.path().join("trace.dat"));
    record("-p function_graph -l *_sys_getppid -l __task_pid_nr_ns -g *_sys_getppid -F", &file)
        .arg(caller())
        .exits(3);
    assert_eq!(machine_state(&tracefs), before);
    let tree = perfscope!("ftrace", "report", &file).success().stdout;
    for line in ["_sys_getppid() {\n", "|    __task_pid_nr_ns();\n", "|  }\n"] {
        assert_eq!(tree.matches(line).count(), 500, "{line} in {:.500}", tree);
    }
}
