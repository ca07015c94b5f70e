//! A distribution of values that may be negative.

use super::histogram::rank;
use super::{Cell, Histogram};

/// Like [`Histogram`], for signed and unsigned 64-bit values alike. Results are `i128`, which
/// holds both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SignedHistogram {
    below_zero: Histogram,
    from_zero: Histogram,
}

impl SignedHistogram {
    /// An empty histogram.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a signed value.
    #[inline]
    pub fn record(&mut self, value: i64) {
        let side = if value < 0 { &mut self.below_zero } else { &mut self.from_zero };
        side.record(value.unsigned_abs());
    }

    /// Adds an unsigned value.
    #[inline]
    pub fn record_unsigned(&mut self, value: u64) {
        self.from_zero.record(value);
    }

    /// Adds all the values of another histogram.
    pub fn merge(&mut self, other: &SignedHistogram) {
        self.below_zero.merge(&other.below_zero);
        self.from_zero.merge(&other.from_zero);
    }

    /// Forgets the values and keeps the memory.
    pub fn clear(&mut self) {
        self.below_zero.clear();
        self.from_zero.clear();
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    /// How many values there are.
    pub fn count(&self) -> u64 {
        self.below_zero.count().saturating_add(self.from_zero.count())
    }

    /// The sum of the values.
    pub fn total(&self) -> i128 {
        self.from_zero.wide_total().wrapping_sub(self.below_zero.wide_total()) as i128
    }

    /// The least value.
    pub fn min(&self) -> Option<i128> {
        self.percentile(0.0)
    }

    /// The greatest value.
    pub fn max(&self) -> Option<i128> {
        self.percentile(100.0)
    }

    /// The least value that `percent` (0 to 100) of the values do not exceed, within 1%.
    pub fn percentile(&self, percent: f64) -> Option<i128> {
        let (rank, negatives) = (rank(percent, self.count()), self.below_zero.count());
        if rank <= negatives {
            self.below_zero.at_rank(negatives - rank + 1).map(|size| -i128::from(size))
        } else {
            self.from_zero.at_rank(rank - negatives).map(i128::from)
        }
    }

    /// The same values as a [`Histogram`], which a row can carry, if none is negative.
    pub fn as_unsigned(&self) -> Option<&Histogram> {
        self.below_zero.is_empty().then_some(&self.from_zero)
    }

    /// The cells of [`Table::distribution_columns`](super::Table::distribution_columns).
    pub fn distribution_cells(&self) -> [Cell<'static>; 7] {
        let at = |percent| Cell::from(self.percentile(percent));
        [self.count().into(), self.total().into(), at(0.0), at(50.0), at(95.0), at(99.0), at(100.0)]
    }
}
