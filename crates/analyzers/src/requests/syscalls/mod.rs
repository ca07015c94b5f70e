//! `syscalls`: the time and the errors of system calls, by name.

mod events;
mod names;
mod signals;
#[cfg(feature = "bpf")]
mod summed;
mod tally;
mod unentered;

use std::hash::BuildHasher;

use perfscope_core::{Error, Event, Loss, Notice, Result, SideBand, Slot, Target};
use perfscope_tracefs::{Expression, Field, IntField};
use rustc_hash::FxBuildHasher;

use self::events::{ENTER, EXIT, Events};
use self::names::{CallId, Calls, Kind};
use self::signals::{EINTR, Interrupted, is_interruption};
use self::tally::Tally;
use self::unentered::{Entries, Returned, Watchful};
use super::slow::{SlowPairs, Threshold};
use super::thread::{ThreadKey, warn_of_unseen_ends};
use crate::engine::CallAbi;
use crate::pairing::{DetailOptions, OpenPairs};
use crate::report::{Cell, Column, Report, Table, Unit};
use crate::{Analyzer, Context, HeldEvent, Needs, StackId, TypedEvent, row};

/// Results from -1 down to minus this are errors.
const MAX_ERRNO: i64 = 4095;
/// The number that the exit of `sigreturn` carries.
const NO_CALL: i64 = -1;
/// Unfinished calls shown in text. JSON and CSV list all.
const TOP_UNFINISHED: usize = 20;

#[derive(Debug, Default)]
struct Call {
    number: i64,
    id: CallId,
    kind: Kind,
    pid: u32,
    tid: u32,
    arguments: u64,
    /// It was found under way, so only the stack of `event` is its own.
    is_earlier: bool,
    event: HeldEvent,
}

#[derive(Debug)]
struct Fields {
    thread: ThreadKey,
    number: IntField,
    arguments: Option<Field>,
    result: Option<IntField>,
    abi: CallAbi,
}

/// Times system calls and counts their errors.
///
/// ```
/// use perfscope_analyzers::requests::Syscalls;
/// use perfscope_analyzers::{Collected, Run};
/// use perfscope_core::{Script, Target};
///
/// let mut script = Script::default();
/// script.origin_mut().arch = "x86_64".into();
/// script.define("raw_syscalls:sys_enter", &["id"])?;
/// script.define("raw_syscalls:sys_exit", &["id", "ret"])?;
/// script.event("raw_syscalls:sys_enter", 1_000, 0, 42, &[("id", 3.into())])?;
/// script.event("raw_syscalls:sys_exit", 4_000, 0, 42, &[("id", 3.into()), ("ret", (-9).into())])?;
///
/// let mut output = Collected::default();
/// Run::new(Target::machine()).source(&mut script, &mut Syscalls::new(), &mut output)?;
/// assert_eq!(output.table("syscall").unwrap().get(0, "name").unwrap().as_str(), Some("close"));
/// assert_eq!(output.table("error").unwrap().get(0, "error").unwrap().as_str(), Some("EBADF"));
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Syscalls {
    events: Events,
    fields: Vec<Fields>,
    late_filter: Option<Expression>,
    calls: Calls,
    open: OpenPairs<Call>,
    /// By process, the thread other than its main one that has called `execve`.
    execs: OpenPairs<u64>,
    interrupted: Interrupted,
    unanswered: u64,
    entries: Entries,
    watchful: Watchful,
    /// The end of the latest gap.
    sighted_ns: u64,
    returned: Vec<Returned>,
    takes_stacks: bool,
    tally: Tally,
    slow: SlowPairs,
    #[cfg(feature = "bpf")]
    summed: summed::Summed,
}

impl Syscalls {
    /// The attributes that its events may have, besides those of every analyzer.
    pub const ATTRIBUTES: &[&str] = &["key", "untraced"];

    /// All calls, with a row for each name.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes `raw_syscalls:sys_enter` and `sys_exit` as they were typed, with their filters, and any
    /// `untraced` events for [`detail`](Self::detail) to show.
    pub fn events(mut self, events: impl IntoIterator<Item = TypedEvent>) -> Result<Self> {
        events.into_iter().try_for_each(|event| self.events.add(event))?;
        Ok(self)
    }

    /// Sums time by the stacks that make the calls.
    #[must_use]
    pub fn stacks(mut self, wanted: bool) -> Self {
        self.events.stacks = wanted;
        self
    }

    /// Gives each thread its own rows.
    #[must_use]
    pub fn per_thread(mut self, per_thread: bool) -> Self {
        self.tally.per_thread = per_thread;
        self
    }

    /// Counts and prints each call that takes longer.
    #[must_use]
    pub fn slower_than_ns(mut self, than_ns: impl Into<Option<u64>>) -> Self {
        self.slow.threshold = Threshold(than_ns.into());
        self
    }

    /// Prints the events around each slow call too.
    #[must_use]
    pub fn detail(mut self, options: Option<DetailOptions>) -> Self {
        self.slow.set_detail(options);
        self
    }

    #[inline]
    fn abandon(&mut self, key: u64) {
        self.unanswered +=
            u64::from(self.open.close(key).is_some_and(|(_, call)| !call.is_earlier));
    }

    #[inline]
    fn enter(&mut self, slot: &Slot, event: &Event<'_>, key: u64, cx: &mut Context<'_>) {
        let fields = &self.fields[ENTER];
        let number = fields.number.read(event.payload);
        let digest = |field: &Field| FxBuildHasher.hash_one(field.bytes(event.payload));
        let arguments = fields.arguments.as_ref().map_or(0, digest);
        let (mut id, kind) = self.calls.identify(fields.abi.is_narrow(event, cx), number);
        self.abandon(key);
        if let Some(resumed) = self.interrupted.resumed_by(key, (id, kind), arguments) {
            id = resumed;
            if let Some((_, outcomes)) = self.tally.row(event.tid, id, cx) {
                outcomes.restarts += 1;
            }
        }
        if kind == Kind::Exit {
            // With no result, it can pass no test of one.
            if self.late_filter.is_none()
                && let Some((_, outcomes)) = self.tally.row(event.tid, id, cx)
            {
                outcomes.untimed += 1;
            }
            return;
        }
        let Some(call) = self.open.open(key, event.time_ns) else { return };
        (call.number, call.id, call.kind, call.arguments) = (number, id, kind, arguments);
        (call.pid, call.tid, call.is_earlier) = (event.pid, event.tid, false);
        self.slow.hold(slot, event, &mut call.event, cx);
        if kind == Kind::Exec
            && event.tid != event.pid
            && let Some(thread) = self.execs.open(event.pid.into(), event.time_ns)
        {
            *thread = key;
        }
    }

    /// A thread that succeeds in `execve` comes back with its process's id for its own.
    #[cold]
    fn thread_before_exec(
        &mut self,
        event: &Event<'_>,
        number: i64,
        cx: &Context<'_>,
    ) -> Option<u64> {
        let (_, kind) = self.calls.identify(cx.is_32_bit(event.pid), number);
        let is_main = event.tid == event.pid && kind == Kind::Exec;
        let (_, &mut key) = self.execs.close(is_main.then_some(event.pid)?.into())?;
        let is_exec =
            |(_, call): (u64, &mut Call)| call.kind == Kind::Exec && call.pid == event.pid;
        self.open.get(key).is_some_and(is_exec).then_some(key)
    }

    /// A handler has returned to code whose result register holds `EINTR`, or a call has returned it outright.
    #[cold]
    fn saw_eintr(&mut self, event: &Event<'_>, key: u64, number: i64, cx: &Context<'_>) {
        if let Some(id) = self.interrupted.take(key).filter(|_| number == NO_CALL)
            && let Some((_, outcomes)) = self.tally.row(event.tid, id, cx)
        {
            outcomes.fail(EINTR as u16, 1);
        }
    }

    #[inline]
    fn exit(&mut self, slot: &Slot, event: &Event<'_>, mut key: u64, cx: &mut Context<'_>) {
        let fields = &self.fields[EXIT];
        let number = fields.number.read(event.payload);
        let result = fields.result.map_or(0, |result| result.read(event.payload));
        // A 32-bit program's register comes back from its signal frame without the sign.
        if result == -EINTR || number == NO_CALL && result as i32 == -EINTR as i32 {
            self.saw_eintr(event, key, number, cx);
        }
        let own_key = key;
        if self.open.get(key).is_none() {
            key = self.thread_before_exec(event, number, cx).unwrap_or(key);
        }
        let is_watched = event.time_ns >= self.sighted_ns && self.entries.has_cpu(event.cpu, cx);
        let was_watchful = self.watchful.replace(own_key, is_watched);
        if self.open.get(key).is_some_and(|(_, call)| call.is_earlier) {
            let passes = |filter| cx.eval(filter, event).is_some_and(|verdict| verdict != 0);
            return match self.late_filter.as_ref().is_none_or(passes) {
                true => self.end_earlier(key, result, cx),
                false => self.abandon(key),
            };
        }
        let Some((start_ns, call)) = self.open.close(key) else {
            if was_watchful {
                self.refused(event, number, result, cx);
            }
            return;
        };
        if number != call.number && !matches!(call.kind, Kind::Exec | Kind::SignalReturn) {
            self.unanswered += 1;
            return;
        }
        let passes = |filter| cx.eval(filter, event).is_some_and(|verdict| verdict != 0);
        if !self.late_filter.as_ref().is_none_or(passes) {
            return;
        }
        let latency_ns = event.time_ns.saturating_sub(start_ns);
        let is_slow = self.slow.ended(&call.event, slot, event, key, cx);
        if is_slow {
            name_slow_call(self.calls.name(call.id), start_ns, event, result, cx);
        }
        cx.heat_point("sys_enter-sys_exit", Unit::Nanoseconds, event.time_ns, latency_ns as i64);
        let Some((latency, outcomes)) = self.tally.row(event.tid, call.id, cx) else { return };
        latency.record(latency_ns);
        outcomes.slow += u64::from(is_slow);
        if (-MAX_ERRNO..0).contains(&result) && call.kind != Kind::SignalReturn {
            if is_interruption(result) {
                self.interrupted.remember(key, call.id, call.arguments);
            } else {
                outcomes.fail(-result as u16, 1);
            }
        }
    }

    /// The calls that are under way, longest first; with a threshold, those that are past it.
    fn unfinished(&self, cx: &mut Context<'_>) -> Table {
        let mut table = Table::new("unfinished")
            .title("Calls that had not returned by the end, and are not counted above")
            .with_columns(["tid", "comm", "name"].map(Column::key))
            .column(Column::gauge("at_least_ns"))
            .with_columns(self.takes_stacks.then(|| Column::detail("stack")))
            .top(TOP_UNFINISHED);
        for (_, start_ns, call) in self.open.iter() {
            let age_ns = cx.span().end.saturating_sub(start_ns);
            if self.slow.threshold.admits(age_ns) {
                let name = self.calls.name(call.id);
                let cells = row![call.tid, cx.task_name(call.tid), name, Cell::Nanos(age_ns)];
                let stack = self.takes_stacks.then(|| cx.stack_cell(call.event.stack));
                table.push(cells.into_iter().chain(stack));
            }
        }
        table.sort_descending("at_least_ns");
        table
    }
}

/// The events that were printed hold only the call's number.
#[cold]
fn name_slow_call(name: &str, start_ns: u64, exit: &Event<'_>, result: i64, cx: &mut Context<'_>) {
    let latency_ns = exit.time_ns.saturating_sub(start_ns);
    cx.print_line(format!("{name} took {}", crate::render::time_of(latency_ns)));
    let columns = ["time_ns", "tid", "comm", "name", "ret", "latency_ns"].map(Column::detail);
    let task = cx.task_name(exit.tid);
    let cells = row![Cell::Time(start_ns), exit.tid, task, name, result, Cell::Nanos(latency_ns)];
    cx.print_row(&Table::new("slow").with_columns(columns).hidden_in_text(), &cells);
}

impl Analyzer for Syscalls {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks().heat_points().events(self.marks_slow())
    }

    fn marks_slow(&self) -> bool {
        self.slow.threshold.0.is_some()
    }

    fn needs(&self, target: &Target) -> Needs {
        self.events.needs(target)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for slot in slots {
            if let Some(typed) = self.events.typed(slot.request) {
                cx.set_label(slot, typed.label(slot));
            }
            if slot.request > EXIT {
                continue;
            }
            let (format, is_exit) = (slot.require_format()?, slot.request == EXIT);
            self.fields.push(Fields {
                thread: ThreadKey::new(slot),
                number: format.int_field("id")?,
                arguments: format.find_field("args").cloned(),
                result: is_exit.then(|| format.int_field("ret")).transpose()?,
                abi: CallAbi::new(slot, cx.origin()),
            });
            if is_exit {
                let filter = self.events.late_filter().map(|text| Expression::filter(text, format));
                self.late_filter =
                    filter.transpose().map_err(|cause| Error::from(cause).about(&slot.name))?;
                warn_of_unseen_ends(slot, cx);
            }
        }
        if cx.origin().arch.is_empty() && !cx.origin().live {
            cx.notice(Notice::new("architecture_unknown", format!(
                "the recording does not name its architecture, so calls have the names that their numbers have on {}",
                std::env::consts::ARCH
            )));
        }
        #[cfg(feature = "bpf")]
        slots.clone_into(&mut self.summed.slots);
        #[cfg(feature = "bpf")]
        self.summed.earlier.bind(cx);
        self.calls = Calls::new(&cx.origin().arch);
        let enter = self.needs(&Target::machine()).requests.swap_remove(ENTER);
        self.entries = Entries::new(&slots[ENTER], enter.cpus.as_ref(), cx)?;
        self.takes_stacks = enter.stack.is_some();
        self.slow.bind(slots, self.takes_stacks);
        Ok(())
    }

    #[inline]
    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let key = self.fields.get(slot.request).map(|fields| fields.thread.of(event));
        self.slow.detail.observe(slot, event, key, cx);
        match key {
            Some(key) if slot.request == ENTER => self.enter(slot, event, key, cx),
            Some(key) => self.exit(slot, event, key, cx),
            None => {}
        }
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        match *record {
            #[cfg(feature = "bpf")]
            SideBand::UnderWay(_)
                if self.summed.earlier.is_active
                    && self.summed.earlier.unseen(record, cx).is_none() => {}
            SideBand::UnderWay(thread) => self.found(time_ns, &thread, cx),
            SideBand::Fork { tid, .. } | SideBand::Name { tid, exec: true, .. } => {
                let is_watched = time_ns >= self.sighted_ns.max(cx.span().start).max(1);
                self.watchful.replace(tid.into(), is_watched);
            }
            _ => {}
        }
        if let SideBand::Exit { tid, .. } | SideBand::Fork { tid, .. } = *record {
            self.abandon(tid.into());
            self.interrupted.take(tid.into());
        }
    }

    #[cfg(feature = "bpf")]
    fn snapshot(&mut self, snapshot: &perfscope_core::Snapshot<'_>, cx: &mut Context<'_>) {
        self.take_reading(snapshot, cx);
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.slow.detail.lost(cx);
        self.interrupted.clear();
        self.open.lost(loss);
        self.watchful.clear();
        self.sighted_ns = self.sighted_ns.max(loss.end_ns);
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        self.slow.detail.print_due(cx.span().end, cx);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let open = self.open.iter().filter_map(|(.., call)| call.event.stack);
        let returned = self.returned.iter().filter_map(|call| call.stack);
        Some(open.chain(returned).chain(self.slow.stacks()).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let (mut times, errors) = self.tally.tables(&self.calls, self.slow.threshold);
        self.open.add_notes(&mut times, &cx.span());
        if let unanswered @ 1.. = std::mem::take(&mut self.unanswered) {
            times.note(format!(
                "{unanswered} calls were dropped because their return was never seen"
            ));
        }
        let mut report = Report::new().with(times);
        for table in [errors, self.take_returned(cx)].into_iter().filter(|it| !it.is_empty()) {
            report.push(table);
        }
        self.slow.add_stacks(&mut report, "time in system calls", cx);
        report
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.slow.detail.print_due(u64::MAX, cx);
        let (report, unfinished) = (self.tick(cx), self.unfinished(cx));
        if unfinished.is_empty() { report } else { report.with(unfinished) }
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(format!("{} calls under way", self.open.iter().count()))
    }
}
