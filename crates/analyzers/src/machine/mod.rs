//! What the analyzers of whole CPUs share: timers' ticks, tables of counts, and the kernel's memory.

pub(crate) mod count_table;
mod kernel_memory;
pub(crate) mod ticks;

pub use self::count_table::CountTable;
pub use self::kernel_memory::KernelMemory;
use crate::Context;

/// The most slices in one report.
pub const MAX_SLICES: u64 = 10_000;

/// The CPUs that both the source and the user's target cover.
pub(crate) fn watched_cpus<'a>(cx: &'a Context<'_>) -> impl Iterator<Item = u32> + 'a {
    let origin = cx.origin();
    let cpus = origin.target_cpus.as_ref().unwrap_or(&origin.online_cpus);
    cpus.iter().filter(|&cpu| cx.target().has_cpu(cpu))
}
