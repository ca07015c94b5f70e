//! Controls ftrace, and records it as trace.dat. All of it needs root.
//!
//! ```no_run
//! use perfscope_tracefs::TraceFs;
//! use perfscope_tracefs::ftrace::{Destination, EventChoice, FileVersion, Recorder, Settings};
//!
//! let tracefs = TraceFs::find_or_mount()?;
//! let settings = Settings::new().event(EventChoice::new("sched:sched_wakeup").filter("prio < 100"));
//! let mut recorder = Recorder::new(&tracefs, &settings, Destination::file("trace.dat", FileVersion::V6))?;
//! recorder.instance().set_tracing(true)?;
//! for _ in 0..100 {
//!     std::thread::sleep(std::time::Duration::from_millis(10));
//!     recorder.pump()?;
//! }
//! println!("{} events lost", recorder.finish()?.lost);
//! # Ok::<(), perfscope_tracefs::Error>(())
//! ```

mod describe;
mod drain;
mod extract;
pub(crate) mod held;
mod instance;
mod output;
mod record;
mod settings;
mod stream;
mod trial;
pub(crate) mod undo;

pub use extract::extract;
pub use instance::{CpuStats, EventStatus, Instance, Status};
pub use output::Destination;
pub use record::{Recorded, Recorder};
pub use settings::{EventChoice, Settings};
pub use stream::receive;

pub use crate::recording::dat::write::FileVersion;

fn refused(message: impl Into<String>) -> crate::Error {
    crate::Error::Refused { message: message.into() }
}
