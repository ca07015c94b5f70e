//! Analyzers that turn Linux kernel events into tables, flame graphs and heat maps.
//!
//! ```no_run
//! use perfscope_analyzers::render::{Format, Renderer};
//! use perfscope_analyzers::{CpuProfile, Run};
//! use perfscope_core::Target;
//!
//! let mut profile = CpuProfile::new(CpuProfile::DEFAULT_HZ).stacks(true);
//! let mut output = Renderer::new(std::io::stdout(), Format::Text);
//! Run::new(Target::command(["gzip", "-k", "big.tar"])).live(&mut profile, &mut output)?;
//! # Ok::<(), perfscope_core::Error>(())
//! ```
//!
//! A [`Run`] feeds an [`Analyzer`] from the kernel or from any other source, and hands its
//! [reports](report::Report) to an [`Output`]. To write your own, implement three methods of that trait.

pub mod diagnose;
mod engine;
pub mod export;
pub mod hardware;
#[cfg(feature = "bpf")]
pub mod in_kernel;
pub mod memory;
pub mod pairing;
pub mod probes;
mod profile;
pub mod query;
pub mod record;
pub mod render;
pub mod report;
pub mod requests;
pub mod samples;
pub mod sched;
pub mod stat;
pub mod system;
mod trace;

pub use engine::{
    Analyzer, Collected, Context, Decoration, Finished, HeldEvent, Needs, Output, Run, StackEntry,
    StackId, StackOptions, Tap, TaskName, TypedEvent, Wants,
};
pub use profile::CpuProfile;
pub use trace::Trace;
