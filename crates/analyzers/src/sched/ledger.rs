//! One row of a report for each thread, and the columns that say which.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::report::{Cell, Column};
use crate::task_model::{PerTask, TaskId, Thread};
use crate::{Context, TaskName};

/// Past this many threads in one report, the rest share a row.
const MAX_ROWS: usize = 1 << 16;

/// A value for each thread, kept past its death until the next report.
#[derive(Debug, Default)]
pub(super) struct Ledger<T> {
    places: FxHashMap<TaskId, u32>,
    /// Spares the hashing. A dead task's entry is taken over by a new one.
    recent: PerTask<Option<u32>>,
    rows: Vec<(Thread, T)>,
}

impl<T: Default> Ledger<T> {
    /// The thread's value. The row takes its latest name.
    #[inline(always)]
    pub(super) fn of(&mut self, thread: &Thread) -> &mut T {
        let place = match *self.recent.of(thread.id) {
            Some(place) => place,
            None => self.find(thread.id),
        } as usize;
        let row = &mut self.rows[place];
        if place < MAX_ROWS {
            row.0 = *thread;
        }
        &mut row.1
    }

    #[cold]
    fn find(&mut self, task: TaskId) -> u32 {
        let place = self.places.get(&task).copied().unwrap_or_else(|| {
            if self.rows.len() <= MAX_ROWS {
                self.places.insert(task, self.rows.len() as u32);
                let others = Thread { name: TaskName::new(b"[other]"), ..Thread::default() };
                self.rows.push((others, T::default()));
            }
            self.rows.len() as u32 - 1
        });
        *self.recent.of(task).insert(place)
    }

    /// Empties it. The rows come heaviest first.
    pub(super) fn take(&mut self, weight: impl Fn(&T) -> u64) -> Vec<(Thread, T)> {
        self.places.clear();
        self.recent.clear();
        let mut rows = std::mem::take(&mut self.rows);
        rows.sort_by_cached_key(|(thread, value)| (Reverse(weight(value)), thread.id));
        rows
    }
}

/// `pid tid comm`. In a pid namespace, `host_tid` follows: a task outside it has no other number.
pub(super) fn thread_columns(cx: &Context<'_>) -> Vec<Column> {
    let mut columns = vec![
        Column::key("pid").hidden_in_text(),
        Column::key("tid").width(7),
        Column::key("comm").width(15),
    ];
    columns.extend(cx.origin().in_pid_namespace.then(|| Column::key("host_tid").width(8)));
    columns
}

/// The cells of [`thread_columns`].
pub(super) fn thread_cells<'a>(
    thread: &'a Thread,
    cx: &Context<'_>,
) -> impl Iterator<Item = Cell<'a>> + use<'a> {
    let host_tid = cx.origin().in_pid_namespace.then(|| thread.host_tid().into());
    [thread.pid.into(), thread.tid.into(), thread.name.or_unknown().into()]
        .into_iter()
        .chain(host_tid)
}

/// Empties a row and keeps its memory for cells that borrow from somewhere else.
pub(super) fn recycle<'a>(mut cells: Vec<Cell<'_>>) -> Vec<Cell<'a>> {
    cells.clear();
    // Collecting into a type of the same size uses the allocation again.
    cells.into_iter().map(|_| Cell::Null).collect()
}
