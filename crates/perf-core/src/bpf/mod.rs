//! eBPF: pairs of events summed in the kernel, and samples filtered there.
//!
//! A [`Summary`] says what to pair, and opens a [`SummarySource`]. That delivers names and mappings as a
//! [`LiveSource`](crate::LiveSource) does, and in place of events [`Snapshot`](crate::Snapshot)s, each of which
//! is a [`Reading`]. A [`Filter`] is a program that decides which samples reach a ring.
//!
//! The programs are compiled already, and fit themselves to the running kernel through its BTF.

mod collector;
mod filter;
mod layout;
mod loader;
mod maps;
mod source;
mod summary;

pub use self::filter::{Filter, SampleTests};
pub use self::layout::{Pair, Reading, Subject, Sum, Tally, What};
pub use self::source::SummarySource;
pub use self::summary::{CallKind, Pairs, Summary};
