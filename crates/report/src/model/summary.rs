//! The table that ends every run over events.

use super::{Cell, Column, Table};

/// What a run saw and what it missed, as the table `summary` gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary(Vec<(&'static str, u64)>);

impl Summary {
    /// The four counts that every summary has: samples read, samples lost, samples that came after a later one,
    /// and the times that the kernel paused sampling.
    pub fn new(events: u64, lost: u64, late: u64, throttled: u64) -> Self {
        Self(vec![("events", events), ("lost", lost), ("late", late), ("throttled", throttled)])
    }

    /// Adds a column. One whose name ends in `_ns` is a time.
    #[must_use]
    pub fn with(mut self, column: &'static str, count: u64) -> Self {
        self.0.push((column, count));
        self
    }

    /// Each column's name and value.
    pub fn counts(&self) -> &[(&'static str, u64)] {
        &self.0
    }

    /// The table, which text does not show.
    pub fn table(&self) -> Table {
        let columns = self.0.iter().map(|&(name, _)| Column::counter(name));
        let mut table = Table::new("summary").with_columns(columns).hidden_in_text();
        table.push(self.0.iter().map(|&(name, count)| match name.ends_with("_ns") {
            true => Cell::Nanos(count),
            false => Cell::from(count),
        }));
        table
    }
}
