//! Whether the kernel takes our eBPF programs. Neither its version nor our capabilities can tell.

use super::check::{Finding, Lack};
use super::sampling::this_thread;
use crate::bpf::{Filter, Pairs, SampleTests, Summary};
use crate::{Error, ErrorKind, EventRequest, LiveSource};

fn lack(error: Error) -> Lack {
    match error.kind() {
        ErrorKind::Permission => Lack::unless_root(error.to_string()),
        _ => Lack(error.to_string(), None),
    }
}

/// The programs are attached as for a run on this thread, which never starts.
pub(super) fn summaries() -> Finding {
    for pairs in [Pairs::Syscalls { unusual: Vec::new() }, Pairs::RunDelays] {
        // The threads that this one has started are not followed, so a small table will do.
        let summary = Summary { entries: Some(64), ..Summary::new(pairs) };
        summary.open(this_thread()).map_err(lack)?;
    }
    Ok("the programs for system calls and for the scheduler were loaded and attached".into())
}

/// The verifier skips a test that is not asked for, so all are.
pub(super) fn filters() -> Finding {
    let tests = SampleTests {
        irqs_disabled: Some(false),
        need_resched: Some(false),
        excluded_pid: Some(0),
        least_running: Some(1),
        most_running: Some(1),
        policy: Some(0),
        priorities: Some(vec![120]),
    };
    let mut requests = [EventRequest::cpu_time(99)];
    Filter::from_tests(&tests).map_err(lack)?.apply(&mut requests);
    LiveSource::builder(this_thread()).ring_pages(Some(1)).open(&requests).map_err(lack)?;
    Ok("a program with every test was loaded and attached".into())
}
