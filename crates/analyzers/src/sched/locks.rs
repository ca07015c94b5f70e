//! `locks`: the locks that are waited for, with the stacks that wait and those that hold.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use perfscope_core::{Event, Loss, Result, SideBand, Slot, Target};
use rustc_hash::FxHashMap;

use super::short_stack;
use crate::lock_model::{self, Kind, Lock, LockFamily, LockModel, Object};
use crate::report::{Cell, Column, Frame, FrameKind, Profile, Report, Table, Unit};
use crate::{Analyzer, Context, Gives, Needs, StackId, TaskName, row};

/// Past this many in one report, further locks are not told apart. Past twice as many, nor are stacks.
const MAX_PLACES: usize = 1 << 17;
const LOCKS_IN_TEXT: usize = 5;
const STACKS_IN_TEXT: usize = 4;
/// Any program meets the kernel's locks for a moment now and then. Below this in one report, that is no contention.
const SLIGHT_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Place {
    lock: Lock,
    name: TaskName,
    holder_name: Option<TaskName>,
    /// The waiter's and the holder's.
    stacks: [Option<StackId>; 2],
}

#[derive(Clone, Copy, Debug, Default)]
struct Waited {
    count: u64,
    total_ns: u64,
    max_ns: u64,
    waiting: u64,
}

impl Waited {
    fn add(&mut self, other: Self) {
        (self.count, self.waiting) = (self.count + other.count, self.waiting + other.waiting);
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.max_ns = self.max_ns.max(other.max_ns);
    }

    fn columns() -> [Column; 4] {
        let [count, total] = ["count", "total_ns"].map(Column::counter);
        [count, total, Column::gauge("max_ns"), Column::gauge("waiting")]
    }

    fn cells(self) -> Vec<Cell<'static>> {
        row![self.count, Cell::Nanos(self.total_ns), Cell::Nanos(self.max_ns), self.waiting]
    }
}

/// Ranks contended locks by the time that is spent waiting for them.
///
/// The table `lock` has a row for each pair of a stack that waits and one that holds, and `lock_total` one for each
/// lock. A thread that waits for work, as on a condition variable, is in neither.
///
/// ```no_run
/// use perfscope_analyzers::{Collected, Run, sched::Locks};
/// use perfscope_core::Target;
///
/// let mut output = Collected::default();
/// Run::new(Target::process(1234)).duration_ns(5_000_000_000).live(&mut Locks::new(), &mut output)?;
/// println!("{:?}", output.table("lock").and_then(|locks| locks.get(0, "holder")));
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Locks {
    families: Vec<LockFamily>,
    than_ns: Option<u64>,
    whole_stacks: bool,
    model: LockModel,
    places: FxHashMap<Place, Waited>,
}

impl Default for Locks {
    fn default() -> Self {
        Self::new()
    }
}

impl Locks {
    /// Every wait for every kind of lock.
    pub fn new() -> Self {
        let (model, places) = Default::default();
        Self { families: LockFamily::ALL.into(), than_ns: None, whole_stacks: false, model, places }
    }

    /// Watches only these, and all if none is given.
    #[must_use]
    pub fn only(self, families: &[LockFamily]) -> Self {
        let is_wanted = |family: &LockFamily| families.is_empty() || families.contains(family);
        Self { families: LockFamily::ALL.iter().copied().filter(is_wanted).collect(), ..self }
    }

    /// Counts only longer waits.
    #[must_use]
    pub fn slower_than_ns(self, than_ns: impl Into<Option<u64>>) -> Self {
        Self { than_ns: than_ns.into(), ..self }
    }

    /// Text shows stacks whole, and not in two lines each.
    #[must_use]
    pub fn whole_stacks(self, whole_stacks: bool) -> Self {
        Self { whole_stacks, ..self }
    }

    fn count(&mut self, cx: &mut Context<'_>) {
        for wait in self.model.take() {
            if self.than_ns.is_some() {
                cx.mark_slow(wait.end_ns.saturating_sub(wait.length_ns)..wait.end_ns);
            }
            if !wait.is_open {
                let length_ns = wait.length_ns as i64;
                cx.heat_point(wait.lock.kind.name(), Unit::Nanoseconds, wait.end_ns, length_ns);
            }
            let mut place = Place {
                lock: wait.lock,
                name: wait.name,
                holder_name: wait.holder.map(|holder| holder.name),
                stacks: [wait.waiter, wait.holder.and_then(|holder| holder.stack)],
            };
            if self.places.len() >= MAX_PLACES && !self.places.contains_key(&place) {
                place.lock = Lock { pid: 0, object: Object::Unknown, ..place.lock };
            }
            if self.places.len() >= 2 * MAX_PLACES && !self.places.contains_key(&place) {
                (place.name, place.holder_name) = (TaskName::new(b"[other]"), None);
                place.stacks = [None; 2];
            }
            self.places.entry(place).or_default().add(Waited {
                count: wait.is_first.into(),
                total_ns: wait.fresh_ns,
                max_ns: wait.length_ns,
                waiting: wait.is_open.into(),
            });
        }
    }
}

fn object_cell(object: Object) -> Cell<'static> {
    match object {
        Object::Unknown => Cell::Null,
        Object::Address(address) => format!("{address:#x}").into(),
        // As in `/proc/locks`.
        Object::File { device, inode } => {
            format!("{:02x}:{:02x}:{inode}", device >> 20, device & 0xf_ffff).into()
        }
    }
}

fn frames(stack: Option<StackId>, cx: &mut Context<'_>) -> Vec<Frame> {
    let is_tracing = |frame: &Frame| {
        frame.name.starts_with(b"perf_trace_") || frame.name.starts_with(b"__traceiter_")
    };
    let frames = stack.map(|stack| cx.frames(stack)).unwrap_or_default();
    frames.into_iter().skip_while(is_tracing).collect()
}

fn totals_table(totals: BTreeMap<Lock, (TaskName, Waited)>) -> Table {
    let mut table = Table::new("lock_total")
        .title("Contended locks")
        .top(LOCKS_IN_TEXT)
        .with_columns(["kind", "pid", "comm", "object"].map(Column::key))
        .with_columns(Waited::columns());
    for (Lock { kind, pid, object }, (name, waited)) in totals {
        let which = row![kind.name(), (pid != 0).then_some(pid), name, object_cell(object)];
        table.push(which.into_iter().chain(waited.cells()));
    }
    table.sort_descending("total_ns");
    table
}

/// Whether every wait for such a lock, or every release, goes through this function.
fn is_machinery(frame: &Frame) -> bool {
    const IN_KERNEL: [&str; 6] = ["_lock", "_unlock", "rwsem", "mutex", "down_", "up_"];
    const IN_RUNTIMES: [&str; 7] = [
        "java.util.concurrent.locks.",
        "jdk.internal.misc.Unsafe.",
        "sync.",
        "internal/sync.",
        "std::sys::",
        "<std::sys::",
        "runtime.futex",
    ];
    match frame.kind {
        FrameKind::Kernel => IN_KERNEL
            .iter()
            .any(|part| memchr::memmem::find(&frame.name, part.as_bytes()).is_some()),
        _ => IN_RUNTIMES.iter().any(|start| frame.name.starts_with(start.as_bytes())),
    }
}

/// A stack in two lines, from the function that the program or the kernel called for the lock.
fn brief(lead: &str, frames: &[Frame]) -> Vec<String> {
    const DEEPEST: usize = 8;
    let first = frames.iter().take(DEEPEST).position(is_machinery).unwrap_or(0);
    let end = first + frames[first..].iter().take_while(|frame| is_machinery(frame)).count();
    let is_in_kernel = frames.first().is_some_and(|frame| frame.kind == FrameKind::Kernel);
    short_stack::lines(lead, &frames[if is_in_kernel { end } else { end.saturating_sub(1) }..])
}

/// Stacks that differ only within functions are one row, whichever lock they meet at.
type RowKey = (Kind, TaskName, Option<TaskName>, [Vec<Vec<u8>>; 2]);

#[derive(Debug, Default)]
struct StackRow {
    waited: Waited,
    locks: BTreeMap<Lock, u64>,
    stacks: [Option<StackId>; 2],
}

fn stacks_table(rows: BTreeMap<RowKey, StackRow>, is_brief: bool, cx: &mut Context<'_>) -> Table {
    let how = if is_brief { ", with short stacks (-g prints them whole)" } else { "" };
    let mut table = Table::new("lock")
        .title(format!("Who waits, and who holds{how}"))
        .top(STACKS_IN_TEXT)
        .with_columns(["kind", "comm"].map(Column::key))
        .with_columns(
            [Column::detail("object"), Column::gauge("locks")].map(Column::hidden_in_text),
        )
        .with_columns(Waited::columns())
        .with_columns(["holder_comm", "waiter", "holder"].map(Column::detail));
    let columns = ["waiter", "holder"].map(|name| table.column_index(name));
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_by_key(|(_, row)| Reverse(row.waited.total_ns));
    for (rank, ((kind, name, holder_name, [waiter, holder]), row)) in rows.into_iter().enumerate() {
        let first = row.locks.iter().min_by_key(|(_, total_ns)| Reverse(**total_ns));
        let object = first.map_or(Object::Unknown, |(lock, _)| lock.object);
        let count = (object != Object::Unknown).then_some(row.locks.len());
        let mut cells = row![kind.name(), name, object_cell(object), count];
        cells.extend(row.waited.cells());
        cells.extend(row![holder_name, Cell::stack(waiter), Cell::stack(holder)]);
        let added = table.push(cells);
        if rank < STACKS_IN_TEXT && is_brief {
            let [waiter, holder] = row.stacks.map(|stack| frames(stack, cx));
            let lines = [brief("waits in ", &waiter), brief("held in ", &holder)].concat();
            for (column, lines) in columns.into_iter().flatten().zip([lines, Vec::new()]) {
                added.show_in_text(column, Cell::stack(lines));
            }
        }
    }
    table
}

impl Analyzer for Locks {
    fn needs(&self, target: &Target) -> Needs {
        Needs::events(lock_model::requests(&self.families, target)).with_under_way()
    }

    fn gives(&self) -> Gives {
        Gives::TABLES.stacks().heat_points()
    }

    fn marks_slow(&self) -> bool {
        self.than_ns.is_some()
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.model.bind((&self.families, self.than_ns.unwrap_or(0)), slots, cx)
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.model.event(slot, event, cx);
        self.count(cx);
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        self.model.side_band(time_ns, record, cx);
        self.count(cx);
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.model.lost(loss);
        self.count(cx);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let own = self.places.keys().flat_map(|place| place.stacks).flatten();
        Some(self.model.release_stacks().chain(own).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.model.flush(cx);
        self.count(cx);
        let mut places: Vec<_> = self.places.drain().collect();
        places.sort_unstable_by_key(|&(place, _)| place);
        let mut profile = Profile::new("Time spent waiting for locks", Unit::Nanoseconds);
        let mut totals = BTreeMap::new();
        for (place, waited) in &places {
            totals.entry(place.lock).or_insert((place.name, Waited::default())).1.add(*waited);
        }
        let lists_all = self.families == [LockFamily::Kernel] || self.than_ns.is_some();
        let found = totals.len();
        totals.retain(|lock, (_, waited)| {
            lists_all || !lock.kind.is_kernel() || waited.total_ns >= SLIGHT_NS
        });
        places.retain(|(place, _)| totals.contains_key(&place.lock));
        let mut rows = BTreeMap::<RowKey, StackRow>::new();
        for (Place { lock, name, holder_name, stacks: ids }, waited) in places {
            let stacks = ids.map(|stack| frames(stack, cx));
            let names = stacks.each_ref().map(|all| all.iter().map(|it| it.name.clone()).collect());
            let row = rows.entry((lock.kind, name, holder_name, names)).or_default();
            row.waited.add(waited);
            row.stacks = ids;
            let total_ns = row.locks.entry(lock).or_default();
            *total_ns = total_ns.saturating_add(waited.total_ns);

            // The holder's stack stands on the waiter's upside down, with the lock between them.
            let [waiter, holder] = stacks;
            let label = Frame::task(format!("[{}]", lock.kind.name()));
            let above = holder.into_iter().rev().chain([label]);
            let root = Frame::task(name.or_unknown());
            profile.add_frames(above.chain(waiter).chain([root]), waited.total_ns);
        }
        let slight = found - totals.len();
        let mut totals = totals_table(totals);
        if slight > 0 {
            totals.note(format!(
                "{slight} of the kernel's locks cost under 1 ms each; --only kernel lists them"
            ));
        }
        Report::new().with(totals).with(stacks_table(rows, !self.whole_stacks, cx)).with(profile)
    }
}
