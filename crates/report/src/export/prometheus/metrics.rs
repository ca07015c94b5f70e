//! Adds up interval reports into counters and histograms.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use perfscope_base::metrics::{NO_LABELS, Page};

use super::names;
use crate::model::{Cell, Histogram, Report, Role, Row, Summary, Table, Unit};

const DEFAULT_MAX_SERIES: usize = 1000;
/// In a full table, keys that were absent from this many reports give up their place.
const IDLE_REPORTS: u64 = 600;
const OTHER: &str = "[other]";

/// Names and values.
type Labels = Vec<(String, String)>;

#[derive(Debug, Default)]
struct Series {
    last_report: u64,
    /// By column name, in the column's own unit, so that whole numbers add up exactly.
    counters: BTreeMap<String, f64>,
    gauges: BTreeMap<String, f64>,
    distribution: Option<Distribution>,
    /// A row with negative values comes without its histogram, so ours would lack that row for ever.
    had_negatives: bool,
}

/// Counts by power of two. Those are bounds of [`Histogram`]'s buckets, so the counts are exact.
#[derive(Debug)]
struct Distribution {
    by_bits: [u64; 65],
    total: u128,
}

#[derive(Debug, Default)]
struct Family {
    series: BTreeMap<Labels, Series>,
    in_seconds: bool,
    /// Counter columns that held a negative amount. Their sums can fall, so they are gauges.
    signed: BTreeSet<String>,
    overflow_rows: u64,
}

/// The running totals of every table. `Display` gives Prometheus's text format, version 0.0.4.
///
/// Key columns become labels. Counter columns and the rows' histograms add up from report to
/// report, and gauge columns hold the last report's value.
#[derive(Debug)]
pub struct Metrics {
    /// By the prefix of their names.
    tables: BTreeMap<String, Family>,
    max_series: usize,
    reports: u64,
    last_end_ns: Option<u64>,
    /// What has been counted of a run whose summary is still to come.
    running: Option<Summary>,
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

impl Metrics {
    /// No metrics yet.
    pub fn new() -> Self {
        let (tables, running) = Default::default();
        Self { tables, max_series: DEFAULT_MAX_SERIES, reports: 0, last_end_ns: None, running }
    }

    /// Sets how many distinct keys a table may have: 1,000 by default. The counters of further
    /// keys add up under the label value `[other]`, so totals stay right.
    #[must_use]
    pub fn max_series(mut self, keys: usize) -> Self {
        self.max_series = keys;
        self
    }

    /// Adds a report, which must cover only the time since the one before.
    pub fn add(&mut self, report: &Report) {
        self.reports += 1;
        let end_ns = report.span.as_ref().map(|span| span.end);
        let new_interval = end_ns.is_some() && end_ns != self.last_end_ns;
        self.last_end_ns = end_ns.or(self.last_end_ns);
        for (prefix, family) in &mut self.tables {
            // A gauge that was not measured again would be a stale number passing for a fresh one.
            if new_interval || report.tables().any(|t| names::table_prefix(t.name()) == *prefix) {
                family.series.values_mut().for_each(|series| series.gauges.clear());
            }
            if family.series.len() >= self.max_series {
                family.series.retain(|_, series| self.reports - series.last_report < IDLE_REPORTS);
            }
        }
        if report.table("summary").is_some() {
            self.count_run(None);
        } else if report.so_far.is_some() {
            self.count_run(report.so_far.clone());
        }
        report.tables().for_each(|table| self.add_table(table));
    }

    /// A run's summary comes at its end, when nobody can scrape it. So its counters are kept up meanwhile.
    fn count_run(&mut self, now: Option<Summary>) {
        let before = std::mem::replace(&mut self.running, now);
        for (summary, sign) in [(&before, -1.0), (&self.running, 1.0)] {
            let Some(summary) = summary else { continue };
            let family = self.tables.entry(names::table_prefix("summary")).or_default();
            let series = family.series.entry(Labels::new()).or_default();
            series.last_report = self.reports;
            for &(column, count) in summary.counts() {
                *series.counters.entry(column.into()).or_default() += sign * count as f64;
            }
        }
    }

    fn add_table(&mut self, table: &Table) {
        let family = self.tables.entry(names::table_prefix(table.name())).or_default();
        let (mut keys, mut label_names) = (Vec::new(), Vec::new());
        for (index, column) in table.columns().iter().enumerate() {
            if column.role() == Role::Key {
                keys.push(index);
                label_names.push(names::label(column.name(), &label_names));
            }
        }
        let labels = |value: &dyn Fn(usize) -> String| {
            // To Prometheus, an empty label is the same as none.
            let pairs =
                label_names.iter().zip(&keys).map(|(name, &key)| (name.clone(), value(key)));
            pairs.filter(|(_, value)| !value.is_empty()).collect::<Labels>()
        };
        for row in table.rows() {
            let mut key =
                labels(&|index| names::label_value(row.cells.get(index).unwrap_or(&Cell::Null)));
            let overflows =
                family.series.len() >= self.max_series && !family.series.contains_key(&key);
            if overflows {
                family.overflow_rows += 1;
                key = labels(&|_| OTHER.to_owned());
            }
            family.add_row(key, table, row, !overflows).last_report = self.reports;
        }
    }
}

impl Family {
    fn add_row(&mut self, key: Labels, table: &Table, row: &Row, gauges: bool) -> &mut Series {
        let series = self.series.entry(key).or_default();
        for (column, cell) in table.columns().iter().zip(&row.cells) {
            let value =
                if let Cell::Bool(flag) = cell { Some(f64::from(*flag)) } else { cell.as_f64() };
            let Some(value) = value.filter(|value| value.is_finite()) else { continue };
            let name = column.name().to_owned();
            series.had_negatives |= name == "min" && value < 0.0;
            match column.role() {
                Role::Counter => {
                    if value < 0.0 {
                        self.signed.insert(name.clone());
                    }
                    *series.counters.entry(name).or_default() += value;
                }
                // Where rows share a key, no one of their readings speaks for it.
                Role::Gauge if gauges => {
                    series.gauges.entry(name).and_modify(|old| *old = f64::NAN).or_insert(value);
                }
                _ => {}
            }
        }
        if series.had_negatives {
            series.distribution = None;
        } else if let Some(histogram) = &row.histogram {
            self.in_seconds = table.histogram_unit() == Unit::Nanoseconds;
            let empty = Distribution { by_bits: [0; 65], total: 0 };
            series.distribution.get_or_insert(empty).add(histogram);
        }
        series
    }

    fn write(&self, page: &mut Page, prefix: &str) {
        for is_counter in [true, false] {
            let values = |series| Series::values(series, is_counter);
            let columns: BTreeSet<_> =
                self.series.values().flat_map(|s| values(s).keys()).collect();
            for column in columns {
                let (name, divisor) = names::metric(prefix, column);
                let when =
                    if is_counter { "summed since the start" } else { "in the last interval" };
                let help = format!("The column {}, {when}.", names::identifier(column));
                let mut family = match is_counter && !self.signed.contains(column) {
                    true => page.counter(&names::counter(&name), &help),
                    false => page.gauge(&names::gauge(&name), &help),
                };
                for (labels, series) in &self.series {
                    if let Some(value) = values(series).get(column).filter(|v| !v.is_nan()) {
                        family.value(labels.clone(), value / divisor);
                    }
                }
            }
        }
        // From a microsecond to a minute, or from 0 to four thousand million.
        let (ending, bits, divisor) = if self.in_seconds {
            ("duration_seconds", 10..=36, 1e9)
        } else {
            ("values", 0..=32, 1.0)
        };
        let help = "Every value measured since the start.";
        let mut family = page.histogram(&format!("{prefix}_{ending}"), help);
        for (labels, series) in &self.series {
            let Some(all) = &series.distribution else { continue };
            let bucket = |bits| (((1u64 << bits) - 1) as f64 / divisor, all.up_to(bits));
            let (buckets, sum) = (bits.clone().map(bucket), all.total as f64 / divisor);
            family.distribution(labels.clone(), buckets, all.up_to(64), sum);
        }
    }
}

impl Series {
    fn values(&self, counters: bool) -> &BTreeMap<String, f64> {
        if counters { &self.counters } else { &self.gauges }
    }
}

impl Distribution {
    fn add(&mut self, histogram: &Histogram) {
        self.total = self.total.saturating_add(histogram.wide_total());
        for bucket in histogram.powers_of_two() {
            self.by_bits[(u64::BITS - bucket.low.leading_zeros()) as usize] += bucket.count;
        }
    }

    fn up_to(&self, bits: usize) -> u64 {
        self.by_bits[..=bits].iter().sum()
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        page.counter("perfscope_reports_total", "Reports added up.")
            .value(NO_LABELS, self.reports as f64);
        let help = "Rows counted under [other], because their table had too many keys.";
        let mut overflows = page.counter("perfscope_overflow_rows_total", help);
        for (prefix, family) in &self.tables {
            let table = prefix.trim_start_matches("perfscope_");
            overflows.value([("table", table)], family.overflow_rows as f64);
        }
        self.tables.iter().for_each(|(prefix, family)| family.write(&mut page, prefix));
        out.write_str(&page.finish())
    }
}
