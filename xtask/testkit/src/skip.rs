//! Skips and retries that are seen: the test harness has no such outcomes, so they go to a log that xtask reads.

use std::fs::OpenOptions;
use std::io::Write;

/// Whether a full run tolerates a skip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SkipKind {
    /// Something that a full run provides is missing.
    Missing,
    /// The corpus is absent.
    Optional,
    /// The test belongs to another guest. That is no skip, as long as some guest runs it.
    Elsewhere,
}

/// Logs the running test as skipped, or fails it in a full run.
#[track_caller]
pub fn record_skip(kind: SkipKind, reason: &str) {
    let is_full = std::env::var_os("PERFSCOPE_FULL").is_some_and(|value| value == "1");
    assert!(!(is_full && kind == SkipKind::Missing), "a skip is a failure in a full run: {reason}");
    log(if kind == SkipKind::Elsewhere { "elsewhere" } else { "skipped" }, reason);
}

/// Adds a line of three columns to the log: what happened, to which test, and why.
#[track_caller]
pub(crate) fn log(what: &str, reason: &str) {
    let thread = std::thread::current();
    let test = match thread.name() {
        Some(name) if name != "main" => name.to_owned(),
        _ => std::panic::Location::caller().to_string(),
    };
    let line = format!("{what}\t{test}\t{}\n", reason.replace('\n', " "));
    // Not `eprintln!`, which the harness hides when a test passes.
    let written = match std::env::var_os("PERFSCOPE_TEST_LOG") {
        Some(log) => OpenOptions::new()
            .create(true)
            .append(true)
            .open(log)
            .and_then(|mut log| log.write_all(line.as_bytes())),
        None => std::io::stderr().write_all(line.as_bytes()),
    };
    written.expect("write the test log");
}

/// Returns from the test, with a recorded skip, unless every need is met. The needs are in [`need`](crate::need).
///
/// ```
/// fn live_wakeups_are_traced() {
///     perfscope_testkit::require!(root, cpus(2), program("perf"), tracepoint("sched:sched_wakeup"));
/// }
/// ```
#[macro_export]
macro_rules! require {
    ($($need:ident $(($($argument:expr),* $(,)?))?),+ $(,)?) => {{
        $(if let Err(unmet) = $crate::need::$need($($($argument),*)?) {
            return $crate::record_skip(unmet.kind, &unmet.reason);
        })+
    }};
}

/// Returns from the test with a recorded skip. Takes a reason as `format!` does.
#[macro_export]
macro_rules! skip {
    ($($reason:tt)+) => {
        return $crate::record_skip($crate::SkipKind::Missing, &format!($($reason)+))
    };
}
