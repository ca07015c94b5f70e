//! What an analyzer may know and do, as of the event in hand.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use perfscope_core::{
    Catalog, Error, Event, Notice, Origin, Result, Slot, TargetTasks, Totals, UnderWay,
};
use perfscope_symbols::{Location, Symbolizer};
use perfscope_tracefs::{Environment, Expression, Input};
use rustc_hash::{FxHashMap, FxHashSet};

use super::names::Names;
use super::print::SlotPrinter;
use super::stacks::{Stacks, Strays, is_dated, locate};
use super::{HeldEvent, Output, StackEntry, StackId, TaskName, Wants};
use crate::report::{self, Cell, Frame, FrameId, FrameKind, Profile, Table, Unit};

/// Names, stacks and the output, for an [`Analyzer`](super::Analyzer).
///
/// Printing does not return errors: the first one ends the run after the event in hand.
pub struct Context<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) output: &'a mut dyn Output,
    pub(super) names: Names,
    pub(super) stacks: Stacks,
    pub(super) printers: Vec<SlotPrinter>,
    pub(super) wants: Wants,
    pub(super) span: Range<u64>,
    pub(super) totals: Totals,
    pub(super) verbosity: u8,
    pub(super) utc_offset_seconds: i32,
    pub(super) failure: Option<Error>,
    /// Set with `failure`, and by an analyzer that has seen enough.
    pub(super) stopping: bool,
    /// The first slow pair of this batch.
    pub(super) slow: Option<Range<u64>>,
    pub(super) noticed: FxHashSet<Notice>,
    /// How often each expression has failed, and why it did first.
    pub(super) faults: FxHashMap<String, (u64, String)>,
}

impl Context<'_> {
    /// The source's events.
    pub fn catalog(&self) -> &Catalog {
        self.catalog
    }

    /// The machine that the events come from.
    pub fn origin(&self) -> &Origin {
        &self.catalog.origin
    }

    /// Which tasks and CPUs are to be reported.
    #[inline]
    pub fn target(&self) -> &TargetTasks {
        &self.names.target
    }

    /// From the last tick, or the start, to the time reached. In `tick` it is what the report covers.
    #[inline]
    pub fn span(&self) -> Range<u64> {
        self.span.clone()
    }

    /// What the run has seen and missed so far.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// What the output can draw.
    #[inline]
    pub fn wants(&self) -> Wants {
        self.wants
    }

    /// How many times `-v` was given.
    pub fn verbosity(&self) -> u8 {
        self.verbosity
    }

    /// A thread's name. For a pid in a tracepoint's field, go through [`TargetTasks::local_tid`].
    #[inline]
    pub fn task_name(&self, tid: u32) -> TaskName {
        self.names.name_of(tid).copied().unwrap_or_default()
    }

    /// The process that a thread belongs to.
    pub fn process_of(&self, tid: u32) -> Option<u32> {
        self.names.tasks.pid(tid)
    }

    /// A system call's name on the machine that the events come from.
    pub fn syscall_name(&self, number: i64) -> Option<&'static str> {
        super::syscall_name(&self.origin().arch, false, number)
    }

    /// A system call's name in a process, which may run a 32-bit program with numbers of its own.
    pub fn syscall_name_in(&self, pid: u32, number: i64) -> Option<&'static str> {
        super::syscall_name(&self.origin().arch, self.is_32_bit(pid), number)
    }

    /// Whether a process runs a 32-bit program. Its mappings tell.
    #[inline]
    pub(crate) fn is_32_bit(&self, pid: u32) -> bool {
        self.names.narrow.has(pid)
    }

    /// Says whose numbers `syscall_name` takes in an expression that has no event.
    pub(crate) fn name_calls_as(&mut self, is_32_bit: bool) {
        self.names.is_narrow = is_32_bit;
    }

    /// The address spaces, and the names of what is in them.
    pub fn symbolizer(&mut self) -> &mut Symbolizer {
        &mut self.names.symbolizer
    }

    /// What expressions and `print fmt` are evaluated in.
    pub(crate) fn environment(&mut self) -> &mut dyn Environment {
        &mut self.names
    }

    /// Evaluates an expression over an event. A fault such as a division by zero gives `None`, and is counted and reported.
    #[inline]
    pub fn eval(&mut self, expression: &Expression, event: &Event<'_>) -> Option<i64> {
        self.names.is_narrow = self.is_32_bit(event.pid);
        let outcome = expression.eval(&input(event), &mut self.names);
        outcome.map_err(|cause| self.fault(expression.source(), &cause)).ok()
    }

    /// Appends the text that an expression gives. On a fault it returns `false`, as `eval` gives `None`.
    pub fn eval_text(
        &mut self,
        expression: &Expression,
        event: &Event<'_>,
        text: &mut Vec<u8>,
    ) -> bool {
        self.names.is_narrow = self.is_32_bit(event.pid);
        let outcome = expression.eval_text(&input(event), &mut self.names, text);
        outcome.map_err(|cause| self.fault(expression.source(), &cause)).is_ok()
    }

    /// What an expression over extra variables alone writes with `printf`, as for `printkey=`.
    pub(crate) fn printed_by(&mut self, expression: &Expression, variables: &[i64]) -> Vec<u8> {
        let start = self.names.printed.len();
        if let Err(cause) = expression.eval(&Input::new(&[]).variables(variables), &mut self.names)
        {
            self.fault(expression.source(), &cause);
        }
        self.names.printed.split_off(start)
    }

    #[cold]
    pub(super) fn fault(&mut self, source: &str, cause: &dyn std::fmt::Display) {
        match self.faults.get_mut(source) {
            Some((count, _)) => *count += 1,
            None => drop(self.faults.insert(source.to_owned(), (1, cause.to_string()))),
        }
    }

    /// The event's stack, if it has one. It must be taken now, while the address space is as it was.
    pub fn stack(&mut self, event: &Event<'_>) -> Option<StackId> {
        self.take_stack(event, Strays::Kept)
    }

    /// As [`slot_stack`](Self::slot_stack), where only the functions matter. Without frame pointers it gives far fewer stacks.
    pub(crate) fn stack_for_naming(&mut self, slot: &Slot, event: &Event<'_>) -> Option<StackId> {
        self.printers[slot.number].wants_stack.then(|| self.take_stack(event, Strays::Merged))?
    }

    fn take_stack(&mut self, event: &Event<'_>, strays: Strays) -> Option<StackId> {
        let described = self.catalog.events.get(event.index)?;
        self.stacks.take(event, described, &mut self.names.symbolizer, strays)
    }

    /// Whether the event's stack has the frames of a language's runtime.
    #[inline]
    pub(crate) fn is_mixed(&self, event: &Event<'_>) -> bool {
        self.stacks.is_mixed(event)
    }

    /// The stack of a thread that was found blocked, if the source read any of it.
    pub fn stack_under_way(&mut self, thread: &UnderWay<'_>) -> Option<StackId> {
        let is_narrow = self.is_32_bit(thread.pid);
        self.stacks.of_blocked(thread, is_narrow, &mut self.names.symbolizer)
    }

    /// A stack of one frame: the event's instruction pointer.
    pub fn leaf(&mut self, event: &Event<'_>) -> StackId {
        let location = locate(&self.names.symbolizer, event.pid, event.privilege, event.ip);
        let location = self.dated(event, location);
        self.stacks.intern(&[StackEntry::new(location, false)])
    }

    /// As [`leaf`](Self::leaf), but a language's own function in place of the machinery that runs it. A live source
    /// knows that if the request is [`naming_leaf`](perfscope_core::EventRequest::naming_leaf) or takes stacks.
    pub fn running_function(&mut self, event: &Event<'_>) -> StackId {
        self.stacks.language_leaf(event).unwrap_or_else(|| self.leaf(event))
    }

    /// A place in generated code, as it was at the event.
    #[inline]
    pub(crate) fn dated(&mut self, event: &Event<'_>, location: Location) -> Location {
        let symbolizer = &mut self.names.symbolizer;
        match self.catalog.events.get(event.index) {
            Some(described) if is_dated(&described.attr, symbolizer) => {
                symbolizer.as_of(location, event.time_ns)
            }
            _ => location,
        }
    }

    /// A stored stack's frames, leaf first. A cut one ends in [`StackEntry::CUT`].
    pub fn stack_entries(&self, stack: StackId) -> Arc<[StackEntry]> {
        Arc::clone(self.stacks.get(stack))
    }

    /// Stores a stack that the analyzer has put together.
    pub fn store_stack(&mut self, entries: &[StackEntry]) -> StackId {
        self.stacks.intern(entries)
    }

    /// The function at a frame, if it is one of a language's runtime, such as Python's.
    pub fn language_frame(&self, entry: StackEntry) -> Option<&Frame> {
        self.names.language_frame(entry).map(|(frame, _)| frame)
    }

    /// The functions at one frame, innermost inline first.
    pub fn frames_at(&mut self, entry: StackEntry) -> Vec<Frame> {
        if entry == StackEntry::CUT {
            return vec![Frame::new("[cut]")];
        }
        if let Some(frame) = self.language_frame(entry) {
            return vec![frame.clone()];
        }
        let symbolizer = &mut self.names.symbolizer;
        let found = symbolizer.resolve(entry.location);
        let module = symbolizer.module(entry.location);
        let is_kernel = entry.location.is_kernel();
        let describe = |function: &perfscope_symbols::Frame| {
            let kind = match function {
                _ if is_kernel => FrameKind::Kernel,
                _ if function.is_inlined() => FrameKind::Inlined,
                _ if function.is_go() => FrameKind::Go,
                _ if module.is_some_and(|module| module.is_jit()) => FrameKind::Jit,
                _ => FrameKind::User,
            };
            let name = function.name().unwrap_or(if is_kernel { "[kernel]" } else { "[unknown]" });
            let frame = Frame::new(name)
                .kind(kind)
                .module(module.map_or(&[][..], |module| module.path().as_os_str().as_bytes()));
            match (function.file(), function.line()) {
                (Some(file), Some(line)) => frame.source(file, line),
                _ => frame,
            }
        };
        found.iter().map(describe).collect()
    }

    /// A stack's functions, leaf first.
    pub fn frames(&mut self, stack: StackId) -> Vec<Frame> {
        self.stack_entries(stack).iter().flat_map(|&entry| self.frames_at(entry)).collect()
    }

    /// A stack for a table: its functions' names, leaf first.
    pub fn stack_cell(&mut self, stack: Option<StackId>) -> Cell<'static> {
        let frames = stack.map(|stack| self.frames(stack)).unwrap_or_default();
        Cell::Stack(frames.into_iter().map(|frame| frame.name.into()).collect())
    }

    /// Adds weighted stacks to a profile, each under its task's name if given, and returns their ids there.
    /// Each distinct frame is named once a call, so hand over all stacks together.
    pub fn add_stacks(
        &mut self,
        profile: &mut Profile,
        stacks: impl IntoIterator<Item = (Option<TaskName>, StackId, u64)>,
    ) -> Vec<report::ProfileStackId> {
        let mut known: FxHashMap<StackEntry, Vec<FrameId>> = FxHashMap::default();
        let mut frames = Vec::new();
        let add = |(task, stack, weight): (Option<TaskName>, StackId, u64)| {
            frames.clear();
            for entry in self.stack_entries(stack).iter().map(|entry| entry.for_naming()) {
                let name = || {
                    let mut found = self.frames_at(entry);
                    if self.wants().addresses && self.language_frame(entry).is_none() {
                        self.names.place(entry.location, &mut found);
                    }
                    found.into_iter().map(|frame| profile.frame(frame)).collect()
                };
                frames.extend_from_slice(known.entry(entry).or_insert_with(name));
            }
            frames.extend(task.map(|task| profile.frame(Frame::task(task.or_unknown()))));
            let id = profile.stack(&frames);
            profile.add(id, weight);
            id
        };
        stacks.into_iter().map(add).collect()
    }

    /// Copies an event into `held`, with its stack if the slot's request asked for one.
    pub fn hold(&mut self, slot: &Slot, event: &Event<'_>, held: &mut HeldEvent) {
        let mut payload = std::mem::take(&mut held.payload);
        payload.clear();
        payload.extend_from_slice(event.payload);
        *held = HeldEvent {
            slot: slot.number,
            time_ns: event.time_ns,
            cpu: event.cpu,
            pid: event.pid,
            tid: event.tid,
            name: self.name_at(slot.number, event),
            stack: self.shown_stack(slot, event),
            payload,
            index: event.index,
            ip: event.ip,
            privilege: Some(event.privilege),
            address: event.address,
            period: event.period,
        };
    }

    /// The event's stack if this slot's request asked for one. Another request for the same event may have.
    #[inline]
    pub fn slot_stack(&mut self, slot: &Slot, event: &Event<'_>) -> Option<StackId> {
        if self.printers[slot.number].wants_stack { self.stack(event) } else { None }
    }

    /// Prints a row now. `schema` gives its table's name and columns.
    pub fn print_row(&mut self, schema: &Table, cells: &[Cell<'_>]) {
        let outcome = self.output.row(schema, cells);
        self.check(outcome);
    }

    /// Prints a line that only text output shows.
    pub fn print_line(&mut self, text: impl AsRef<[u8]>) {
        let outcome = self.output.line(text.as_ref());
        self.check(outcome);
    }

    /// Prints bytes as they are, in every format. Nothing is escaped.
    pub(crate) fn print_raw(&mut self, bytes: &[u8]) {
        let outcome = self.output.raw(bytes);
        self.check(outcome);
    }

    /// Moves events that the analyzer had to drop from the run's total of those seen to that of those lost.
    pub(crate) fn count_lost(&mut self, events: u64) {
        self.totals.events = self.totals.events.saturating_sub(events);
        self.totals.lost += events;
    }

    /// Adds events that the kernel summed, and never sent, to the run's total of those seen.
    #[cfg(feature = "bpf")]
    pub(crate) fn count_summed(&mut self, events: u64) {
        self.totals.events = self.totals.events.saturating_add(events);
    }

    /// Prints a report now, between ticks.
    pub fn print_report(&mut self, report: &report::Report) {
        let outcome = self.output.report(report);
        self.check(outcome);
    }

    /// Gives one measurement to the heat maps, if any are wanted.
    #[inline]
    pub fn heat_point(&mut self, series: &str, unit: Unit, time_ns: u64, value: i64) {
        if self.wants.heat_points {
            let outcome = self.output.heat_point(series, unit, time_ns, value);
            self.check(outcome);
        }
    }

    /// Tells the user something that is not a result: a [`Notice`], or bare text. The same text is told once.
    pub fn notice(&mut self, notice: impl Into<Notice>) {
        const MAX_REMEMBERED: usize = 4096;
        let notice = notice.into();
        if !self.noticed.contains(&notice) {
            self.output.notice(&notice);
            self.noticed.extend((self.noticed.len() < MAX_REMEMBERED).then_some(notice));
        }
    }

    /// Says that what took this span passed the user's threshold. It trips a flight recorder.
    pub fn mark_slow(&mut self, span: Range<u64>) {
        self.slow.get_or_insert(span);
    }

    /// Ends the run after the event in hand. The last report is still made.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// Ends the run as `stop` does, and makes it fail. The first error is the one kept.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.stopping = true;
        self.failure.get_or_insert(error);
    }

    #[inline]
    pub(super) fn check(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.fail(error);
        }
    }
}

#[inline]
fn input<'a>(event: &Event<'a>) -> Input<'a> {
    Input::new(event.payload).cpu(event.cpu).pid(event.pid as i32)
}
