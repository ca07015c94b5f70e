//! Support for the tests that run perfscope against real kernels.
