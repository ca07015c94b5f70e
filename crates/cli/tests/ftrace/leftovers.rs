//! What a failed `extract` keeps, and what the next command does about a killed run.

use std::fs;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use perfscope_core::forward::{Inbox, LinkOptions, Transfer};
use perfscope_testkit::{Run, Running, Signal, perfscope, require, scratch, wait_until};
use perfscope_tracefs::ftrace::{Destination, EventChoice, Instance, Settings, extract};
use perfscope_tracefs::{Leftovers, TraceFs};

use crate::ftrace::listen::listen;
use crate::ftrace::{events, ftrace, machine_state};

const CALLS: usize = 3000;

fn call(times: usize) {
    (0..times).for_each(|_| _ = std::hint::black_box(std::os::unix::process::parent_id()));
}

/// An instance that goes on tracing this thread's calls.
fn filled(tracefs: &TraceFs) -> Instance {
    let instance = tracefs.create_instance("filled").expect("an instance");
    let filter = format!("common_pid == {}", rustix::thread::gettid().as_raw_nonzero());
    let event = EventChoice::new("syscalls:sys_enter_getppid").filter(filter);
    instance.apply(&Settings::new().buffer_kb(256).event(event)).expect("the settings");
    call(CALLS);
    instance
}

fn entries(instance: &Instance) -> usize {
    let stats = fs::read_dir(instance.path().join("per_cpu")).expect("the CPUs").flatten();
    let stats = stats.map(|cpu| fs::read_to_string(cpu.path().join("stats")).expect("the counts"));
    stats
        .map(|text| {
            text.split_whitespace().nth(1).expect("a count").parse::<usize>().expect("a count")
        })
        .sum()
}

fn is_tracing(instance: &Instance) -> bool {
    fs::read_to_string(instance.path().join("tracing_on")).expect("the switch") == "1\n"
}

fn extract_to(file: &Path) -> Run {
    perfscope!("ftrace", "extract", "-B", "filled", "-o", file)
}

fn kill(running: Running) {
    running.signal(Signal::KILL);
    assert_eq!(running.wait().status.code(), None);
}

#[test]
fn guest_extract_takes_nothing_that_has_no_room_and_keeps_what_it_could_not_save() {
    require!(kernel("6.12"));
    let ((_turn, tracefs), small, folder) = (ftrace(), scratch(), scratch());
    let (instance, file) = (filled(&tracefs), folder.path().join("trace.dat"));
    Run::new("mount").words("-t tmpfs -o size=48k none").arg(small.path()).success();
    fs::write(small.path().join("trace.dat"), "earlier").unwrap();
    extract_to(&small.path().join("trace.dat"))
        .exits(1)
        .says("No space left")
        .says("no event was taken");
    assert_eq!(fs::read_to_string(small.path().join("trace.dat")).unwrap(), "earlier");
    Run::new("busybox").words("ip link set lo up").success();
    let (listener, address) = listen(small.path(), "");
    perfscope!("ftrace", "extract", "-B", "filled", "-N", &address).exits(1).says("No space left");
    listener.interrupt().success();
    Run::new("umount").arg(small.path()).success();
    assert_eq!((entries(&instance), is_tracing(&instance)), (CALLS, true));

    // A listener that agrees twice to make room, and never says that it has saved.
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&[0; 2]).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    std::thread::spawn(move || io::copy(&mut theirs, &mut io::sink()));
    let failure =
        extract(std::slice::from_ref(&instance), Destination::listener(ours)).unwrap_err();
    assert!(failure.to_string().contains("kept for the next"), "{failure}");
    assert!(entries(&instance) == 0 && tracefs.leftovers().unwrap().unsaved_bytes > 0);

    call(7);
    extract_to(&file).success();
    assert_eq!(events(&file).len(), CALLS + 7);
    assert_eq!(tracefs.leftovers().unwrap(), Leftovers::default());
    instance.remove().unwrap();
}

#[test]
fn guest_a_killed_extract_loses_no_event_and_tracing_resumes() {
    require!(kernel("6.12"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let (instance, file) = (filled(&tracefs), folder.path().join("trace.dat"));
    // A listener that makes room and then hangs.
    let stop = Arc::<AtomicBool>::default();
    Run::new("busybox").words("ip link set lo up").success();
    let address = "127.0.0.1:0".parse().unwrap();
    let inbox = Inbox::open(address, &LinkOptions::default().stop_flag(stop.clone())).unwrap();
    let (address, (arrived, has_arrived)) = (inbox.address(), mpsc::channel());
    let hang = move |transfer: &mut Transfer, _| {
        transfer.write_all(&[0; 2]).and_then(|()| transfer.flush())?;
        transfer.read_exact(&mut [0; 4096])?;
        arrived.send(()).unwrap();
        io::copy(transfer, &mut io::sink()).map(drop)
    };
    std::thread::spawn(move || inbox.serve(hang, |_| {}));
    let running = perfscope!("ftrace", "extract", "-B", "filled", "-N", &address).spawn();
    has_arrived.recv_timeout(perfscope_testkit::patience()).unwrap();
    kill(running);
    stop.store(true, Ordering::Relaxed);
    assert_eq!((entries(&instance), is_tracing(&instance)), (0, false));

    let row =
        perfscope!("doctor", "--format", "json").success().row_where("check", "check", "leftovers");
    assert!(row["detail"].as_str().unwrap().contains("unfinished extract"), "{row}");
    assert!(is_tracing(&instance));
    extract_to(&file).success();
    assert_eq!(events(&file).len(), CALLS);
    instance.remove().unwrap();
}

#[test]
fn guest_any_command_sweeps_after_a_killed_run_and_spares_a_living_one() {
    require!(kernel("6.12"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let before = machine_state(&tracefs);
    let hooked = || fs::read_to_string(tracefs.path().join("enabled_functions")).unwrap();
    let recorder = perfscope!("ftrace", "record", "-o", folder.path().join("trace.dat"));
    let recorder = recorder.words("-p function_graph -l *_sys_getppid -g *_sys_getppid").spawn();
    recorder.wait_for_stderr("recording");
    let during = machine_state(&tracefs);
    perfscope!("completions", "bash").success();
    assert!(machine_state(&tracefs) == during && hooked().contains("sys_getppid"));
    kill(recorder);
    assert!(tracefs.leftovers().unwrap().settings > 0);
    perfscope!("completions", "bash").success();
    assert_eq!((machine_state(&tracefs), &*hooked()), (before, ""));
    assert_eq!(tracefs.leftovers().unwrap(), Leftovers::default());
}

#[test]
fn guest_what_a_dead_container_left_is_shown_by_doctor_and_removed() {
    require!(kernel("6.12"), program("unshare"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let contained = |line: &str| {
        let run =
            Run::new("unshare").words("--pid --mount-proc --time --boottime 1000 --kill-child");
        run.arg(env!("CARGO_BIN_EXE_perfscope")).words(line).current_dir(&folder).spawn()
    };
    let runs = [
        contained("ftrace record -e sched_process_exec"),
        contained("trace -m 1 -e kprobe:si_meminfo"),
    ];
    runs[0].wait_for_stderr("recording");
    wait_until("the probe is there", || !tracefs.probes().unwrap().is_empty());
    assert_eq!(tracefs.leftovers().unwrap(), Leftovers::default());
    runs.into_iter().for_each(kill);
    wait_until("both have gone", || {
        tracefs.leftovers().is_ok_and(|it| it.instances + it.probes == 2)
    });
    let row =
        perfscope!("doctor", "--format", "json").success().row_where("check", "check", "leftovers");
    assert_eq!(
        row["detail"],
        "left behind by a killed run: 1 ftrace instance, 1 probe; now removed"
    );
    assert!(tracefs.instances().unwrap().is_empty() && tracefs.probes().unwrap().is_empty());
}
