//! Samples seen plus samples lost is what the kernel produced.

use std::io::Read;

use perfscope_testkit::{Run, perfscope, require};

use crate::basic::workload::{GETPPID, program, summary};

pub(crate) fn check_overrun(perfscope: impl Fn() -> Run) {
    // In the first, no record follows the loss; in the second, loss and reading alternate.
    for (steps, produced) in [("stall 5000", 5000), ("stall 3000 calls 3000 thread 3000", 9000)] {
        let output = perfscope()
            .words("trace -m 1 --format json -e")
            .arg(GETPPID)
            .arg("--")
            .arg(program())
            .words(steps)
            .success();
        let (seen, lost) = (summary(&output, "events"), summary(&output, "lost"));
        assert_eq!((seen + lost, output.table("event").len() as u64), (produced, seen));
        assert!(lost > 2000, "{lost} lost");
        output.says(&format!("lost {lost} events"));
    }
}

#[test]
fn live_an_overrun_is_reported_exactly() {
    require!(tracepoints(), program("cc"));
    check_overrun(|| perfscope!());
}

#[test]
fn live_no_pair_spans_a_gap() {
    require!(tracepoints(), program("cc"));
    // Were an entry from before the gap paired with an exit from after it, the pair would take 100 ms.
    let output = perfscope!("multi-trace", "-e", GETPPID, "-e", "syscalls:sys_exit_getppid")
        .words("-m 1 --than 0 --format json --")
        .arg(program())
        .words("stall 2000 sleeps 5 calls 5")
        .success();
    let pairs = output.row("latency")["count"].as_u64().unwrap();
    assert_eq!(summary(&output, "events") + summary(&output, "lost"), 2 * 2005);
    assert!((5..=summary(&output, "events") / 2).contains(&pairs));
    assert!(output.row("latency")["max_ns"].as_u64().unwrap() < 100_000_000);
    assert!(
        output
            .table("note")
            .iter()
            .any(|note| note["text"].as_str().unwrap().contains("this table covers"))
    );
}

#[test]
fn a_reader_that_does_not_read_loses_nothing() {
    require!(tracepoints(), program("cc"));
    let run = perfscope!("trace", "-e", GETPPID, "--format", "csv", "--", program())
        .words("calls 30000 await 0");
    let mut running = run.pipe_stdout().pipe_stdin().spawn();
    running.wait_for_stderr("ready");
    drop(running.take_stdin());
    let mut text = String::new();
    running.take_stdout().read_to_string(&mut text).unwrap();
    assert!(text.lines().last().unwrap().starts_with("summary,30000,0,"));
    running.wait().success();
}

#[test]
fn a_closed_pipe_is_a_quiet_end() {
    require!(tracepoints(), program("cc"));
    let mut running =
        perfscope!("trace", "-e", GETPPID, "--", program(), "calls", "20000").pipe_stdout().spawn();
    drop(running.take_stdout());
    assert_eq!(running.wait().success().stderr, "");
}
