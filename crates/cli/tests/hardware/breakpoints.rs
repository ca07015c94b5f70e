//! Breakpoints in a program whose accesses are known.

use std::path::PathBuf;

use perfscope_testkit::{Output, Run, Workload, perfscope, require, scratch};

use crate::hardware::{calls, json, number};

fn toucher() -> PathBuf {
    Workload::c("toucher", include_str!("toucher.c")).flags(["-fPIE", "-pie"]).build()
}

fn hits(output: &Output) -> Vec<u64> {
    output.table("breakpoint").iter().map(|row| number(row, "hits")).collect()
}

#[test]
fn five_hundred_writes_hit_five_hundred_times_with_their_values_and_stacks() {
    require!(root(), program("cc"));
    let folder = scratch();
    let run = |line: &str| json(line).current_dir(&folder);
    let points = "breakpoint counter/8 narrow/2:w summed/4 visit:x";
    let live = run(&format!("{points} -g --record hits.data")).arg("--").arg(toucher()).success();
    for output in [live, run(&format!("{points} -g --input hits.data")).success()] {
        assert_eq!(hits(&output), [500, 1, 1, 70], "{output}");
        let events = output.table("event");
        assert!(events[..500].iter().all(|hit| hit["symbol"] == "writer" && calls(hit, "writer")));
        if cfg!(target_arch = "x86_64") {
            assert!(events[..500].iter().zip(0..).all(|(hit, value)| hit["data"] == value));
            assert_eq!(
                [number(&events[500], "data"), number(&events[500], "data_bytes")],
                [0xfffe, 2]
            );
            assert!(events[501]["data"].is_null(), "an addition's result is not known");
        }
    }
}

#[test]
fn reads_are_told_from_writes() {
    require!(root(), program("cc"));
    let output = json("breakpoint counter/8:r counter/8:rw").arg("--").arg(toucher()).success();
    assert_eq!(hits(&output), [300, 800]);
    let reads = output.table("event").into_iter().filter(|hit| hit["event"] == "counter/8:r");
    assert_eq!(reads.filter(|hit| hit["symbol"] == "reader").count(), 300);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_filter_tests_the_value_and_owns_up_to_what_it_could_not_test() {
    require!(root(), program("cc"));
    let filtered = json("breakpoint counter summed --filter data%100==7");
    let output = filtered.arg("--").arg(toucher()).success();
    let values: Vec<_> = output.table("event").iter().map(|hit| number(hit, "data")).collect();
    assert_eq!(values, [7, 107, 207, 307, 407]);
    assert!(output.stdout.contains("1 more hits were left out"), "{output}");
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_write_more_than_a_mib_into_its_function_is_a_hit_without_a_value() {
    require!(root(), program("cc"));
    let source = r#"
        volatile long counter;
        int main(void) {
            counter = 1;
            __asm__ volatile("jmp 1f; .skip 1 << 20, 0x90; 1:" ::: "memory");
            counter = 2;
        }"#;
    let watch = json("breakpoint counter/8 --exclude-kernel").within(512, 120);
    let output = watch.arg("--").arg(Workload::c("long", source).build()).success();
    let values: Vec<_> = output.table("event").iter().map(|hit| hit["data"].as_u64()).collect();
    assert_eq!(values, [Some(1), None]);
}

#[test]
fn a_running_process_is_watched_by_symbol() {
    require!(root(), program("cc"));
    let folder = scratch();
    let program = Run::new(toucher()).arg("go").current_dir(&folder).spawn();
    program.wait_for_stderr("ready");
    let watching =
        json(&format!("breakpoint counter/8 pthread_create:x -i 20 -p {}", program.pid())).spawn();
    watching.wait_for_stdout("hits");
    std::fs::write(folder.path().join("go"), "").unwrap();
    program.wait().success();
    let hits = hits(&watching.wait().success());
    let total = |first: usize| hits.iter().skip(first).step_by(2).sum::<u64>();
    assert_eq!([total(0), total(1)], [500, 1]);
}

#[test]
fn a_breakpoint_that_cannot_be_set_is_refused_with_the_reason() {
    require!(root());
    for (line, status, says) in [
        ("0x1000/3", 2, "1, 2, 4 or 8"),
        ("0x1000:z", 2, "r, w, rw or x"),
        ("0x1001/8", 2, "multiple of the length"),
        ("0x1000:x --filter data", 2, "needs :w or :rw"),
        ("no_such_symbol -- true", 2, "attach with -p"),
        ("counter -- no-such-command", 127, "no-such-command"),
    ] {
        perfscope!("breakpoint").words(line).exits(status).says(says);
    }
    let many = (1..=17).map(|page| format!("{:#x}", page << 12));
    perfscope!("breakpoint").args(many).words("-- true").exits(1).says("breakpoints are in use");
}
