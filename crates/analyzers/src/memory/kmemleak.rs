//! `kmemleak`: what was allocated and never freed.

use perfscope_core::{Event, Loss, Result, SideBand, Slot, Snapshot, Target};
use rustc_hash::FxHashMap;

use super::Allocator;
use super::ledger::{Amount, Ledger};
use crate::report::{Cell, Column, Report, Table};
use crate::{Analyzer, Context, Needs, StackId, row};

/// Lists the blocks that are still allocated, by stack, largest first.
///
/// Each report lists all that is outstanding then. The flame graph is of the last.
#[derive(Debug)]
pub struct Kmemleak {
    ledger: Ledger,
    least_age_ns: u64,
    task_names: bool,
    each_block: bool,
}

impl Kmemleak {
    /// Follows an allocator's blocks.
    pub fn new(allocator: Allocator) -> Self {
        Self {
            ledger: Ledger::new(allocator),
            least_age_ns: 0,
            task_names: false,
            each_block: false,
        }
    }

    /// Leaves out blocks younger than this, which may yet be freed.
    #[must_use]
    pub fn older_than_ns(self, age_ns: impl Into<Option<u64>>) -> Self {
        Self { least_age_ns: age_ns.into().unwrap_or(0), ..self }
    }

    /// Splits each leak by the names of the tasks that allocated it.
    #[must_use]
    pub fn task_names(self, task_names: bool) -> Self {
        Self { task_names, ..self }
    }

    /// Ends with the table `block`: every block that is left, oldest first.
    #[must_use]
    pub fn each_block(self, each_block: bool) -> Self {
        Self { each_block, ..self }
    }

    fn latest_ns(&self, cx: &Context<'_>) -> Option<u64> {
        cx.span().end.checked_sub(self.least_age_ns)
    }

    fn block_table(&self, cx: &mut Context<'_>) -> Table {
        let mut table = Table::new("block")
            .with_columns(["time_ns", "address", "bytes", "comm", "stack"].map(Column::detail));
        let mut blocks: Vec<_> = self.ledger.blocks(self.latest_ns(cx)).collect();
        blocks.sort_unstable_by_key(|&(address, block)| (block.time_ns, address));
        for (address, block) in blocks {
            table.push(row![
                Cell::Time(block.time_ns),
                Cell::Address(address),
                self.ledger.bytes_cell(block.size),
                block.name,
                cx.stack_cell(Some(self.ledger.sites.stack(block.site))),
            ]);
        }
        if self.ledger.is_estimate() {
            table.note("these are only the blocks that were sampled");
        }
        table
    }
}

impl Analyzer for Kmemleak {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks()
    }

    fn needs(&self, _target: &Target) -> Needs {
        self.ledger.allocator.needs()
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.ledger.bind(slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.ledger.event(slot, event, cx, |_, _, _| {});
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, _cx: &mut Context<'_>) {
        self.ledger.side_band(record);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        self.ledger.snapshot(snapshot, cx, |_, _, _| {});
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.ledger.lost(loss);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(self.ledger.release_stacks(std::iter::empty()))
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let flows = self.ledger.take_flows();
        let mut leaks = self.ledger.leaks(self.latest_ns(cx), self.task_names, cx);
        let count = |latest_ns| -> u64 {
            self.ledger.blocks(latest_ns).map(|(_, block)| Amount::of(block).objects).sum()
        };
        if self.least_age_ns > 0
            && let young @ 1.. = count(Some(u64::MAX)) - count(self.latest_ns(cx))
        {
            leaks.note(format!("{young} more objects are younger than --than"));
        }
        Report::new().with(flows).with(leaks)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        let mut report = self.tick(cx);
        let mut amounts: FxHashMap<_, Amount> = FxHashMap::default();
        for (_, block) in self.ledger.blocks(self.latest_ns(cx)) {
            amounts.entry((block.name, block.site)).or_default().add(Amount::of(block));
        }
        let amounts = amounts.into_iter().map(|((name, site), amount)| (name, site, amount));
        report.push(self.ledger.profile("not freed", amounts, cx));
        if self.each_block {
            report.push(self.block_table(cx));
        }
        report
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(self.ledger.describe())
    }
}
