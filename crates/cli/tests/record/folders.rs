//! The folders that `perf record --threads` writes.

use std::fs;

use perfscope_core::recording;
use perfscope_testkit::{require, scratch};

use crate::record::rig::{CALLS, Log, assert_same_text, ours, perf, worker};

#[test]
fn a_folder_gives_every_ring_s_events_in_order_and_names_a_damaged_file() {
    require!(program("perf"), program("taskset"), tracepoint(CALLS), cpus(2));
    let (folder, worker) = (scratch(), worker());
    let folder = folder.path();
    let on_both = format!("taskset -c 0 {0} 25 & taskset -c 1 {0} 25; wait", worker.display());
    for (name, options) in [("packed", "-z"), ("plain", "")] {
        let record = format!("record --threads -N {options} -o {name} -e {CALLS}");
        perf(folder, &record).words("taskset -c 0 sh -c").arg(&on_both).success();
        let log = Log::of(&mut recording::open(folder.join(name)).unwrap());
        assert!(log.times.is_sorted() && log.error.is_none() && log.notices.is_empty(), "{log:?}");
        let calls = ours(folder, &format!("script -i {name} -c worker")).success().stdout;
        assert_eq!(calls.matches(CALLS).count(), 100);
        let script = format!("script -i {name}");
        assert_same_text(&ours(folder, &script).success(), &perf(folder, &script).success());
    }
    ours(folder, "script -i plain/data").success().says("name the folder");

    let first = folder.join("plain/data.0");
    fs::write(&first, &fs::read(&first).unwrap()[..12]).unwrap();
    let output = ours(folder, "script -i plain").exits(1).says("data.0: the recording was cut");
    assert_eq!(output.stdout.matches(CALLS).count(), 50, "the other files are read");
    fs::remove_file(first).unwrap();
    ours(folder, "script -i plain").exits(1).says("lacks data.0");
}
