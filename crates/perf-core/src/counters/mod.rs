//! Counting: perf's event syntax, the events that a machine offers, and a source of readings.
//!
//! ```no_run
//! use perfscope_core::Target;
//! use perfscope_core::counters::{CounterSource, Pmus};
//!
//! let counters = Pmus::this_machine().parse("task-clock,{cycles,instructions}:u")?;
//! let mut source = CounterSource::builder(Target::command(["ls"])).open(&counters)?;
//! let tallies = source.totals()?;
//! for (counter, tally) in source.counters().iter().zip(tallies) {
//!     println!("{}: {}", counter.name(), tally.count());
//! }
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod child_times;
mod counter;
mod farewell;
mod generic;
mod kvm_clock;
mod listing;
mod metrics;
mod offspring;
mod open;
mod outfit;
mod reading;
mod source;
mod syntax;
mod sysfs;
#[cfg(test)]
mod tests;
mod timebase;
mod vendor;

pub use self::child_times::CpuTimes;
pub use self::counter::Counter;
pub use self::listing::{EventClass, ListedEvent};
pub use self::metrics::Metric;
pub use self::reading::{Count, Reading, Tally};
pub use self::source::{CounterBuilder, CounterSource};
pub use self::sysfs::Pmus;
pub use self::timebase::{GuestClock, Timebase};
