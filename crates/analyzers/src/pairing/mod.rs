//! Pairing a start with its end: the engine that all latency analyzers share, and `multi-trace`.

mod detail;
mod detail_options;
mod measure;
mod multi_trace;
mod open_pairs;
pub(crate) mod probed_calls;
mod rows;
mod stack_times;
mod stage;
mod task_fields;

pub(crate) use self::stack_times::StackTimes;
pub(crate) use detail::Detail;
pub use detail_options::DetailOptions;
pub use measure::Measure;
pub use multi_trace::MultiTrace;
pub(crate) use open_pairs::OpenPairs;
pub(crate) use rows::LatencyRows;
