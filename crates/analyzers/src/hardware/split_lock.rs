//! `split-lock`: atomic operations that span two cache lines, and so lock the bus for every CPU.

use std::collections::BTreeMap;

use perfscope_core::attr::pmu;
use perfscope_core::{
    Attr, Error, ErrorKind, Event, EventRequest, Rate, Result, Slot, StackRequest, Target,
};
use rustc_hash::FxHashMap;

use super::Processor;
use crate::report::{Cell, Column, Profile, Report, Table, Unit};
use crate::{Analyzer, Context, Needs, StackId, TaskName, row};

const TOP_ROWS: usize = 20;
/// The models of Intel's family 6 from Golden Cove on, which moved the event.
const GOLDEN_COVE_ON: [u32; 16] = [
    0x8f, 0x97, 0x9a, 0xaa, 0xac, 0xad, 0xae, 0xb5, 0xb7, 0xba, 0xbd, 0xbf, 0xc5, 0xc6, 0xcc, 0xcf,
];
/// Those of the Atom line, which has no such event.
const ATOMS: [u32; 14] =
    [0x37, 0x4a, 0x4c, 0x4d, 0x5a, 0x5c, 0x5f, 0x7a, 0x86, 0x96, 0x9c, 0xaf, 0xbe, 0xdd];

/// Samples split locks. Its tables are `split_lock`, by CPU, and `split_lock_site`, by instruction.
#[derive(Debug)]
pub struct SplitLock {
    request: EventRequest,
    by_cpu: BTreeMap<u32, u64>,
    by_site: FxHashMap<(TaskName, StackId), u64>,
}

impl SplitLock {
    /// Samples one in `period` of the split locks of `processor`. With none it reads a recording.
    pub fn new(processor: Option<Processor>, period: u64, stacks: bool) -> Result<Self> {
        // The unit mask, then the event: `LsLocks.BusLock`, `SQ_MISC.BUS_LOCK` and `SQ_MISC.SPLIT_LOCK`.
        let config = match processor {
            Some(Processor::Amd { family: 0x17.., .. }) => 0x0125,
            Some(Processor::Intel { family: 6, model }) if GOLDEN_COVE_ON.contains(&model) => {
                0x102c
            }
            Some(Processor::Intel { family: 6, model }) if !ATOMS.contains(&model) => 0x10f4,
            None => 0x10f4,
            Some(_) => {
                let why = "no PMU event for split locks is known on this processor";
                return Err(Error::new(ErrorKind::Unsupported, why));
            }
        };
        let mut request = EventRequest::pmu("split-lock", Attr::new(pmu::RAW, config));
        (request.rate, request.stack) = (Rate::Period(period), stacks.then(StackRequest::default));
        Ok(Self { request, by_cpu: BTreeMap::new(), by_site: FxHashMap::default() })
    }

    /// Samples only the CPUs that have the event, which on a hybrid processor are the large cores.
    #[must_use]
    pub fn cpus(mut self, cpus: Option<perfscope_core::CpuSet>) -> Self {
        self.request.cpus = cpus;
        self
    }
}

impl Analyzer for SplitLock {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([self.request.clone()])
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let stack = cx.slot_stack(slot, event).unwrap_or_else(|| cx.leaf(event));
        let site = self.by_site.entry((cx.task_name(event.tid), stack)).or_default();
        for sum in [site, self.by_cpu.entry(event.cpu).or_default()] {
            *sum = sum.saturating_add(event.period);
        }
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
        for (&(task, stack), &locks) in &self.by_site {
            let mut leaf = None;
            cx.visit_frames(stack, &mut |frame| {
                leaf.get_or_insert_with(|| (frame.name.to_vec(), Cell::Address(frame.address)));
            });
            let (symbol, address) = leaf.unzip();
            let stack = has_stacks.then(|| cx.stack_cell(Some(stack)));
            sites.push(row![locks, task, symbol, address].into_iter().chain(stack));
        }
        sites.sort_descending("locks");
        let mut profile = Profile::new("split locks", Unit::Count);
        let stacks = self.by_site.drain().map(|((task, stack), n)| (Some(task), stack, n));
        cx.add_stacks(&mut profile, stacks);
        Report::new().with(cpus).with(sites).with(profile)
    }
}
