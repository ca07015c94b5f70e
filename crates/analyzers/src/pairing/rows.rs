//! The rows of a latency table while they are being counted.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::report::{Histogram, Table};

const MAX_ROWS: usize = 100_000;

/// A histogram, and whatever else a row counts, for each key.
#[derive(Debug)]
pub(crate) struct LatencyRows<K, V = ()> {
    rows: Vec<(K, Histogram, V)>,
    places: FxHashMap<K, usize>,
    latest: usize,
    refused: u64,
}

impl<K, V> Default for LatencyRows<K, V> {
    fn default() -> Self {
        Self { rows: Vec::new(), places: FxHashMap::default(), latest: 0, refused: 0 }
    }
}

impl<K: Copy + Eq + Hash, V> LatencyRows<K, V> {
    /// A row's histogram and its value, made by `first` for a new row. Past the cap on rows it gives `None`.
    #[inline]
    pub(crate) fn row(
        &mut self,
        key: K,
        first: impl FnOnce() -> V,
    ) -> Option<(&mut Histogram, &mut V)> {
        if self.rows.get(self.latest).is_none_or(|(latest, ..)| *latest != key) {
            self.latest = match self.places.get(&key) {
                Some(&place) => place,
                None => self.add(key, first())?,
            };
        }
        let (_, histogram, value) = &mut self.rows[self.latest];
        Some((histogram, value))
    }

    /// Counts a latency in a [`row`](Self::row), and gives the row's value.
    #[inline]
    pub(crate) fn record(
        &mut self,
        key: K,
        latency_ns: u64,
        first: impl FnOnce() -> V,
    ) -> Option<&mut V> {
        let (histogram, value) = self.row(key, first)?;
        histogram.record(latency_ns);
        Some(value)
    }

    #[cold]
    fn add(&mut self, key: K, value: V) -> Option<usize> {
        if self.rows.len() >= MAX_ROWS {
            self.refused += 1;
            return None;
        }
        self.places.insert(key, self.rows.len());
        self.rows.push((key, Histogram::new(), value));
        Some(self.rows.len() - 1)
    }

    /// The rows since the last call, in the order that they first appeared. What the cap left out is noted in `table`.
    pub(crate) fn take(&mut self, table: &mut Table) -> Vec<(K, Histogram, V)> {
        if let refused @ 1.. = std::mem::take(&mut self.refused) {
            table.note(format!(
                "a table holds {MAX_ROWS} rows; {refused} pairs of further rows are left out"
            ));
        }
        self.places.clear();
        std::mem::take(&mut self.rows)
    }
}
