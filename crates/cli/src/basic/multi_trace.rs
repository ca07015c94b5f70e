//! The `multi-trace` command.

use perfscope_analyzers::memory::{Allocator, Kmemprof};
use perfscope_analyzers::pairing::{DetailOptions, Measure, MultiTrace};
use perfscope_analyzers::requests::NestedView;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::in_kernel::{EngineName, EngineOptions};
use crate::requests::calls::CallOptions;
use crate::values::nanoseconds;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Implementation {
    /// The time from start to end
    #[default]
    Delay,
    /// How many starts found an end, and which did not
    Pair,
    /// Times and errors by system call, as `syscalls`
    Syscalls,
    /// Bytes allocated and freed by stack, as `kmemprof`
    Kmemprof,
    /// A call tree of entry and exit events, as `nested-trace`
    Call,
    /// The same with times
    CallDelay,
}

#[derive(clap::Args)]
pub(crate) struct MultiTraceArgs {
    /// One stage: a list of alternative events. Give two or more
    #[arg(short, long = "event", value_name = "LIST", required = true)]
    events: Vec<String>,
    /// What ties a start to its end, for events with no key= [default: the thread or the CPU]
    #[arg(short, long, value_name = "EXPR")]
    key: Option<String>,
    /// What to make of the pairs
    #[arg(long = "impl", value_name = "KIND", value_enum, default_value_t)]
    implementation: Implementation,
    /// Print each pair that takes longer (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    than: Option<u64>,
    /// As --than, and print no table for an interval without such a pair
    #[arg(long, value_name = "TIME", value_parser = nanoseconds, conflicts_with = "than")]
    only_than: Option<u64>,
    /// Print each pair that takes less
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    lower: Option<u64>,
    /// Print what happened during those pairs: -TIME, +TIME, samecpu, samepid, sametid, samekey, 1, 2, hide<TIME
    #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    detail: Option<DetailOptions>,
    /// A row for each key
    #[arg(long)]
    perins: bool,
    /// Lead from the last stage back to the first; with one stage, pair each event with the next
    #[arg(long)]
    cycle: bool,
    #[command(flatten)]
    shared: Shared,
}

impl MultiTraceArgs {
    pub(super) fn run(self) -> Outcome {
        let than = self.than.or(self.only_than);
        if self.detail.is_some() && than.or(self.lower).is_none() {
            return Err(Failure::usage(
                "--detail shows what happened during the pairs that --than or --lower picks; give one",
            ));
        }
        let measure = match self.implementation {
            Implementation::Delay => Measure::Delay,
            Implementation::Pair => Measure::Pair,
            Implementation::Syscalls => {
                return self.as_calls()?.run_syscalls(
                    &self.events,
                    self.key.as_deref(),
                    &EngineOptions { engine: EngineName::Ring, bpf_entries: None },
                    &self.shared,
                );
            }
            Implementation::Kmemprof => return self.run_kmemprof(),
            Implementation::Call => return self.run_nested(NestedView::Calls),
            Implementation::CallDelay => return self.run_nested(NestedView::Times),
        };
        if self.cycle && measure != Measure::Delay {
            return Err(Failure::usage("--cycle goes with --impl delay"));
        }
        let stage = |list: &String| {
            self.shared.events(std::slice::from_ref(list), "multi-trace", MultiTrace::ATTRIBUTES)
        };
        let stages = self.events.iter().map(stage).collect::<Result<Vec<_>, _>>()?;
        let pairs = MultiTrace::new(stages, self.cycle || self.shared.wants_help())?
            .measure(measure)
            .per_key(self.perins)
            .slower_than_ns(than)
            .only_slow(self.only_than.is_some())
            .faster_than_ns(self.lower)
            .detail(self.detail);
        self.shared.run(self.key.iter().fold(pairs, MultiTrace::key))
    }

    fn run_kmemprof(self) -> Outcome {
        let CallOptions { than: None, perins: false, .. } = self.as_calls()? else {
            return Err(Failure::usage(
                "--impl kmemprof sums bytes by stack, and takes neither --than nor --perins",
            ));
        };
        let [allocations, frees] = &self.events[..] else {
            return Err(Failure::usage("--impl kmemprof takes two lists: -e ALLOCATIONS -e FREES"));
        };
        let parse = |list| {
            self.shared.events(std::slice::from_ref(list), "kmemprof", Allocator::ATTRIBUTES)
        };
        self.shared.run(Kmemprof::new(Allocator::events(
            parse(allocations)?,
            parse(frees)?,
            self.key.clone(),
        )?))
    }

    fn run_nested(&self, view: NestedView) -> Outcome {
        self.as_calls()?.run_nested(&self.events, self.key.clone(), view, &self.shared)
    }

    fn as_calls(&self) -> Result<CallOptions, Failure> {
        if self.only_than.is_some() || self.lower.is_some() || self.cycle {
            return Err(Failure::usage("--only-than, --lower and --cycle go with --impl delay"));
        }
        Ok(CallOptions { than: self.than, detail: self.detail, perins: self.perins })
    }
}
