//! The metrics that were asked for by name, for each CPU or thread.

use perfscope_core::counters::{Count, Metric};

use super::lines::Line;

pub(super) struct Derived<'a> {
    pub(super) metric: &'a Metric,
    /// A line of the same CPU or thread.
    pub(super) line: usize,
    /// Without a value, what it lacks.
    pub(super) value: Result<f64, Count>,
    /// That of the event that ran least.
    pub(super) running_share: f64,
}

impl Derived<'_> {
    /// Its name, and the kind of core if it is about one.
    pub(super) fn label(&self) -> String {
        match self.metric.pmu {
            Some(pmu) => format!("{pmu}/{}/", self.metric.name),
            None => self.metric.name.into(),
        }
    }
}

pub(super) fn of<'a>(metrics: &'a [Metric], lines: &[Line<'_>]) -> Vec<Derived<'a>> {
    let (mut derived, mut first) = (Vec::new(), 0);
    for peers in lines.chunk_by(|a, b| a.instance == b.instance) {
        for metric in metrics {
            let used = || peers.iter().filter(|line| metric.uses(line.counter));
            let counts: Vec<_> =
                used().filter_map(|line| Some((line.counter, line.count.value()?))).collect();
            // An event that the machine lacks has one line for all CPUs and threads.
            let is_lacked = lines
                .iter()
                .take_while(|line| line.instance.is_none())
                .any(|line| line.count == Count::NotSupported && metric.uses(line.counter));
            let lack = if is_lacked { Count::NotSupported } else { Count::NotCounted };
            if let Some(running_share) = used().map(|line| line.running_share).reduce(f64::min) {
                let value = metric.value(&counts).ok_or(lack);
                derived.push(Derived { metric, line: first, value, running_share });
            }
        }
        first += peers.len();
    }
    derived
}
