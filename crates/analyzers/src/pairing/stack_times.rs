//! Time by the stack that began each pair.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::report::{Cell, Column, Profile, Report, Table, Unit};
use crate::{Context, StackId, TaskName, row};

/// Stacks shown in text. JSON, CSV and flame graphs have all.
const TOP_STACKS: usize = 10;
/// Past this many rows, new tasks share a name. The stacks have a cap of their own.
const MAX_ROWS: usize = 1 << 18;

/// How many pairs each stack began, and how long they took.
#[derive(Debug, Default)]
pub(crate) struct StackTimes(FxHashMap<(TaskName, StackId), (u64, u64)>);

impl StackTimes {
    pub(crate) fn add(&mut self, task: TaskName, stack: StackId, latency_ns: u64) {
        let has_row = self.0.len() < MAX_ROWS || self.0.contains_key(&(task, stack));
        let task = if has_row { task } else { TaskName::new(b"[other]") };
        let (count, total_ns) = self.0.entry((task, stack)).or_default();
        *count += 1;
        *total_ns = total_ns.saturating_add(latency_ns);
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.0.keys().map(|&(_, stack)| stack)
    }

    /// Adds the table `stack` and a profile weighted by time, if any stack was taken.
    pub(crate) fn drain_into(&mut self, report: &mut Report, title: &str, cx: &mut Context<'_>) {
        if self.0.is_empty() {
            return;
        }
        let mut profile = Profile::new(title.to_owned(), Unit::Nanoseconds);
        let weights = self.0.iter().map(|(&(task, stack), &(_, time))| (Some(task), stack, time));
        cx.add_stacks(&mut profile, weights);
        // Stacks that differ only in their addresses would look alike, and are one row.
        let mut rows: BTreeMap<_, (u64, u64)> = BTreeMap::new();
        for ((task, stack), (count, total_ns)) in self.0.drain() {
            let names: Vec<_> = cx.frames(stack).into_iter().map(|frame| frame.name).collect();
            let sums = rows.entry((task, names)).or_default();
            *sums = (sums.0 + count, sums.1.saturating_add(total_ns));
        }
        let mut table = Table::new("stack")
            .with_columns([Column::key("comm"), Column::counter("count")])
            .with_columns([Column::counter("total_ns"), Column::detail("stack")])
            .top(TOP_STACKS);
        for ((task, names), (count, total_ns)) in rows {
            table.push(row![task, count, Cell::Nanos(total_ns), Cell::stack(names)]);
        }
        table.sort_descending("total_ns");
        report.push(table);
        report.push(profile);
    }
}
