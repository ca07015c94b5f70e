//! The flight recorder, on a script.

use std::ops::ControlFlow;

use perfscope_analyzers::record::FlightRecorder;
use perfscope_analyzers::report::Report;
use perfscope_analyzers::{Analyzer, Collected, Context, Needs, Run};
use perfscope_core::{
    Event, EventRequest, Loss, Progress, Script, SideBand, Sink, Slot, Source, Target, UnderWay,
};
use perfscope_testkit::{perfscope, scratch, within};

const LAST_NS: u64 = 10_000;

struct SlowAtLast;

impl Analyzer for SlowAtLast {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([EventRequest::tracepoint("app", "tick")])
    }

    fn event(&mut self, _slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        if event.time_ns == LAST_NS {
            cx.mark_slow(LAST_NS - 10..LAST_NS);
        }
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }
}

#[test]
fn a_snapshot_keeps_a_gap_whose_start_has_left_memory() {
    within(128, 120, || {
        let mut script = Script::default();
        script.define("app:tick", &[]).unwrap();
        for time_ns in 1..=LAST_NS {
            script.event("app:tick", time_ns, 0, 7, &[]).unwrap();
            if time_ns == 5 {
                script.lost(Loss::new(5, 9, 2, 100));
                script.lost(Loss::new(5, LAST_NS - 1, 1, 7));
            }
        }
        let (folder, mut output) = (scratch(), Collected::default());
        let path = folder.path().join("slow");
        let recorder = FlightRecorder::new(&path).max_bytes(64 << 10);
        let run = Run::new(Target::machine()).tap(Box::new(recorder));
        run.source(&mut script, &mut SlowAtLast, &mut output).unwrap();
        assert!(output.notices.concat().contains("memory held only"), "{:?}", output.notices);

        let summary =
            perfscope!("trace", "--format", "json", "--input", path).success().row("summary");
        assert!(
            summary["lost"] == 7 && (100..1000).contains(&summary["events"].as_u64().unwrap()),
            "{summary}"
        );
    });
}

/// The threads that a recording says were blocked, with the time and their kernel functions.
#[derive(Default)]
struct Blocked(Vec<(u32, u64, Vec<u8>)>);

impl Sink for Blocked {
    fn event(&mut self, _: &Event<'_>) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        if let SideBand::UnderWay(thread) = record {
            self.0.push((thread.tid, time_ns, thread.kernel_frames.into()));
        }
    }
}

#[test]
fn a_snapshot_has_the_threads_that_were_still_blocked_as_it_begins() {
    let mut script = Script::default();
    script.define("app:tick", &[]).unwrap();
    for time_ns in 1..=LAST_NS {
        // Each of these runs once: before what memory holds, before the snapshot, and inside it.
        let tid = match LAST_NS - time_ns {
            9000 => 21,
            60 => 22,
            20 => 23,
            _ => 7,
        };
        script.event("app:tick", time_ns, 0, tid, &[]).unwrap();
        let found = match LAST_NS - time_ns {
            9995 => 20..24,
            30 => 24..25,
            _ => 0..0,
        };
        for tid in found {
            let mut thread = UnderWay::default();
            (thread.pid, thread.tid, thread.state) = (7, tid, b'D');
            thread.kernel_frames = b"wait\n";
            script.side_band(time_ns, SideBand::UnderWay(thread));
        }
    }
    let folder = scratch();
    let path = folder.path().join("slow");
    let recorder = FlightRecorder::new(&path).max_bytes(64 << 10).before_ns(40);
    let run = Run::new(Target::machine()).tap(Box::new(recorder));
    run.source(&mut script, &mut SlowAtLast, &mut Collected::default()).unwrap();

    let (mut replay, mut blocked) =
        (perfscope_core::recording::open(&path).unwrap(), Blocked::default());
    while let Progress::Until(_) = replay.advance(&mut blocked, u64::MAX).unwrap() {}
    let expected = [(20, 50), (23, 50), (24, 30)];
    assert_eq!(blocked.0, expected.map(|(tid, ago)| (tid, LAST_NS - ago, b"wait\n".to_vec())));
}
