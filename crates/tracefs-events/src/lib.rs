//! Linux tracepoint formats, a compiled expression engine, ftrace control and trace.dat.

mod error;
mod format;
mod glob;
mod tracefs;

pub use error::{Error, Result};
pub use format::{EventFormat, Field, IntArray, IntField, Layout, TextField, Value};
pub use glob::glob_match;
pub use tracefs::TraceFs;
