//! Values and events as text for people.

use super::{escape, number};
use crate::model::{Cell, EventRow, FieldSink, StackFrame};

/// Appends a cell on one line. In a column named `..._ns`, a plain number is a duration too.
pub(crate) fn cell(out: &mut Vec<u8>, column: &str, value: &Cell<'_>) {
    if !column.ends_with("_ns") {
        return plain_cell(out, value);
    }
    match *value {
        Cell::UInt(nanos) | Cell::Nanos(nanos) if column == "time_ns" => {
            number::seconds(out, nanos, false);
        }
        Cell::UInt(nanos) => number::duration(out, nanos, b""),
        Cell::Int(nanos) => {
            out.extend((nanos < 0).then_some(b'-'));
            number::duration(out, nanos.unsigned_abs(), b"");
        }
        Cell::Float(nanos) if (1.0..u64::MAX as f64).contains(&nanos.abs()) => {
            out.extend((nanos < 0.0).then_some(b'-'));
            number::duration(out, nanos.abs().round() as u64, b"");
        }
        Cell::Float(nanos) if nanos.is_finite() => {
            number::rounded_float(out, nanos);
            out.extend_from_slice(b"ns");
        }
        _ => plain_cell(out, value),
    }
}

fn plain_cell(out: &mut Vec<u8>, value: &Cell<'_>) {
    match value {
        Cell::Bool(value) => out.extend_from_slice(if *value { b"yes" } else { b"no" }),
        Cell::Int(value) => number::integer(out, *value),
        Cell::UInt(value) => number::integer(out, *value),
        Cell::Float(value) if value.is_finite() => number::rounded_float(out, *value),
        Cell::Share(value) if value.is_finite() => number::percent(out, *value),
        Cell::Null | Cell::Float(_) | Cell::Share(_) => out.push(b'-'),
        Cell::Nanos(value) => number::duration(out, *value, b""),
        Cell::Time(value) => number::seconds(out, *value, false),
        Cell::Address(value) => number::address(out, *value),
        Cell::Text(text) => escape::terminal(out, text),
        Cell::Stack(names) => join(out, b" <- ", names, |out, name| escape::terminal(out, name)),
        Cell::List(cells) => join(out, b",", cells, plain_cell),
        Cell::Object(pairs) => join(out, b" ", pairs, |out, (name, value)| pair(out, name, value)),
    }
}

fn join<T>(
    out: &mut Vec<u8>,
    separator: &[u8],
    elements: impl IntoIterator<Item = T>,
    write: impl Fn(&mut Vec<u8>, T),
) {
    for (index, element) in elements.into_iter().enumerate() {
        if index > 0 {
            out.extend_from_slice(separator);
        }
        write(out, element);
    }
}

/// `name=value`. A duration carries its unit, so its name does not.
fn pair(out: &mut Vec<u8>, name: &str, value: &Cell<'_>) {
    let is_duration = matches!(value, Cell::Nanos(_));
    let name = name.strip_suffix("_ns").filter(|_| is_duration).unwrap_or(name);
    escape::terminal(out, name.as_bytes());
    out.push(b'=');
    plain_cell(out, value);
}

struct Pairs<'a>(&'a mut Vec<u8>);

impl FieldSink for Pairs<'_> {
    fn field(&mut self, name: &str, value: Cell<'_>) {
        self.0.push(b' ');
        pair(self.0, name, &value);
    }

    fn list(&mut self, name: &str, values: &mut dyn Iterator<Item = Cell<'_>>) {
        self.field(name, "".into());
        join(self.0, b",", values, |out, value| plain_cell(out, &value));
    }
}

/// Right-aligns what was appended since `start`.
#[inline]
pub(super) fn align_right(out: &mut Vec<u8>, start: usize, width: usize) {
    let (end, padding) = (out.len(), width.saturating_sub(escape::width(&out[start..])));
    number::spaces(out, padding);
    out.copy_within(start..end, start + padding);
    out[start..start + padding].fill(b' ');
}

/// `comm tid flags [cpu] seconds: event: fields`, and a line for each frame.
pub(super) fn event(out: &mut Vec<u8>, event: &EventRow<'_>, nanosecond_times: bool) {
    // The line is put together raw and checked once, since nearly none needs escaping.
    let start = out.len();
    out.extend_from_slice(event.prefix.as_bytes());
    if let Some(wall_clock) = event.wall_clock {
        out.extend_from_slice(&wall_clock.to_ascii());
        out.push(b' ');
    }
    let comm = event.comm_or_unknown();
    number::spaces(out, 16usize.saturating_sub(escape::width(comm)));
    out.extend_from_slice(comm);
    let mut digits = itoa::Buffer::new();
    let tid = digits.format(event.tid).as_bytes();
    number::spaces(out, 1 + 7usize.saturating_sub(tid.len()));
    out.extend_from_slice(tid);
    out.push(b' ');
    if !event.flags.is_empty() {
        out.extend_from_slice(event.flags);
        out.push(b' ');
    }
    if let Some(cpu) = event.cpu {
        out.push(b'[');
        if cpu < 1000 {
            number::zero_padded::<3>(out, cpu)
        } else {
            number::integer(out, cpu)
        }
        out.extend_from_slice(b"] ");
    }
    number::seconds(out, event.time_ns, nanosecond_times);
    out.extend_from_slice(b": ");
    out.extend_from_slice(event.event.as_bytes());
    if let Some(text) = event.text.filter(|_| event.is_call) {
        text(out);
        escape::terminal_in_place(out, start);
    } else {
        out.push(b':');
        event_fields(out, event);
        escape::terminal_in_place(out, start);
        event_extras(out, event);
    }
    out.push(b'\n');
    if let Some(stack) = event.stack {
        stack(&mut |each| frame(out, each));
    }
}

/// Appends a space and the event's fields, not yet escaped.
#[inline]
pub(crate) fn event_fields(out: &mut Vec<u8>, event: &EventRow<'_>) {
    if let Some(text) = event.text {
        out.push(b' ');
        text(out);
        // Markers and printk messages end with a line break of their own.
        while out.pop_if(|byte| matches!(*byte, b'\n' | b' ')).is_some() {}
    } else if let Some(fields) = event.fields {
        fields(&mut Pairs(out));
    }
}

#[inline]
pub(crate) fn event_extras(out: &mut Vec<u8>, event: &EventRow<'_>) {
    for (name, value) in event.extra.iter().filter(|(_, value)| !matches!(value, Cell::Null)) {
        out.push(b' ');
        pair(out, name, value);
    }
}

fn frame(out: &mut Vec<u8>, frame: StackFrame<'_>) {
    let start = out.len();
    out.extend_from_slice(b"    ");
    number::hex(out, frame.address, 16);
    out.push(b' ');
    out.extend_from_slice(frame.name_or_unknown());
    // A language's function has no address.
    if !frame.name.is_empty() && (frame.address, frame.offset) != (0, 0) {
        out.push(b'+');
        number::address(out, frame.offset);
    }
    if !frame.module.is_empty() {
        out.extend_from_slice(b" (");
        out.extend_from_slice(frame.module);
        out.push(b')');
    }
    escape::terminal_in_place(out, start);
    out.push(b'\n');
}
