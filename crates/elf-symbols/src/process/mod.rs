//! Processes: what is mapped where, and how to reach their files.

pub(crate) mod address_space;
pub(crate) mod mapping;
pub(crate) mod root;
pub(crate) mod vdso;
