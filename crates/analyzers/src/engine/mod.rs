//! The frame that every analyzer runs in.

mod analyzer;
mod calls;
mod context;
mod driver;
mod feeders;
mod forwarding;
mod gives;
mod held;
mod languages;
mod names;
mod output;
mod print;
mod pushed_stacks;
pub(crate) mod recorder;
mod run;
mod spared;
mod stacks;
mod tasks;
mod typed;

pub(crate) use analyzer::HeapWishes;
pub use analyzer::{Analyzer, Needs};
pub(crate) use calls::{CallAbi, abi_registers, syscall_name};
pub use context::Context;
pub use gives::Gives;
pub use held::HeldEvent;
pub(crate) use held::History;
pub use output::{Collected, Output, Tap, Wants};
pub use print::Decoration;
pub(crate) use recorder::Recorder;
pub use run::{Finished, Run, StackOptions};
pub use stacks::{StackEntry, StackId};
pub use tasks::TaskName;
pub use typed::TypedEvent;
pub(crate) use typed::compile;
