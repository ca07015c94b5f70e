//! Kills, readers that leave and CPUs that come and go leave nothing behind, and are told.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use perfscope_testkit::{Run, Running, Signal, perfscope, require, scratch, wait_until};
use rustix::process::{Pid, kill_process};

use crate::basic::workload::{GETPPID, program};

/// A process's state and parent.
fn state_and_parent(pid: &str) -> Option<(String, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

fn has_ended(pid: &str) -> bool {
    state_and_parent(pid).is_none_or(|(state, _)| state == "Z")
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

fn make_pipe(folder: &Path) {
    Run::new("mkfifo").arg("pipe").current_dir(folder).success();
}

/// A run that has forked its command and not yet let it go, as it waits for a reader of `pipe`.
fn between_fork_and_exec(folder: &Path) -> (Running, String) {
    make_pipe(folder);
    let running = perfscope!().words("record -o pipe -- touch ran").current_dir(folder).spawn();
    let descriptors = Path::new("/proc").join(running.pid().to_string()).join("fd");
    wait_until("the events to be open", || {
        let mut opened = names_in(&descriptors).into_iter();
        opened.any(|fd| {
            fs::read_link(descriptors.join(fd))
                .is_ok_and(|to| to.ends_with("anon_inode:[eventpoll]"))
        })
    });
    let is_child = |pid: &String| state_and_parent(pid).is_some_and(|it| it.1 == running.pid());
    let child = names_in("/proc").into_iter().find(is_child).unwrap();
    (running, child)
}

#[test]
fn a_kill_between_fork_and_exec_takes_the_command_along() {
    require!(perf_events());
    let folder = scratch();
    let (running, child) = between_fork_and_exec(folder.path());
    assert!(!has_ended(&child));
    running.signal(Signal::KILL);
    wait_until("the command to end", || has_ended(&child));
    assert_eq!(names_in(&folder), ["pipe"]);
}

#[test]
fn a_command_that_is_killed_before_its_exec_is_a_failure() {
    require!(perf_events());
    let folder = scratch();
    let (running, child) = between_fork_and_exec(folder.path());
    kill_process(Pid::from_raw(child.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    wait_until("the command to end", || has_ended(&child));
    fs::read(folder.path().join("pipe")).unwrap();
    running.wait().exits(1).says("touch was killed before it could start");
}

#[test]
fn a_kill_at_any_moment_leaves_only_what_was_asked_for_and_no_file_that_passes_for_whole() {
    require!(tracepoints(), program("cc"));
    // `None` is once all events are printed, and so exported.
    for moment_ms in [Some(0), Some(15), Some(40), Some(100), None] {
        let folder = scratch();
        let files = "-o out --record run.data --export run.pftrace --export run.parquet --";
        let run = perfscope!("trace", "-e", GETPPID).words(files).arg(program());
        let running = run.words("calls 3000 await 0").current_dir(&folder).pipe_stdin().spawn();
        match moment_ms {
            Some(ms) => std::thread::sleep(Duration::from_millis(ms)),
            None => wait_until("the events to be printed", || {
                let text = fs::read_to_string(folder.path().join("out")).unwrap_or_default();
                text.lines().count() == 3000
            }),
        }
        running.signal(Signal::KILL);
        wait_until("the kill", || running.has_exited());
        let left = names_in(&folder);
        assert!(left.iter().all(|name| name == "out" || name == "run.data"), "{left:?}");
        perfscope!().words("script -F tid -i run.data").current_dir(&folder).exits(1);
    }
}

#[test]
fn a_run_that_loses_the_reader_of_its_recording_fails() {
    require!(tracepoints(), program("cc"));
    let folder = scratch();
    make_pipe(folder.path());
    let run = perfscope!("trace", "-e", GETPPID, "--record", "pipe", "--", program());
    let running = run.words("calls 5000").current_dir(&folder).spawn();
    drop(File::open(folder.path().join("pipe")).unwrap());
    running.wait().exits(1).says("cannot write pipe");
}
