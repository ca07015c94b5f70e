//! The tables of `syscalls`.

use std::cmp::Reverse;

use super::names::{CallId, Calls, error_name};
use crate::pairing::LatencyRows;
use crate::report::{Cell, Column, Histogram, Table};
use crate::requests::slow::Threshold;
use crate::{Context, TaskName, row};

/// Rows of errors shown in text. JSON and CSV list all.
const TOP_ERRORS: usize = 30;

type Thread = Option<(u32, TaskName)>;

/// What a row counts beside its times.
#[derive(Debug, Default)]
pub(super) struct Outcomes {
    /// Calls that never return, or that have no entry.
    pub(super) untimed: u64,
    /// Those of them that seccomp answered.
    refused: u64,
    pub(super) restarts: u64,
    pub(super) slow: u64,
    /// A call fails in few ways, so a list serves.
    errors: Vec<(u16, u64)>,
}

impl Outcomes {
    pub(super) fn refuse(&mut self, times: u64) {
        (self.untimed, self.refused) = (self.untimed + times, self.refused + times);
    }

    pub(super) fn fail(&mut self, error: u16, times: u64) {
        match self.errors.iter_mut().find(|(known, _)| *known == error) {
            Some((_, count)) => *count += times,
            None => self.errors.push((error, times)),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) per_thread: bool,
    rows: LatencyRows<(Thread, CallId), Outcomes>,
}

impl Tally {
    #[inline]
    pub(super) fn row(
        &mut self,
        tid: u32,
        call: CallId,
        cx: &Context<'_>,
    ) -> Option<(&mut Histogram, &mut Outcomes)> {
        self.row_of(|| (tid, cx.task_name(tid)), call)
    }

    #[inline]
    pub(super) fn row_of(
        &mut self,
        thread: impl FnOnce() -> (u32, TaskName),
        call: CallId,
    ) -> Option<(&mut Histogram, &mut Outcomes)> {
        self.rows.row((self.per_thread.then(thread), call), Outcomes::default)
    }

    /// The tables `syscall` and `error`, of what was counted since the last call.
    pub(super) fn tables(&mut self, calls: &Calls, threshold: Threshold) -> (Table, Table) {
        let keyed = |name: &'static str| {
            let thread = self.per_thread.then(|| ["tid", "comm"].map(Column::key));
            Table::new(name).with_columns(thread.into_iter().flatten()).column(Column::key("name"))
        };
        let mut times = keyed("syscall")
            .latency_columns()
            .with_columns(["errors", "restarts"].map(Column::counter))
            .column(Column::counter("untimed").hidden_in_text())
            .with_columns(threshold.columns())
            .column(Column::counter("refused").hidden_in_text());
        let mut errors = keyed("error")
            .with_columns([Column::key("error"), Column::counter("count")])
            .top(TOP_ERRORS);
        let mut rows = self.rows.take(&mut times);
        rows.sort_by_key(|((thread, _), latency, _)| (*thread, Reverse(latency.total())));
        for ((thread, call), latency, outcomes) in rows {
            let mut cells = thread.map(|(tid, name)| row![tid, name]).unwrap_or_default();
            cells.push(Cell::from(calls.name(call)));
            for &(error, count) in &outcomes.errors {
                errors.push(cells.iter().cloned().chain(row![error_name(error), count]));
            }
            let failed: u64 = outcomes.errors.iter().map(|&(_, count)| count).sum();
            cells.push((latency.count() + outcomes.untimed).into());
            cells.extend(latency.latency_cells().into_iter().skip(1));
            cells.extend(row![failed, outcomes.restarts, outcomes.untimed]);
            cells.extend(threshold.cells(outcomes.slow, latency.count()));
            cells.push(outcomes.refused.into());
            times.push(cells).attach(latency);
        }
        errors.sort_descending("count");
        (times, errors)
    }
}
