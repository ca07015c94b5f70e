//! `page-faults`: which code faults, and on what memory.

use std::sync::Arc;

use perfscope_core::attr::events::Software;
use perfscope_core::attr::{flag, sample};
use perfscope_core::{
    Attr, Error, Event, EventRequest, Notice, Result, SideBand, Slot, StackRequest, Target,
};
use rustc_hash::FxHashMap;

use super::address_spaces::AddressSpaces;
use crate::report::{Cell, Column, Report, Table};
use crate::stack_counts::StackCounts;
use crate::{Analyzer, Context, Decoration, Needs, StackId, TaskName, row};

/// Rows shown in text. JSON and CSV list all.
const TOP_ROWS: usize = 20;
/// Past this many in one report, further mappings are summed as `[other]`.
const MAX_MAPPINGS: usize = 1 << 16;

type MappingName = Option<Arc<[u8]>>;

/// What [`PageFaults`] sums by.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum FaultGrouping {
    /// The code that faulted.
    Stack,
    /// The file or region that was touched.
    Mapping,
}

/// Prints each page fault, or sums them.
#[derive(Debug, Default)]
pub struct PageFaults {
    grouping: Option<FaultGrouping>,
    stacks: bool,
    spaces: AddressSpaces,
    by_stack: StackCounts,
    by_mapping: FxHashMap<(TaskName, MappingName), u64>,
    unlisted: u64,
    function: Vec<u8>,
}

impl PageFaults {
    /// Sums the faults by `grouping`; with none, prints each.
    pub fn new(grouping: Option<FaultGrouping>) -> Self {
        Self { grouping, stacks: grouping == Some(FaultGrouping::Stack), ..Self::default() }
    }

    /// Takes stacks, as summing by stack does anyway.
    #[must_use]
    pub fn stacks(self, wanted: bool) -> Self {
        Self { stacks: self.stacks || wanted, ..self }
    }

    fn print(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let leaf = cx.leaf(event);
        self.function.clear();
        cx.visit_frames(leaf, &mut |frame| {
            if self.function.is_empty() {
                self.function.extend_from_slice(frame.name);
            }
        });
        let mapping = self.spaces.name_at(event.pid, event.address).map(|name| &name[..]);
        let symbol = Some(&self.function).filter(|name| !name.is_empty());
        let extra = [("symbol", symbol.into()), ("mapping", mapping.into())];
        cx.print_event(slot, event, Decoration::default().extra(&extra));
    }

    fn stack_table(&self, cx: &mut Context<'_>) -> Table {
        let mut by_names: FxHashMap<(TaskName, Vec<Vec<u8>>), u64> = FxHashMap::default();
        for (name, stack, faults) in self.by_stack.iter() {
            let functions = cx.frames(stack).iter().map(|frame| frame.name[..].to_vec()).collect();
            *by_names.entry((name, functions)).or_default() += faults;
        }
        let columns = [Column::key("symbol"), Column::detail("stack")];
        sums("fault_stack", columns, by_names, |functions| {
            row![functions.first().cloned(), Cell::stack(&functions)]
        })
    }

    fn mapping_table(&mut self) -> Table {
        let mut counts: FxHashMap<_, _> = FxHashMap::default();
        for ((name, mapping), faults) in self.by_mapping.drain() {
            counts.insert((name, mapping.as_deref().unwrap_or(b"[unknown]").to_vec()), faults);
        }
        if let faults @ 1.. = std::mem::take(&mut self.unlisted) {
            counts.insert((TaskName::new(b"[other]"), b"[other]".to_vec()), faults);
        }
        sums("fault_mapping", [Column::key("mapping")], counts, |mapping| row![mapping])
    }
}

/// A table of faults by task name and `K`, most first.
fn sums<K: Ord>(
    name: &'static str,
    columns: impl IntoIterator<Item = Column>,
    counts: FxHashMap<(TaskName, K), u64>,
    cells: impl Fn(K) -> Vec<Cell<'static>>,
) -> Table {
    let total = counts.values().sum();
    let mut rows: Vec<_> = counts.into_iter().collect();
    rows.sort_by(|(a, left), (b, right)| (right, a).cmp(&(left, b)));
    let mut table = Table::new(name)
        .title(format!("{total} page faults"))
        .with_columns([Column::counter("faults"), Column::detail("share"), Column::key("comm")])
        .with_columns(columns)
        .top(TOP_ROWS);
    for ((task, key), faults) in rows {
        table.push([row![faults, Cell::share(faults, total), task], cells(key)].concat());
    }
    table
}

impl Analyzer for PageFaults {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks().events(self.grouping.is_none())
    }

    fn needs(&self, _target: &Target) -> Needs {
        let mut attr = Attr::from(Software::PAGE_FAULTS);
        attr.sample_type = sample::ADDR;
        let stack = self.stacks.then(StackRequest::default);
        let mut needs = Needs::events([EventRequest::pmu("page-faults", attr).with_stack(stack)]);
        needs.data_mappings = self.grouping != Some(FaultGrouping::Stack);
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let lacks_addresses = slots.iter().any(|slot| !slot.attr.samples(sample::ADDR));
        if lacks_addresses && self.grouping == Some(FaultGrouping::Mapping) {
            return Err(Error::input(
                "the faults were recorded without addresses; `perfscope page-faults --record FILE` keeps them",
            ));
        }
        if slots.iter().any(|slot| slot.attr.has(flag::FREQ) || slot.attr.sample_period > 1) {
            cx.notice(Notice::new(
                "sampled_estimate",
                "only some faults were recorded; in sums, each stands for its period",
            ));
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let Some(grouping) = self.grouping else { return self.print(slot, event, cx) };
        let name = cx.task_name(event.tid);
        if self.stacks {
            let stack = cx.slot_stack(slot, event).unwrap_or_else(|| cx.leaf(event));
            self.by_stack.add(name, stack, event.period);
        }
        if grouping == FaultGrouping::Mapping {
            let key = (name, self.spaces.name_at(event.pid, event.address).cloned());
            if self.by_mapping.len() < MAX_MAPPINGS || self.by_mapping.contains_key(&key) {
                *self.by_mapping.entry(key).or_default() += event.period;
            } else {
                self.unlisted += event.period;
            }
        }
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, _cx: &mut Context<'_>) {
        if self.grouping != Some(FaultGrouping::Stack) {
            self.spaces.observe(time_ns, record);
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.by_stack.stacks())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut report = Report::new();
        if let forgotten @ 1.. = std::mem::take(&mut self.spaces.forgotten) {
            report.note(format!(
                "a process had too many mappings, so the {forgotten} that faulted longest ago were \
                 forgotten; later faults in them have no mapping"
            ));
        }
        if self.grouping == Some(FaultGrouping::Mapping) {
            report.push(self.mapping_table());
        }
        if self.grouping.is_some() && self.stacks {
            report.push(self.stack_table(cx));
            let profile = self.by_stack.take("page faults", cx);
            report.push(profile);
        }
        report
    }
}
