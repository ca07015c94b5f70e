//! Analyzers that turn Linux kernel events into tables, flame graphs and heat maps.

pub mod export;
pub mod render;
pub mod report;
