//! Reports, renderers and exports, on synthetic data with known answers.
#![allow(clippy::unwrap_used)]

mod bounded;
mod browser;
mod files;
mod histogram;
#[cfg(feature = "prometheus")]
mod prometheus;
mod readers;
mod rendering;
mod synthetic;

#[global_allocator]
static ALLOCATOR: perfscope_testkit::CountingAllocator = perfscope_testkit::CountingAllocator;
