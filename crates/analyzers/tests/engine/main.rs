//! The analyzer frame, `multi-trace` and the caps on scripted events, where every answer is exact.
#![allow(clippy::unwrap_used)]

mod allocations;
mod caps;
mod flood;
#[cfg(feature = "prometheus")]
mod metrics;
mod pairing;
mod rooms;
mod sampled;
mod stack_release;

#[global_allocator]
static ALLOCATOR: perfscope_testkit::CountingAllocator = perfscope_testkit::CountingAllocator;
