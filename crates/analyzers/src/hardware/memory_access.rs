//! `ldlat-loads` and `ldlat-stores`: where sampled loads and stores were served, and how fast.

use std::collections::BTreeMap;

use perfscope_core::attr::sample;
use perfscope_core::counters::{Counter, Pmus};
use perfscope_core::{
    Error, ErrorKind, Event, EventKind, EventRequest, Rate, Result, Slot, StackRequest, Target,
};
use rustc_hash::FxHashMap;

use crate::report::{Cell, Column, Histogram, Report, Table};
use crate::stack_counts::StackCounts;
use crate::{Analyzer, Context, Decoration, Needs, StackId, row};

const AUXILIARY: &str = "mem-loads-aux";

/// Sums precise samples of memory accesses by the level that served them. Its table is `access`.
#[derive(Debug)]
pub struct MemoryAccess {
    requests: Vec<EventRequest>,
    than_cycles: Option<u64>,
    per_cpu: bool,
    /// By CPU and `perf_mem_data_src`.
    latencies: FxHashMap<(Option<u32>, u64), Histogram>,
    by_stack: StackCounts,
}

impl MemoryAccess {
    /// Samples one in `period` of the loads that take more than `least_cycles`.
    pub fn loads(pmus: &Pmus, least_cycles: u16, period: u64) -> Result<Self> {
        let mut loads = Self::open(pmus, "mem-loads", &format!(",ldlat={least_cycles}"), period)?;
        // From Golden Cove on, a load's data source is right only in a group that this event leads.
        let auxiliary = ["cpu_core", "cpu"].map(|core| pmus.parse(&format!("{core}/{AUXILIARY}/")));
        if let Some(mut leader) =
            auxiliary.iter().flatten().flatten().flat_map(Counter::requests).next()
            && let Some(at) = loads.requests.iter().position(|request| request.cpus == leader.cpus)
        {
            leader.rate = Rate::Period(i32::MAX as u64);
            let member = loads.requests[at].clone().grouped();
            loads.requests.splice(at..=at, [leader, member]);
        }
        Ok(loads)
    }

    /// Samples one in `period` of the stores.
    pub fn stores(pmus: &Pmus, period: u64) -> Result<Self> {
        Self::open(pmus, "mem-stores", "", period)
    }

    /// Reads the loads, or else the stores, of a recording.
    pub fn recorded(loads: bool) -> Self {
        let mut request = EventRequest::new(EventKind::Recorded);
        request.label = Some(if loads { "mem-loads" } else { "mem-stores" }.into());
        Self::of(vec![request])
    }

    fn of(requests: Vec<EventRequest>) -> Self {
        let (latencies, by_stack) = Default::default();
        Self { requests, than_cycles: None, per_cpu: false, latencies, by_stack }
    }

    fn open(pmus: &Pmus, event: &str, terms: &str, period: u64) -> Result<Self> {
        let counters = pmus.parse(&format!("cpu/{event}{terms}/pp")).map_err(|_| {
            Error::new(
                ErrorKind::Unsupported,
                format!("this machine has no PMU with the event {event}; it needs Intel's PEBS, which a virtual machine seldom has"),
            )
        })?;
        let mut requests = counters[0].requests();
        for request in &mut requests {
            request.rate = Rate::Period(period);
            if let EventKind::Pmu(attr) = &mut request.kind {
                attr.sample_type |= sample::ADDR | sample::WEIGHT | sample::DATA_SRC;
            }
        }
        Ok(Self::of(requests))
    }

    /// Prints each access that took more cycles than this.
    #[must_use]
    pub fn slower_than_cycles(self, than_cycles: impl Into<Option<u64>>) -> Self {
        Self { than_cycles: than_cycles.into(), ..self }
    }

    /// Gives each CPU its own rows.
    #[must_use]
    pub fn per_cpu(self, per_cpu: bool) -> Self {
        Self { per_cpu, ..self }
    }

    /// Takes stacks.
    #[must_use]
    pub fn stacks(mut self, stacks: bool) -> Self {
        let stack = stacks.then(StackRequest::default);
        self.requests.iter_mut().for_each(|request| request.stack = stack);
        self
    }

    /// A recording may hold other events too.
    fn is_wanted(&self, slot: &Slot) -> bool {
        let request = &self.requests[slot.request];
        let is_named = request.label.as_ref().is_some_and(|name| slot.name.contains(name));
        slot.attr.samples(sample::DATA_SRC)
            && !slot.name.contains(AUXILIARY)
            && (is_named || request.kind != EventKind::Recorded)
    }
}

/// The level, snoop result and TLB result in a `perf_mem_data_src`.
fn describe(source: u64) -> [String; 3] {
    const OLD_LEVELS: [&str; 11] = [
        "L1",
        "LFB",
        "L2",
        "L3",
        "RAM",
        "remote RAM",
        "remote RAM",
        "remote cache",
        "remote cache",
        "I/O",
        "uncached",
    ];
    const LEVELS: [&str; 15] = [
        "", "L1", "L2", "L3", "L4", "L2 MHB", "MSC", "L0", "uncached", "CXL", "I/O", "cache",
        "LFB", "RAM", "PMEM",
    ];
    let first = |shift: u32, names: &[&'static str]| {
        names.get((source >> shift).trailing_zeros() as usize).copied().unwrap_or("")
    };
    let is_set = |bit: u32| source >> bit & 1 != 0;
    let level = match LEVELS.get((source >> 33 & 0xf) as usize).filter(|name| !name.is_empty()) {
        Some(level) => format!("{}{level}", if is_set(37) { "remote " } else { "" }),
        None => first(8, &OLD_LEVELS).into(),
    };
    let level = match (level.as_str(), first(6, &["hit", "miss"])) {
        ("", _) => "unknown".into(),
        (_, "") => level,
        (_, outcome) => format!("{level} {outcome}"),
    };
    let snoop =
        if is_set(38) { "forward" } else { first(20, &["none", "hit", "miss", "hit modified"]) };
    [level, snoop.into(), first(27, &["hit", "miss"]).into()]
}

impl Analyzer for MemoryAccess {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks().events(self.than_cycles.is_some())
    }

    fn needs(&self, _target: &Target) -> Needs {
        Needs::events(self.requests.clone())
    }

    fn bind(&mut self, slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        if slots.iter().any(|slot| self.is_wanted(slot)) {
            return Ok(());
        }
        let name = self.requests[0].name();
        Err(Error::input(format!(
            "the recording has no {name} with data sources; --record keeps them"
        )))
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        if !self.is_wanted(slot) {
            return;
        }
        let details = event.details();
        let key = (self.per_cpu.then_some(event.cpu), details.data_source);
        self.latencies.entry(key).or_default().record(details.weight);
        if self.than_cycles.is_some_and(|than| details.weight > than) {
            let [level, ..] = describe(details.data_source);
            let extra = [("cycles", details.weight.into()), ("level", level.into())];
            cx.print_event(slot, event, Decoration::default().extra(&extra));
        }
        if let Some(stack) = cx.slot_stack(slot, event) {
            self.by_stack.add(cx.task_name(event.tid), stack, 1);
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.by_stack.stacks())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut rows: BTreeMap<_, Histogram> = BTreeMap::new();
        for ((cpu, source), latencies) in self.latencies.drain() {
            rows.entry((cpu, describe(source))).or_default().merge(&latencies);
        }
        let total = rows.values().map(Histogram::count).sum();
        let mut table = Table::new("access")
            .with_columns(self.per_cpu.then(|| Column::key("cpu")))
            .with_columns(["level", "snoop", "tlb"].map(Column::key))
            .with_columns([Column::counter("samples"), Column::detail("share")])
            .with_columns(
                ["min_cycles", "p50_cycles", "p99_cycles", "max_cycles"].map(Column::gauge),
            );
        for ((cpu, [level, snoop, tlb]), latencies) in rows {
            let (count, share) = (latencies.count(), Cell::share(latencies.count(), total));
            // Most processors give stores no latency.
            let cycles = [
                latencies.min(),
                latencies.percentile(50.0),
                latencies.percentile(99.0),
                latencies.max(),
            ]
            .map(|cycles| cycles.filter(|_| latencies.max() > Some(0)).into());
            let cells = row![level, snoop, tlb, count, share].into_iter().chain(cycles);
            table.push(cpu.map(Cell::from).into_iter().chain(cells));
        }
        table.sort_descending("samples");
        let profile = self.by_stack.take("accesses", cx);
        Report::new().with(table).with(profile)
    }
}
