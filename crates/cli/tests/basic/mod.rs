//! `profile`, `trace`, `multi-trace` and `demo` on real kernels, against answers known beforehand.
mod errors;
mod faults;
mod known_answers;
mod limits;
mod loss;
mod memory_limit;
mod old_kernel;
mod ordinary_user;
mod targets;
mod whole_target;
mod workload;
