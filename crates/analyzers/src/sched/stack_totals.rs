//! Time off the CPU, added up by stack.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::short_stack;
use crate::report::{Cell, Column, Frame, Profile, Table, Unit};
use crate::task_model::State;
use crate::{Context, StackId, TaskName, row};

/// Past this many distinct keys in one report, further time is kept by state alone.
const MAX_KEYS: usize = 1 << 18;
const ROWS_IN_TEXT: usize = 10;
/// What a screen of 24 lines leaves for rows and their stacks, beside headings, notes and two prompts.
const LINES_FOR_ROWS: usize = 15;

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

impl Place {
    /// Those of the wait, and those of its waker.
    fn frames(&self, cx: &mut Context<'_>) -> (Vec<Frame>, Vec<Frame>) {
        let mut frames = |stack: Option<StackId>| stack.map_or(Vec::new(), |id| cx.frames(id));
        let (own, mut wakers) = (frames(self.stack), frames(self.woken_by.and_then(|by| by.stack)));
        if self.woken_by.is_some_and(|by| by.name.is_none()) {
            drop_bystander(&mut wakers);
        }
        (own, wakers)
    }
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
pub(super) struct StackTotals {
    places: FxHashMap<Place, Spent>,
    /// Whether text is to fit a screen, with fewer rows and short stacks.
    pub(super) is_brief: bool,
}

impl StackTotals {
    pub(super) fn add(&mut self, mut place: Place, spent: Spent) {
        if self.places.len() >= MAX_KEYS && !self.places.contains_key(&place) {
            let name = TaskName::new(b"[other]");
            place = Place { name, stack: None, woken_by: None, ..place };
        }
        self.places.entry(place).or_default().add(spent);
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.places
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
        let mut places: Vec<_> = self.places.drain().collect();
        places.sort_unstable_by_key(|&(place, _)| place);
        let mut profile = Profile::new(title, Unit::Nanoseconds);
        // Stacks that differ only within functions are one row.
        let mut rows: BTreeMap<_, (Spent, Place)> = BTreeMap::new();
        for (place, spent) in places {
            let (own, wakers) = place.frames(cx);
            let waker = place.woken_by.map(|by| by.name.unwrap_or(TaskName::new(b"[interrupt]")));
            let names = |frames: &[Frame]| frames.iter().map(|frame| frame.name.clone()).collect();
            let stacks: [Vec<_>; 2] = [names(&own), names(&wakers)];
            let row = rows.entry((place.name, place.state, waker, stacks));
            row.or_insert((Spent::default(), place)).0.add(spent);

            let label = (place.state != State::Running)
                .then(|| Frame::task(format!("[{}]", place.state.meaning())));
            let above = waker.map(|name| Frame::task(name.or_unknown())).into_iter();
            let above = above.chain(wakers.into_iter().rev()).chain(label);
            let root = Frame::task(place.name.or_unknown());
            profile.add_frames(above.chain(own).chain([root]), spent.total_ns);
        }

        let mut rows: Vec<_> = rows.into_iter().collect();
        rows.sort_by_key(|(_, (spent, _))| Reverse(spent.total_ns));
        let all_ns =
            rows.iter().fold(0, |sum: u64, (_, (spent, _))| sum.saturating_add(spent.total_ns));
        let mut table = table
            .top(ROWS_IN_TEXT)
            .with_columns(["comm", "state"].map(Column::key))
            .with_columns(["count", "total_ns"].map(Column::counter))
            .with_columns(["max_ns", "share"].map(Column::gauge))
            .column(Column::detail("stack"));
        if with_wakers {
            table = table.with_columns([Column::key("waker"), Column::detail("waker_stack")]);
        }
        let largest: Vec<_> =
            rows.iter().take(ROWS_IN_TEXT).map(|&(_, (_, place))| place).collect();
        for ((name, state, waker, [own, wakers]), (spent, _)) in rows {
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
        (if self.is_brief { fit_screen(table, &largest, cx) } else { table }, profile)
    }
}

/// Has text show as many rows as fit, with short stacks. `places` are those of the first rows.
fn fit_screen(mut table: Table, places: &[Place], cx: &mut Context<'_>) -> Table {
    let columns = ["stack", "waker_stack"].map(|name| table.column_index(name));
    let (mut used, mut shown) = (0, 0);
    for (row, place) in table.rows_mut().iter_mut().zip(places) {
        let (own, wakers) = place.frames(cx);
        let lines =
            [short_stack::lines("", &own), short_stack::lines("woken in ", &wakers)].concat();
        used += 1 + lines.len();
        if used > LINES_FOR_ROWS {
            break;
        }
        shown += 1;
        for (column, lines) in columns.into_iter().flatten().zip([lines, Vec::new()]) {
            row.show_in_text(column, Cell::stack(lines));
        }
    }
    table.top(shown)
}
