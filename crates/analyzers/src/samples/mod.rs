//! Recorded samples as tables, call trees, annotated code and differences.
