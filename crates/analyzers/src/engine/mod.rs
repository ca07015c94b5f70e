//! The frame that every analyzer runs in.

mod analyzer;
mod context;
mod driver;
mod feeders;
mod forwarding;
mod held;
mod names;
mod output;
mod print;
mod run;
mod stacks;
mod tasks;
mod typed;

pub use analyzer::{Analyzer, Needs};
pub use context::Context;
pub use held::HeldEvent;
pub(crate) use held::History;
pub(crate) use names::syscall_name;
pub use output::{Collected, Output, Tap, Wants};
pub use print::Decoration;
pub use run::{Finished, Run, StackOptions};
pub use stacks::{StackEntry, StackId};
pub use tasks::TaskName;
pub use typed::TypedEvent;
pub(crate) use typed::compile;
