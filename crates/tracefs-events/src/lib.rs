//! Linux tracepoint formats, a compiled expression engine, ftrace control and trace.dat.

mod error;
mod expr;
mod format;
mod glob;
mod print;
mod tracefs;

pub use error::{Error, Result};
pub use expr::{Environment, EvalError, Expression, Input, NoEnvironment, Scope};
pub use format::{EventFormat, Field, IntArray, IntField, Layout, TextField, Value};
pub use glob::glob_match;
pub use print::Printer;
pub use tracefs::TraceFs;
