#![doc = include_str!("../README.md")]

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
