//! From the kernel's ring to the output, a steady stream allocates nothing.
//!
//! The tests run alone, since the programs that others start and load enter the stream, and their names take memory.

use std::io;

use perfscope_analyzers::pairing::MultiTrace;
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::Report;
use perfscope_analyzers::{Analyzer, Context, Needs, Run, Trace, TypedEvent};
use perfscope_core::{Event, Result, Slot, Target};
use perfscope_testkit::{Workload, require, thread_allocations};

const WARM_UP: usize = 2_000;
const MEASURED: usize = 10_000;

/// Notes the thread's count of allocations as events go by.
struct Metered<A> {
    inner: A,
    counts: Vec<u64>,
}

impl<A: Analyzer> Analyzer for Metered<A> {
    fn needs(&self, target: &Target) -> Needs {
        self.inner.needs(target)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.inner.bind(slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.inner.event(slot, event, cx);
        self.counts.push(thread_allocations());
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.inner.tick(cx)
    }
}

fn allocations(analyzer: impl Analyzer, format: Format) -> u64 {
    // The pauses make the stream span many batches.
    let source = "#include <unistd.h>\nint main(void) { for (int i = 0; i < 12000; i++) { getppid(); if (i % 2000 == 0) usleep(30000); } }";
    let mut metered = Metered { inner: analyzer, counts: Vec::with_capacity(100_000) };
    let target = Target::command([Workload::c("steady", source).build()]);
    Run::new(target).live(&mut metered, &mut Renderer::new(io::sink(), format)).unwrap();
    metered.counts[WARM_UP + MEASURED - 1] - metered.counts[WARM_UP]
}

#[test]
fn host_tracing_allocates_nothing() {
    require!(tracepoints(), program("cc"));
    for format in [Format::Text, Format::Json, Format::Csv] {
        let events = TypedEvent::parse_list(
            "syscalls:sys_enter_getppid/common_pid*2>0/stack/",
            "trace",
            &[],
        )
        .unwrap();
        assert_eq!(allocations(Trace::new(events), format), 0, "{format}");
    }
}

#[test]
fn host_tracing_calls_allocates_nothing() {
    require!(tracepoints(), program("cc"));
    for format in [Format::Text, Format::Json] {
        let calls = perfscope_analyzers::CallTrace::new().calls("getppid".parse().unwrap());
        assert_eq!(allocations(calls, format), 0, "{format}");
    }
}

#[test]
fn host_pairing_allocates_nothing() {
    require!(tracepoints(), program("cc"));
    let pairs =
        MultiTrace::parse(&["syscalls:sys_enter_getppid", "syscalls:sys_exit_getppid"], false)
            .unwrap();
    // A histogram grows when a latency falls outside all earlier ones, at most once for each power of two.
    let grown = allocations(pairs.slower_than_ns(0), Format::Text);
    assert!(grown <= 24, "{grown} allocations in {MEASURED} events");
}
