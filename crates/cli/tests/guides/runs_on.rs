//! A launched command outlives any failure of ours, and is still ended when the user has asked for that.

use std::fs::{self, File};
use std::io::Write;

use perfscope_testkit::{Run, Signal, Workload, perfscope, require, scratch};

/// Works until its standard input has a byte, and then writes the file `finished`.
const WORKER: &str = r#"
    #include <fcntl.h>
    #include <poll.h>
    #include <unistd.h>
    int main(void) {
        for (struct pollfd input = {0, POLLIN}; !poll(&input, 1, 1); getppid())
            for (volatile int i = 0; i < 100000; i++) {}
        return creat("finished", 0600) < 0;
    }"#;
const CALLS: &str = "-e syscalls:sys_enter_getppid";

#[test]
fn host_a_command_runs_on_when_any_output_fails() {
    require!(tracepoints(), program("cc"), program("python3"), program("prlimit"));
    let worker = Workload::c("worker", WORKER).build();
    for line in [
        "trace CALLS -o /dev/full",
        "trace CALLS -o /dev/null --record run.data",
        "trace CALLS -o /dev/null --export run.pftrace",
        "syscalls -o /dev/null --heatmap run",
        "syscalls --engine bpf -i 10 -o /dev/full",
        "stat -I 10 -o /dev/full",
        "record --call-graph dwarf -o run.data",
        "python CALLS failing.py",
    ] {
        let folder = scratch();
        fs::write(folder.path().join("failing.py"), "def __sample__(event): raise SystemExit(3)")
            .unwrap();
        // A limit on the size of files stands in for a full disk.
        let run = Run::new("env").words("--ignore-signal=XFSZ prlimit --fsize=20000");
        let run = run.arg(env!("CARGO_BIN_EXE_perfscope")).words(&line.replace("CALLS", CALLS));
        let mut running = run.arg("--").arg(&worker).current_dir(&folder).pipe_stdin().spawn();
        running.wait_for_stderr("the command runs on");
        running.take_stdin().write_all(b"\n").unwrap();
        let output = running.wait().exits(1);
        assert!(folder.path().join("finished").exists(), "{output}");
    }
}

#[test]
fn host_a_closed_pipe_spares_the_command_in_silence() {
    require!(tracepoints(), program("cc"));
    let (folder, (_, closed)) = (scratch(), std::io::pipe().unwrap());
    let run = perfscope!("trace").words(CALLS).words("--record run.data --");
    let run = run.arg(Workload::c("worker", WORKER).build()).current_dir(&folder);
    let mut running = run.with(|command| command.stdout(closed)).pipe_stdin().spawn();
    // The recording is completed once the run has ended.
    running.wait_for_stderr("wrote");
    running.take_stdin().write_all(b"\n").unwrap();
    assert_eq!(running.wait().success().stderr.lines().count(), 1);
    assert!(folder.path().join("finished").exists());
}

#[test]
fn host_a_spared_command_still_ends_at_the_duration_or_on_a_signal() {
    require!(tracepoints(), program("cc"));
    let folder = scratch();
    let start = |options| {
        let run = perfscope!("trace").words(CALLS).words(options).current_dir(&folder).pipe_stdin();
        let run = run.with(|command| command.stdout(File::create("/dev/full").unwrap()));
        run.arg(Workload::c("worker", WORKER).build()).spawn()
    };
    for (options, signal) in [("--duration 500ms --", None), ("--", Some(Signal::TERM))] {
        let mut running = start(options);
        let _open = running.take_stdin();
        running.wait_for_stderr("No space left");
        signal.into_iter().for_each(|signal| running.signal(signal));
        running.wait().exits(1);
        assert!(!folder.path().join("finished").exists());
    }
}
