//! The memory and whole-machine analyzers.

mod counts;
mod kcore;
mod memory;
mod overhead;
mod timer;

pub(crate) use self::counts::run_counts;
pub(crate) use self::overhead::OverheadOptions;
pub(crate) use self::timer::{TimerArgs, keep_every_tick, watch_whole_cpus};
use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Find memory that is allocated and never freed, in the kernel or with --malloc in a program
    Kmemleak(memory::KmemleakArgs),
    /// Sum allocations and frees by stack, in the kernel or with --malloc in a program
    Kmemprof(memory::KmemprofArgs),
    /// Print each page fault, or sum them by stack or mapping
    PageFaults(memory::PageFaultsArgs),
    /// Count switches, faults, interrupts, packets and pages on each CPU
    PercpuStat(counts::PercpuStatArgs),
    /// Split each CPU's time between programs, the kernel and guests
    CpuUtil(counts::CpuUtilArgs),
    /// Count events in short slices of time, cut by a kernel timer
    Hrcount(timer::HrcountArgs),
    /// Sample the CPU at each tick of a timer at which a condition on counts holds
    Hrtimer(timer::HrtimerArgs),
    /// Tell whether events are lost or come out of order
    EventCare(counts::EventCareArgs),
    /// Print new kernel symbols, BPF programs, cgroups and patches to kernel code
    Misc(counts::MiscArgs),
    /// Read the kernel's memory
    Kcore(kcore::KcoreArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Kmemleak(args) => args.run(),
            Self::Kmemprof(args) => args.run(),
            Self::PageFaults(args) => args.run(),
            Self::PercpuStat(args) => args.run(),
            Self::CpuUtil(args) => args.run(),
            Self::Hrcount(args) => args.run(),
            Self::Hrtimer(args) => args.run(),
            Self::EventCare(args) => args.run(),
            Self::Misc(args) => args.run(),
            Self::Kcore(args) => args.run(),
        }
    }
}
