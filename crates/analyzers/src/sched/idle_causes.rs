//! The time that CPUs idled, put down to the threads and the stacks that left them last.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::ledger::{Ledger, thread_cells, thread_columns};
use super::timehist::{Runs, caller_names};
use crate::report::{Cell, Column, Table};
use crate::task_model::Thread;
use crate::{Context, StackId, row};

/// Past this many pairs of a CPU and a stack, further time has no stack.
const MAX_STACKS: usize = 1 << 18;

#[derive(Debug, Default)]
pub(super) struct IdleCauses {
    /// Who left each CPU that is idle.
    leavers: FxHashMap<u32, (Thread, Option<StackId>)>,
    threads: Ledger<Runs>,
    /// The count and the time.
    stacks: FxHashMap<(u32, Option<StackId>), (u64, u64)>,
}

impl IdleCauses {
    /// `leaver` is `None` for a thread that is not to be reported.
    pub(super) fn begin(&mut self, cpu: u32, leaver: Option<(Thread, Option<StackId>)>) {
        self.leavers.remove(&cpu);
        self.leavers.extend(leaver.map(|leaver| (cpu, leaver)));
    }

    pub(super) fn end(&mut self, cpu: u32, idle_ns: Option<u64>) {
        let Some(((thread, stack), idle_ns)) = self.leavers.remove(&cpu).zip(idle_ns) else {
            return;
        };
        self.threads.of(&thread).add(idle_ns);
        let has_room = self.stacks.len() < MAX_STACKS || self.stacks.contains_key(&(cpu, stack));
        let (count, total_ns) = self.stacks.entry((cpu, stack.filter(|_| has_room))).or_default();
        (*count, *total_ns) = (*count + 1, total_ns.saturating_add(idle_ns));
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        let counted = self.stacks.keys().map(|&(_, stack)| stack);
        self.leavers.values().map(|&(_, stack)| stack).chain(counted).flatten()
    }

    /// Empties it into the table `idle_summary` and, with a `depth` of stacks, `idle_stack`.
    pub(super) fn tables(&mut self, depth: Option<usize>, cx: &mut Context<'_>) -> Vec<Table> {
        let mut by_thread = Table::new("idle_summary")
            .title("Idle time, by the thread that left the CPU")
            .with_columns(thread_columns(cx))
            .with_columns(["count", "idle_ns"].map(Column::counter))
            .with_columns(["min_ns", "avg_ns", "max_ns", "stddev_ns"].map(Column::gauge));
        for (thread, idle) in self.threads.take(Runs::total_ns) {
            by_thread.push(thread_cells(&thread, cx).chain(idle.cells()));
        }
        let stacks = std::mem::take(&mut self.stacks);
        let Some(depth) = depth else { return vec![by_thread] };
        let mut rows: BTreeMap<_, (u64, u64)> = BTreeMap::new();
        for ((cpu, stack), (count, total_ns)) in stacks {
            let sum = rows.entry((cpu, caller_names(stack, depth, cx))).or_default();
            *sum = (sum.0 + count, sum.1.saturating_add(total_ns));
        }
        let mut by_stack = Table::new("idle_stack")
            .title("Idle time, by the stack that left the CPU")
            .column(Column::key("cpu"))
            .with_columns(["count", "idle_ns"].map(Column::counter))
            .column(Column::detail("stack"));
        for ((cpu, names), (count, total_ns)) in rows {
            by_stack.push(row![cpu, count, Cell::Nanos(total_ns), Cell::stack(names)]);
        }
        by_stack.sort_descending("idle_ns");
        vec![by_thread, by_stack]
    }
}
