//! Recording a run to perf.data, and printing a recording as `perf script` does.

mod capture;
mod delay;
mod flight;
mod script;

pub use capture::{Capture, CaptureOptions};
pub use delay::Delayed;
pub use flight::FlightRecorder;
pub use script::{PerfScript, ScriptFields, ScriptFilter};

pub use crate::engine::recorder::{Recorder, Written};
