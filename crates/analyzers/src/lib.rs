//! Analyzers that turn Linux kernel events into tables, flame graphs and heat maps.

pub mod export;
pub mod render;
pub mod report;
pub mod sched;
pub mod requests;
pub mod query;
pub mod memory;
pub mod system;
pub mod stat;
pub mod samples;
pub mod record;
pub mod probes;
