//! Values over time, counted on a grid of bounded size.

use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;

use super::Unit;
use super::histogram::{bucket_bounds, bucket_index};

const MAX_COLUMNS: u64 = 160;
/// Each power of two has 8 rows.
const ROW_BITS: u32 = 3;

/// A cell of a [`HeatMap`] that holds something.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeatCell {
    /// The times it covers.
    pub time_ns: Range<u64>,
    /// The values it covers.
    pub values: RangeInclusive<i128>,
    /// How many points fell in it.
    pub count: u64,
}

/// Counts of (time, value) points. Rows are logarithmic, and columns double in width whenever
/// there would be more than 160, so that memory stays bounded and no point is dropped.
#[derive(Clone, Debug)]
pub struct HeatMap {
    name: String,
    unit: Unit,
    /// A column is `1 << shift` nanoseconds wide.
    shift: u32,
    first_ns: u64,
    last_ns: u64,
    /// Counts by column and row. Negative rows mirror positive ones.
    cells: FxHashMap<(u64, i16), u64>,
}

impl HeatMap {
    /// An empty heat map. The name titles its picture, and exports add up the maps that share one.
    pub fn new(name: impl Into<String>, unit: Unit) -> Self {
        let cells = FxHashMap::default();
        Self { name: name.into(), unit, shift: 10, first_ns: u64::MAX, last_ns: 0, cells }
    }

    /// Adds a point. Points may come in any order.
    #[inline]
    pub fn record(&mut self, time_ns: u64, value: u64) {
        self.count_in_row(time_ns, bucket_index(value, ROW_BITS) as i16);
    }

    /// Adds a point whose value may be negative.
    pub fn record_signed(&mut self, time_ns: u64, value: i64) {
        self.count_in_row(time_ns, Self::row_of(value.into()));
    }

    fn count_in_row(&mut self, time_ns: u64, row: i16) {
        self.cover(time_ns, time_ns, self.shift);
        *self.cells.entry((time_ns >> self.shift, row)).or_default() += 1;
    }

    /// Widens the columns until they span these times too.
    fn cover(&mut self, first_ns: u64, last_ns: u64, least_shift: u32) {
        self.first_ns = self.first_ns.min(first_ns);
        self.last_ns = self.last_ns.max(last_ns);
        let mut shift = self.shift.max(least_shift);
        while (self.last_ns >> shift) - (self.first_ns >> shift) >= MAX_COLUMNS {
            shift += 1;
        }
        if shift != self.shift {
            for ((column, row), count) in std::mem::take(&mut self.cells) {
                *self.cells.entry((column >> (shift - self.shift), row)).or_default() += count;
            }
            self.shift = shift;
        }
    }

    /// Adds the points of another heat map.
    pub fn merge(&mut self, other: &HeatMap) {
        if !other.is_empty() {
            self.cover(other.first_ns, other.last_ns, other.shift);
            for (&(column, row), count) in &other.cells {
                let column = column >> (self.shift - other.shift);
                *self.cells.entry((column, row)).or_default() += count;
            }
        }
    }

    /// The title.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the values measure.
    pub fn unit(&self) -> Unit {
        self.unit
    }

    /// Whether there are no points.
    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    /// How many points there are.
    pub fn count(&self) -> u64 {
        self.cells.values().sum()
    }

    /// The cells that hold something, by time and then by value.
    pub fn cells(&self) -> Vec<HeatCell> {
        let mut cells: Vec<_> = self.cells.iter().collect();
        cells.sort_unstable();
        let cell = |(&(column, row), &count): (&(u64, i16), &u64)| {
            let start = column << self.shift;
            let time_ns = start..start.saturating_add(1 << self.shift);
            HeatCell { time_ns, values: Self::row_values(row), count }
        };
        cells.into_iter().map(cell).collect()
    }

    /// The row of the largest value.
    pub(crate) const TOP_ROW: i16 = ((65 - ROW_BITS as i16) << ROW_BITS) - 1;

    pub(crate) fn row_of(value: i128) -> i16 {
        let size = u64::try_from(value.unsigned_abs()).unwrap_or(u64::MAX);
        value.signum() as i16 * bucket_index(size, ROW_BITS) as i16
    }

    pub(crate) fn row_values(row: i16) -> RangeInclusive<i128> {
        let (low, high) = bucket_bounds(row.unsigned_abs().into(), ROW_BITS);
        let (low, high) = (i128::from(low), i128::from(high));
        if row < 0 { -high..=-low } else { low..=high }
    }
}
