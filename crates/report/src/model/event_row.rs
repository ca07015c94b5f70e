//! One event on its way out, borrowed from wherever it lies.

use std::fmt;

use super::{Cell, WallClock};

/// Takes an event's fields, one call for each.
pub trait FieldSink {
    /// A field with one value.
    fn field(&mut self, name: &str, value: Cell<'_>);

    /// An array field, with no need to allocate a [`Cell::List`].
    fn list(&mut self, name: &str, values: &mut dyn Iterator<Item = Cell<'_>>) {
        self.field(name, Cell::List(values.collect()));
    }
}

/// Hands each of an event's fields to the sink.
pub type LazyFields<'a> = &'a dyn Fn(&mut dyn FieldSink);
/// Appends an event's formatted fields to the buffer, unescaped.
pub type LazyText<'a> = &'a dyn Fn(&mut Vec<u8>);
/// Calls its argument with each frame, leaf first.
pub type LazyStack<'a> = &'a dyn Fn(&mut dyn FnMut(StackFrame<'_>));

/// A frame of an [`EventRow`]'s stack. End the literal with `..StackFrame::default()`: members may be added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StackFrame<'a> {
    /// The instruction's address.
    pub address: u64,
    /// The function, or nothing if it is not known.
    pub name: &'a [u8],
    /// The distance from the start of the function.
    pub offset: u64,
    /// The file, or `[kernel.kallsyms]`, or nothing.
    pub module: &'a [u8],
    #[doc(hidden)]
    pub _more: (),
}

impl<'a> StackFrame<'a> {
    pub(crate) fn name_or_unknown(&self) -> &'a [u8] {
        if self.name.is_empty() { b"[unknown]" } else { self.name }
    }
}

/// An event to print or export. The costly parts are closures, and a format calls only those it
/// needs. End the literal with `..EventRow::default()`: members may be added.
///
/// ```
/// use perfscope_report::render::{Format, Renderer};
/// use perfscope_report::model::EventRow;
///
/// let mut renderer = Renderer::new(Vec::new(), Format::Text);
/// renderer.event(&EventRow {
///     time_ns: 5_000_123_000,
///     cpu: Some(1),
///     tid: 42,
///     comm: b"app",
///     event: "sched:sched_wakeup",
///     fields: Some(&|sink| sink.field("prio", 120.into())),
///     ..EventRow::default()
/// })?;
/// renderer.flush()?;
/// assert!(renderer.get_ref().ends_with(b"42 [001] 5.000123: sched:sched_wakeup: prio=120\n"));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct EventRow<'a> {
    /// The value of `table` in JSON and CSV: `event` by default.
    pub table: &'a str,
    /// When it happened, on the events' clock.
    pub time_ns: u64,
    /// When it happened, on the calendar. Text only.
    pub wall_clock: Option<WallClock>,
    /// The CPU, if the source says.
    pub cpu: Option<u32>,
    /// The process, if the source says.
    pub pid: Option<u32>,
    /// The thread.
    pub tid: u32,
    /// The task's name, or nothing if it is not known.
    pub comm: &'a [u8],
    /// The event's name.
    pub event: &'a str,
    /// The interrupt and preemption flags, such as `d.h1`. Text only.
    pub flags: &'a [u8],
    /// The typed fields, for JSON, CSV and exports.
    pub fields: Option<LazyFields<'a>>,
    /// The formatted fields, for text. Without it, text shows `fields` as `name=value`.
    pub text: Option<LazyText<'a>>,
    /// The stack, if one was taken.
    pub stack: Option<LazyStack<'a>>,
    /// A margin before the line. Text only.
    pub prefix: &'a str,
    /// More columns. Text shows those that are not null as `name=value` at the end of the line.
    pub extra: &'a [(&'a str, Cell<'a>)],
    /// Whether it is a call, whose `text` follows its name directly and says all that `extra` does. Text only.
    pub is_call: bool,
    #[doc(hidden)]
    pub _more: (),
}

impl Default for EventRow<'_> {
    fn default() -> Self {
        Self {
            table: "event",
            time_ns: 0,
            wall_clock: None,
            cpu: None,
            pid: None,
            tid: 0,
            comm: b"",
            event: "",
            flags: b"",
            fields: None,
            text: None,
            stack: None,
            prefix: "",
            extra: &[],
            is_call: false,
            _more: (),
        }
    }
}

impl<'a> EventRow<'a> {
    pub(crate) fn comm_or_unknown(&self) -> &'a [u8] {
        if self.comm.is_empty() { b"<...>" } else { self.comm }
    }
}

impl fmt::Debug for EventRow<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventRow")
            .field("time_ns", &self.time_ns)
            .field("tid", &self.tid)
            .field("event", &self.event)
            .finish_non_exhaustive()
    }
}
