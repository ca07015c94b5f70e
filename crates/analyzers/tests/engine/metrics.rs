//! What Prometheus sees of a run before its end.

use perfscope_analyzers::export::Metrics;
use perfscope_analyzers::report::Report;
use perfscope_analyzers::{Analyzer, Collected, Context, Needs, Run};
use perfscope_core::{Event, EventRequest, Loss, Script, Slot, Target};

struct Silent;

impl Analyzer for Silent {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([EventRequest::tracepoint("app", "tick")])
    }

    fn event(&mut self, _slot: &Slot, _event: &Event<'_>, _cx: &mut Context<'_>) {}

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }
}

#[test]
fn loss_shows_while_the_run_lasts_and_counts_once_at_its_end() {
    let mut script = Script::default();
    script.define("app:tick", &[]).unwrap();
    for time_ns in [0, 1500, 2500] {
        script.event("app:tick", time_ns, 0, 7, &[]).unwrap();
        script.lost(Loss::new(time_ns, time_ns, 0, time_ns / 100));
    }
    let (mut output, mut metrics) = (Collected::default(), Metrics::new());
    let run = Run::new(Target::machine()).interval_ns(1000);
    run.source(&mut script, &mut Silent, &mut output).unwrap();
    let lost = |report| {
        metrics.add(report);
        let text = metrics.to_string();
        let line = text.lines().find_map(|line| line.strip_prefix("perfscope_run_lost_total "));
        line.unwrap().parse().unwrap()
    };
    assert_eq!(output.reports.iter().map(lost).collect::<Vec<u64>>(), [0, 15, 40, 40]);
}
