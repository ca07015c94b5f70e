//! Dynamic probes, from the names that people type to tracepoints.
