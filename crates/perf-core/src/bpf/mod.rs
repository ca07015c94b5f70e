//! eBPF: a [`Filter`] is a program that decides which samples reach a ring.
//!
//! The programs are compiled already, and fit themselves to the running kernel through its BTF. To sum pairs of
//! events in the kernel, use `perfscope_analyzers::in_kernel`.

// A `Summary` says what to pair, and opens a `SummarySource`. That delivers names and mappings as a `LiveSource`
// does, and in place of events `Snapshot`s, each of which is a `Reading`.

mod call_probe;
mod collector;
mod companion;
mod filter;
mod heap;
mod layout;
mod loader;
mod maps;
pub(crate) mod operands;
mod relay;
mod source;
mod summary;
mod uprobes;

pub use self::call_probe::CallProbe;
pub use self::companion::{Companion, Hook};
pub use self::filter::{Filter, SampleTests};
pub use self::heap::{FrameStep, HeapHooks, HeapPrograms, HeapRecord, HeapShortfall, HeapStep};
#[doc(hidden)]
pub use self::layout::{Pair, Reading, Subject, Sum, Tally, What};
pub use self::operands::check_recipes;
pub use self::relay::Relay;
#[doc(hidden)]
pub use self::source::SummarySource;
#[doc(hidden)]
pub use self::summary::{CallKind, Pairs, Summary};
