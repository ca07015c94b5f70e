//! What virtual machines cost their host.

mod exits;
mod mmu;
mod reason;

pub use exits::KvmExits;
pub use mmu::KvmMmu;
