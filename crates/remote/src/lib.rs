//! A profiling agent and its build-id collector.
