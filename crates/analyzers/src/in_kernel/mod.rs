//! Summing in the kernel with eBPF, which costs the traced programs a fraction of what rings do.
//!
//! ```no_run
//! use perfscope_analyzers::in_kernel::InKernel;
//! use perfscope_analyzers::requests::Syscalls;
//! use perfscope_analyzers::{Collected, Run};
//! use perfscope_core::Target;
//!
//! let (mut calls, mut output) = (Syscalls::new(), Collected::default());
//! InKernel::new(&calls).live(Run::new(Target::command(["ls"])), &mut calls, &mut output)?;
//! # Ok::<(), perfscope_core::Error>(())
//! ```
//!
//! The analyzer and its tables are the same either way. Counts, totals, minima and maxima are exact, and
//! percentiles are within 4%.

mod earlier;
mod engine;
mod missed;
mod readings;

pub(crate) use self::earlier::{Earlier, EarlierWait};
pub(crate) use self::engine::sealed::{Plan, Sealed};
pub use self::engine::{Engine, InKernel, Summable};
pub(crate) use self::missed::Missed;
pub(crate) use self::readings::{Known, Subjects, add_lengths, count_events};
