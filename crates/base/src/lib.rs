#![doc = include_str!("../README.md")]

pub mod files;
pub mod kallsyms;
#[cfg(feature = "metrics")]
pub mod metrics;
mod notice;
mod number;
pub mod peer;
pub mod proc;
mod size;
pub mod text;
mod user;

pub use notice::Notice;
pub use number::{parse_number, split_offset};
pub use size::{NotASize, parse_size};
