//! A fixed set of counters, with a row for each CPU.

use std::collections::BTreeMap;

use perfscope_core::attr::flag;
use perfscope_core::counters::{Counter, Pmus, Reading, Tally};
use perfscope_core::{Error, Event, EventKind, Notice, Result, Slot, Snapshot, Target};

use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Needs};

/// The columns of `percpu-stat`, and what each counts.
const SYSTEM: [(&str, &str); 19] = [
    ("csw", "context-switches"),
    ("cpu_mig", "cpu-migrations"),
    ("minflt", "minor-faults"),
    ("majflt", "major-faults"),
    ("hardirq", "irq:irq_handler_entry"),
    ("softirq", "irq:softirq_entry"),
    ("hrtimer", "timer:hrtimer_expire_entry"),
    ("workqueue", "workqueue:workqueue_execute_start"),
    ("kvm_exit", "kvm:kvm_exit"),
    ("recv", "net:netif_receive_skb"),
    ("xmit", "net:net_dev_xmit"),
    ("gro", "net:napi_gro_receive_entry"),
    ("alloc", "kmem:mm_page_alloc"),
    ("compact", "compaction:mm_compaction_migratepages"),
    ("reclaim", "vmscan:mm_vmscan_direct_reclaim_begin"),
    ("migrate", "migrate:mm_migrate_pages"),
    ("cache", "filemap:mm_filemap_add_to_page_cache"),
    ("writeback", "writeback:wbc_writepage"),
    // The same tracepoint marks the way out of idle, with the state -1.
    ("idle", "power:cpu_idle/state!=4294967295/"),
];

/// What a column shows. The numbers are places among the counters.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Formula {
    Count(usize),
    /// The first times `scale`, over the second.
    Ratio(usize, usize, f64),
    /// The share of accesses that were not misses.
    Hits {
        accesses: usize,
        misses: usize,
    },
    /// The least share of the time for which a counter ran.
    Running,
}

/// Sums counters by CPU. The last row, whose `cpu` is `all`, is their sum, and what was not counted is null.
///
/// Run it on a [`CounterSource`](perfscope_core::counters::CounterSource) of its [`counters`](Self::counters), or on a
/// recording of their readings or samples.
#[derive(Debug)]
pub struct CountTable {
    name: &'static str,
    counters: Vec<Counter>,
    columns: Vec<(&'static str, Formula)>,
    /// What qualifies the columns on this machine.
    pub(crate) note: Option<&'static str>,
    /// The catalog index and the counter of each slot.
    bound: Vec<(usize, usize)>,
    /// Whether the source gives readings. If not, an event without samples has a true 0.
    has_readings: bool,
    tallies: BTreeMap<Option<u32>, Vec<Tally>>,
}

impl CountTable {
    pub(crate) fn new(
        name: &'static str,
        counters: Vec<Counter>,
        columns: Vec<(&'static str, Formula)>,
    ) -> Self {
        Self {
            name,
            counters,
            columns,
            note: None,
            bound: Vec::new(),
            has_readings: false,
            tallies: BTreeMap::new(),
        }
    }

    /// The table `percpu_stat`: switches, faults, interrupts, packets, pages and, if wanted, system calls.
    pub fn percpu_stat(syscalls: bool) -> Result<Self> {
        let (pmus, mut counters, mut columns) = (Pmus::this_machine(), Vec::new(), Vec::new());
        let calls = syscalls.then_some(("syscalls", "raw_syscalls:sys_enter"));
        for (name, event) in SYSTEM.into_iter().chain(calls) {
            columns.push((name, Formula::Count(counters.len())));
            counters.extend(pmus.parse(event)?);
        }
        for counter in &mut counters {
            counter.request.optional = matches!(counter.request.kind, EventKind::Tracepoint { .. });
        }
        Ok(Self::new("percpu_stat", counters, columns))
    }

    /// What it counts.
    pub fn counters(&self) -> &[Counter] {
        &self.counters
    }

    fn add(&mut self, counter: usize, reading: &Reading) {
        let blank = || vec![Tally::default(); self.counters.len()];
        self.tallies.entry(reading.cpu).or_insert_with(blank)[counter].add(reading);
    }

    fn cells(&self, tallies: &[Tally]) -> impl Iterator<Item = Cell<'static>> {
        let is_sampled =
            move |at| !self.has_readings && self.bound.iter().any(|&(_, counter)| counter == at);
        let count = move |at: usize| tallies[at].count().value().or(is_sampled(at).then_some(0));
        let ratio = move |over, under| {
            Some(count(over)? as f64 / count(under).filter(|&under| under > 0)? as f64)
        };
        self.columns.iter().map(move |&(name, formula)| match formula {
            Formula::Count(at) => count(at).into(),
            Formula::Ratio(over, under, scale) if name.ends_with("_ns") => {
                ratio(over, under).map(|r| Cell::Nanos((r * scale).round() as u64)).into()
            }
            Formula::Ratio(over, under, scale) => ratio(over, under).map(|r| r * scale).into(),
            Formula::Hits { accesses, misses } => {
                ratio(misses, accesses).filter(|&r| r <= 1.0).map(|r| Cell::Share(1.0 - r)).into()
            }
            Formula::Running => {
                let enabled = tallies.iter().filter(|tally| tally.enabled_ns() > 0);
                enabled.map(Tally::running_share).reduce(f64::min).map(Cell::Share).into()
            }
        })
    }
}

impl Analyzer for CountTable {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        Needs::events(self.counters.iter().map(|counter| counter.request.clone().optional()))
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        if slots.is_empty() {
            return Err(Error::input(
                "the recording has none of these counters; run this command with --record FILE to keep them",
            ));
        }
        self.has_readings =
            cx.origin().live && slots.iter().all(|slot| slot.attr.sample_period == 0);
        for slot in slots {
            self.bound.push((slot.index, slot.request));
            if slot.attr.has(flag::FREQ) || slot.attr.sample_period > 1 {
                cx.notice(Notice::new(
                    "sampled_estimate",
                    format!("{} was sampled, so its count is an estimate", slot.name),
                ));
            }
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, _cx: &mut Context<'_>) {
        let mut reading = Reading::default();
        reading.cpu = Some(event.cpu).filter(|&cpu| cpu != Event::UNKNOWN);
        (reading.supported, reading.raw) = (true, event.period);
        self.add(slot.request, &reading);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        let reading = Reading::of(snapshot);
        self.has_readings = true;
        let found = self.bound.iter().find(|&&(index, _)| index == snapshot.index);
        let Some(&(_, counter)) = found else { return };
        if !cx.origin().live && cx.target().is_tasks() && cx.origin().target_tids.is_none() {
            return cx
                .fail(Error::usage("these are counts of whole CPUs, so no task can be picked"));
        }
        if reading.cpu.is_none_or(|cpu| cx.target().has_cpu(cpu)) {
            self.add(counter, &reading);
        }
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        let tallies = std::mem::take(&mut self.tallies);
        let column = |&(name, formula): &(&'static str, Formula)| match formula {
            Formula::Count(_) => Column::counter(name),
            Formula::Ratio(..) => Column::gauge(name),
            Formula::Hits { .. } | Formula::Running => {
                Column::gauge(name).heading(name.trim_end_matches("_share"))
            }
        };
        let mut table = Table::new(self.name)
            .column(Column::key("cpu"))
            .with_columns(self.columns.iter().map(column));
        let mut all = vec![Tally::default(); self.counters.len()];
        for (cpu, tallies) in &tallies {
            all.iter_mut().zip(tallies).for_each(|(sum, tally)| sum.merge(tally));
            if let Some(cpu) = *cpu {
                table.push([cpu.into()].into_iter().chain(self.cells(tallies)));
            }
        }
        if tallies.is_empty() && self.has_readings {
            return Report::new();
        }
        table.push(["all".into()].into_iter().chain(self.cells(&all)));
        self.note.into_iter().for_each(|text| table.note(text));
        Report::new().with(table)
    }
}
