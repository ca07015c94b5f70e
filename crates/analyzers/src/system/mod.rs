//! Counts and samples of the machine as a whole.

mod sample_rate;

pub use sample_rate::SampleRate;
