#![doc = include_str!("../README.md")]

mod chart;
#[cfg(feature = "exporter")]
pub mod exporter;
mod exposition;
mod latest;
mod metric;
mod parse;
#[cfg(feature = "perf")]
pub mod perf;

pub use chart::BandwidthChart;
pub use latest::Latest;
pub use metric::{Metric, Sample, Scope};
pub use parse::{BadLine, Event, NoTable, Parser, Preamble};
