//! Where the waiting goes: analyzers of the scheduler, all on one model of task state, and of locks.
//!
//! ```no_run
//! use perfscope_analyzers::sched::TaskState;
//! use perfscope_analyzers::{Collected, Run};
//! use perfscope_core::Target;
//!
//! let mut output = Collected::default();
//! Run::new(Target::command(["sleep", "0.1"])).live(&mut TaskState::new(), &mut output)?;
//! let states = output.table("state").expect("every report has it");
//! for row in 0..states.rows().len() {
//!     println!("{:?} {:?}", states.get(row, "state"), states.get(row, "total_ns"));
//! }
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod caches;
mod idle_causes;
mod latency;
mod ledger;
mod locks;
mod map;
mod migrate;
mod off_cpu;
mod on_cpu;
mod replay;
mod run_delay;
mod short_stack;
mod stack_totals;
mod task_state;
mod timehist;
mod tracks;

pub use caches::Caches;
pub use latency::{Latency, LatencyOrder};
pub use locks::Locks;
pub use map::SwitchMap;
pub use migrate::Migrations;
pub use off_cpu::OffCpu;
pub use on_cpu::OnCpu;
pub use replay::{Replay, Replayed};
pub use run_delay::RunDelay;
pub use task_state::{States, TaskState};
pub use timehist::TimeHistory;

pub use crate::lock_model::LockFamily;
