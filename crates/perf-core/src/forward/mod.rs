//! Events that cross from one host to another.
