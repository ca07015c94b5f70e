#![doc = include_str!("../README.md")]

pub mod export;
pub mod model;
pub mod render;

pub use perfscope_base::Notice;
