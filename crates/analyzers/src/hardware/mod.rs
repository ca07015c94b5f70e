//! Hardware counters, breakpoints, and CPUs that stall.

mod breakpoint;
mod counters;
mod irq_off;
mod memory_access;
mod places;
mod split_lock;
mod stalls;
#[cfg(feature = "disassemble")]
mod store;
mod watchdog;
mod watchpoint;

pub use self::breakpoint::Breakpoints;
pub use self::counters::Processor;
pub use self::irq_off::IrqOff;
pub use self::memory_access::MemoryAccess;
pub use self::places::Places;
pub use self::split_lock::SplitLock;
pub use self::watchdog::Watchdog;
pub use self::watchpoint::{Access, Watchpoint};
