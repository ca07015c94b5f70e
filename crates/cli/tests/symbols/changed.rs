//! A program without a build id is overwritten in place, which keeps its inode.

use std::fs;
use std::path::Path;

use perfscope_symbols::{Mapping, file_digest};
use perfscope_testkit::{Output, Run, TempDir, Workload, perfscope, require, scratch};

use crate::symbols::programs::{copy_to, live, name_at, nested_as, shell, start};

const SPINNER: &str = "#include <time.h>
__attribute__((noinline)) void HOT(void) {
    while (clock() < CLOCKS_PER_SEC / 20) for (volatile int i = 0; i < 100000; i++);
}
int main(void) { HOT(); }";
/// Each run has its own task name.
const BOTH_IN_TURN: &str = "./one; cp second app; ./two";

/// `app` is a copy of `first`, and `one` and `two` lead to it. The builds differ only in the name of a function.
fn two_builds() -> TempDir {
    let folder = scratch();
    for (file, function) in [("first", "-DHOT=in_1st"), ("second", "-DHOT=in_2nd")] {
        let build = Workload::c("spinner", SPINNER).flags(["-g0", "-Wl,--build-id=none", function]);
        copy_to(&build.build(), folder.path(), file);
    }
    shell(folder.path(), "cp first app; ln -s app one; ln -s app two");
    folder
}

fn ours(folder: &Path, words: &str) -> Run {
    perfscope!().words(words).current_dir(folder)
}

fn perf(folder: &Path, words: &str) -> Run {
    let record =
        Run::new("perf").words("record -q --no-bpf-event -e cpu-clock -o perf.data").words(words);
    record.env("HOME", folder).current_dir(folder)
}

fn report(folder: &Path, options: &str) -> Output {
    ours(folder, "report -i perf.data --format json --sort comm,symbol").words(options).success()
}

/// Each task that has samples in either build's function, with that function.
fn named(report: &Output) -> Vec<String> {
    let rows = report.table("function");
    let text = |row: &serde_json::Value| {
        Some(format!("{} {}", row["comm"].as_str()?, row["symbol"].as_str()?))
    };
    let mut named: Vec<_> =
        rows.iter().filter_map(text).filter(|row| row.contains(" in_")).collect();
    named.sort();
    named
}

#[test]
fn our_recording_knows_the_build_that_ran_wherever_it_is_now() {
    require!(perf_events(), program("cc"));
    let folder = two_builds();
    let folder = folder.path();
    ours(folder, "record -q -- ./one").success();
    shell(folder, "touch app");
    assert_eq!(named(&report(folder, "")), ["one in_1st"]);
    shell(folder, "cp second app; touch -r first app; touch perf.data");
    assert_eq!(named(&report(folder, "").says("app: it has changed since it ran")), [""; 0]);
    shell(folder, "mv first app");
    assert_eq!(named(&report(folder, "")), ["one in_1st"]);
}

#[test]
fn two_builds_in_one_run_are_kept_apart_live_and_recorded() {
    require!(perf_events(), program("cc"));
    let folder = two_builds();
    let profile = "profile -g --record perf.data --export live.folded -- sh -c";
    ours(folder.path(), profile).arg(BOTH_IN_TURN).success();
    let live = fs::read_to_string(folder.path().join("live.folded")).unwrap();
    let ran = |task: &str, function| {
        live.lines().any(|line| line.starts_with(task) && line.contains(function))
    };
    assert!(ran("one;", "") && !ran("one;", "in_2nd") && ran("two;", "in_2nd"), "{live}");
    assert_eq!(named(&report(folder.path(), "")), ["two in_2nd"]);
    shell(folder.path(), "cp first app");
    assert!(named(&report(folder.path(), "")).iter().all(|row| row == "one in_1st"));
}

#[test]
fn perfs_recording_is_dated_by_its_file() {
    require!(perf_events(), program("cc"), program("perf"));
    for replace in ["cp second app", "cp -p second app", "mv second app"] {
        let folder = two_builds();
        perf(folder.path(), "-- ./one").success();
        assert_eq!(named(&report(folder.path(), "")), ["one in_1st"]);
        shell(folder.path(), replace);
        assert_eq!(named(&report(folder.path(), "").says("--symfs /")), [""; 0], "{replace}");
        assert_eq!(named(&report(folder.path(), "--symfs /")), ["one in_2nd"]);
    }
    let folder = two_builds();
    perf(folder.path(), "-k mono -- sh -c").arg(BOTH_IN_TURN).success();
    shell(folder.path(), "touch perf.data");
    assert!(!named(&report(folder.path(), "")).contains(&"one in_2nd".into()));
}

#[test]
fn a_binary_whose_build_id_perf_left_out_may_be_linked_but_not_rewritten() {
    require!(perf_events(), program("cc"), program("perf"));
    let folder = two_builds();
    let build = Workload::c("spinner", SPINNER).flags(["-g0", "-Wl,--build-id", "-DHOT=in_1st"]);
    copy_to(&build.build(), folder.path(), "first");
    shell(folder.path(), "cp first app");
    perf(folder.path(), "-B -- ./one").success();
    shell(folder.path(), "ln app cached");
    assert_eq!(named(&report(folder.path(), "")), ["one in_1st"]);
    shell(folder.path(), "cp second app");
    assert_eq!(named(&report(folder.path(), "")), [""; 0]);
}

#[test]
fn a_held_file_may_be_renamed_or_deleted_but_not_changed_in_the_middle() {
    let build = |function| nested_as(function).flags(["-g0", "-Wl,--build-id=none"]).build();
    for (change, name) in [("mv app app.old", "outer"), ("rm app", "outer"), ("cp other app", "?")]
    {
        let folder = scratch();
        let app = copy_to(&build("outer"), folder.path(), "app");
        copy_to(&build("other"), folder.path(), "other");
        let (running, address) = start(Run::new(&app));
        let (mut symbolizer, pid) = (live(), running.pid());
        symbolizer.scan_process(pid).unwrap();
        drop(running);
        shell(folder.path(), change);
        assert_eq!(name_at(&mut symbolizer, pid, address), name, "{change}");
    }
}

#[test]
fn a_mapping_that_is_told_late_does_not_take_the_names_of_a_later_build() {
    const GONE: u32 = u32::MAX - 1;
    let folder = scratch();
    let app =
        copy_to(&nested_as("other").flag("-Wl,--build-id=none").build(), folder.path(), "app");
    let offset =
        crate::symbols::programs::open(&app).functions_named("other")[0].file_offset.unwrap();
    let inode = std::os::unix::fs::MetadataExt::ino(&app.metadata().unwrap());
    let mapping =
        Mapping::new(0, 1 << 20, 0, app.as_os_str().as_encoded_bytes()).inode(1, 1, inode);
    let mut symbolizer = live();
    symbolizer.map(GONE, &mapping.clone().before_unix_ns(1));
    symbolizer.map(GONE - 1, &mapping.clone().before_unix_ns(u64::MAX));
    symbolizer.map(GONE - 2, &mapping.digest(file_digest(&app).unwrap()).before_unix_ns(1));
    let names = [GONE, GONE - 1, GONE - 2].map(|pid| name_at(&mut symbolizer, pid, offset));
    assert_eq!(names, ["?", "other", "other"]);
}

#[test]
fn the_digest_that_recordings_store_stays_the_same() {
    let folder = scratch();
    let mut bytes = b"\x7fELF\x02\x01\x01".to_vec();
    bytes.resize(64, 0);
    fs::write(folder.path().join("bare"), bytes).unwrap();
    assert_eq!(file_digest(folder.path().join("bare")).unwrap(), 64 << 32 | 0xd73fbb07);
}
