//! Leaks, allocations and page faults.
//!
//! ```no_run
//! use perfscope_analyzers::memory::{Allocator, Kmemleak};
//! use perfscope_analyzers::{Collected, Run};
//! use perfscope_core::Target;
//!
//! let mut leaks = Kmemleak::new(Allocator::kernel()).older_than_ns(5_000_000_000);
//! let mut output = Collected::default();
//! Run::new(Target::machine()).duration_ns(60_000_000_000).live(&mut leaks, &mut output)?;
//! println!("{:?}", output.table("leak").and_then(|table| table.get(0, "stack")));
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod address_spaces;
mod allocator;
mod gaps;
mod kmemleak;
mod kmemprof;
mod ledger;
mod page_faults;
mod sampling;
mod sites;
mod told;

pub use allocator::Allocator;
pub use kmemleak::Kmemleak;
pub use kmemprof::Kmemprof;
pub use page_faults::{FaultGrouping, PageFaults};
