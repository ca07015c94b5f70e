//! The scheduler analyzers on synthetic events, where every answer is exact.

#![allow(clippy::unwrap_used)]

mod analyzers;
mod diagnose;
mod kernels;
mod model;
mod scene;
mod unseen;

#[global_allocator]
static ALLOCATOR: perfscope_testkit::CountingAllocator = perfscope_testkit::CountingAllocator;
