//! Recording a run to perf.data, and printing a recording as `perf script` does.

mod capture;
mod delay;
mod flight;
mod script;
mod thread_counts;

pub use capture::{Capture, CaptureOptions};
pub use delay::Delayed;
pub use flight::FlightRecorder;
pub use script::{PerfScript, ScriptFields, ScriptFilter, ScriptRecords};
pub use thread_counts::ThreadCounts;

pub use crate::engine::recorder::{Recorder, Written};
