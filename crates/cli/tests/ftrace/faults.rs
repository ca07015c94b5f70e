//! Kills, full disks, closed pipes and files that change.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use perfscope_testkit::{
    Run, Running, Signal, files_in, guest_kernel, perfscope, require, scratch, wait_until,
};
use perfscope_tracefs::recording::Reader;

use crate::ftrace::{ftrace, machine_state};

/// Linux 6.1 lends the top level for this, and 6.12 shares the list, the depth and the option.
#[test]
fn guest_shared_settings_of_a_killed_recorder_are_put_back_unless_taken_over() {
    require!(guest);
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let before = machine_state(&tracefs);
    let graph = |options| {
        let record = perfscope!("ftrace", "record", "-o", folder.path().join("trace.dat"));
        record.words("-p function_graph -l *_sys_getppid").words(options)
    };
    let read = |file| fs::read_to_string(tracefs.path().join(file)).unwrap();
    let start = |options| graph("-g *_sys_getppid --max-graph-depth 3").words(options).spawn();
    let kill = |recorder: Running| {
        recorder.signal(Signal::KILL);
        let output = recorder.wait();
        assert_eq!(output.status.code(), None, "{output}");
    };

    let recorder = start("-O funcgraph-proc");
    wait_until("the option is set", || {
        read("options/funcgraph-proc") == "1\n" || recorder.has_exited()
    });
    kill(recorder);
    tracefs.sweep_instances().unwrap();
    assert_eq!(
        (machine_state(&tracefs), &*read("options/funcgraph-proc")),
        (before.clone(), "0\n")
    );

    if guest_kernel().as_deref() == Some("6.1") {
        return;
    }
    let recorder = start("");
    recorder.wait_for_stderr("recording");
    kill(recorder);
    fs::write(tracefs.path().join("max_graph_depth"), "4").unwrap();
    graph("").exits(1).says("set_graph_function, which would limit this recording");
    assert_eq!(read("max_graph_depth"), "4\n");
    tracefs.top_instance().reset().unwrap();
    assert_eq!(machine_state(&tracefs), before);
    assert_eq!(fs::read_dir("/run/perfscope/ftrace").unwrap().count(), 0);
}

#[test]
fn guest_a_full_disk_fails_the_recording_and_keeps_the_earlier_one() {
    require!(kernel("6.12"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    let (before, file) = (machine_state(&tracefs), folder.path().join("trace.dat"));
    Run::new("mount").words("-t tmpfs -o size=96k none").arg(folder.path()).success();
    fs::write(&file, "earlier").unwrap();
    // An event takes 44 bytes. The first run fills the disk, and the second leaves no room for the file.
    for (writes, kept_as) in [(2500, file.clone()), (1200, file.with_extension("dat.old"))] {
        perfscope!("ftrace", "record", "-o", &file)
            .words("-e syscalls:sys_enter_write -F dd if=/dev/zero of=/dev/null bs=1 status=none")
            .arg(format!("count={writes}"))
            .exits(1)
            .says("No space left on device");
        assert_eq!(fs::read_to_string(kept_as).unwrap(), "earlier");
    }
    assert_eq!((machine_state(&tracefs), files_in(folder.path()).len()), (before, 2));
    let read = Reader::open(&file).and_then(|mut reader| {
        while reader.next_entry()?.is_some() {}
        Ok(())
    });
    assert!(read.unwrap_err().to_string().contains("cut short"));
    Run::new("umount").arg(folder.path()).success();
}

#[test]
fn guest_a_command_runs_on_when_its_recording_fails() {
    require!(kernel("6.12"));
    let ((_turn, tracefs), folder) = (ftrace(), scratch());
    Run::new("mount").words("-t tmpfs -o size=16k none").arg(folder.path()).success();
    let record = perfscope!("ftrace", "record", "-o", folder.path().join("trace.dat"));
    let script = "dd if=/dev/zero of=/dev/null bs=1 count=2500; read line; echo finished";
    let record = record.words("-e syscalls:sys_enter_write -F -c sh -c").arg(script);
    let mut running = record.pipe_stdin().spawn();
    running.wait_for_stderr("the command runs on");
    assert!(tracefs.instances().unwrap().is_empty());
    drop(running.take_stdin());
    assert_eq!(running.wait().exits(1).says("No space left").stdout, "finished\n");
    Run::new("umount").arg(folder.path()).success();
}

fn trace_text(events: usize) -> String {
    "a-1 [0] 1.0: my_event: x=1\n".repeat(events)
}

#[test]
fn a_report_ends_quietly_at_a_closed_pipe_and_loudly_at_a_full_disk() {
    for format in ["text", "json"] {
        let report = || perfscope!("ftrace", "report", "--format", format, "-");
        let mut running = report().stdin(trace_text(5000)).pipe_stdout().spawn();
        running.take_stdout().read_exact(&mut [0; 10]).unwrap();
        assert_eq!(running.wait().success().stderr, "");
        let full = File::create("/dev/full").unwrap();
        report()
            .stdin(trace_text(1))
            .with(|command| command.stdout(full))
            .exits(1)
            .says("No space left");
    }
}

#[test]
fn a_trace_dat_that_is_rewritten_under_an_analyzer_is_an_error() {
    let (package, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), scratch());
    let file = folder.path().join("trace.dat");
    let mut bytes = fs::read(package.join("tests/stored/0.1/trace-v6.dat")).unwrap();
    // Its last CPU with events gets 40 more pages, so that not all are read when it is opened.
    let table = bytes.windows(10).position(|word| word == b"flyrecord\0").unwrap() + 10;
    let size =
        [24, 8].map(|at| table + at).into_iter().find(|&at| bytes[at..at + 8] != [0; 8]).unwrap();
    let grown = u64::from_le_bytes(bytes[size..size + 8].try_into().unwrap()) + 40 * 4096;
    bytes[size..size + 8].copy_from_slice(&grown.to_le_bytes());
    let last_page = bytes[bytes.len() - 4096..].to_vec();
    bytes.extend(last_page.repeat(40));
    fs::write(&file, &bytes).unwrap();
    perfscope_core::recording::open(&file).unwrap().for_each(|_| {}).unwrap();

    let mut recording = perfscope_core::recording::open(&file).unwrap();
    let rewriter = File::options().write(true).open(&file).unwrap();
    rewriter.write_all_at(&[0; 4096], bytes.len() as u64 - 4096).unwrap();
    let error = recording.for_each(|_| {}).unwrap_err().to_string();
    assert!(error.contains("it changed while it was read"), "{error}");
}
