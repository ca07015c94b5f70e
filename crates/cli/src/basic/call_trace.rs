//! `trace` with no events, which prints system calls.

use perfscope_analyzers::{CallList, CallTrace};
use perfscope_core::Target;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::in_kernel::EngineOptions;
use crate::values::nanoseconds;

#[derive(clap::Args, Default, PartialEq)]
pub(super) struct CallTraceOptions {
    /// Only these calls and classes (%file, %desc, %network, %process, %signal, %memory, %ipc, %io), or after ! all others
    #[arg(long, value_name = "LIST", help_heading = "System calls")]
    calls: Option<CallList>,
    /// Only calls that take longer (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds, help_heading = "System calls")]
    than: Option<u64>,
    /// Only calls that fail
    #[arg(long, help_heading = "System calls")]
    failed: bool,
    /// Show this much of the data that is read and written
    #[arg(short = 's', long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(..=i64::from(CallTrace::MAX_DATA_BYTES)), help_heading = "System calls")]
    data: Option<u16>,
    #[command(flatten)]
    engine: EngineOptions,
}

impl CallTraceOptions {
    /// Takes strace's `-e trace=LIST` for `--calls`, and says whether any of these options was given.
    pub(super) fn adopt(&mut self, events: &mut Vec<String>) -> Result<bool, Failure> {
        if let ([only], None) = (&events[..], &self.calls)
            && let Some(list) = only.strip_prefix("trace=")
        {
            self.calls = Some(list.parse()?);
            events.clear();
        }
        match (*self != Self::default(), events.is_empty()) {
            (true, false) => Err(Failure::usage(
                "--calls, --than, --failed, --data and --engine are for system calls, which trace prints when there is no -e",
            )),
            (is_asked, _) => Ok(is_asked),
        }
    }

    pub(super) fn run(self, mut shared: Shared) -> Outcome {
        let is_recording = shared.files.input.is_some();
        let is_narrowed = self.calls.is_some() || self.than.is_some() || self.failed;
        if !is_recording
            && !is_narrowed
            && shared.target.with_command(&shared.words)? == Target::machine()
        {
            return Err(Failure::usage(
                "say whose system calls to trace (-p PID, -- COMMAND, or -a for all), or name the events to trace, as in \
                 -e sched:sched_switch",
            ));
        } else if is_recording && self.data.is_some() {
            return Err(Failure::usage(
                "a recording shows the data that it has; give --data when making it",
            ));
        }
        let trace =
            CallTrace::new().calls(self.calls.unwrap_or_default()).stacks(shared.wants_stacks());
        let trace = trace.slower_than_ns(self.than).only_failed(self.failed);
        let trace = trace.data_bytes(self.data.unwrap_or(0)).max_calls(shared.max_events.take());
        self.engine.run_calls(trace, &shared)
    }
}
