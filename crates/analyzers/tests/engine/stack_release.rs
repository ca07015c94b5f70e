//! A long run frees the stacks that its analyzer is done with, and gives the same answers.

use perfscope_analyzers::diagnose::Diagnose;
use perfscope_analyzers::memory::{Allocator, Kmemleak, Kmemprof};
use perfscope_analyzers::pairing::MultiTrace;
use perfscope_analyzers::query::Sql;
use perfscope_analyzers::report::Report;
use perfscope_analyzers::requests::{NestedTrace, Syscalls};
use perfscope_analyzers::sched::{OffCpu, RunDelay, TaskState};
use perfscope_analyzers::system::CpuUtil;
use perfscope_analyzers::{Analyzer, Context, CpuProfile, Needs, Run, StackId, TypedEvent};
use perfscope_core::attr::sample::{CALLCHAIN, TIME};
use perfscope_core::attr::software::CPU_CLOCK;
use perfscope_core::{Event, Exclude, Privilege, Result, Slot, Target};

use crate::flood::{Flood, STEP_NS, Seen, catalog, software, text_of, tracepoint};

const SAMPLES: u64 = 150_000;

/// Notes the highest id that a stack gets. It may hide that the analyzer can release them.
struct Watched<'a> {
    analyzer: Box<dyn Analyzer>,
    releases: bool,
    highest: &'a mut usize,
}

impl Analyzer for Watched<'_> {
    fn needs(&self, target: &Target) -> Needs {
        self.analyzer.needs(target)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.analyzer.bind(slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.analyzer.event(slot, event, cx);
        *self.highest =
            cx.stack(event).unwrap_or_else(|| cx.leaf(event)).index().max(*self.highest);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        self.releases.then(|| self.analyzer.release_stacks())?
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.analyzer.tick(cx)
    }
}

/// Each sample has an address of its own, and every seventh lies in the kernel.
fn run(analyzer: Box<dyn Analyzer>, releases: bool) -> (String, usize) {
    let events = catalog([
        tracepoint("sched:sched_switch prev_comm prev_pid prev_state next_comm next_pid"),
        tracepoint("sched:sched_wakeup comm pid"),
        software("cpu-clock", CPU_CLOCK, STEP_NS),
    ]);
    let mut highest = 0;
    let watched = Watched { analyzer, releases, highest: &mut highest };
    let run = Run::new(Target::machine()).interval_ns(Some(5000 * STEP_NS));
    let seen = Seen::by(run, events, watched, |flood| {
        flood.fire(0, 0, &[text_of(0), 0, 0, text_of(1), 1]);
        for number in 0..SAMPLES {
            let mut sample = Event::new(2, 0, 0, 1, 1, &[]);
            (sample.privilege, sample.ip) = match number % 7 {
                0 => (Privilege::Kernel, 0xffff_ffff_8100_0000 + number),
                _ => (Privilege::User, 0x1000 + number),
            };
            sample.period = STEP_NS;
            flood.send(sample);
        }
    });
    assert_eq!(seen.size("summary", "events").1, SAMPLES + 1);
    (format!("{:?}", seen.tables), highest)
}

#[test]
fn endless_new_stacks_take_the_places_of_those_that_were_reported() {
    let analyzers: [fn() -> Box<dyn Analyzer>; 3] = [
        || Box::new(CpuProfile::new(CpuProfile::DEFAULT_HZ)),
        || Box::new(Diagnose::new()),
        || Box::new(CpuUtil::new(1, Exclude::default())),
    ];
    for analyzer in analyzers {
        let [(freed, few), (kept, all)] = [true, false].map(|releases| run(analyzer(), releases));
        assert!(few < 75_000 && all >= SAMPLES as usize - 1, "{few} and {all} stacks");
        assert!(freed == kept, "the tables differ");
    }
}

/// Every event has a stack of its own. Task 1 makes calls and sleeps, and one call and one sleep span all reports.
fn run_pairs(analyzer: Box<dyn Analyzer>, releases: bool) -> (String, usize) {
    const ROUNDS: u64 = 600;
    let mut events = catalog([
        tracepoint("sched:sched_switch prev_comm prev_pid prev_state next_comm next_pid"),
        tracepoint("sched:sched_wakeup comm pid"),
        tracepoint("raw_syscalls:sys_enter id"),
        tracepoint("raw_syscalls:sys_exit id ret"),
    ]);
    events.events.iter_mut().for_each(|event| event.attr.sample_type = CALLCHAIN | TIME);
    let mut highest = 0;
    let watched = Watched { analyzer, releases, highest: &mut highest };
    let run = Run::new(Target::machine()).interval_ns(Some(100 * STEP_NS));
    let seen = Seen::by(run, events, watched, |flood| {
        flood.depth = 100;
        let sleep = |flood: &mut Flood<'_>, tid: u32| {
            flood.fire(2, tid, &[0]);
            flood.fire(0, tid, &[text_of(tid), tid.into(), 1, text_of(0), 0]);
        };
        let wake = |flood: &mut Flood<'_>, tid: u32| {
            flood.fire(1, 0, &[text_of(tid), tid.into()]);
            flood.fire(0, 0, &[text_of(0), 0, 0, text_of(tid), tid.into()]);
            flood.fire(3, tid, &[0, 0]);
        };
        sleep(flood, 2);
        for _ in 0..ROUNDS {
            sleep(flood, 1);
            wake(flood, 1);
        }
        sleep(flood, 1);
        wake(flood, 2);
    });
    assert_eq!(seen.size("summary", "events").1, 5 * ROUNDS + 7);
    (format!("{:?}", seen.tables), highest)
}

#[test]
fn analyzers_of_waits_free_reported_stacks_and_keep_those_of_open_pairs() {
    const ENTER: &str = "raw_syscalls:sys_enter//stack/";
    fn typed(list: &str) -> Vec<TypedEvent> {
        TypedEvent::parse_list(list, "any", &[]).unwrap()
    }
    fn calls() -> Allocator {
        let address = Some("common_pid * 4096".into());
        Allocator::events(typed(ENTER), typed("raw_syscalls:sys_exit"), address).unwrap()
    }
    let analyzers: [fn() -> Box<dyn Analyzer>; 9] = [
        || Box::new(Kmemleak::new(calls())),
        || Box::new(Kmemprof::new(calls())),
        || Box::new(OffCpu::new().wakers(true)),
        || Box::new(TaskState::new().stacks(true)),
        || Box::new(RunDelay::new().stacks(true)),
        || Box::new(Syscalls::new().stacks(true)),
        || Box::new(MultiTrace::parse(&[ENTER, "raw_syscalls:sys_exit"], false).unwrap()),
        || {
            Box::new(
                NestedTrace::new(vec![typed(&format!("{ENTER},raw_syscalls:sys_exit"))]).unwrap(),
            )
        },
        || {
            let both = typed(&format!("{ENTER},raw_syscalls:sys_exit"));
            Box::new(Sql::new(both).query("SELECT sum(length(_stack)) FROM sys_enter"))
        },
    ];
    for (number, analyzer) in analyzers.into_iter().enumerate() {
        let [(freed, few), (kept, all)] = [true, false].map(|it| run_pairs(analyzer(), it));
        assert!(few < 1000 && all >= 1200, "{number}: {few} and {all} stacks");
        assert!(freed == kept, "{number}: the tables differ");
    }
}
