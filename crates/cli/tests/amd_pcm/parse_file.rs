//! `--parse-file`.

use std::fs;

use perfscope_testkit::{corpus, json, perfscope, scratch};

const REPORT: &str = "Sample interval (ms):,2000\nDF METRICS,,\nPackage-0,Package-1,\n\
    Total Mem Bw (GB/s),Total Mem Bw (GB/s),\n1.50,2.50,\n3.50,oops,\n5.50,n/a,\n";

#[test]
fn values_are_printed_and_bad_lines_named() {
    let run = |format| {
        perfscope!("amd-pcm", "--parse-file", "-", "--format", format).stdin(REPORT).success()
    };
    let output = run("json").says("line 6: \"oops\" is not a number");
    let expected = json!({"table": "metric", "sample": 0, "section": "DF METRICS", "scope": "package1",
        "name": "Total Mem Bw", "unit": "GB/s", "value": 2.5, "elapsed_ns": null});
    assert_eq!(
        (output.row_where("metric", "scope", "package1"), output.table("metric").len()),
        (expected, 3)
    );
    assert_eq!(
        output.row("summary"),
        json!({"table": "summary", "interval_ns": 2_000_000_000, "bad_lines": 1})
    );
    assert_eq!(run("csv").stdout.lines().count(), 4);
    assert!(
        run("text").stdout.lines().any(|line| line.contains("package1") && line.contains("2.5"))
    );
}

#[test]
fn a_real_report_is_drawn() {
    let (report, folder) = (corpus!("amd-pcm/v5.3-genoa-stream-memory-system.txt"), scratch());
    let picture = folder.path().join("bandwidth.svg");
    let output =
        perfscope!("amd-pcm", "--parse-file", report, "--format", "json", "--export", picture)
            .success();
    assert_eq!((output.table("metric").len(), &*output.stderr), (70, ""));
    assert_eq!(output.row("summary")["interval_ns"], 4_000_000_000u64);
    assert_eq!(fs::read_to_string(picture).unwrap().matches("<circle").count(), 30);
}

#[test]
fn what_cannot_be_done_is_said_and_the_report_is_kept() {
    let folder = scratch();
    fs::write(folder.path().join("report.csv"), "A (%),\n1,\n").unwrap();
    let run = |options| perfscope!("amd-pcm", "--parse-file").words(options).current_dir(&folder);
    run("-").stdin("name,age\n1,2\n").exits(1).says("no table");
    run("missing.csv").exits(1).says("cannot read missing.csv");
    run("report.csv --export x.html").exits(2).says(".svg only");
    run("report.csv -o report.csv").exits(2).says("being read");
    run("report.csv --export x.svg").exits(1).says("no total memory bandwidth");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
