#![doc = include_str!("../README.md")]

mod descriptors;
pub mod diagnose;
mod engine;
pub mod ftrace;
pub mod hardware;
#[cfg(feature = "bpf")]
pub mod in_kernel;
mod lock_model;
mod machine;
pub mod memory;
pub mod pairing;
pub mod probes;
mod profile;
pub mod query;
pub mod record;
pub mod requests;
pub mod samples;
pub mod sched;
pub mod session;
#[cfg(test)]
mod small_caps;
mod stack_counts;
pub mod stat;
pub mod system;
mod system_calls;
mod task_model;
mod trace;
#[cfg(feature = "disassemble")]
pub mod views;

pub use engine::{
    Analyzer, Collected, Context, Decoration, Finished, Gives, HeldEvent, Needs, Output, Run,
    StackEntry, StackId, StackOptions, Tap, TaskName, TypedEvent, Wants,
};
pub use perfscope_core::Notice;
pub use perfscope_report::{export, model as report, render, row};
pub use profile::CpuProfile;
pub use system_calls::CallList;
pub use trace::{CallTrace, Trace};
