//! `hrcount`: how often events happen in each short slice of time.

use std::collections::BTreeMap;

use perfscope_core::{CpuSet, Error, Event, Notice, Result, Slot, Snapshot, Target};
use rustc_hash::FxHashMap;

use crate::machine::MAX_SLICES;
use crate::machine::ticks::{self, Tick, Ticks};
use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Needs, TypedEvent, row};

/// Counts events in slices that a kernel timer cuts, so a busy machine does not blur them. Its table is `hrcount`.
///
/// It reports by itself, once every CPU has ended a report's last slice. Give the [`Run`](crate::Run) no interval.
#[derive(Debug)]
pub struct Hrcount {
    events: Vec<TypedEvent>,
    per_cpu: bool,
    ticks: Ticks,
    slices: Slices,
}

#[derive(Debug, Default)]
struct Slices {
    period_ns: u64,
    each_report: u64,
    /// Each counted slot's name, and the CPUs that it is limited to.
    labels: Vec<(String, Option<CpuSet>)>,
    cpus: usize,
    /// When the first slice began.
    origin_ns: Option<u64>,
    /// The number of the first slice that is not yet reported.
    first: u64,
    /// How many slices each CPU has ended, and its latest time.
    ended: FxHashMap<u32, (u64, u64)>,
    /// By CPU, then slice, then slot. A slice in which the timer did not fire is empty.
    counts: BTreeMap<u32, Vec<Vec<u64>>>,
    late_ticks: u64,
}

impl Hrcount {
    /// Counts `events` in slices of `period_ns`, and reports at the end or once it has [`MAX_SLICES`].
    pub fn new(events: Vec<TypedEvent>, period_ns: u64) -> Result<Self> {
        ticks::check_countable(&events)?;
        let slices =
            Slices { period_ns: period_ns.max(1), each_report: MAX_SLICES, ..Slices::default() };
        Ok(Self { events, per_cpu: false, ticks: Ticks::default(), slices })
    }

    /// Reports whenever there are this many slices.
    #[must_use]
    pub fn slices_each_report(mut self, slices: u64) -> Self {
        self.slices.each_report = slices.clamp(1, MAX_SLICES);
        self
    }

    /// Gives each CPU its own rows.
    #[must_use]
    pub fn per_cpu(self, per_cpu: bool) -> Self {
        Self { per_cpu, ..self }
    }
}

impl Slices {
    /// The slice that a tick ends. A timer is never early, and the first CPU's sets the origin.
    fn place(&mut self, time_ns: u64, tick: Tick<'_>, timer_ns: u64) -> (u64, u64) {
        let origin_ns = *self.origin_ns.get_or_insert(time_ns.saturating_sub(tick.elapsed_ns));
        let since_ns = time_ns.saturating_sub(origin_ns).saturating_add(timer_ns / 4);
        (since_ns.saturating_sub(timer_ns) / self.period_ns, since_ns / self.period_ns)
    }

    fn add(&mut self, cpu: u32, slice: u64, tick: Tick<'_>) {
        let at = slice.saturating_sub(self.first).min(self.each_report) as usize;
        let slices = self.counts.entry(cpu).or_default();
        slices.resize(slices.len().max(at + 1), Vec::new());
        slices[at].resize(tick.counts.len(), 0);
        for (sum, &count) in slices[at].iter_mut().zip(tick.counts) {
            *sum = sum.saturating_add(count);
        }
    }

    fn is_complete(&self) -> bool {
        let end = self.first.saturating_add(self.each_report);
        self.ended.len() >= self.cpus && self.ended.values().all(|&(ended, _)| ended >= end)
    }

    /// Takes the first `len` slices, or as many as there are.
    fn report(&mut self, len: u64, per_cpu: bool, cx: &Context<'_>) -> Report {
        let held = self.counts.values().map(Vec::len).max().unwrap_or(0).min(len as usize);
        let mut sums: BTreeMap<(Option<u32>, usize), Vec<Option<u64>>> = BTreeMap::new();
        for (&cpu, slices) in &mut self.counts {
            for (at, counts) in slices.drain(..held.min(slices.len())).enumerate() {
                for (slot, count) in counts.into_iter().enumerate() {
                    if self.labels[slot].1.as_ref().is_none_or(|cpus| cpus.contains(cpu)) {
                        let key = (per_cpu.then_some(cpu), slot);
                        let sum = &mut sums.entry(key).or_insert_with(|| vec![None; held])[at];
                        *sum = Some(sum.unwrap_or(0).saturating_add(count));
                    }
                }
            }
        }
        let columns = [Column::key("event"), Column::counter("count"), Column::gauge("peak")];
        let mut table = Table::new("hrcount")
            .with_columns(per_cpu.then(|| Column::key("cpu")))
            .with_columns(columns)
            .with_columns([Column::detail("period_ns"), Column::detail("slices")]);
        for ((cpu, slot), slices) in sums {
            let total: u128 = slices.iter().flatten().map(|&count| u128::from(count)).sum();
            let (name, peak) = (&self.labels[slot].0, slices.iter().copied().max().flatten());
            let slices: Vec<_> = slices.into_iter().map(Cell::from).collect();
            let cells = row![name, total, peak, Cell::Nanos(self.period_ns), slices];
            table.push(cpu.map(Cell::from).into_iter().chain(cells));
        }
        if let late @ 1.. = std::mem::take(&mut self.late_ticks) {
            table.note(format!(
                "{late} ticks came late, so their slices also hold counts of the ones before; the totals are exact"
            ));
        }
        let origin_ns = self.origin_ns.unwrap_or(0);
        let time_of = |slice: u64| origin_ns.saturating_add(slice.saturating_mul(self.period_ns));
        let latest_ns = self.ended.values().map(|&(_, time_ns)| time_ns).max().unwrap_or(0);
        let start_ns = time_of(self.first);
        self.first = self.first.saturating_add(len);
        let end_ns = time_of(self.first).min(latest_ns).max(start_ns);
        let mut report = if held == 0 { Report::new() } else { Report::new().with(table) };
        (report.span, report.wall_clock) = (Some(start_ns..end_ns), cx.wall_clock(end_ns));
        report
    }

    fn print(&mut self, per_cpu: bool, cx: &mut Context<'_>) {
        let report = self.report(self.each_report, per_cpu, cx);
        if !report.is_empty() {
            cx.print_report(&report);
        }
    }
}

impl Analyzer for Hrcount {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        ticks::needs(ticks::timer(self.slices.period_ns, None), &self.events)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.ticks = Ticks::bind(slots, "hrcount", cx)?;
        if !self.slices.period_ns.is_multiple_of(self.ticks.period_ns) {
            return Err(Error::usage(format!(
                "the timer's period is {0}ns, so give --period {0}ns or a multiple",
                self.ticks.period_ns
            )));
        }
        let describe = |slot: &Slot| {
            let (event, opened) =
                (&self.events[slot.request - 1], &cx.catalog().events[slot.index]);
            let cpus = match (&event.request().cpus, &opened.cpus) {
                (Some(asked), Some(opened)) => Some(asked.intersection(opened)),
                (asked, opened) => asked.clone().or(opened.clone()),
            };
            (event.label(slot).to_owned(), cpus)
        };
        self.slices.labels = slots[1..].iter().map(describe).collect();
        self.slices.cpus = crate::machine::watched_cpus(cx).count();
        Ok(())
    }

    fn event(&mut self, _slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let (slices, timer_ns) = (&mut self.slices, self.ticks.period_ns);
        let Some(tick) = self.ticks.of_sample(event, cx) else { return };
        let (slice, ended) = slices.place(event.time_ns, tick, timer_ns);
        // A CPU that is a whole slice behind the others is not waited for.
        if slice >= slices.first.saturating_add(slices.each_report) {
            slices.print(self.per_cpu, cx);
            slices.first = slices.first.max(slice - slice % slices.each_report);
        }
        slices.late_ticks += u64::from(tick.elapsed_ns.saturating_sub(timer_ns) > timer_ns / 2);
        slices.add(event.cpu, slice, tick);
        slices.ended.insert(event.cpu, (ended, event.time_ns));
        if slices.is_complete() {
            slices.print(self.per_cpu, cx);
        }
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        self.ticks.snapshot(snapshot, cx);
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        Report::new()
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        let (slices, timer_ns, end_ns) = (&mut self.slices, self.ticks.period_ns, cx.span().end);
        let mut ended = slices.ended.values().map(|&(ended, _)| ended);
        let is_ragged = ended.next().is_some_and(|first| ended.any(|other| other != first));
        let unfinished = self.ticks.unfinished();
        for &cpu in &unfinished {
            let Some(tick) = self.ticks.take(cpu) else { continue };
            let (slice, _) = slices.place(end_ns, tick, timer_ns);
            let ended = slices.ended.get(&cpu).map_or(0, |&(ended, _)| ended);
            slices.add(cpu, slice.max(ended), tick);
            slices.ended.insert(cpu, (ended, end_ns));
        }
        if slices.origin_ns.is_none() {
            cx.notice(Notice::new(
                "run_too_short",
                "the run ended before the timer's first tick; give a shorter --period",
            ));
        }
        let mut report = slices.report(slices.each_report + 1, self.per_cpu, cx);
        if is_ragged && unfinished.is_empty() {
            report
                .note("the run ended between the ticks of two CPUs, so the last slice lacks some");
        }
        report
    }
}
