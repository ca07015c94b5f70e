//! Counts and samples of the machine as a whole.
