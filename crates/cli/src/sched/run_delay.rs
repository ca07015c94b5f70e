//! `rundelay`.

use perfscope_analyzers::TypedEvent;
use perfscope_analyzers::pairing::DetailOptions;
use perfscope_analyzers::sched::RunDelay;

use super::{name_glob, refuse_exclusions};
use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};
use crate::in_kernel::EngineOptions;
use crate::values::nanoseconds;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// More events for --detail, marked //untraced/; the wakeups and switches need not be named
    #[arg(short, long = "event", value_name = "LIST")]
    events: Vec<String>,
    /// Print each longer wait, with who held the CPU (a bare number is nanoseconds)
    #[arg(long, value_name = "TIME", value_parser = nanoseconds, group = "threshold")]
    than: Option<u64>,
    /// As --than, and print no table for an interval without such a wait
    #[arg(long, value_name = "TIME", value_parser = nanoseconds, group = "threshold")]
    only_than: Option<u64>,
    /// Print what happened during those waits: -TIME, +TIME, samecpu, samepid, sametid, samekey, 1, 2, hide<TIME
    #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "", requires = "threshold")]
    detail: Option<DetailOptions>,
    /// Only tasks with these names; globs are allowed
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = name_glob)]
    filter: Vec<String>,
    /// A row for each thread
    #[arg(long)]
    perins: bool,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    shared: Shared,
}

impl Args {
    pub(super) fn run(self) -> Outcome {
        refuse_exclusions(&self.shared)?;
        let (mut stacks, mut context) = (self.shared.wants_stacks(), Vec::new());
        for list in &self.events {
            for event in TypedEvent::parse_list(list, "rundelay", &["key", "untraced"])? {
                if event.spec().has("untraced") && !event.spec().has("key") {
                    context.push(event);
                } else {
                    check_own(&event)?;
                    stacks |= event.request().stack.is_some();
                }
            }
        }
        let analyzer = RunDelay::new().comms(self.filter).per_thread(self.perins).stacks(stacks);
        let analyzer = match self.detail {
            Some(options) => analyzer.detail(options, context),
            None if context.is_empty() => analyzer,
            None => {
                return Err(Failure::usage(
                    "untraced events are shown only by --than with --detail",
                ));
            }
        };
        let than_ns = self.than.or(self.only_than);
        self.engine
            .run(analyzer.slower_than_ns(than_ns).only_slow(self.only_than.is_some()), &self.shared)
    }
}

/// perf-prof has its users type the events that are watched here anyway.
fn check_own(event: &TypedEvent) -> Result<(), Failure> {
    const OWN: [&str; 6] = [
        "sched_switch",
        "sched_wakeup",
        "sched_wakeup*",
        "sched_wakeup_new",
        "sched_waking",
        "sched_wak*",
    ];
    let spec = event.spec();
    let is_usual = |(name, value): (&str, &str)| match name {
        "key" => matches!(value, "pid" | "prev_pid" | "next_pid"),
        _ => name == "stack",
    };
    let refusal = if !spec.name().strip_prefix("sched:").is_some_and(|name| OWN.contains(&name)) {
        "rundelay pairs only wakeups and switches, and needs no -e; mark an event for --detail as //untraced/, with no key"
    } else if spec.filter().is_some() {
        "rundelay has to see every wakeup and switch; choose tasks with -p, -t or --filter NAMES"
    } else if !spec.attributes().all(is_usual) {
        "on its own events rundelay takes only `stack`, and a key that is the task's pid"
    } else {
        return Ok(());
    };
    Err(Failure::usage(format!("in '{spec}': {refusal}")))
}
