//! `split-lock`: atomic operations that span two cache lines, and so lock the bus for every CPU.

use std::collections::BTreeMap;

use perfscope_core::attr::events::Raw;
use perfscope_core::{
    Attr, Error, ErrorKind, Event, EventRequest, Rate, Result, Slot, StackRequest, Target,
};

use super::Processor;
use crate::report::{Cell, Column, Report, Table};
use crate::stack_counts::StackCounts;
use crate::{Analyzer, Context, Needs, StackId, row};

const TOP_ROWS: usize = 20;
/// The models of Intel's family 6 that have the event 0xf4: Nehalem to Rocket Lake. The Atom and Phi lines have none.
const NEHALEM_ON: [u32; 33] = [
    0x1a, 0x1e, 0x1f, 0x25, 0x2a, 0x2c, 0x2d, 0x2e, 0x2f, 0x3a, 0x3c, 0x3d, 0x3e, 0x3f, 0x45, 0x46,
    0x47, 0x4e, 0x4f, 0x55, 0x56, 0x5e, 0x6a, 0x6c, 0x7d, 0x7e, 0x8c, 0x8d, 0x8e, 0x9e, 0xa5, 0xa6,
    0xa7,
];
/// Those that have it as 0x2c: Alder Lake and Sapphire Rapids to Panther Lake and Granite Rapids.
const GOLDEN_COVE_ON: [u32; 18] = [
    0x8f, 0x97, 0x9a, 0xaa, 0xac, 0xad, 0xae, 0xb5, 0xb7, 0xba, 0xbd, 0xbf, 0xc5, 0xc6, 0xcc, 0xcf,
    0xd5, 0xe5,
];

/// Samples split locks. Its tables are `split_lock`, by CPU, and `split_lock_site`, by instruction.
#[derive(Debug)]
pub struct SplitLock {
    request: EventRequest,
    by_cpu: BTreeMap<u32, u64>,
    by_site: StackCounts,
}

impl SplitLock {
    /// Samples one in `period` of the split locks of `processor`. With none it reads a recording.
    pub fn new(processor: Option<Processor>, period: u64, stacks: bool) -> Result<Self> {
        // The unit mask, then the event: `LsLocks.BusLock`, `SQ_MISC.BUS_LOCK` and `SQ_MISC.SPLIT_LOCK`.
        // The kernel takes any raw event, so a guess for another processor would count something else.
        let config = match processor {
            Some(Processor::Amd { family: 0x17..=0x1a, .. }) => 0x0125,
            Some(Processor::Intel { family: 6, model }) if GOLDEN_COVE_ON.contains(&model) => {
                0x102c
            }
            // Nova Lake.
            Some(Processor::Intel { family: 18, model: 1 | 3 }) => 0x102c,
            Some(Processor::Intel { family: 6, model }) if NEHALEM_ON.contains(&model) => 0x10f4,
            None => 0x10f4,
            Some(_) => {
                let why = "no PMU event for split locks is known on this processor; if its manual \
                           has one, `perfscope stat -e rUUEE` counts it by unit mask and number";
                return Err(Error::new(ErrorKind::Unsupported, why));
            }
        };
        let mut request = EventRequest::pmu("split-lock", Attr::from(Raw::new(config)));
        (request.rate, request.stack) = (Rate::Period(period), stacks.then(StackRequest::default));
        Ok(Self { request, by_cpu: BTreeMap::new(), by_site: StackCounts::default() })
    }

    /// Samples only the CPUs that have the event, which on a hybrid processor are the large cores.
    #[must_use]
    pub fn cpus(mut self, cpus: Option<perfscope_core::CpuSet>) -> Self {
        self.request.cpus = cpus;
        self
    }
}

impl Analyzer for SplitLock {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES
    }

    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([self.request.clone()])
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let stack = cx.slot_stack(slot, event).unwrap_or_else(|| cx.leaf(event));
        self.by_site.add(cx.task_name(event.tid), stack, event.period);
        let sum = self.by_cpu.entry(event.cpu).or_default();
        *sum = sum.saturating_add(event.period);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.by_site.stacks())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut cpus =
            Table::new("split_lock").with_columns([Column::key("cpu"), Column::counter("locks")]);
        let total: u128 = self.by_cpu.values().map(|&locks| u128::from(locks)).sum();
        std::mem::take(&mut self.by_cpu)
            .into_iter()
            .for_each(|(cpu, n)| _ = cpus.push(row![cpu, n]));
        cpus.push(row!["all", total]);

        let has_stacks = self.request.stack.is_some();
        let mut sites = Table::new("split_lock_site")
            .with_columns([Column::counter("locks"), Column::key("comm"), Column::key("symbol")])
            .column(Column::detail("address"))
            .with_columns(has_stacks.then(|| Column::detail("stack")))
            .top(TOP_ROWS);
        for (task, stack, locks) in self.by_site.iter() {
            let mut leaf = None;
            cx.visit_frames(stack, &mut |frame| {
                leaf.get_or_insert_with(|| (frame.name.to_vec(), Cell::Address(frame.address)));
            });
            let (symbol, address) = leaf.unzip();
            let stack = has_stacks.then(|| cx.stack_cell(Some(stack)));
            sites.push(row![locks, task, symbol, address].into_iter().chain(stack));
        }
        sites.sort_descending("locks");
        let profile = self.by_site.take("split locks", cx);
        Report::new().with(cpus).with(sites).with(profile)
    }
}
