//! Summaries that eBPF makes in the kernel.
