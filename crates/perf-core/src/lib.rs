#![doc = include_str!("../README.md")]

pub mod attr;
#[cfg(feature = "bpf")]
pub mod bpf;
pub mod calls;
mod catalog;
pub mod counters;
mod cpu_set;
mod described;
pub mod doctor;
mod error;
mod event;
pub mod forward;
mod language;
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
pub use language::{Language, LanguageFrame, MixedFrame};
pub use live::launch::Launched;
pub use live::{LiveBuilder, LiveSource, UprobeTrial, WriteLease};
pub use merge::{Lane, Merger};
pub use perfscope_base::Notice;
pub use record::{Decoder, Details, Record};
pub use request::{EventKind, EventRequest, Exclude, Rate, Scope, StackRequest, Unwind};
pub use script::{Script, ScriptValue};
pub use selection::{Selection, Slot, TargetTasks};
pub use side_band::{Mapping, SideBand, UnderWay};
pub use source::{Loss, Progress, Sink, Snapshot, Source, Totals};
pub use spec::{EventSpec, SpecKind};
pub use target::Target;
pub use time::{TimeUnit, monotonic_ns, parse_duration_ns};
