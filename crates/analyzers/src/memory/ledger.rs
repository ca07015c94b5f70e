//! The blocks that have been allocated and not freed.

use perfscope_core::{Event, Loss, Result, SideBand, Slot, Snapshot};
use rustc_hash::{FxHashMap, FxHashSet};

use super::allocator::{Allocator, Change};
use super::gaps::Gaps;
use super::sampling;
use super::sites::{Origin, SiteName, Sites};
use super::told::Telling;
use crate::report::{Cell, Column, Profile, Table, Unit};
use crate::{Context, StackId, TaskName, row};

/// Past this many, new blocks are not followed: the old ones are the likelier leaks.
const MAX_BLOCKS: usize = if cfg!(test) { 300 } else { 3 << 20 };
/// Stacks shown in text. JSON and CSV list all.
pub(super) const TOP_SITES: usize = 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub(super) size: u64,
    pub(super) time_ns: u64,
    pub(super) site: u32,
    pub(super) name: TaskName,
    /// The number of blocks that it stands for.
    weight: u32,
}

/// A change, once it is in the ledger.
pub(super) enum Entry<'a> {
    Allocated { name: TaskName, site: u32, amount: Amount },
    Freed(Origin<'a>, Amount),
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Amount {
    pub(super) bytes: u64,
    pub(super) objects: u64,
    /// The blocks that were followed, of which the other two may be estimates.
    pub(super) samples: u64,
}

impl Amount {
    pub(super) fn of(block: &Block) -> Self {
        let objects = block.weight.into();
        Self { bytes: block.size.saturating_mul(objects), objects, samples: 1 }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.objects = self.objects.saturating_add(other.objects);
        self.samples = self.samples.saturating_add(other.samples);
    }

    /// What orders rows, largest first.
    pub(super) fn rank(self) -> std::cmp::Reverse<(u64, u64)> {
        std::cmp::Reverse((self.bytes, self.objects))
    }
}

/// Why a block may have been freed after all.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
enum Doubt {
    LostEvents,
    UntracedFrees,
}

#[derive(Default)]
struct Leak {
    amount: Amount,
    oldest_ns: u64,
    by_name: FxHashMap<TaskName, Amount>,
}

type Blocks = FxHashMap<u64, Block>;

#[derive(Debug)]
pub(super) struct Ledger {
    pub(super) allocator: Allocator,
    pub(super) sites: Sites,
    /// By process, or `None` for the kernel.
    spaces: FxHashMap<Option<u32>, Blocks>,
    /// What was left by processes whose pid has gone to another.
    orphans: Vec<Blocks>,
    len: usize,
    gap_end_ns: Option<u64>,
    /// The sites of blocks whose address was handed out again with no free and no loss between.
    untraced: FxHashSet<u32>,
    unfollowed: u64,
    /// When each process last freed blocks wholesale.
    discarded_ns: FxHashMap<Option<u32>, u64>,
    pub(super) gaps: Gaps,
    /// Since the last report: allocations, frees of those, and blocks that were replaced.
    pub(super) flows: [Amount; 3],
    pub(super) telling: Telling,
    /// The bytes for each block that is followed, or 0 if all are.
    period: u32,
}

impl Ledger {
    pub(super) fn new(allocator: Allocator) -> Self {
        Self {
            period: allocator.period(),
            telling: Telling::default(),
            allocator,
            sites: Sites::default(),
            spaces: FxHashMap::default(),
            orphans: Vec::new(),
            len: 0,
            gap_end_ns: None,
            untraced: FxHashSet::default(),
            unfollowed: 0,
            discarded_ns: FxHashMap::default(),
            gaps: Gaps::default(),
            flows: Default::default(),
        }
    }

    pub(super) fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.allocator.bind(slots, cx)?;
        for slot in slots {
            let caller = self.allocator.matcher.as_ref().and_then(|it| it.caller_field(slot));
            self.sites.bind(slot, self.allocator.label(slot), caller);
        }
        Ok(())
    }

    /// Enters an event, and tells `each` what came of it. A free of an unknown block is nothing.
    #[inline]
    pub(super) fn event(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
        cx: &mut Context<'_>,
        mut each: impl FnMut(Entry<'_>, &mut Sites, &mut Context<'_>),
    ) {
        if self.is_told() {
            return self.take_sample(slot, event, cx, &mut each);
        }
        for change in self.allocator.event(slot, event, cx).into_iter().flatten() {
            self.enter(change, Origin::Event(slot, event), cx, &mut each);
        }
    }

    #[inline]
    pub(super) fn enter(
        &mut self,
        change: Change,
        origin: Origin<'_>,
        cx: &mut Context<'_>,
        each: &mut impl FnMut(Entry<'_>, &mut Sites, &mut Context<'_>),
    ) {
        let [allocated, freed, replaced] = &mut self.flows;
        match change {
            Change::Allocate { process, address, size, time_ns, name, taken } => {
                self.period = self.period.max(taken);
                let Some(weight) = sampling::weight(size, taken, self.period, time_ns, address)
                else {
                    return;
                };
                let site = self.sites.of(origin, cx);
                let block = Block { size, time_ns, site, name, weight };
                let amount = Amount::of(&block);
                allocated.add(amount);
                each(Entry::Allocated { name, site, amount }, &mut self.sites, cx);
                let blocks = self.spaces.entry(process).or_default();
                if self.len >= MAX_BLOCKS && !blocks.contains_key(&address) {
                    self.unfollowed += 1;
                } else if let Some(old) = blocks.insert(address, block) {
                    replaced.add(Amount::of(&old));
                    if Some(old.time_ns) > self.gap_end_ns {
                        self.untraced.insert(old.site);
                    }
                } else {
                    self.len += 1;
                }
            }
            Change::Free { process, address } => {
                let blocks = self.spaces.get_mut(&process);
                if let Some(block) = blocks.and_then(|blocks| blocks.remove(&address)) {
                    self.len -= 1;
                    freed.add(Amount::of(&block));
                    each(Entry::Freed(origin, Amount::of(&block)), &mut self.sites, cx);
                }
            }
            Change::Discard { process, time_ns } => _ = self.discarded_ns.insert(process, time_ns),
        }
    }

    /// An exec gives up a heap. What a process still holds when it exits stays listed.
    pub(super) fn side_band(&mut self, record: &SideBand<'_>) {
        self.allocator.matcher.iter_mut().for_each(|matcher| matcher.observe(record));
        self.gaps.observe(record);
        if let SideBand::Exit { .. } = record {
            self.doubt_discarded();
        }
        match *record {
            SideBand::Name { pid, exec: true, .. } => {
                self.len -= self.spaces.remove(&Some(pid)).map_or(0, |blocks| blocks.len());
            }
            SideBand::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                let left = self.spaces.remove(&Some(pid));
                self.orphans.extend(left.filter(|blocks| !blocks.is_empty()));
            }
            SideBand::Exit { pid, tid } if pid == tid => {
                if let Some(mut left) = self.spaces.remove(&Some(pid)).filter(|it| !it.is_empty()) {
                    left.shrink_to_fit();
                    self.spaces.insert(Some(pid), left);
                }
            }
            _ => {}
        }
    }

    /// As [`event`](Self::event).
    pub(super) fn snapshot(
        &mut self,
        snapshot: &Snapshot<'_>,
        cx: &mut Context<'_>,
        mut each: impl FnMut(Entry<'_>, &mut Sites, &mut Context<'_>),
    ) {
        let Some(matcher) = &self.allocator.matcher else { return };
        if let Some(told) = matcher.told(snapshot) {
            self.take_told(told, cx, &mut each);
        } else if let Some((pid, gap)) = matcher.gap(snapshot) {
            self.gaps.add(pid, cx.task_name(pid), gap);
        }
    }

    fn is_told(&self) -> bool {
        self.allocator.matcher.as_ref().is_some_and(|matcher| matcher.is_told())
    }

    pub(super) fn note_sampling(&mut self, period: u32) {
        self.period = self.period.max(period);
    }

    pub(super) fn is_estimate(&self) -> bool {
        self.period > 0
    }

    /// The column that says whether a row's numbers are estimates.
    pub(super) fn estimate_column(&self) -> Column {
        let column = Column::detail("estimated");
        if self.is_estimate() { column } else { column.hidden_in_text() }
    }

    /// Marks the sites of the blocks that may have been among those freed wholesale.
    fn doubt_discarded(&mut self) {
        for (process, time_ns) in self.discarded_ns.drain() {
            let blocks = self.spaces.get(&process).into_iter().flat_map(Blocks::values);
            self.untraced
                .extend(blocks.filter(|block| block.time_ns <= time_ns).map(|block| block.site));
        }
    }

    pub(super) fn lost(&mut self, loss: &Loss) {
        // A CPU's ring then holds only stacks.
        if self.is_told() && loss.cpu != Event::UNKNOWN && !loss.unwatched {
            return;
        }
        self.gaps.lost();
        self.gap_end_ns = self.gap_end_ns.max(Some(loss.end_ns));
        self.allocator.lost();
    }

    /// Forgets the sites that have no block and are not among `also`, and gives the stacks that are still needed.
    pub(super) fn release_stacks(&mut self, also: impl Iterator<Item = u32>) -> Vec<StackId> {
        let blocks = self.spaces.values().chain(&self.orphans).flat_map(Blocks::values);
        let used = blocks.map(|block| block.site).chain(self.untraced.iter().copied());
        let learnt = self.telling.learnt.values().map(|learnt| learnt.1);
        self.sites.keep_only(used.chain(learnt).chain(also))
    }

    pub(super) fn describe(&self) -> String {
        format!("{} blocks not freed", self.len)
    }

    /// The blocks that were allocated by `latest_ns`, with their addresses.
    pub(super) fn blocks(&self, latest_ns: Option<u64>) -> impl Iterator<Item = (u64, &Block)> {
        let all = self.spaces.values().chain(&self.orphans).flatten();
        all.map(|(&address, block)| (address, block))
            .filter(move |(_, block)| Some(block.time_ns) <= latest_ns)
    }

    pub(super) fn bytes_cell(&self, bytes: u64) -> Cell<'static> {
        self.allocator.has_sizes().then_some(bytes).into()
    }

    /// The table `flow`: what was allocated and freed since the last call. A report begins with it.
    pub(super) fn take_flows(&mut self) -> Table {
        self.doubt_discarded();
        let unseen = self.allocator.matcher.as_ref().map_or(0, |it| it.unseen());
        self.gaps.end_interval(unseen.saturating_add(self.telling.unseen));
        let is_partial = self.gaps.is_interval_partial();
        let mut table = Table::new("flow")
            .column(Column::key("change"))
            .with_columns(["bytes", "objects"].map(Column::counter))
            .column(Gaps::column(is_partial))
            .column(self.estimate_column());
        let flows = std::mem::take(&mut self.flows);
        for (change, amount) in ["allocated", "freed", "freed unseen"].into_iter().zip(flows) {
            if amount.objects > 0 || change != "freed unseen" {
                let bytes = self.bytes_cell(amount.bytes);
                table.push(row![change, bytes, amount.objects, is_partial, self.is_estimate()]);
            }
        }
        if self.unfollowed > 0 {
            table.note(format!(
                "{MAX_BLOCKS} blocks were open at once, so {} more were not followed: \
                 they are neither freed nor leaked here",
                self.unfollowed
            ));
        }
        table
    }

    /// Stacks weighted by bytes, or by objects where there are no sizes.
    pub(super) fn profile(
        &self,
        what: &str,
        amounts: impl Iterator<Item = (TaskName, u32, Amount)>,
        cx: &mut Context<'_>,
    ) -> Profile {
        let has_sizes = self.allocator.has_sizes();
        let what = if self.is_estimate() { &format!("{what} (estimated)") } else { what };
        let mut profile = Profile::new(what, if has_sizes { Unit::Bytes } else { Unit::Count });
        let weighted = amounts.map(|(name, site, Amount { bytes, objects, .. })| {
            (Some(name), self.sites.stack(site), if has_sizes { bytes } else { objects })
        });
        cx.add_stacks(&mut profile, weighted);
        profile
    }

    /// The table `leak`: the blocks allocated by `latest_ns`, by stack, largest first.
    pub(super) fn leaks(&self, latest_ns: Option<u64>, names: bool, cx: &mut Context<'_>) -> Table {
        let mut by_site: FxHashMap<(u32, bool, TaskName), (Amount, u64)> = FxHashMap::default();
        for (_, block) in self.blocks(latest_ns) {
            let key = (block.site, Some(block.time_ns) <= self.gap_end_ns, block.name);
            let (amount, oldest_ns) = by_site.entry(key).or_default();
            amount.add(Amount::of(block));
            *oldest_ns = cx.span().end.saturating_sub(block.time_ns).max(*oldest_ns);
        }
        let mut leaks: FxHashMap<(SiteName, Option<Doubt>), Leak> = FxHashMap::default();
        for ((site, spans_gap, name), (amount, oldest_ns)) in by_site {
            let doubt = (self.untraced.contains(&site).then_some(Doubt::UntracedFrees))
                .or(spans_gap.then_some(Doubt::LostEvents));
            let leak = leaks.entry((self.sites.name(site, cx), doubt)).or_default();
            leak.amount.add(amount);
            leak.oldest_ns = leak.oldest_ns.max(oldest_ns);
            leak.by_name.entry(name).or_default().add(amount);
        }
        let mut leaks: Vec<_> = leaks.into_iter().collect();
        leaks.sort_by(|(a, left), (b, right)| {
            (left.amount.rank(), a).cmp(&(right.amount.rank(), b))
        });

        let doubts: FxHashSet<Doubt> = leaks.iter().filter_map(|((_, doubt), _)| *doubt).collect();
        let shown_if = |shown, column: Column| if shown { column } else { column.hidden_in_text() };
        let mut total = Amount::default();
        leaks.iter().for_each(|(_, leak)| total.add(leak.amount));
        let bytes = self.allocator.has_sizes().then(|| format!("{} bytes in ", total.bytes));
        let is_partial = self.gaps.is_run_partial() || self.unfollowed > 0;
        let about = if self.is_estimate() { "about " } else { "" };
        let amount = format!("{about}{}{} objects", bytes.unwrap_or_default(), total.objects);
        let amount =
            if is_partial { format!("unknown; of those that were seen, {amount}") } else { amount };
        let mut table = Table::new("leak")
            .title(format!("not freed: {amount}"))
            .with_columns(["bytes", "objects", "oldest_ns"].map(Column::gauge))
            .column(Gaps::column(is_partial))
            .column(self.estimate_column())
            .column(shown_if(self.is_estimate(), Column::detail("samples")))
            .column(Column::detail("doubtful").hidden_in_text())
            .column(shown_if(!doubts.is_empty(), Column::key("doubt")))
            .with_columns(names.then(|| Column::detail("comms")))
            .with_columns(SiteName::columns())
            .top(TOP_SITES);
        for ((site, doubt), leak) in leaks {
            let reason = match doubt {
                None => "",
                Some(Doubt::LostEvents) => "doubtful: lost events",
                Some(Doubt::UntracedFrees) => "doubtful: untraced frees",
            };
            let Amount { bytes, objects, samples } = leak.amount;
            let oldest = Cell::Nanos(leak.oldest_ns);
            let mut cells =
                row![self.bytes_cell(bytes), objects, oldest, is_partial, self.is_estimate()];
            cells.extend(row![samples, doubt.is_some(), reason]);
            cells.extend(names.then(|| self.names_cell(leak.by_name)));
            table.push(cells.into_iter().chain(site.cells()));
        }
        if doubts.contains(&Doubt::LostEvents) {
            table.note("lost events: the frees of these blocks may be among them");
        }
        if doubts.contains(&Doubt::UntracedFrees) {
            table.note(
                "untraced frees: other blocks from this stack were handed out again with no free between, \
                 or their process destroyed a whole heap",
            );
        }
        if self.is_estimate() {
            table.note(format!(
                "estimated: one block was followed in every {} bytes, and each of that size or more; \
                 a row of 100 samples is good to about 10%",
                self.period
            ));
        }
        if let blocks @ 1.. = self.telling.stackless {
            table.note(format!(
                "the stacks of {blocks} allocations were lost; they are counted, under their callers alone"
            ));
        }
        self.allocator.notes().chain(self.gaps.notes()).for_each(|text| table.note(text));
        table
    }

    fn names_cell(&self, by_name: FxHashMap<TaskName, Amount>) -> Cell<'static> {
        let mut names: Vec<_> = by_name.into_iter().collect();
        names.sort_by_key(|&(name, amount)| (amount.rank(), name));
        let describe = |(name, amount): (TaskName, Amount)| {
            Cell::Object(vec![
                ("comm".into(), name.into()),
                ("bytes".into(), self.bytes_cell(amount.bytes)),
                ("objects".into(), amount.objects.into()),
            ])
        };
        Cell::List(names.into_iter().map(describe).collect())
    }
}
