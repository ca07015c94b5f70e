//! An event as a row of output: its fields, its text and its stack.

use std::cell::{OnceCell, RefCell};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use perfscope_core::forward::Peer;
use perfscope_core::{Event, Slot};
use perfscope_tracefs::{EventFormat, IntField, Printer, Value};

use super::names::{Names, PeerTask};
use super::{Context, HeldEvent, StackEntry, StackId, TaskName};
use crate::report::{Cell, EventRow, FieldSink, StackFrame, WallClock};

/// What goes around a printed event.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Decoration<'a> {
    prefix: &'a str,
    extra: &'a [(&'a str, Cell<'a>)],
}

impl<'a> Decoration<'a> {
    /// A margin before the line, in text only.
    #[must_use]
    pub fn prefix(self, prefix: &'a str) -> Self {
        Self { prefix, ..self }
    }

    /// More columns, in every format.
    #[must_use]
    pub fn extra(self, extra: &'a [(&'a str, Cell<'a>)]) -> Self {
        Self { extra, ..self }
    }
}

/// How the events of one slot are printed.
pub(super) struct SlotPrinter {
    label: String,
    format: Option<Arc<EventFormat>>,
    /// Compiled at first use, since a glob can bind thousands of events.
    printer: OnceCell<Printer>,
    common_pid: Option<IntField>,
    flags: Option<(IntField, IntField)>,
    pub(super) wants_stack: bool,
    peer: Option<Arc<Peer>>,
}

impl SlotPrinter {
    pub(super) fn new(slot: &Slot, wants_stack: bool) -> Self {
        let field = |name| slot.format.as_ref()?.int_field(name).ok();
        Self {
            label: slot.name.clone(),
            format: slot.format.clone(),
            printer: OnceCell::new(),
            common_pid: field("common_pid"),
            flags: field("common_flags").zip(field("common_preempt_count")),
            wants_stack,
            peer: slot.peer.clone(),
        }
    }

    /// The kernel gives a reaped task's last events the tid -1; their `common_pid` still knows it.
    fn tid(&self, event: &Event<'_>, cx: &Context<'_>) -> u32 {
        match self.common_pid {
            Some(field) if event.tid == Event::UNKNOWN => {
                cx.target().local_tid(field.read(event.payload) as u32)
            }
            _ => event.tid,
        }
    }

    /// Interrupts off, need to reschedule, hard or soft interrupt, and preemption depth, as ftrace shows them.
    fn flags(&self, payload: &[u8]) -> Option<[u8; 4]> {
        let (flags, depth) =
            self.flags.map(|(flags, depth)| (flags.read(payload), depth.read(payload) & 0xf))?;
        let mark = |bit: i64, letter: u8| if flags & bit != 0 { letter } else { b'.' };
        let interrupt = b".hsH"[(flags >> 3 & 3) as usize];
        Some([
            mark(1, b'd'),
            mark(4, b'N'),
            if flags & 0x40 != 0 { b'z' } else { interrupt },
            b".123456789abcdef"[depth as usize],
        ])
    }

    fn fields(&self, event: &Event<'_>, sink: &mut dyn FieldSink) {
        let Some(format) = &self.format else {
            sink.field("period", event.period.into());
            sink.field("ip", Cell::Address(event.ip));
            if event.address != 0 {
                sink.field("address", Cell::Address(event.address));
            }
            return;
        };
        for field in format.fields() {
            let name = field.name();
            match field.value(event.payload) {
                Value::Signed(number) => sink.field(name, number.into()),
                Value::Unsigned(number) => sink.field(name, number.into()),
                Value::Float(number) => sink.field(name, Cell::Float(number.get())),
                Value::Text(text) => sink.field(name, text.into()),
                Value::Array(array) if array.is_signed() => {
                    sink.list(name, &mut array.iter().map(Cell::Int))
                }
                Value::Array(array) => {
                    sink.list(name, &mut array.iter().map(|number| Cell::UInt(number as u64)))
                }
                _ => sink.list(
                    name,
                    &mut field.bytes(event.payload).iter().map(|&byte| Cell::UInt(byte.into())),
                ),
            }
        }
    }
}

impl Context<'_> {
    /// Has a slot's events printed under another name, such as an alias.
    pub(crate) fn set_label(&mut self, slot: &Slot, label: &str) {
        label.clone_into(&mut self.printers[slot.number].label);
    }

    /// A sample has no fields to say where it was taken, so it shows at least its own frame.
    pub(super) fn shown_stack(&mut self, slot: &Slot, event: &Event<'_>) -> Option<StackId> {
        self.slot_stack(slot, event)
            .or_else(|| (slot.format.is_none() && event.ip != 0).then(|| self.leaf(event)))
    }

    pub(super) fn name_at(&self, slot: usize, event: &Event<'_>) -> TaskName {
        self.task_name(self.printers[slot].tid(event, self))
    }

    /// Prints an event now, with its stack if the slot's request asked for one. It allocates nothing.
    pub fn print_event(&mut self, slot: &Slot, event: &Event<'_>, decoration: Decoration<'_>) {
        let was_lent = self.stacks.is_lent;
        let stack = self.shown_stack(slot, event);
        self.stacks.is_lent = was_lent;
        self.print(slot.number, event, self.name_at(slot.number, event), stack, decoration);
    }

    /// Prints an event that was held.
    pub fn print_held(&mut self, held: &HeldEvent, decoration: Decoration<'_>) {
        self.print(held.slot, &held.as_event(), held.name, held.stack, decoration);
    }

    /// In a run with peers every event has a `host`, and only a local one is described by this machine's names.
    fn print(
        &mut self,
        slot: usize,
        event: &Event<'_>,
        name: TaskName,
        stack: Option<StackId>,
        decoration: Decoration<'_>,
    ) {
        if self.catalog.events.last().is_none_or(|event| event.peer.is_none()) {
            return self.print_row_of(slot, event, name, stack, decoration);
        }
        let peer = self.printers[slot].peer.clone();
        let task = peer.clone().map(|peer| PeerTask { peer, tid: event.tid, name });
        let in_hand = std::mem::replace(&mut self.names.peer, task);
        let host = [("host", peer.as_ref().map(|peer| &peer.hostname).into())];
        let joined = (!decoration.extra.is_empty()).then(|| [decoration.extra, &host].concat());
        let extra = joined.as_deref().unwrap_or(&host);
        self.print_row_of(
            slot,
            event,
            name,
            stack,
            Decoration { prefix: decoration.prefix, extra },
        );
        self.names.peer = in_hand;
    }

    fn print_row_of(
        &mut self,
        slot: usize,
        event: &Event<'_>,
        name: TaskName,
        stack: Option<StackId>,
        decoration: Decoration<'_>,
    ) {
        let slot = &self.printers[slot];
        let tid = slot.tid(event, self);
        let flags = slot.flags(event.payload);
        let known = |id: u32| Some(id).filter(|&id| id != Event::UNKNOWN);
        let pid = known(event.pid).or_else(|| self.process_of(tid).filter(|_| slot.peer.is_none()));
        let wall_clock = self.wall_clock(event.time_ns);
        let names = RefCell::new(&mut self.names);
        let text = |text: &mut Vec<u8>| {
            if let Some(format) = &slot.format {
                slot.printer.get_or_init(|| Printer::new(format)).print(
                    event.payload,
                    &mut **names.borrow_mut(),
                    text,
                );
            }
        };
        let frames = |each: &mut dyn FnMut(StackFrame<'_>)| {
            for &entry in stack.iter().flat_map(|&stack| self.stacks.get(stack).iter()) {
                describe(entry, &mut names.borrow_mut(), each);
            }
        };
        let outcome = self.output.event(&EventRow {
            time_ns: event.time_ns,
            wall_clock,
            cpu: known(event.cpu),
            pid,
            tid,
            comm: &name,
            event: &slot.label,
            flags: flags.as_ref().map_or(&[], |flags| flags),
            fields: Some(&|sink| slot.fields(event, sink)),
            text: slot.format.is_some().then_some(&text),
            stack: stack.is_some().then_some(&frames),
            prefix: decoration.prefix,
            extra: decoration.extra,
            ..EventRow::default()
        });
        self.check(outcome);
    }

    /// Prints a row that an analyzer has made up, with a stack. It allocates nothing.
    pub(crate) fn print_made(&mut self, row: EventRow<'_>, stack: Option<StackId>) {
        let names = RefCell::new(&mut self.names);
        let frames = |each: &mut dyn FnMut(StackFrame<'_>)| {
            for &entry in stack.iter().flat_map(|&stack| self.stacks.get(stack).iter()) {
                describe(entry, &mut names.borrow_mut(), each);
            }
        };
        let outcome =
            self.output.event(&EventRow { stack: stack.is_some().then_some(&frames), ..row });
        self.check(outcome);
    }

    /// Calls `each` with the frames of a stack as they are printed, leaf first. It allocates nothing for known frames.
    pub(crate) fn visit_frames(&mut self, stack: StackId, each: &mut dyn FnMut(StackFrame<'_>)) {
        for &entry in self.stacks.get(stack).iter() {
            describe(entry, &mut self.names, each);
        }
    }

    /// The date and time of an event, if the source knows how its clock stands to the calendar.
    pub fn wall_clock(&self, time_ns: u64) -> Option<WallClock> {
        let unix_ns = time_ns.checked_add_signed(self.origin().wall_clock_offset_ns?)?;
        Some(WallClock::from_unix_ns(unix_ns).with_utc_offset(self.utc_offset_seconds))
    }
}

fn describe(entry: StackEntry, names: &mut Names, each: &mut dyn FnMut(StackFrame<'_>)) {
    if entry == StackEntry::CUT {
        return each(StackFrame { name: b"[cut]", ..StackFrame::default() });
    }
    if let Some((frame, place)) = names.language_frame(entry) {
        return each(StackFrame { name: &frame.name, module: place, ..StackFrame::default() });
    }
    let symbolizer = &mut names.symbolizer;
    let (location, step_back) = (entry.location, u64::from(entry.is_caller));
    let address =
        symbolizer.virtual_address(location).unwrap_or(location.offset()).wrapping_add(step_back);
    let functions = symbolizer.resolve(location);
    let module =
        symbolizer.module(location).map_or(&[][..], |module| module.path().as_os_str().as_bytes());
    for function in functions.iter() {
        let name = function
            .name()
            .unwrap_or(if location.is_kernel() { "[kernel]" } else { "" })
            .as_bytes();
        each(StackFrame {
            address,
            name,
            offset: function.offset().wrapping_add(step_back),
            module,
            ..StackFrame::default()
        });
    }
}
