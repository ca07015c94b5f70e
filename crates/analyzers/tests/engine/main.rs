//! The analyzer frame and `multi-trace` on scripted events, where every answer is exact.
#![allow(clippy::unwrap_used)]

mod allocations;
mod pairing;

#[global_allocator]
static ALLOCATOR: perfscope_testkit::CountingAllocator = perfscope_testkit::CountingAllocator;
