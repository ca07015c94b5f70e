//! The threads that did not run at all in a report. In a hung server, one of them is the one to look at.

use rustc_hash::FxHashMap;

use super::account::{Account, Task};
use super::cause::{Activity, Cause, Until};
use super::culprit::Namer;
use super::shape::Wait;
use crate::report::{Cell, Column, Table};
use crate::task_model::State;
use crate::{Context, row};

const ROWS_IN_TEXT: usize = 3;

/// Whether it waits for something that should not take long.
fn is_stuck(task: &Task) -> bool {
    task.state != State::Sleeping || matches!(task.waiting.wait, Some(Wait::Lock | Wait::Disk))
}

/// The table `blocked`, if it has rows. Most of a machine's threads sleep, so there only the stuck ones are listed.
pub(super) fn table(
    account: &Account,
    namer: &mut Namer<'_>,
    cx: &mut Context<'_>,
) -> Option<Table> {
    let span = cx.span();
    let is_listed = |task: &&Task| {
        let has_work = !matches!(task.state, State::Idle | State::Parked);
        let is_unmoved = task.entered_ns <= span.start.max(account.sighted_ns);
        (task.wanted && task.state.is_blocked() && has_work && is_unmoved)
            && (cx.target().is_tasks() || is_stuck(task))
    };
    let mut tasks: Vec<&Task> = account.tasks.iter().filter(is_listed).collect();
    // The idle threads of a pool share one stack, so the odd one out comes first.
    let mut alike: FxHashMap<_, usize> = FxHashMap::default();
    tasks.iter().for_each(|task| *alike.entry(task.waiting.stack).or_default() += 1);
    tasks.sort_by_key(|task| (!is_stuck(task), alike[&task.waiting.stack], task.thread.tid));

    let mut table = Table::new("blocked")
        .title("Threads that were blocked throughout")
        .top(ROWS_IN_TEXT)
        .with_columns([
            Column::key("comm"),
            Column::key("pid").hidden_in_text(),
            Column::key("tid"),
        ])
        .with_columns([Column::detail("state"), Column::gauge("at_least_ns")])
        .with_columns(["call", "function"].map(Column::detail))
        .column(Column::detail("stack").hidden_in_text());
    for Task { thread, state, entered_ns, waiting, .. } in tasks {
        let (activity, stack) = (Activity::Sleep(Until::Later), waiting.stack);
        let place = namer.place(&Cause { activity, task: thread.name, stack, outsider: false }, cx);
        table.push(row![
            thread.name,
            thread.pid,
            thread.tid,
            state.letter(),
            Cell::Nanos(span.end.saturating_sub(*entered_ns)),
            waiting.call.map(String::from).or(place.call),
            place.function,
            cx.stack_cell(stack)
        ]);
    }
    (!table.is_empty()).then_some(table)
}
