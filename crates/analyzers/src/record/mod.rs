//! Recording a run to perf.data, and printing a recording as `perf script` does.

mod flight;
mod machine;
mod recorder;
mod script;
mod standing;

pub use flight::FlightRecorder;
pub use recorder::{Recorder, Written};
pub use script::{PerfScript, ScriptFields, ScriptFilter};
