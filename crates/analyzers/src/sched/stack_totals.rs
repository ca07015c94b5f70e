//! Time off the CPU, added up by stack.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::report::{Cell, Column, Frame, Profile, Table, Unit};
use crate::task_model::State;
use crate::{Context, StackId, TaskName, row};

/// Past this many distinct keys in one report, further time is kept by state alone.
const MAX_KEYS: usize = 1 << 18;
const ROWS_IN_TEXT: usize = 10;

/// Who ended a wait.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct WokenBy {
    /// `None` is an interrupt.
    pub(super) name: Option<TaskName>,
    pub(super) stack: Option<StackId>,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct Place {
    pub(super) name: TaskName,
    pub(super) state: State,
    pub(super) stack: Option<StackId>,
    pub(super) woken_by: Option<WokenBy>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spent {
    /// The waits that ended.
    pub(super) count: u64,
    pub(super) total_ns: u64,
    pub(super) max_ns: u64,
}

impl Spent {
    #[inline]
    pub(super) fn add(&mut self, other: Self) {
        self.count += other.count;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.max_ns = self.max_ns.max(other.max_ns);
    }
}

/// Cuts an interrupt's stack at its entry point. What it happened to interrupt woke nobody.
fn drop_bystander(frames: &mut Vec<Frame>) {
    const ENTRIES: [&[u8]; 6] = [
        b"asm_sysvec_",
        b"asm_common_interrupt",
        b"apic_timer_interrupt",
        b"ret_from_intr",
        b"el1h_64_irq",
        b"el0t_64_irq",
    ];
    let is_entry = |frame: &Frame| ENTRIES.iter().any(|entry| frame.name.starts_with(entry));
    if let Some(entry) = frames.iter().position(is_entry) {
        frames.truncate(entry + 1);
    }
}

#[derive(Debug, Default)]
pub(super) struct StackTotals(FxHashMap<Place, Spent>);

impl StackTotals {
    pub(super) fn add(&mut self, mut place: Place, spent: Spent) {
        if self.0.len() >= MAX_KEYS && !self.0.contains_key(&place) {
            let name = TaskName::new(b"[other]");
            place = Place { name, stack: None, woken_by: None, ..place };
        }
        self.0.entry(place).or_default().add(spent);
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.0
            .keys()
            .flat_map(|place| [place.stack, place.woken_by.and_then(|by| by.stack)])
            .flatten()
    }

    /// Empties it into a table, and a profile in which each state is the leaf above its stack.
    /// A waker's stack stands on that upside down, as the wakeup travelled.
    pub(super) fn take(
        &mut self,
        table: Table,
        with_wakers: bool,
        title: &str,
        cx: &mut Context<'_>,
    ) -> (Table, Profile) {
        let mut places: Vec<_> = self.0.drain().collect();
        places.sort_unstable_by_key(|&(place, _)| place);
        let mut profile = Profile::new(title, Unit::Nanoseconds);
        // Stacks that differ only within functions are one row.
        let mut rows: BTreeMap<_, Spent> = BTreeMap::new();
        for (place, spent) in places {
            let mut frames = |stack: Option<StackId>| stack.map_or(Vec::new(), |id| cx.frames(id));
            let (own, mut wakers) =
                (frames(place.stack), frames(place.woken_by.and_then(|by| by.stack)));
            if place.woken_by.is_some_and(|by| by.name.is_none()) {
                drop_bystander(&mut wakers);
            }
            let waker = place.woken_by.map(|by| by.name.unwrap_or(TaskName::new(b"[interrupt]")));
            let names = |frames: &[Frame]| frames.iter().map(|frame| frame.name.clone()).collect();
            let stacks: [Vec<_>; 2] = [names(&own), names(&wakers)];
            rows.entry((place.name, place.state, waker, stacks)).or_default().add(spent);

            let label = (place.state != State::Running)
                .then(|| Frame::task(format!("[{}]", place.state.meaning())));
            let above = waker.map(|name| Frame::task(name.or_unknown())).into_iter();
            let above = above.chain(wakers.into_iter().rev()).chain(label);
            let root = Frame::task(place.name.or_unknown());
            profile.add_frames(above.chain(own).chain([root]), spent.total_ns);
        }

        let mut rows: Vec<_> = rows.into_iter().collect();
        rows.sort_by_key(|(_, spent)| Reverse(spent.total_ns));
        let all_ns = rows.iter().fold(0, |sum: u64, (_, spent)| sum.saturating_add(spent.total_ns));
        let mut table = table
            .top(ROWS_IN_TEXT)
            .with_columns(["comm", "state"].map(Column::key))
            .with_columns(["count", "total_ns"].map(Column::counter))
            .with_columns(["max_ns", "share"].map(Column::gauge))
            .column(Column::detail("stack"));
        if with_wakers {
            table = table.with_columns([Column::key("waker"), Column::detail("waker_stack")]);
        }
        for ((name, state, waker, [own, wakers]), spent) in rows {
            let mut cells = row![
                name,
                state.letter(),
                spent.count,
                Cell::Nanos(spent.total_ns),
                (spent.max_ns > 0).then_some(Cell::Nanos(spent.max_ns)),
                Cell::share(spent.total_ns, all_ns),
                Cell::stack(own)
            ];
            cells.extend(
                with_wakers.then(|| [waker.into(), Cell::stack(wakers)]).into_iter().flatten(),
            );
            table.push(cells);
        }
        (table, profile)
    }
}
