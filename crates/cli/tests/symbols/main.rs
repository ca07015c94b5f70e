//! Names and stacks, checked on real binaries and processes, and against LLVM and binutils.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

mod against_llvm;
mod commands;
mod debug_files;
mod kernel;
mod one_file;
mod profile;
mod programs;
mod situations;
mod unwinding;

#[global_allocator]
static ALLOCATOR: perfscope_testkit::CountingAllocator = perfscope_testkit::CountingAllocator;
