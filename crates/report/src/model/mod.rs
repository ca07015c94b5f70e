//! What an analyzer concludes: typed tables, stack profiles, heat maps and timelines.
//!
//! A [`Report`] says nothing about formats. [`render`](crate::render) prints its tables and notes,
//! and [`export`](crate::export) draws the rest.
//!
//! ```
//! use perfscope_report::model::{Column, Histogram, Report, Table};
//! use perfscope_report::row;
//!
//! let mut latency = Histogram::new();
//! latency.record(20_000);
//!
//! let mut table = Table::new("syscall")
//!     .column(Column::key("name"))
//!     .column(Column::counter("errors"))
//!     .latency_columns();
//! table.push_latency(row!["read", 0u64], &latency);
//!
//! let mut report = Report::new();
//! report.push(table);
//! assert_eq!(report.table("syscall").unwrap().get(0, "max_ns").unwrap().as_u64(), Some(20_000));
//! ```

mod cell;
mod event_row;
mod heat_map;
mod histogram;
mod profile;
mod signed_histogram;
mod summary;
mod table;
mod timeline;
mod wall_clock;

pub use cell::{Cell, Text};
pub use event_row::{EventRow, FieldSink, LazyFields, LazyStack, LazyText, StackFrame};
pub use heat_map::{HeatCell, HeatMap};
pub use histogram::{Bucket, Histogram};
pub use profile::{Frame, FrameId, FrameKind, Profile, ProfileStackId, Sample, WeightedStack};
pub use signed_histogram::SignedHistogram;
pub use summary::Summary;
pub use table::{Column, Role, Row, Table};
pub use timeline::{Mark, Span, Timeline, Track};
pub use wall_clock::WallClock;

use std::ops::Range;

/// What the weights of a [`Profile`] or the values of a [`HeatMap`] measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unit {
    /// Samples of a profiler.
    Samples,
    /// Time.
    Nanoseconds,
    /// Memory or data.
    Bytes,
    /// Events, or any plain number.
    Count,
}

/// One part of a [`Report`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Item {
    /// Printed in every format.
    Table(Table),
    /// A sentence that qualifies the numbers. JSON and CSV list it in the table `note`.
    Note(String),
    /// Drawn by exports.
    Profile(Profile),
    /// Drawn by exports.
    HeatMap(HeatMap),
    /// Drawn by exports.
    Timeline(Timeline),
}

macro_rules! item_from {
    ($($kind:ident),*) => {$(
        impl From<$kind> for Item {
            fn from(value: $kind) -> Self {
                Item::$kind(value)
            }
        }
    )*};
}
item_from!(Table, Profile, HeatMap, Timeline);

/// The results of one interval, or of a whole run.
///
/// Each report covers its own span only: exports and Prometheus add up successive reports.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The parts, in the order they are shown.
    pub items: Vec<Item>,
    /// The time covered, in nanoseconds on the events' clock.
    pub span: Option<Range<u64>>,
    /// The date and time at the end of the span. Text prints it above the tables.
    pub wall_clock: Option<WallClock>,
    /// What the run has seen and missed by the end of the span.
    pub so_far: Option<Summary>,
}

impl Report {
    /// An empty report.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a table, profile, heat map or timeline.
    pub fn push(&mut self, item: impl Into<Item>) {
        self.items.push(item.into());
    }

    /// Appends a part, in a chain of calls.
    #[must_use]
    pub fn with(mut self, item: impl Into<Item>) -> Self {
        self.push(item);
        self
    }

    /// Appends a sentence that qualifies the numbers.
    pub fn note(&mut self, text: impl Into<String>) {
        self.items.push(Item::Note(text.into()));
    }

    /// Whether the report has no parts.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// The tables, in order.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.items.iter().filter_map(|item| match item {
            Item::Table(table) => Some(table),
            _ => None,
        })
    }

    /// The first table of this name.
    pub fn table(&self, name: &str) -> Option<&Table> {
        self.tables().find(|table| table.name() == name)
    }

    /// The profiles, in order.
    pub fn profiles(&self) -> impl Iterator<Item = &Profile> {
        self.items.iter().filter_map(|item| match item {
            Item::Profile(profile) => Some(profile),
            _ => None,
        })
    }
}
