//! A distribution of unsigned values.
//!
//! This is not `hdrhistogram`, which keeps neither an exact total nor an exact minimum and
//! maximum, and allocates every bucket from 1 up to the largest value: kilobytes for a key that
//! was seen once.

use super::Cell;

/// Each power of two has 64 buckets, so the middle of one is within 1/128 of all it holds.
const PRECISION_BITS: u32 = 6;
/// Up to this many values are kept as they are.
const FEW: usize = 64;

/// The bucket of `value`, when each power of two is cut into `1 << bits` buckets.
#[inline]
pub(super) fn bucket_index(value: u64, bits: u32) -> usize {
    let shift = (value | (1 << bits)).ilog2() - bits;
    ((shift as usize) << bits) + (value >> shift) as usize
}

/// The least and the greatest value of a bucket.
pub(super) fn bucket_bounds(index: usize, bits: u32) -> (u64, u64) {
    let shift = (index >> bits).saturating_sub(1);
    let low = ((index - (shift << bits)) as u64) << shift;
    (low, low + ((1 << shift) - 1))
}

/// The values from `low` to `high`, both included, and how many there were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bucket {
    /// The least value of the bucket.
    pub low: u64,
    /// The greatest value of the bucket.
    pub high: u64,
    /// How many values fell in it.
    pub count: u64,
}

/// A distribution with an exact count, total, minimum and maximum, and percentiles within 1%.
///
/// An empty one owns no memory. The first 64 values are kept exactly; after that it takes 512
/// bytes for each power of two between the least and the greatest value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Histogram {
    count: u64,
    total: u128,
    min: u64,
    max: u64,
    /// The counts of the buckets from `first` on. Empty while `few` is in use.
    counts: Vec<u64>,
    first: usize,
    /// Every value, sorted.
    few: Vec<u64>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self::new()
    }
}

impl Histogram {
    /// An empty histogram.
    pub const fn new() -> Self {
        Self {
            count: 0,
            total: 0,
            min: u64::MAX,
            max: 0,
            counts: Vec::new(),
            first: 0,
            few: Vec::new(),
        }
    }

    /// Adds a value.
    #[inline]
    pub fn record(&mut self, value: u64) {
        self.count = self.count.wrapping_add(1);
        self.total = self.total.wrapping_add(u128::from(value));
        self.min = self.min.min(value);
        self.max = self.max.max(value);
        self.place(value, 1);
    }

    /// Adds a value `times` times.
    pub fn record_n(&mut self, value: u64, times: u64) {
        if times > 0 {
            self.count = self.count.saturating_add(times);
            self.total = self.total.saturating_add(u128::from(value) * u128::from(times));
            self.min = self.min.min(value);
            self.max = self.max.max(value);
            self.place(value, times);
        }
    }

    /// Replaces the total, minimum and maximum with exact ones, after [`record_n`](Self::record_n)
    /// has filled the histogram from coarser buckets, such as an eBPF map's.
    pub fn set_exact(&mut self, total: u64, min: u64, max: u64) {
        if self.count > 0 {
            (self.total, self.min, self.max) = (total.into(), min.min(max), max);
        }
    }

    #[inline]
    fn place(&mut self, value: u64, times: u64) {
        match self.counts.get_mut(bucket_index(value, PRECISION_BITS).wrapping_sub(self.first)) {
            Some(count) => *count = count.wrapping_add(times),
            None => self.place_outside(value, times),
        }
    }

    #[cold]
    fn place_outside(&mut self, value: u64, times: u64) {
        if self.counts.is_empty() && times <= (FEW - self.few.len()) as u64 {
            let at = self.few.partition_point(|&other| other <= value);
            self.few.extend(std::iter::repeat_n(value, times as usize));
            self.few[at..].rotate_right(times as usize);
        } else {
            self.widen(bucket_index(value, PRECISION_BITS));
            self.place(value, times);
        }
    }

    /// Makes room for the power of two that holds bucket `index`, and moves `few` into buckets.
    fn widen(&mut self, index: usize) {
        let start = index >> PRECISION_BITS << PRECISION_BITS;
        if self.counts.is_empty() {
            self.first = start;
        }
        let before = self.first.saturating_sub(start);
        let length = (start + (1 << PRECISION_BITS)).saturating_sub(self.first);
        let length = before + length.max(self.counts.len());
        self.counts.reserve_exact(length - self.counts.len());
        self.counts.resize(length, 0);
        self.counts.rotate_right(before);
        self.first -= before;
        for value in std::mem::take(&mut self.few) {
            self.place(value, 1);
        }
    }

    /// Adds all the values of another histogram.
    pub fn merge(&mut self, other: &Histogram) {
        self.count = self.count.saturating_add(other.count);
        self.total = self.total.saturating_add(other.total);
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        for bucket in other.buckets() {
            if bucket.low != bucket.high && self.counts.is_empty() {
                // A bucket's bound must not pass for an exact value.
                self.widen(bucket_index(bucket.low, PRECISION_BITS));
            }
            self.place(bucket.low, bucket.count);
        }
    }

    /// Forgets the values and keeps the memory.
    pub fn clear(&mut self) {
        (self.count, self.total, self.min, self.max) = (0, 0, u64::MAX, 0);
        self.counts.fill(0);
        self.few.clear();
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// How many values there are.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The sum of the values, or `u64::MAX` if it is more. In nanoseconds that is 584 years.
    pub fn total(&self) -> u64 {
        u64::try_from(self.total).unwrap_or(u64::MAX)
    }

    /// The sum of the values, however large.
    pub fn wide_total(&self) -> u128 {
        self.total
    }

    /// The least value.
    pub fn min(&self) -> Option<u64> {
        (self.count > 0).then_some(self.min)
    }

    /// The greatest value.
    pub fn max(&self) -> Option<u64> {
        (self.count > 0).then_some(self.max)
    }

    /// The mean, rounded down.
    pub fn mean(&self) -> Option<u64> {
        self.total.checked_div(self.count.into()).map(|mean| mean as u64)
    }

    /// The least value that `percent` (0 to 100) of the values do not exceed, within 1%.
    pub fn percentile(&self, percent: f64) -> Option<u64> {
        self.at_rank(rank(percent, self.count))
    }

    /// The value at a place in sorted order, counted from 1.
    pub(super) fn at_rank(&self, rank: u64) -> Option<u64> {
        if rank >= self.count {
            return self.max();
        }
        if rank <= 1 {
            return self.min();
        }
        let mut seen = 0u64;
        let bucket = self.buckets().find(|bucket| {
            seen = seen.saturating_add(bucket.count);
            seen >= rank
        })?;
        Some(bucket.low.midpoint(bucket.high).clamp(self.min, self.max))
    }

    /// The buckets that hold something, in rising order.
    pub fn buckets(&self) -> impl Iterator<Item = Bucket> + '_ {
        let exact = self.few.chunk_by(|a, b| a == b);
        let exact = exact.map(|run| Bucket { low: run[0], high: run[0], count: run.len() as u64 });
        let counted = self.counts.iter().enumerate().filter(|&(_, &count)| count > 0);
        exact.chain(counted.map(|(offset, &count)| {
            let (low, high) = bucket_bounds(self.first + offset, PRECISION_BITS);
            Bucket { low, high, count }
        }))
    }

    /// Exact counts by power of two, from the first that holds something to the last.
    pub fn powers_of_two(&self) -> Vec<Bucket> {
        let mut counts = [0u64; 65];
        for bucket in self.buckets() {
            let count = &mut counts[bucket_index(bucket.low, 0)];
            *count = count.saturating_add(bucket.count);
        }
        let end = counts.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        let buckets = counts[..end].iter().enumerate().skip_while(|&(_, &count)| count == 0);
        buckets
            .map(|(index, &count)| {
                let (low, high) = bucket_bounds(index, 0);
                Bucket { low, high, count }
            })
            .collect()
    }

    /// The cells of [`Table::latency_columns`](super::Table::latency_columns).
    pub fn latency_cells(&self) -> [Cell<'static>; 7] {
        self.cells(Cell::Nanos(self.total()), Cell::Nanos)
    }

    /// The cells of [`Table::distribution_columns`](super::Table::distribution_columns).
    pub fn distribution_cells(&self) -> [Cell<'static>; 7] {
        self.cells(self.total.into(), Cell::UInt)
    }

    fn cells(&self, total: Cell<'static>, cell: fn(u64) -> Cell<'static>) -> [Cell<'static>; 7] {
        let at = |percent| self.percentile(percent).map_or(Cell::Null, cell);
        [Cell::UInt(self.count), total, at(0.0), at(50.0), at(95.0), at(99.0), at(100.0)]
    }
}

/// The nearest rank, in integers: 0.95 * 20 must be 19, not a hair more.
pub(super) fn rank(percent: f64, count: u64) -> u64 {
    let millionths = (percent.clamp(0.0, 100.0) * 1e6).round() as u128;
    ((millionths * u128::from(count)).div_ceil(100_000_000) as u64).max(1)
}
