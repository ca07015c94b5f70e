//! Dynamic probes: kprobes, uprobes and USDT, with values by name.
//!
//! ```no_run
//! use perfscope_analyzers::probes::InstalledProbes;
//! use perfscope_core::{EventKind, EventRequest};
//!
//! let probe = EventKind::Probe("uprobe:parse(len,name:string)@./app".into());
//! let mut requests = [EventRequest::new(probe)];
//! let probes = InstalledProbes::install(&mut requests)?;
//! // `requests` now names a tracepoint with the fields `len` and `name`, until `probes` is dropped.
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod altered;
mod counted;
mod explore;
mod fetch;
mod fields;
mod file;
mod following;
pub(crate) mod go_locks;
mod heap;
mod image;
mod install;
mod kallsyms;
mod lasting;
mod machine;
mod placed;
mod resolve;
mod returns;
mod sites;
mod spec;
mod spots;
mod subject;
mod target_code;
mod usdt;
mod user;
mod value_spec;

pub use self::explore::{Lines, Variables};
pub use self::heap::Heap;
pub(crate) use self::heap::{HeapChange, HeapEngine, HeapGap, HeapMatcher, Step, Told};
pub use self::install::InstalledProbes;
pub use self::lasting::LastingProbes;
pub use self::resolve::ResolvedProbe;
pub use self::spec::{Code, ProbeSpec};
