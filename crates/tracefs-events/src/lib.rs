#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod control_file;
mod error;
mod expr;
mod format;
pub mod ftrace;
mod glob;
mod leftovers;
mod owner;
mod print;
mod probe;
pub mod recording;
mod tracefs;

pub use error::{Error, Result};
pub use expr::{Environment, EvalError, Expression, Input, NoEnvironment, Scope};
pub use format::{EventFormat, Field, Float, IntArray, IntField, Layout, TextField, Value};
pub use glob::glob_match;
pub use leftovers::Leftovers;
pub use print::Printer;
pub use probe::{Probe, ProbeKind, TemporaryProbes};
pub use tracefs::TraceFs;
