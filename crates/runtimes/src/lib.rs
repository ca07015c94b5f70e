#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod blocked;
mod files;
mod foresight;
mod frames;
mod go;
mod hotspot;
mod image;
mod launchers;
mod memory;
mod mixer;
mod parked;
mod processes;
mod python;
mod runtime;
mod sample;
mod source;
mod v8;
mod walker;

pub use source::Languages;

/// Every runtime that can be read. The first that knows a file gets it.
const RUNTIMES: &[runtime::Detector] =
    &[python::DETECTOR, go::DETECTOR, hotspot::DETECTOR, v8::DETECTOR];
