//! Keeping events as `perf.data`, and printing them as perf does.
