//! eBPF programs and their maps.
