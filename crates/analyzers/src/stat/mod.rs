//! `stat`: how often events happen.
//!
//! ```no_run
//! use perfscope_analyzers::stat::Stat;
//! use perfscope_analyzers::{Collected, Run};
//! use perfscope_core::Target;
//! use perfscope_core::counters::{CounterSource, Pmus};
//!
//! let (target, counters) = (Target::command(["ls"]), Pmus::this_machine().parse("page-faults")?);
//! let mut source = CounterSource::builder(target.clone()).open(&counters)?;
//! let (mut stat, mut output) = (Stat::of_readings(source.counters()), Collected::default());
//! Run::new(target).source(&mut source, &mut stat, &mut output)?;
//! assert!(output.table("counter").is_some());
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod derived;
mod lines;
mod list;
mod metric;
mod text;
mod topology;

use std::collections::BTreeMap;

use perfscope_core::attr::flag;
use perfscope_core::counters::{Counter, CpuTimes, Metric, Reading, Tally};
use perfscope_core::{CpuSet, Event, Exclude, Notice, Result, Slot, Snapshot, Target};

use self::lines::Results;
pub use self::list::EventList;
pub use self::text::Style;
use crate::report::Report;
use crate::{Analyzer, Context, Needs, Output, TaskName};

pub use crate::machine::MAX_SLICES;

/// What gets a row of its own.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Split {
    /// Only each event.
    #[default]
    Event,
    /// Each event on each CPU.
    Cpu,
    /// Each event of each thread.
    Thread,
}

/// The CPUs of one socket or core.
#[derive(Clone, Debug)]
pub struct CpuGroup {
    /// The socket's number.
    pub socket: u32,
    /// For a core, its numbers in the socket.
    pub die_and_core: Option<(u32, u32)>,
    /// Its CPUs.
    pub cpus: CpuSet,
}

/// Counts events. Its table is `counter`.
#[derive(Debug)]
pub struct Stat {
    /// What to sample, if the counts come from samples.
    sampled: Vec<Counter>,
    counters: Vec<Counter>,
    /// The catalog index of each slot.
    indexes: Vec<usize>,
    metrics: Vec<Metric>,
    split: Split,
    /// If there are any, their places stand for CPUs.
    cpu_groups: Vec<CpuGroup>,
    period_ns: Option<u64>,
    style: Option<Style>,
    keeps_runs: bool,
    start_ns: Option<u64>,
    has_ticked: bool,
    current: Counts,
    runs: Vec<Counts>,
}

/// One run or interval.
#[derive(Debug, Default)]
struct Counts {
    /// By CPU or thread, then by counter.
    sums: BTreeMap<(Option<u32>, usize), Sum>,
    elapsed_ns: u64,
    last_reading_ns: Option<u64>,
    times: Option<CpuTimes>,
}

#[derive(Debug, Default)]
struct Sum {
    tally: Tally,
    slices: Vec<Tally>,
    task: TaskName,
}

impl Stat {
    /// Sums the readings of a [`CounterSource`](perfscope_core::counters::CounterSource) that has these counters.
    pub fn of_readings(counters: &[Counter]) -> Self {
        Self {
            sampled: Vec::new(),
            counters: counters.into(),
            indexes: Vec::new(),
            metrics: Vec::new(),
            split: Split::Event,
            cpu_groups: Vec::new(),
            period_ns: None,
            style: None,
            keeps_runs: false,
            start_ns: None,
            has_ticked: false,
            current: Counts::default(),
            runs: Vec::new(),
        }
    }

    /// Sums the periods of samples, from a recording or from rings.
    pub fn of_samples(counters: &[Counter]) -> Self {
        Self { sampled: counters.into(), ..Self::of_readings(&[]) }
    }

    /// What gets a row of its own.
    #[must_use]
    pub fn split(self, split: Split) -> Self {
        Self { split, ..self }
    }

    /// Also gives these, in the table `metric`. [`Pmus::add_metrics`](perfscope_core::counters::Pmus::add_metrics)
    /// chooses them together with their counters.
    #[must_use]
    pub fn metrics(self, metrics: Vec<Metric>) -> Self {
        Self { metrics, ..self }
    }

    /// With [`Split::Cpu`], gives a row to each of these and not to each CPU.
    #[must_use]
    pub fn cpu_groups(self, cpu_groups: Vec<CpuGroup>) -> Self {
        Self { cpu_groups, ..self }
    }

    /// Also lists the count of each slice of this length. A source of readings must take them as often.
    #[must_use]
    pub fn period_ns(self, period_ns: impl Into<Option<u64>>) -> Self {
        Self { period_ns: period_ns.into().filter(|&period| period > 0), ..self }
    }

    /// Prints lines as `perf stat` does, and hides the table from text.
    #[must_use]
    pub fn style(self, style: Option<Style>) -> Self {
        Self { style, ..self }
    }

    /// Keeps each run's counts for [`conclude`](Self::conclude), and reports nothing by itself.
    #[must_use]
    pub fn keep_runs(self) -> Self {
        Self { keeps_runs: true, ..self }
    }

    /// Gives the last run its command's CPU time.
    pub fn add_times(&mut self, times: Option<CpuTimes>) {
        self.runs.last_mut().into_iter().for_each(|run| run.times = times);
    }

    /// Forgets the last run, if there are others to report: it was cut short.
    pub fn drop_last_run(&mut self) {
        self.runs.truncate(self.runs.len().saturating_sub(1).max(1));
    }

    /// Reports the mean and the spread of the runs that were kept.
    pub fn conclude(&self, output: &mut dyn Output) -> Result<()> {
        let results = Results::new(self, &self.runs, None);
        if let Some(style) = &self.style {
            output.raw(style.render(&results).as_bytes())?;
        }
        output.report(&results.report(self.style.is_some()))
    }

    fn add(&mut self, index: usize, time_ns: u64, reading: &Reading, cx: &Context<'_>) {
        let instance = match self.split {
            Split::Event => None,
            Split::Cpu if self.cpu_groups.is_empty() => reading.cpu,
            Split::Cpu => reading.cpu.and_then(|cpu| {
                self.cpu_groups
                    .iter()
                    .position(|group| group.cpus.contains(cpu))
                    .map(|at| at as u32)
            }),
            Split::Thread => reading.tid,
        };
        let sum = self.current.sums.entry((instance, index)).or_default();
        sum.tally.add(reading);
        if let Some(tid) = instance.filter(|_| self.split == Split::Thread) {
            sum.task = cx.task_name(tid);
        }
        if let Some(period_ns) = self.period_ns {
            let slice =
                (time_ns.saturating_sub(cx.span().start) / period_ns).min(MAX_SLICES) as usize;
            sum.slices.resize(sum.slices.len().max(slice + 1), Tally::default());
            sum.slices[slice].add(reading);
        }
    }

    /// Takes the counts of the span. Where there was no sample, the count is a true zero.
    fn take(&mut self, cx: &Context<'_>) -> Counts {
        let mut counts = std::mem::take(&mut self.current);
        let span_ns = cx.span().end.saturating_sub(cx.span().start);
        let slices = self.period_ns.map_or(0, |period| span_ns.div_ceil(period).min(MAX_SLICES));
        let is_sampled = !self.sampled.is_empty();
        if is_sampled {
            counts.elapsed_ns = span_ns;
            for index in 0..self.counters.len() {
                if counts.sums.keys().all(|key| key.1 != index) {
                    counts.sums.entry((None, index)).or_default();
                }
            }
        }
        for sum in counts.sums.values_mut() {
            sum.slices.resize(sum.slices.len().max(slices as usize), Tally::default());
            for tally in sum.slices.iter_mut().chain([&mut sum.tally]).filter(|_| is_sampled) {
                if *tally == Tally::default() {
                    tally.add(&occurrences(0));
                }
            }
        }
        counts
    }

    fn report(&mut self, is_interval: bool, cx: &mut Context<'_>) -> Report {
        let counts = self.take(cx);
        let start_ns = *self.start_ns.get_or_insert(cx.span().start);
        if counts.sums.is_empty() {
            return Report::new();
        }
        let time_ns = is_interval.then(|| cx.span().end.saturating_sub(start_ns));
        let results = Results::new(self, &[counts], time_ns);
        if let Some(style) = &self.style {
            cx.print_raw(style.render(&results).as_bytes());
        }
        results.report(self.style.is_some())
    }
}

fn occurrences(count: u64) -> Reading {
    let mut reading = Reading::default();
    (reading.supported, reading.raw) = (true, count);
    reading
}

impl Analyzer for Stat {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events(self.sampled.iter().map(|counter| counter.request.clone()))
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for slot in slots {
            let mut counter = self.sampled[slot.request].clone();
            // `page-faults:u` may be picked from a recording of `page-faults`.
            if counter.request.exclude == Exclude::default() {
                counter.request.label = Some(slot.name.clone());
            }
            self.counters.push(counter);
            self.indexes.push(slot.index);
            if slot.attr.has(flag::FREQ) || slot.attr.sample_period > 1 {
                cx.notice(Notice::new(
                    "sampled_estimate",
                    format!("{} was sampled, so its count is an estimate", slot.name),
                ));
            }
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let known = |id: u32| (id != Event::UNKNOWN).then_some(id);
        let mut reading = occurrences(event.period);
        (reading.cpu, reading.tid) = (known(event.cpu), known(event.tid));
        self.add(slot.number, event.time_ns, &reading, cx);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        let reading = Reading::of(snapshot);
        // A recording holds readings of the events that were counted and not sampled.
        let index = match self.sampled.is_empty() {
            true => Some(snapshot.index).filter(|&index| index < self.counters.len()),
            false => self.indexes.iter().position(|&index| index == snapshot.index),
        };
        let is_wanted =
            self.sampled.is_empty() || reading.cpu.is_none_or(|cpu| cx.target().has_cpu(cpu));
        let Some(index) = index.filter(|_| is_wanted) else { return };
        if self.current.last_reading_ns.replace(snapshot.time_ns) != Some(snapshot.time_ns) {
            self.current.elapsed_ns += reading.elapsed_ns;
        }
        self.add(index, snapshot.time_ns, &reading, cx);
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.has_ticked = true;
        self.report(true, cx)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        if !self.keeps_runs {
            let by_interval = self.style.as_ref().is_some_and(|style| style.by_interval);
            return self.report(self.has_ticked || by_interval, cx);
        }
        let counts = self.take(cx);
        self.runs.push(counts);
        Report::new()
    }
}
