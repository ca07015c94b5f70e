//! The same questions, asked of a recording.

use std::fs;
use std::path::Path;

use perfscope_testkit::{Run, perfscope, require, scratch};

use crate::query::planted::{SEEK, calls, seeker};

/// Slower than the reader, which has to wait for it.
const SCRIPT: &str = r#"
import time
count = 0
def __sample__(event):
    global count
    count += 1
    if count == 1: time.sleep(0.3)
def __exit__(): print('{"table":"script","n":%d}' % count)
"#;

fn assert_each_counts_every_call(file: &Path) {
    let ask =
        |analyzer: &str| perfscope!(analyzer, "--input", file, "--format", "json", "-e", SEEK);
    assert_eq!(ask("top").success().row("top")["sys_enter_lseek"], calls());
    let query = "SELECT count(*) AS n FROM sys_enter_lseek WHERE fd >= 700";
    assert_eq!(ask("sql").args(["--query", query]).success().row("query")["n"], calls());
    let script = file.with_file_name("count.py");
    fs::write(&script, SCRIPT).unwrap();
    assert_eq!(ask("python").arg(script).success().row("script")["n"], calls());
}

#[test]
fn our_recording_holds_every_call_whatever_the_query_was() {
    require!(tracepoint(SEEK), program("cc"), program("python3"));
    let folder = scratch();
    let file = folder.path().join("seeks.data");
    let query = "SELECT count(*) AS n FROM sys_enter_lseek WHERE fd = 700";
    let run = perfscope!("sql", "-e", SEEK, "--query", query, "--format", "json", "--record", file);
    let output = run.arg("--").arg(seeker()).arg(calls().to_string()).success();
    assert_eq!(output.row("query")["n"], calls() / 4);
    assert_each_counts_every_call(&file);
}

#[test]
fn a_recording_by_perf_counts_the_same() {
    require!(tracepoint(SEEK), program("cc"), program("python3"), program("perf"));
    let folder = scratch();
    let file = folder.path().join("perf.data");
    let perf = Run::new("perf")
        .words("record -B -N --no-bpf-event -m 16M -e")
        .args([SEEK, "-o"])
        .arg(&file);
    perf.arg("--").arg(seeker()).arg(calls().to_string()).success();
    assert_each_counts_every_call(&file);
}
