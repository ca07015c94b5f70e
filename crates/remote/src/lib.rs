//! A profiling agent and its build-id collector.
//!
//! An [`Agent`] samples a host and sends stacks of addresses. It sends a binary only if the
//! [`Collector`] lacks its build id. A [`Client`] asks the collector for the merged, named result.
//!
//! ```no_run
//! use perfscope_analyzers::samples::{Filter, View};
//! use perfscope_remote::{Client, Query};
//!
//! let client = Client::builder("http://127.0.0.1:7470").build()?;
//! let mut query = Query::last(std::time::Duration::from_secs(3600));
//! query.hosts.push("web-*".into());
//! let merged = client.merge(&query)?;
//! let report = View::default().report(&merged.samples(&Filter::default())?);
//! # Ok::<(), perfscope_core::Error>(())
//! ```
//!
//! Every call here blocks, so async code has to make it from a thread that may.
//! The cargo feature `s3` lets a collector keep its store in S3.

mod agent;
mod client;
mod collector;
mod file_key;
mod moment;
mod task;
mod token;
mod wire;

pub use agent::Agent;
pub use client::{Client, ClientBuilder, Merged, Query};
pub use collector::{Collector, CollectorOptions};
pub use moment::{parse_moment, parse_span};
pub use task::Task;
pub use token::Token;

/// Entry points for the fuzz target. They are no part of the interface.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::collector::merge_for_fuzzing as merge;
}
