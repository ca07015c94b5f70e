//! The memory and whole-machine analyzers.

mod memory;
mod overhead;

pub(crate) use self::overhead::OverheadOptions;
use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Find memory that is allocated and never freed, in the kernel or with --malloc in a program
    Kmemleak(memory::KmemleakArgs),
    /// Sum allocations and frees by stack, in the kernel or with --malloc in a program
    Kmemprof(memory::KmemprofArgs),
    /// Print each page fault, or sum them by stack or mapping
    PageFaults(memory::PageFaultsArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Kmemleak(args) => args.run(),
            Self::Kmemprof(args) => args.run(),
            Self::PageFaults(args) => args.run(),
        }
    }
}

/// A decimal number, or a hexadecimal one after `0x`.
pub(crate) fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
