//! Calls whose entry no event shows: those that began before the run, and those that seccomp answered.

use perfscope_core::{CpuSet, Event, Result, Slot, UnderWay};
use perfscope_tracefs::{EventFormat, Expression};

use super::names::{Kind, TRAPPED};
use super::signals::is_interruption;
use super::{MAX_ERRNO, NO_CALL, Syscalls};
use crate::report::{Cell, Column, Table};
use crate::requests::payload::compose;
use crate::{Context, StackId, TaskName, row};

/// `PID_MAX_LIMIT` is 2 to this power.
const TID_BITS: u32 = 22;
/// Rows shown in text. JSON and CSV list all.
const TOP_EARLIER: usize = 10;

/// Which entries the source delivers.
#[derive(Debug, Default)]
pub(super) struct Entries {
    format: Option<std::sync::Arc<EventFormat>>,
    filters: Vec<Expression>,
    cpus: Option<CpuSet>,
    /// Whether a missing entry cannot be told from one that was left out.
    is_thinned: bool,
}

impl Entries {
    pub(super) fn new(slot: &Slot, cpus: Option<&CpuSet>, cx: &Context<'_>) -> Result<Self> {
        let (format, event) = (slot.require_format()?, &cx.catalog().events[slot.index]);
        let applied = event.filter.as_ref().map(|text| Expression::filter(text, format));
        let filters: Vec<_> =
            applied.transpose()?.into_iter().chain(slot.filter().cloned()).collect();
        let tests_more = |filter: &Expression| {
            ["args", "cpu", "CPU", "_pid"].iter().any(|word| filter.source().contains(word))
        };
        Ok(Self {
            is_thinned: filters.iter().any(tests_more) || event.attr.sample_period > 1,
            format: Some(format.clone()),
            cpus: cpus.or(event.cpus.as_ref()).cloned(),
            filters,
        })
    }

    #[inline]
    pub(super) fn has_cpu(&self, cpu: u32, cx: &Context<'_>) -> bool {
        cx.target().has_cpu(cpu) && self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }

    /// Whether it would have delivered this call's, if the thread that `by` names had made it there.
    fn admit(
        &self,
        by: &Event<'_>,
        (number, arguments): (i64, [u64; 6]),
        cx: &mut Context<'_>,
    ) -> bool {
        let is_watched = cx.target().has_thread(by.tid) && self.has_cpu(by.cpu, cx);
        let Some(format) = self.format.as_ref().filter(|_| is_watched && !self.filters.is_empty())
        else {
            return is_watched;
        };
        let (tid, number) = ([by.tid.into()], [number as u64]);
        let payload =
            compose(format, &[("common_pid", &tid), ("id", &number), ("args", &arguments)]);
        let entry = Event::new(by.index, by.time_ns, by.cpu, by.pid, by.tid, &payload);
        self.filters.iter().all(|filter| cx.eval(filter, &entry).is_some_and(|passed| passed != 0))
    }
}

/// A bit for each thread whose next entry cannot be missed. A return with no entry is then seccomp's doing.
#[derive(Debug, Default)]
pub(super) struct Watchful(Vec<u64>);

impl Watchful {
    /// Sets the bit of a [`ThreadKey`](crate::requests::thread::ThreadKey), and gives what it was.
    #[inline]
    pub(super) fn replace(&mut self, key: u64, is_set: bool) -> bool {
        let bit = (key >> 32 << TID_BITS | key & ((1 << TID_BITS) - 1)) as usize;
        if bit / 64 >= self.0.len() {
            self.0.resize(bit / 64 + 1, 0);
        }
        let (word, mask) = (&mut self.0[bit / 64], 1 << (bit % 64));
        std::mem::replace(word, *word & !mask | if is_set { mask } else { 0 }) & mask != 0
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

/// A call from before the run that has returned.
#[derive(Debug)]
pub(super) struct Returned {
    pub(super) tid: u32,
    pub(super) task: TaskName,
    pub(super) name: String,
    pub(super) at_least_ns: u64,
    pub(super) result: i64,
    pub(super) stack: Option<StackId>,
}

impl Syscalls {
    /// Opens the call that a thread was found in, unless its entry was seen.
    pub(super) fn found(&mut self, time_ns: u64, thread: &UnderWay<'_>, cx: &mut Context<'_>) {
        let &UnderWay { pid, tid, cpu, call: Some((number, arguments)), .. } = thread else {
            return;
        };
        let (key, by) = (tid.into(), Event::new(0, time_ns, cpu, pid, tid, &[]));
        if time_ns < self.sighted_ns || self.open.get(key).is_some() {
            return;
        }
        if !self.entries.admit(&by, (number, arguments), cx) {
            return;
        }
        let (id, kind) = self.calls.identify(cx.is_32_bit(pid), number);
        let since_ns = if cx.span().end == 0 { time_ns } else { cx.span().start };
        if let Some(call) = self.open.open(key, since_ns.max(self.sighted_ns)) {
            (call.number, call.id, call.kind, call.is_earlier) = (number, id, kind, true);
            (call.pid, call.tid, call.arguments) = (pid, tid, 0);
            call.event.stack = self.takes_stacks.then(|| cx.stack_under_way(thread)).flatten();
        }
    }

    /// Takes the result of a call that was found under way. With its start unknown, it is in no other table.
    pub(super) fn end_earlier(&mut self, key: u64, result: i64, cx: &Context<'_>) {
        let Some((since_ns, call)) = self.open.close(key) else { return };
        let at_least_ns = cx.span().end.saturating_sub(since_ns);
        if self.slow.threshold.admits(at_least_ns) && self.returned.len() < 1 << 16 {
            let (tid, stack, name) = (call.tid, call.event.stack, self.calls.name(call.id).into());
            let task = cx.task_name(tid);
            self.returned.push(Returned { tid, task, name, at_least_ns, result, stack });
        }
    }

    /// Empties the table `begun_earlier`.
    pub(super) fn take_returned(&mut self, cx: &mut Context<'_>) -> Table {
        let mut table = Table::new("begun_earlier")
            .title("Calls that were already under way and have returned, and are not counted above")
            .with_columns(["tid", "comm", "name"].map(Column::key))
            .with_columns([Column::gauge("at_least_ns"), Column::detail("ret")])
            .with_columns(self.takes_stacks.then(|| Column::detail("stack")))
            .top(TOP_EARLIER);
        for Returned { tid, task, name, at_least_ns, result, stack } in self.returned.drain(..) {
            let cells = row![tid, task, name, Cell::Nanos(at_least_ns), result];
            table.push(cells.into_iter().chain(self.takes_stacks.then(|| cx.stack_cell(stack))));
        }
        table.sort_descending("at_least_ns");
        table
    }

    /// Counts a return that no entry came before, although one would have been seen. The kernel asks seccomp
    /// first, and traces only the entries that it lets through.
    #[cold]
    pub(super) fn refused(
        &mut self,
        exit: &Event<'_>,
        number: i64,
        result: i64,
        cx: &mut Context<'_>,
    ) {
        let (id, kind) = self.calls.identify(cx.is_32_bit(exit.pid), number);
        // A new thread or program begins by returning from a call that was made before it existed.
        let is_birth = matches!(kind, Kind::Exec | Kind::Clone) && result == 0;
        // On x86, a call that is trapped has its own number for a result.
        let is_trapped = result == number && self.calls.is_x86();
        let has_failed = (-MAX_ERRNO..0).contains(&result) && !is_interruption(result);
        // Where only some CPUs are watched, its entry may have been on another, or before a command's exec.
        let is_likely = (is_trapped || has_failed) && kind != Kind::Exec;
        let is_doubtful = !is_likely && !self.entries.has_cpu(Event::UNKNOWN, cx);
        if number == NO_CALL || is_birth || is_doubtful || self.entries.is_thinned {
            return;
        }
        let passes = |filter| cx.eval(filter, exit).is_some_and(|verdict| verdict != 0);
        if self.late_filter.as_ref().is_none_or(passes)
            && self.entries.admit(exit, (number, [0; 6]), cx)
            && let Some((_, outcomes)) = self.tally.row(exit.tid, id, cx)
        {
            outcomes.refuse(1);
            if is_trapped || has_failed {
                outcomes.fail(if is_trapped { TRAPPED } else { -result as u16 }, 1);
            }
        }
    }
}
