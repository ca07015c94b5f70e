//! A recording outlives its writer.

use perfscope_core::recording;
use perfscope_testkit::{Run, Signal, require, scratch, wait_until};

use crate::record::rig::{CALLS, ours, worker};

#[test]
fn host_a_killed_recording_keeps_its_events_formats_and_names() {
    require!(tracepoint(CALLS));
    for options in ["", "-z"] {
        let folder = scratch();
        let record = ours(folder.path(), "record -g -e syscalls:sys_enter_getppid/common_pid>0/")
            .words(options);
        let running =
            record.args(["--", "sh", "-c", "$0 10; exec sleep 600"]).arg(worker()).spawn();
        wait_until("the events to be written", || {
            let mut events = 0;
            let _ = recording::open(folder.path().join("perf.data"))
                .map(|mut file| file.for_each(|_| events += 1));
            events >= 20
        });
        running.signal_group(Signal::KILL);
        running.wait();
        let script = ours(folder.path(), "script -i perf.data --comms worker --format json");
        let rows = script.exits(1).says("was cut at offset").table("event");
        assert_eq!(rows.len(), 20);
        assert!(rows.iter().all(|row| row["fields"]["__syscall_nr"].is_number()));
        assert!(rows.iter().all(|row| row["stack"].as_array().unwrap().contains(&"main".into())));
    }
}

#[test]
fn a_full_disk_ends_the_recording_and_leaves_what_fitted() {
    require!(tracepoint(CALLS));
    let folder = scratch();
    // A limit on the size of files fails a write part-way, as a full disk does.
    let limited = Run::new("sh").args(["-c", "trap '' XFSZ; ulimit -f 32; exec \"$@\"", "sh"]);
    let record = limited.arg(env!("CARGO_BIN_EXE_perfscope")).words("record -e").arg(CALLS);
    record
        .arg(worker())
        .arg("1000")
        .current_dir(folder.path())
        .exits(1)
        .says("cannot write perf.data");
    let script = ours(folder.path(), "script -i perf.data").exits(1).says("cut at offset 16384");
    assert!(script.stdout.matches(CALLS).count() > 50);
}

#[test]
fn an_interrupted_recording_is_whole_and_the_earlier_one_is_kept() {
    require!(perf_events());
    let folder = scratch();
    std::fs::write(folder.path().join("perf.data"), "earlier").unwrap();
    let running =
        ours(folder.path(), "record -- sh -c").arg("echo started; exec sleep 600").spawn();
    running.wait_for_stdout("started");
    running.interrupt().success().says("to perf.data");
    ours(folder.path(), "script -i perf.data --header").success();
    assert_eq!(std::fs::read(folder.path().join("perf.data.old")).unwrap(), b"earlier");
}
