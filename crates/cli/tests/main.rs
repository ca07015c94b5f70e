//! The tests that run the binary, with a folder for each domain. They are linked as one program.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail as the test would")]

mod amd_pcm;
mod basic;
mod diagnose;
mod forward;
mod ftrace;
mod guides;
mod hardware;
mod in_kernel;
mod install;
mod locks;
mod probes;
mod query;
mod record;
mod remote;
mod report;
mod requests;
mod sched;
mod stat;
mod symbols;
mod system;

#[global_allocator]
static ALLOCATOR: perfscope_testkit::CountingAllocator = perfscope_testkit::CountingAllocator;
