//! `--engine`, and the filters that run in the kernel.
