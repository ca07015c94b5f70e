//! Leaks, allocations and page faults.
