//! The system call, block and KVM analyzers.

pub(crate) mod calls;
mod kvm_exit;

use perfscope_analyzers::requests::{BlockDevice, BlockTrace, KvmMmu};

use self::calls::{NestedTraceArgs, SyscallsArgs};
use self::kvm_exit::{BpfKvmExitArgs, KvmExitArgs};
use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::values::nanoseconds;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time system calls and count their errors, by name
    Syscalls(SyscallsArgs),
    /// Build a call tree, with times, from entry and exit events
    NestedTrace(NestedTraceArgs),
    /// Time each stage of block requests
    Blktrace(BlktraceArgs),
    /// Count and time the exits of virtual CPUs, by reason
    KvmExit(KvmExitArgs),
    /// As kvm-exit in eBPF, with each slow exit's time runnable and asleep
    #[command(name = "bpf:kvm_exit")]
    BpfKvmExit(BpfKvmExitArgs),
    /// Count the page tables that KVM builds for its guests (x86)
    Kvmmmu(KvmmmuArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Syscalls(args) => args.run(),
            Self::NestedTrace(args) => args.run(),
            Self::Blktrace(args) => args.run(),
            Self::KvmExit(args) => args.run(),
            Self::BpfKvmExit(args) => args.run(),
            Self::Kvmmmu(args) => args.run(),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct BlktraceArgs {
    /// Disks or partitions, as /dev/sda1, sda1 or 8:1 [default: every disk]
    #[arg(short, long = "device", value_name = "LIST", value_delimiter = ',')]
    devices: Vec<String>,
    /// Print each stage that takes longer, with the task that made the request (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    /// Rows for each thread that makes requests
    #[arg(long)]
    perins: bool,
    #[command(flatten)]
    shared: Shared,
}

impl BlktraceArgs {
    fn run(self) -> Outcome {
        // A recording's numbers may be another machine's.
        let find = |text: &String| {
            let recorded =
                BlockDevice::parse_number(text).filter(|_| self.shared.files.input.is_some());
            recorded.unwrap_or_else(|| BlockDevice::find(text))
        };
        let trace = BlockTrace::new(self.devices.iter().map(find).collect::<Result<_, _>>()?)
            .names_from(BlockDevice::disks())
            .slower_than_ns(self.than)
            .per_thread(self.perins)
            .stacks(self.shared.wants_stacks());
        self.shared.run(trace)
    }
}

#[derive(clap::Args)]
pub(crate) struct KvmmmuArgs {
    /// Also count the page table entries that are set
    #[arg(long)]
    spte: bool,
    /// Also count the entries that are marked as emulated I/O
    #[arg(long)]
    mmio: bool,
    /// Add a row for each guest frame
    #[arg(long)]
    detail: bool,
    /// Rows for each thread
    #[arg(long)]
    perins: bool,
    #[command(flatten)]
    shared: Shared,
}

impl KvmmmuArgs {
    fn run(self) -> Outcome {
        if self.shared.output.heatmap.is_some() {
            return Err(Failure::usage(
                "kvmmmu counts and times nothing that a heat map could draw; kvm-exit times the faults",
            ));
        }
        let mmu = KvmMmu::new()
            .entries(self.spte)
            .mmio(self.mmio)
            .by_frame(self.detail)
            .per_thread(self.perins);
        self.shared.run(mmu)
    }
}
