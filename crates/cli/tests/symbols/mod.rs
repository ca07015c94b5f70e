//! Names and stacks, checked on real binaries and processes, and against LLVM and binutils.
#![allow(clippy::print_stdout)]

mod against_llvm;
mod changed;
mod commands;
mod debug_files;
mod debuginfod;
mod everywhere;
mod folded;
#[cfg(target_arch = "x86_64")]
mod go;
#[cfg(target_arch = "x86_64")]
mod java;
mod kernel;
mod limits;
#[cfg(target_arch = "x86_64")]
mod node;
mod one_file;
mod perf_maps;
mod profile;
mod programs;
mod python;
mod situations;
mod stored;
#[cfg(target_arch = "x86_64")]
mod unusual;
mod unwinding;
