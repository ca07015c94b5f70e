//! `kmemprof`: who allocates, and who frees.

use perfscope_core::{Event, Loss, Result, SideBand, Slot, Snapshot, Target};
use rustc_hash::FxHashMap;

use super::Allocator;
use super::gaps::Gaps;
use super::ledger::{Amount, Entry, Ledger, TOP_SITES};
use super::sites::{SiteName, Sites};
use crate::report::{Cell, Column, Report, Table};
use crate::stack_counts::name_with_room;
use crate::{Analyzer, Context, Needs, StackId, TaskName, row};

type Amounts = FxHashMap<(TaskName, u32), Amount>;

/// Sums allocations and frees by stack, and ends with what was not freed.
///
/// A free counts only if its block's allocation was seen, which is where its size comes from.
#[derive(Debug)]
pub struct Kmemprof {
    ledger: Ledger,
    allocated: Amounts,
    freed: Amounts,
}

impl Kmemprof {
    /// Follows an allocator's blocks.
    pub fn new(allocator: Allocator) -> Self {
        Self {
            ledger: Ledger::new(allocator),
            allocated: Amounts::default(),
            freed: Amounts::default(),
        }
    }

    fn table(
        &self,
        name: &'static str,
        title: &str,
        amounts: &Amounts,
        cx: &mut Context<'_>,
    ) -> Table {
        let mut total = Amount::default();
        let mut by_name: FxHashMap<SiteName, Amount> = FxHashMap::default();
        for (&(_, site), &amount) in amounts {
            by_name.entry(self.ledger.sites.name(site, cx)).or_default().add(amount);
            total.add(amount);
        }
        let mut rows: Vec<_> = by_name.into_iter().collect();
        rows.sort_by(|(a, left), (b, right)| (left.rank(), a).cmp(&(right.rank(), b)));
        let is_partial = self.ledger.gaps.is_interval_partial();
        let mut table = Table::new(name)
            .title(title)
            .column(Column::counter("bytes"))
            .column(Column::gauge("bytes_share").heading("bytes%"))
            .column(Column::counter("objects"))
            .column(Column::gauge("objects_share").heading("objects%"))
            .column(Gaps::column(is_partial))
            .column(self.ledger.estimate_column())
            .with_columns(SiteName::columns())
            .top(TOP_SITES);
        for (site, Amount { bytes, objects, .. }) in rows {
            let cells = row![
                self.ledger.bytes_cell(bytes),
                Cell::share(bytes, total.bytes),
                objects,
                Cell::share(objects, total.objects),
                is_partial,
                self.ledger.is_estimate(),
            ];
            table.push(cells.into_iter().chain(site.cells()));
        }
        table
    }
}

fn adder(
    allocated: &mut Amounts,
    freed: &mut Amounts,
) -> impl FnMut(Entry<'_>, &mut Sites, &mut Context<'_>) {
    move |entry, sites, cx| match entry {
        Entry::Allocated { name, site, amount } => {
            let name = name_with_room(allocated, name, site);
            allocated.entry((name, site)).or_default().add(amount);
        }
        Entry::Freed(origin, amount) => {
            freed.entry((TaskName::default(), sites.of(origin, cx))).or_default().add(amount);
        }
    }
}

impl Analyzer for Kmemprof {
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
        self.ledger.event(slot, event, cx, adder(&mut self.allocated, &mut self.freed));
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, _cx: &mut Context<'_>) {
        self.ledger.side_band(record);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        self.ledger.snapshot(snapshot, cx, adder(&mut self.allocated, &mut self.freed));
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.ledger.lost(loss);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let summed = self.allocated.keys().chain(self.freed.keys());
        Some(self.ledger.release_stacks(summed.map(|&(_, site)| site)))
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let report = Report::new()
            .with(self.ledger.take_flows())
            .with(self.table("allocation", "allocated", &self.allocated, cx))
            .with(self.table("free", "freed", &self.freed, cx));
        self.freed.clear();
        let amounts = self.allocated.drain().map(|((name, site), amount)| (name, site, amount));
        report.with(self.ledger.profile("allocated", amounts, cx))
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.tick(cx).with(self.ledger.leaks(Some(u64::MAX), false, cx))
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(self.ledger.describe())
    }
}
