//! Prometheus's text format, version 0.0.4, and a server for it that needs no async runtime.
//!
//! ```
//! let mut page = perfscope_base::metrics::Page::default();
//! page.counter("calls_total", "Calls made.").value([("name", "read")], 3.0);
//! assert!(page.finish().ends_with("calls_total{name=\"read\"} 3\n"));
//! ```

mod server;

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

pub use self::server::serve;

/// What one scrape gets.
#[derive(Debug, Default)]
pub struct Page(Vec<MetricFamily>);

/// A metric on a [`Page`], which takes one series for each set of labels. One with no series is left out.
#[derive(Debug)]
pub struct Family<'a>(&'a mut MetricFamily);

/// The labels of a metric that has one series.
pub const NO_LABELS: [(&str, &str); 0] = [];

impl Page {
    /// Begins a counter.
    pub fn counter(&mut self, name: &str, help: &str) -> Family<'_> {
        self.begin(MetricType::COUNTER, name, help)
    }

    /// Begins a gauge.
    pub fn gauge(&mut self, name: &str, help: &str) -> Family<'_> {
        self.begin(MetricType::GAUGE, name, help)
    }

    /// Begins a histogram.
    pub fn histogram(&mut self, name: &str, help: &str) -> Family<'_> {
        self.begin(MetricType::HISTOGRAM, name, help)
    }

    fn begin(&mut self, kind: MetricType, wanted: &str, help: &str) -> Family<'_> {
        // A name that is used twice would fail the whole scrape, so the second gains a number.
        let (mut name, mut number) = (wanted.to_owned(), 1);
        while self.0.iter().any(|family| family.name() == name) {
            number += 1;
            name = match wanted.strip_suffix("_total") {
                Some(stem) => format!("{stem}_{number}_total"),
                None => format!("{wanted}_{number}"),
            };
        }
        let (mut family, place) = (MetricFamily::default(), self.0.len());
        family.set_name(name);
        family.set_help(help.into());
        family.set_field_type(kind);
        self.0.push(family);
        Family(&mut self.0[place])
    }

    /// The text.
    pub fn finish(mut self) -> String {
        // The encoder refuses only a metric that has no series or no name.
        self.0.retain(|family| !family.get_metric().is_empty() && !family.name().is_empty());
        TextEncoder::new().encode_to_string(&self.0).unwrap_or_default()
    }
}

impl Family<'_> {
    /// Adds a series to a counter or a gauge.
    pub fn value<N: Into<String>, V: Into<String>>(
        &mut self,
        labels: impl IntoIterator<Item = (N, V)>,
        value: f64,
    ) {
        let (mut metric, mut counter, mut gauge) =
            (labelled(labels), Counter::default(), Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        match self.0.get_field_type() {
            MetricType::COUNTER => metric.set_counter(counter),
            _ => metric.set_gauge(gauge),
        }
        self.0.mut_metric().push(metric);
    }

    /// Adds a series to a histogram. Each of the `buckets` is a bound and the count of all values up to it.
    pub fn distribution<N: Into<String>, V: Into<String>>(
        &mut self,
        labels: impl IntoIterator<Item = (N, V)>,
        buckets: impl IntoIterator<Item = (f64, u64)>,
        count: u64,
        sum: f64,
    ) {
        let bucket = |(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let (mut metric, mut histogram) = (labelled(labels), Histogram::default());
        histogram.set_bucket(buckets.into_iter().map(bucket).collect());
        histogram.set_sample_count(count);
        histogram.set_sample_sum(sum);
        metric.set_histogram(histogram);
        self.0.mut_metric().push(metric);
    }
}

fn labelled<N: Into<String>, V: Into<String>>(labels: impl IntoIterator<Item = (N, V)>) -> Metric {
    let pair = |(name, value): (N, V)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    Metric::from_label(labels.into_iter().map(pair).collect())
}
