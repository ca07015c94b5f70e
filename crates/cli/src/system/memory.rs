//! The commands `kmemleak`, `kmemprof` and `page-faults`.

use perfscope_analyzers::TypedEvent;
use perfscope_analyzers::in_kernel::Engine;
use perfscope_analyzers::memory::{Allocator, FaultGrouping, Kmemleak, Kmemprof, PageFaults};
use perfscope_analyzers::probes::Heap;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::in_kernel::EngineName;
use crate::values::{nanoseconds, size};

#[derive(clap::Args)]
struct AllocatorArgs {
    /// Events that allocate, with ptr= and size= where they lack those fields [default: the kernel's slab events]
    #[arg(long, value_name = "LIST", requires = "free")]
    alloc: Vec<String>,
    /// Events that free
    #[arg(long, value_name = "LIST", requires = "alloc")]
    free: Vec<String>,
    /// Follow the target's malloc and free, in place of the kernel's
    #[arg(long, conflicts_with_all = ["alloc", "free", "key"])]
    malloc: bool,
    /// With --malloc, follow one block in this many bytes, such as 512K, and estimate the rest
    #[arg(long, value_name = "SIZE", value_parser = period, requires = "malloc")]
    sample_bytes: Option<u32>,
    /// With --malloc, where blocks are kept: in the kernel, or read from every call [default: auto]
    #[arg(
        long,
        value_enum,
        requires = "malloc",
        hide_possible_values = true,
        value_name = "auto|bpf|ring"
    )]
    engine: Option<EngineName>,
    /// The block's address, for events with no ptr= or key= [default: ptr]
    #[arg(short, long, value_name = "EXPR")]
    key: Option<String>,
}

impl AllocatorArgs {
    fn allocator(self, analyzer: &str, shared: &Shared) -> Result<Allocator, Failure> {
        if self.malloc {
            let engine = match self.engine.unwrap_or_default() {
                EngineName::Bpf if shared.files.input.is_some() => {
                    return Err(Failure::usage(
                        "eBPF runs in a live kernel, so it cannot read --input",
                    ));
                }
                EngineName::Auto => Engine::Auto,
                EngineName::Bpf => Engine::Bpf,
                EngineName::Ring => Engine::Ring,
            };
            return Ok(Allocator::heap(heap(shared)?)
                .sample_bytes(self.sample_bytes)
                .engine(engine));
        }
        if self.alloc.is_empty() && self.key.is_none() {
            return Ok(Allocator::kernel());
        }
        let parse = |lists: &[String]| {
            let parsed = lists
                .iter()
                .map(|list| TypedEvent::parse_list(list, analyzer, Allocator::ATTRIBUTES));
            parsed.collect::<Result<Vec<_>, _>>().map(|lists| lists.concat())
        };
        Ok(Allocator::events(parse(&self.alloc)?, parse(&self.free)?, self.key)?)
    }
}

fn period(text: &str) -> perfscope_core::Result<u32> {
    size(text)?.try_into().map_err(|_| perfscope_core::Error::usage("it must be below 4G"))
}

fn heap(shared: &Shared) -> Result<Heap, Failure> {
    let target =
        shared.target.with_command(if shared.wants_help() { &[] } else { &shared.words })?;
    if target.cpus.is_some() || !target.tids.is_empty() {
        return Err(Failure::usage(
            "a block may be freed by any thread on any CPU, so --malloc takes whole processes: use -p or a command, not -C or -t",
        ));
    }
    Ok(Heap::of_target())
}

#[derive(clap::Args)]
pub(crate) struct KmemleakArgs {
    #[command(flatten)]
    allocator: AllocatorArgs,
    /// List only blocks older than this (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    /// Split each leak by task name
    #[arg(long)]
    comm: bool,
    /// End with every block that is left, oldest first
    #[arg(long)]
    detail: bool,
    #[command(flatten)]
    shared: Shared,
}

impl KmemleakArgs {
    pub(super) fn run(self) -> Outcome {
        let leaks = Kmemleak::new(self.allocator.allocator("kmemleak", &self.shared)?);
        self.shared
            .run(leaks.older_than_ns(self.than).task_names(self.comm).each_block(self.detail))
    }
}

#[derive(clap::Args)]
pub(crate) struct KmemprofArgs {
    /// Give it twice: the events that allocate, then those that free
    #[arg(short, long = "event", value_name = "LIST", conflicts_with_all = ["alloc", "free", "malloc"])]
    events: Vec<String>,
    #[command(flatten)]
    allocator: AllocatorArgs,
    #[command(flatten)]
    shared: Shared,
}

impl KmemprofArgs {
    pub(super) fn run(mut self) -> Outcome {
        match &self.events[..] {
            [] => {}
            [alloc, free] => {
                (self.allocator.alloc, self.allocator.free) =
                    (vec![alloc.clone()], vec![free.clone()]);
            }
            _ => {
                return Err(Failure::usage(
                    "give -e twice: the events that allocate, then those that free; or not at all, for the kernel's",
                ));
            }
        }
        let allocator = self.allocator.allocator("kmemprof", &self.shared)?;
        self.shared.run(Kmemprof::new(allocator.free_stacks(self.shared.stacks.are_asked_for())))
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Grouping {
    /// The code that faulted
    Stack,
    /// The file or region that was touched
    Mapping,
}

#[derive(clap::Args)]
pub(crate) struct PageFaultsArgs {
    /// Sum the faults, in place of printing each
    #[arg(long, value_name = "KEY", value_enum)]
    by: Option<Grouping>,
    #[command(flatten)]
    shared: Shared,
}

impl PageFaultsArgs {
    pub(super) fn run(self) -> Outcome {
        let grouping = self.by.map(|by| match by {
            Grouping::Stack => FaultGrouping::Stack,
            Grouping::Mapping => FaultGrouping::Mapping,
        });
        self.shared.run(PageFaults::new(grouping).stacks(self.shared.wants_stacks()))
    }
}
