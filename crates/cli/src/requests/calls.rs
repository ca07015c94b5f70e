//! `syscalls` and `nested-trace`, which `multi-trace --impl` also reaches.

use perfscope_analyzers::TypedEvent;
use perfscope_analyzers::pairing::DetailOptions;
use perfscope_analyzers::requests::{IoTimes, NestedTrace, NestedView, Syscalls};

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::in_kernel::EngineOptions;
use crate::values::nanoseconds;

/// What `nested-trace` watches when no event is named.
const INTERRUPT_WORK: [&str; 4] = [
    "irq:irq_handler_entry,irq:irq_handler_exit",
    "irq:softirq_entry,irq:softirq_exit",
    "timer:hrtimer_expire_entry,timer:hrtimer_expire_exit",
    "timer:timer_expire_entry,timer:timer_expire_exit",
];

#[derive(clap::Args)]
pub(crate) struct CallOptions {
    /// Print each call that takes longer (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds)]
    pub(crate) than: Option<u64>,
    /// Print what happened during those calls: -TIME, +TIME, samecpu, samepid, sametid, samekey, 1, 2, hide<TIME
    #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "", requires = "than")]
    pub(crate) detail: Option<DetailOptions>,
    /// Rows for each thread, or for each of whatever the calls are kept apart by
    #[arg(long)]
    pub(crate) perins: bool,
}

impl CallOptions {
    pub(crate) fn run_syscalls(
        &self,
        lists: &[String],
        key: Option<&str>,
        engine: &EngineOptions,
        shared: &Shared,
    ) -> Outcome {
        if key.is_some_and(|key| key != "common_pid") {
            return Err(Failure::usage(
                "calls are paired by thread, so the only key is common_pid",
            ));
        }
        let events = shared.events(lists, "syscalls", Syscalls::ATTRIBUTES)?;
        self.refuse_unshown(&events)?;
        let calls = Syscalls::new().events(events)?.stacks(shared.wants_stacks());
        engine.run(
            calls.per_thread(self.perins).slower_than_ns(self.than).detail(self.detail),
            shared,
        )
    }

    pub(crate) fn run_nested(
        &self,
        lists: &[String],
        key: Option<String>,
        view: NestedView,
        shared: &Shared,
    ) -> Outcome {
        let parse = |list| {
            shared.events(std::slice::from_ref(list), "nested-trace", NestedTrace::ATTRIBUTES)
        };
        let lists = lists.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        self.refuse_unshown(lists.iter().flatten())?;
        let trace = NestedTrace::new(lists)?.key(key).view(view);
        shared.run(trace.per_instance(self.perins).slower_than_ns(self.than).detail(self.detail))
    }

    fn refuse_unshown<'a>(
        &self,
        events: impl IntoIterator<Item = &'a TypedEvent>,
    ) -> Result<(), Failure> {
        match events.into_iter().find(|event| event.spec().has("untraced") || event.is_fed()) {
            Some(event) if self.detail.is_none() => Err(Failure::usage(format!(
                "'{}' is untraced, so only --than with --detail would show it",
                event.spec()
            ))),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Place {
    /// Each file, pipe or device, by its path
    File,
    /// Each socket's other end, by its address
    Peer,
}

#[derive(clap::Args)]
pub(crate) struct SyscallsArgs {
    /// Say where the I/O goes, with its time and bytes, in place of a row for each call
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',', conflicts_with_all = ["events", "key", "detail"])]
    by: Vec<Place>,
    /// Optional: raw_syscalls:sys_enter or sys_exit with a filter, or untraced events for --detail
    #[arg(short, long = "event", value_name = "LIST")]
    events: Vec<String>,
    #[arg(short, long, hide = true)]
    key: Option<String>,
    #[command(flatten)]
    calls: CallOptions,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    shared: Shared,
}

impl SyscallsArgs {
    pub(super) fn run(self) -> Outcome {
        if !self.by.is_empty() {
            let times = IoTimes::new().stacks(self.shared.wants_stacks());
            let times = times
                .by_file(self.by.contains(&Place::File))
                .by_peer(self.by.contains(&Place::Peer));
            let times = times.per_thread(self.calls.perins).slower_than_ns(self.calls.than);
            return self.engine.run_calls(times, &self.shared);
        }
        self.calls.run_syscalls(&self.events, self.key.as_deref(), &self.engine, &self.shared)
    }
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Implementation {
    /// The call tree, with counts
    Call,
    /// The call tree, with times
    #[default]
    CallDelay,
    /// A row for each pair of events
    Delay,
}

#[derive(clap::Args)]
pub(crate) struct NestedTraceArgs {
    /// An entry event and its exit; repeatable [default: interrupts, softirqs and timers]
    #[arg(short, long = "event", value_name = "ENTRY,EXIT")]
    events: Vec<String>,
    /// What calls nest within, for events with no key= [default: the thread]
    #[arg(short, long, value_name = "EXPR")]
    key: Option<String>,
    /// What to report
    #[arg(long = "impl", value_name = "KIND", value_enum, default_value_t)]
    implementation: Implementation,
    #[command(flatten)]
    calls: CallOptions,
    #[command(flatten)]
    shared: Shared,
}

impl NestedTraceArgs {
    pub(super) fn run(mut self) -> Outcome {
        if self.events.is_empty() {
            self.events = INTERRUPT_WORK.map(String::from).into();
        }
        let view = match self.implementation {
            Implementation::Call => NestedView::Calls,
            Implementation::CallDelay => NestedView::Times,
            Implementation::Delay => NestedView::Flat,
        };
        self.calls.run_nested(&self.events, self.key, view, &self.shared)
    }
}
