//! `script --reltime`, `--show-*-events` and `record -s`, against perf.

use std::fs;

use perfscope_testkit::{Workload, require, scratch};

use crate::record::rig::{CALLS, assert_same_text, ours, perf, worker};
use crate::record::synthetic::Synthetic;

#[test]
fn the_records_of_a_real_run_are_printed_as_perf_does() {
    require!(program("perf"), tracepoint(CALLS));
    let folder = scratch();
    let folder = folder.path();
    let record = format!("record -o perf.data -e {CALLS} --switch-events --namespaces");
    perf(folder, &record).arg(worker()).arg("3").success();
    for (option, line) in [
        ("--show-task-events", "PERF_RECORD_FORK"),
        ("--show-mmap-events --ns", "PERF_RECORD_MMAP2"),
        ("--show-switch-events", "PERF_RECORD_SWITCH OUT"),
        ("--show-namespace-events", "PERF_RECORD_NAMESPACES"),
        ("--show-round-events", "PERF_RECORD_FINISHED_ROUND"),
        ("--reltime", " 0.000000: "),
    ] {
        let words = format!("script -i perf.data {option}");
        let text = ours(folder, &words).success();
        assert_same_text(&text, &perf(folder, &words).success());
        assert!(text.stdout.contains(line), "{text}");
    }
}

#[test]
fn the_records_that_only_a_whole_machine_gives_are_printed_as_perf_does() {
    require!(program("perf"));
    let mut file = Synthetic::new(false);
    file.side_band(1000).lost(3000, 0, 7);
    let name = u64::from_le_bytes(*b"/group\0\0");
    let records: [(u64, u64, &[u64]); 6] = [
        (15, 0x6000, &[51 << 32 | 50]),
        (15, 0, &[0]),
        (17, 0, &[0xffff_ffff_c000_1000, 1 << 32 | 64, name]),
        (18, 0, &[9 << 32 | 1, 0]),
        (19, 0, &[5, name]),
        (20, 0, &[0x1234, 0x90cc_01eb_0002_0002]),
    ];
    for (time_ns, (kind, misc, words)) in (4000..).step_by(1000).zip(records) {
        let words = words.iter().copied().chain([41 << 32 | 40, time_ns, 0]);
        file.record(kind, misc, &[&Vec::from_iter(words.flat_map(u64::to_le_bytes))]);
    }
    let folder = scratch();
    fs::write(folder.path().join("perf.data"), file.file(8)).unwrap();
    for (kind, line) in [
        ("lost", "LOST lost 7"),
        ("switch", "CPU_WIDE OUT preempt"),
        ("bpf", "BPF_EVENT type 1"),
        ("cgroup", "CGROUP cgroup: 5 /group"),
        ("text-poke", "New bytes: cc 90"),
    ] {
        let words = format!("script -i perf.data -F comm,tid,cpu,time --show-{kind}-events");
        let text = ours(folder.path(), &words).success();
        assert_same_text(&text, &perf(folder.path(), &words).success());
        assert!(text.stdout.contains(line), "{text}");
    }
}

#[test]
fn each_threads_count_is_kept_for_us_and_for_perf() {
    require!(program("perf"), tracepoint(CALLS));
    let source = "#include <pthread.h>
        #include <unistd.h>
        static void *call(void *count) { for (long left = (long)count; left; left--) getppid(); return 0; }
        int main(void) {
            pthread_t thread;
            for (long count = 111; count < 333; count += 111) pthread_create(&thread, 0, call, (void *)count), pthread_join(thread, 0);
        }";
    let folder = scratch();
    let folder = folder.path();
    ours(folder, &format!("record -s -e {CALLS} --"))
        .arg(Workload::c("threads", source).build())
        .success();
    let rows = ours(folder, "report -i perf.data -T --format json").success().table("thread_count");
    let theirs = perf(folder, "report -i perf.data -T --stdio").success().stdout;
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row["count"].clone())), [111, 222]);
    for row in rows {
        let words = ["pid", "tid", "count"].map(|column| row[column].to_string());
        assert!(theirs.lines().any(|line| line.split_whitespace().eq(&words)), "{row} in {theirs}");
    }
}
