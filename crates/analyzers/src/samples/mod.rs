//! What a recording's samples say: rankings, call trees, instructions and differences.
//!
//! [`SampleReport`] gathers [`Samples`] from any source, and [`StackText`] from `perf script` text or
//! folded stacks. Each event has its own: they are never added up.
//!
//! ```
//! use perfscope_analyzers::samples::{Filter, Ranking, SortKey, StackText};
//!
//! let text = StackText::read(&b"main;parse 75\nmain;print 25\n"[..], &Filter::default())?;
//! let ranking = Ranking::new(&text.samples[0], &[SortKey::Symbol]);
//! let totals: Vec<_> = ranking.entries().iter().map(|entry| entry.total.samples).collect();
//! assert_eq!(totals, [75, 25, 100]);
//! # Ok::<(), perfscope_core::Error>(())
//! ```

#[cfg(feature = "disassemble")]
mod annotate;
mod builder;
#[cfg(feature = "disassemble")]
mod by_line;
mod diff;
mod filter;
mod gather;
mod input;
mod ranking;
mod set;
mod text;
mod tree;
mod view;

#[cfg(feature = "disassemble")]
pub use self::annotate::Annotate;
#[cfg(feature = "disassemble")]
#[doc(hidden)]
pub use self::annotate::{CodeLine, HotEvent, HotFunction};
#[doc(hidden)]
pub use self::builder::{SampledThread, SamplesBuilder};
pub use self::filter::Filter;
pub use self::gather::SampleReport;
pub use self::input::{Gathered, SampleFile};
pub use self::ranking::{Entry, Ranking, SortKey};
pub use self::set::{Label, Samples, Weigh, Weight};
pub use self::text::StackText;
pub use self::tree::{Branch, Direction};
pub use self::view::{TreeOptions, View};
