//! Linux perf events: name them, open them, and read them in time order with every loss counted.
//!
//! ```no_run
//! use perfscope_core::{EventRequest, LiveSource, Target};
//!
//! let requests = [EventRequest::tracepoint("syscalls", "sys_enter_openat")];
//! let mut source = LiveSource::builder(Target::command(["ls"])).open(&requests)?;
//! let totals = source.for_each(|event| println!("{} opens a file on CPU {}", event.tid, event.cpu))?;
//! println!("{} events, {} lost", totals.events, totals.lost);
//! # Ok::<(), perfscope_core::Error>(())
//! ```
//!
//! A [`Source`] pushes [`Event`]s, [`SideBand`] records and [`Loss`]es into a [`Sink`]. Its [`Catalog`]
//! says what the events are. A [`Selection`] matches them to the [`EventRequest`]s that were made,
//! so the same consumer works on the kernel and on a recording.

pub mod attr;
#[cfg(feature = "bpf")]
pub mod bpf;
mod catalog;
pub mod counters;
mod cpu_set;
mod error;
mod event;
pub mod forward;
mod live;
mod merge;
pub mod perf_data;
mod record;
pub mod recording;
mod request;
mod script;
mod selection;
mod side_band;
mod source;
mod spec;
mod target;
mod time;

pub use attr::Attr;
pub use catalog::{Catalog, CatalogEvent, Origin};
pub use cpu_set::CpuSet;
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Privilege, Words};
pub use live::{LiveBuilder, LiveSource};
pub use merge::{Lane, Merger};
pub use record::{Decoder, Details, Record};
pub use request::{EventKind, EventRequest, Exclude, Rate, Scope, StackRequest, Unwind};
pub use script::{Script, ScriptValue};
pub use selection::{Selection, Slot, TargetTasks};
pub use side_band::{Mapping, SideBand};
pub use source::{Loss, Progress, Sink, Snapshot, Source, Totals};
pub use spec::{EventSpec, SpecKind};
pub use target::Target;
pub use time::{TimeUnit, monotonic_ns, parse_duration_ns};
