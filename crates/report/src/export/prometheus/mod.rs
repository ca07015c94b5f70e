//! Serves reports as Prometheus metrics.

mod metrics;
mod names;
mod server;

pub use metrics::Metrics;
pub use server::PrometheusServer;
