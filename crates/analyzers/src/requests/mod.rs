//! How long requests take: system calls, nested kernel work, block I/O and the exits of virtual machines.
//!
//! All of them pair a start with its end as [`pairing`](crate::pairing) does, so no time spans lost events.

mod block;
mod io_times;
mod kvm;
mod nested;
mod payload;
mod slow;
mod syscalls;
mod thread;

pub use self::block::{BlockDevice, BlockTrace};
pub use self::io_times::IoTimes;
pub use self::kvm::{KvmExits, KvmMmu};
pub use self::nested::{NestedTrace, NestedView};
pub use self::syscalls::Syscalls;
