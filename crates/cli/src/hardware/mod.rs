//! The commands for hardware counters, breakpoints and lockups.

mod breakpoint;
mod clock;
mod counters;
mod stalls;

use perfscope_analyzers::system::CountTable;

pub(crate) use self::clock::ClockOptions;
use self::counters::{CountArgs, LoadArgs, SplitLockArgs, StoreArgs};
use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print who reads, writes or runs an address
    Breakpoint(breakpoint::BreakpointArgs),
    /// Find long stretches with interrupts off, and their stacks
    IrqOff(stalls::IrqOffArgs),
    /// Print the stacks of CPUs that are nearing a soft or hard lockup
    Watchdog(stalls::WatchdogArgs),
    /// Count cycles and instructions on each CPU
    Hwstat(CountArgs),
    /// Count hits and misses of the last-level cache
    Llcstat(CountArgs),
    /// Count hits and misses of the data TLB
    Tlbstat(CountArgs),
    /// Sample the latency of loads, by the level that served them
    LdlatLoads(LoadArgs),
    /// Sample stores, by the level that served them
    LdlatStores(StoreArgs),
    /// Find atomic operations that span two cache lines
    SplitLock(SplitLockArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Breakpoint(args) => args.run(),
            Self::IrqOff(args) => args.run(),
            Self::Watchdog(args) => args.run(),
            Self::Hwstat(args) => args.run(|pmus, _| CountTable::hwstat(pmus)),
            Self::Llcstat(args) => args.run(CountTable::llcstat),
            Self::Tlbstat(args) => args.run(CountTable::tlbstat),
            Self::LdlatLoads(args) => args.run(),
            Self::LdlatStores(args) => args.run(),
            Self::SplitLock(args) => args.run(),
        }
    }
}
