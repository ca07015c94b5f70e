//! A notice keeps its code wherever the results go.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use perfscope_core::perf_data::Writer;
use perfscope_core::recording::Recording;
use perfscope_core::{Loss, Notice, Source};
use perfscope_testkit::{Run, files_in, json, perfscope, require, scratch};

#[test]
fn the_manual_lists_each_code_once_and_no_other() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut given = BTreeSet::new();
    let is_source = |file: &Path| file.iter().skip(crates.iter().count()).any(|part| part == "src");
    for file in files_in(&crates).iter().filter(|file| is_source(file)) {
        let text = String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned();
        for call in ["Notice::new(", "Notice::loss("] {
            let literals =
                text.split(call).skip(1).flat_map(|at| at.trim_start().strip_prefix('"'));
            given.extend(literals.map(|rest| rest.split('"').next().unwrap().to_owned()));
        }
    }
    let manual = fs::read_to_string(crates.join("../docs/notices.md")).unwrap();
    let rows = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let mut listed: Vec<_> = rows.collect();
    let unlisted: Vec<_> = given.iter().filter(|code| !listed.contains(&code.as_str())).collect();
    assert!(unlisted.is_empty(), "docs/notices.md lacks {unlisted:?}");
    listed.retain(|code| !given.remove(*code));
    assert!(listed.is_empty(), "docs/notices.md has {listed:?} twice, or nothing gives them");
}

/// Two events, a gap of seven, and one notice of each bearing.
fn record(path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let trace = "a-1 [000] 5.000001: tick: n=1\na-1 [000] 5.000002: tick: n=2\n";
    let mut source = Recording::from_bytes(trace.as_bytes(), "trace")?;
    let file = fs::File::create(path)?;
    let mut writer = Writer::builder().create(file, "planted", source.catalog())?;
    writer.notice(Notice::new("planted_remark", "a <remark>"))?;
    writer.notice(Notice::progress("planted_progress", "mere progress"))?;
    source.for_each(|event| writer.event(event).expect("room"))?;
    writer.lost(&Loss::new(5_000_002_000, 5_000_003_000, 0, 7))?;
    writer.finish(5_000_004_000)?;
    Ok(())
}

#[test]
fn json_and_csv_hold_each_notice_once_with_its_code_before_the_summary() {
    let folder = scratch();
    let path = folder.path().join("in.data");
    record(&path).unwrap();
    let top =
        |format: &str| perfscope!("top", "-e", "*:tick", "--input", &path, "--format", format);
    let output = top("json").success().says("mere progress");
    let lost = "lost 7 events (77.8%), which these results lack";
    assert_eq!(
        output.table("note"),
        [
            json!({"table": "note", "text": "when recorded: a <remark>", "code": "planted_remark"}),
            json!({"table": "note", "text": lost, "code": "events_lost"}),
        ]
    );
    assert_eq!(output.json().last().unwrap()["table"], "summary");
    let csv = top("csv").success().stdout;
    assert!(
        csv.contains("table,text,code\nnote,when recorded: a <remark>,planted_remark\n"),
        "{csv}"
    );
    assert_eq!(csv.matches("lost 7 events").count(), 1, "{csv}");
}

#[test]
fn the_exports_of_a_run_hold_its_notices() {
    require!(program("gzip"));
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    record(&at("in.data")).unwrap();
    let names = ["a.html", "a.pftrace", "a.json.gz", "a.parquet"];
    let run = perfscope!("trace", "-e", "*:tick", "--input", at("in.data"));
    names.iter().fold(run, |run, name| run.arg("--export").arg(at(name))).success();
    let read = |name: &str| String::from_utf8_lossy(&fs::read(at(name)).unwrap()).into_owned();
    let firefox = Run::new("gzip").arg("-dc").arg(at("a.json.gz")).success().stdout;
    let entries = &serde_json::from_str::<serde_json::Value>(&firefox).unwrap()["meta"]["extra"][0];
    assert_eq!(entries["entries"][0]["label"], "events_lost");
    assert_eq!(entries["entries"][1]["value"], "when recorded: a <remark>");
    for text in [read("a.html"), read("a.pftrace")] {
        assert!(text.contains("lost 7 events") && !text.contains("mere progress"));
    }
    assert!(read("a.html").contains("a &#60;remark&#62;"));
    assert!(read("a.note.parquet").contains("planted_remark"));
}
