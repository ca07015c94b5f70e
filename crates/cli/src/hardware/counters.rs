//! The commands that need a PMU.

use std::fs;

use perfscope_analyzers::hardware::{MemoryAccess, Processor, SplitLock};
use perfscope_analyzers::system::CountTable;
use perfscope_core::Notice;
use perfscope_core::counters::Pmus;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::notices::tell;
use crate::system::run_counts;

/// This machine's processor, unless a recording is to be read.
fn processor(shared: &Shared) -> Option<Processor> {
    let read = || Processor::from_cpuinfo(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    shared.files.input.is_none().then(read)
}

#[derive(clap::Args)]
pub(crate) struct CountArgs {
    #[command(flatten)]
    shared: Shared,
}

impl CountArgs {
    pub(super) fn run(
        self,
        table: impl FnOnce(&Pmus, Processor) -> perfscope_core::Result<CountTable>,
    ) -> Outcome {
        let processor = processor(&self.shared).unwrap_or(Processor::Other);
        run_counts(table(&Pmus::this_machine(), processor)?, &self.shared)
    }
}

#[derive(clap::Args)]
pub(crate) struct StoreArgs {
    /// Sample one access in this many
    #[arg(short = 'T', long, value_name = "N", default_value_t = 10_007, conflicts_with = "input", value_parser = clap::value_parser!(u64).range(1..))]
    trigger: u64,
    /// Print each access that took more cycles than this
    #[arg(long, value_name = "CYCLES")]
    than: Option<u64>,
    /// Give each CPU its own rows
    #[arg(long)]
    perins: bool,
    #[command(flatten)]
    shared: Shared,
}

impl StoreArgs {
    pub(super) fn run(self) -> Outcome {
        self.sample(match self.shared.files.input {
            Some(_) => MemoryAccess::recorded(false),
            None => MemoryAccess::stores(&Pmus::this_machine(), self.trigger)?,
        })
    }

    fn sample(&self, accesses: MemoryAccess) -> Outcome {
        let accesses = accesses.slower_than_cycles(self.than).per_cpu(self.perins);
        self.shared.run(accesses.stacks(self.shared.wants_stacks()))
    }
}

#[derive(clap::Args)]
pub(crate) struct LoadArgs {
    /// Sample only loads that take more cycles than this
    #[arg(long, value_name = "CYCLES", default_value_t = 30, conflicts_with = "input", value_parser = clap::value_parser!(u16).range(3..))]
    ldlat: u16,
    #[command(flatten)]
    access: StoreArgs,
}

impl LoadArgs {
    pub(super) fn run(self) -> Outcome {
        self.access.sample(match self.access.shared.files.input {
            Some(_) => MemoryAccess::recorded(true),
            None => MemoryAccess::loads(&Pmus::this_machine(), self.ldlat, self.access.trigger)?,
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct SplitLockArgs {
    /// Sample one split lock in this many
    #[arg(short = 'T', long, value_name = "N", default_value_t = 1, conflicts_with = "input", value_parser = clap::value_parser!(u64).range(1..))]
    trigger: u64,
    /// Give each CPU its own row (always done)
    #[arg(long = "perins")]
    _perins: bool,
    /// Make ten split locks a second, to see that they are found
    #[arg(long, conflicts_with_all = ["input", "pids", "tids", "cgroups", "words"])]
    test: bool,
    #[command(flatten)]
    shared: Shared,
}

impl SplitLockArgs {
    pub(super) fn run(self) -> Outcome {
        let processor = processor(&self.shared);
        let large_cores = fs::read_to_string("/sys/bus/event_source/devices/cpu_core/cpus").ok();
        let large_cores =
            large_cores.filter(|_| processor.is_some()).map(|cpus| cpus.parse()).transpose()?;
        if let Some(cpus) = &large_cores {
            tell(Notice::new(
                "counter_partial",
                format!("only the large cores, {cpus}, count split locks"),
            ));
        }
        let locks = SplitLock::new(processor, self.trigger, self.shared.wants_stacks())?;
        if self.test {
            make_split_locks()?;
        }
        self.shared.run(locks.cpus(large_cores))
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn make_split_locks() -> Result<(), Failure> {
    #[repr(align(64))]
    struct TwoLines([u8; 128]);
    std::thread::Builder::new().name("split-lock-test".into()).spawn(|| {
        let mut lines = TwoLines([0; 128]);
        loop {
            std::thread::sleep(std::time::Duration::from_millis(100));
            // SAFETY: the four bytes lie inside `lines`, which only this thread uses.
            unsafe {
                std::arch::asm!("lock inc dword ptr [{}]", in(reg) lines.0[62..].as_mut_ptr())
            };
        }
    })?;
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn make_split_locks() -> Result<(), Failure> {
    Err(Failure::new("only x86 has split locks"))
}
