//! Files that other people's perf, trace-cmd and kernels wrote.

use std::path::Path;

use perfscope_core::recording;
use perfscope_testkit::{corpus, perfscope, require, scratch};

use crate::record::rig::{assert_same_text, ours, perf};

/// perf 6.1 cannot read these. Their samples were counted by walking the record headers, with the `zstd` program.
const NEWER: [(&str, u64); 8] = [
    ("mstange-fibo.compressed2.pipe.data", 547),
    ("mstange-sleep.compressed.data", 8),
    ("mstange-sleep.compressed.pipe.data", 8),
    ("mstange-sleep.compressed2.data", 7),
    ("mstange-sleep.compressed2.pipe.data", 7),
    ("mstange-sleep.data", 7),
    ("perfparser-probe-stream.data", 1),
    ("quipper-piped.intel_pt-4.14.data", 11),
];

/// The files of one folder that the corpus has a count for.
fn counted(corpus: &Path, folder: &str) -> Vec<(String, u64)> {
    let sources = std::fs::read_to_string(corpus.join("SOURCES.tsv")).unwrap();
    let rows = sources.lines().filter(|line| line.starts_with(folder)).map(|line| line.split('\t'));
    rows.filter_map(|mut row| Some((row.next()?.into(), row.next()?.parse().ok()?))).collect()
}

#[test]
fn every_file_gives_its_count_from_a_path_and_from_a_pipe() {
    let corpus = corpus!();
    let mut files = [counted(&corpus, "perf-data/"), counted(&corpus, "trace-dat/")].concat();
    files.extend(NEWER.map(|(name, count)| (format!("perf-data/{name}"), count)));
    assert!(files.len() >= 36);
    for (name, count) in files {
        let totals = recording::open(corpus.join(&name)).unwrap().for_each(|_| {}).unwrap();
        assert_eq!((totals.events, totals.late), (count, 0), "{name}");
        let bytes = std::fs::read(corpus.join(&name)).unwrap();
        let piped = perfscope!().words("script -i - -F event").stdin(bytes).success();
        assert_eq!(piped.stdout.lines().count() as u64, count, "{name}");
    }
}

#[test]
fn script_prints_what_perf_prints_and_so_does_a_copy_that_we_wrote() {
    let (corpus, folder) = (corpus!(), scratch());
    require!(program("perf"));
    for (name, _) in counted(&corpus, "perf-data/") {
        std::fs::write(folder.path().join("perf.data"), std::fs::read(corpus.join(&name)).unwrap())
            .unwrap();
        // The programs are not here, so there are no symbols and no stacks to unwind.
        let words = "script -G --ns -F comm,pid,tid,time,period,event,ip -i";
        let perfs = perf(folder.path(), words).args(["perf.data", "--no-itrace"]).success();
        assert_same_text(&ours(folder.path(), words).arg("perf.data").success(), &perfs);
        ours(folder.path(), "trace --input perf.data --record copy.data -o /dev/null").success();
        assert_same_text(&perf(folder.path(), words).arg("copy.data").success(), &perfs);
    }
}

#[test]
fn branches_are_printed_as_perf_prints_them() {
    let (file, folder) = (corpus!("perf-data/quipper-branch-4.14.data"), scratch());
    require!(program("perf"));
    let words = "script -f -F ip,brstack -i";
    let text = ours(folder.path(), words).arg(&file).success();
    assert_same_text(&text, &perf(folder.path(), words).arg(&file).success());
}

#[test]
fn ftrace_text_is_bound_by_system_and_name() {
    let file = corpus!("ftrace-text/tracecompass-trace-android-sched-irq-syscall.txt");
    let text = String::from_utf8_lossy(&std::fs::read(&file).unwrap()).into_owned();
    let rows = perfscope!("trace", "--input", file)
        .words("-e sched:sched_switch --format json")
        .success()
        .table("event");
    assert_eq!(rows.len(), text.matches(" sched_switch: ").count());
    assert!(!rows.is_empty() && rows.iter().all(|row| row["fields"]["next_pid"].is_number()));
}
