//! JSON lines.

use super::{escape, number};
use crate::model::{Cell, EventRow, FieldSink, LazyFields, LazyStack};

pub(crate) fn value(out: &mut Vec<u8>, cell: &Cell<'_>) {
    match cell {
        Cell::Bool(true) => out.extend_from_slice(b"true"),
        Cell::Bool(false) => out.extend_from_slice(b"false"),
        Cell::Int(value) => number::integer(out, *value),
        Cell::UInt(value) | Cell::Nanos(value) | Cell::Time(value) => number::integer(out, *value),
        Cell::Float(value) | Cell::Share(value) if value.is_finite() => {
            number::exact_float(out, *value);
        }
        Cell::Null | Cell::Float(_) | Cell::Share(_) => out.extend_from_slice(b"null"),
        Cell::Address(value) => {
            out.push(b'"');
            number::address(out, *value);
            out.push(b'"');
        }
        Cell::Text(text) => escape::json(out, text),
        Cell::Stack(names) => array(out, names, |out, name| escape::json(out, name)),
        Cell::List(cells) => array(out, cells, value),
        Cell::Object(pairs) => {
            out.push(b'{');
            pairs.iter().for_each(|(name, cell)| member(out, name, cell));
            close(out, b'}');
        }
    }
}

/// Every element is written with a comma after it; the bracket takes the place of the last.
#[inline]
pub(crate) fn close(out: &mut Vec<u8>, bracket: u8) {
    match out.last_mut() {
        Some(last) if *last == b',' => *last = bracket,
        _ => out.push(bracket),
    }
}

pub(crate) fn array<T>(
    out: &mut Vec<u8>,
    elements: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    out.push(b'[');
    for element in elements {
        write(out, element);
        out.push(b',');
    }
    close(out, b']');
}

#[inline]
pub(crate) fn key(out: &mut Vec<u8>, name: &str) {
    escape::json_then(out, name.as_bytes(), b"\":");
}

#[inline]
pub(crate) fn member(out: &mut Vec<u8>, name: &str, cell: &Cell<'_>) {
    key(out, name);
    // Nearly every field of an event is an integer.
    match *cell {
        Cell::Int(value) => number::integer(out, value),
        Cell::UInt(value) => number::integer(out, value),
        _ => value(out, cell),
    }
    out.push(b',');
}

fn begin_row(out: &mut Vec<u8>, table: &str) {
    out.extend_from_slice(b"{\"table\":");
    escape::json_then(out, table.as_bytes(), b"\",");
}

fn end_row<'a>(out: &mut Vec<u8>, cells: impl Iterator<Item = (&'a str, &'a Cell<'a>)>) {
    cells.for_each(|(name, cell)| member(out, name, cell));
    close(out, b'}');
    out.push(b'\n');
}

pub(super) fn row<'a>(
    out: &mut Vec<u8>,
    table: &str,
    cells: impl Iterator<Item = (&'a str, &'a Cell<'a>)>,
) {
    begin_row(out, table);
    end_row(out, cells);
}

struct Members<'a>(&'a mut Vec<u8>);

impl FieldSink for Members<'_> {
    fn field(&mut self, name: &str, value: Cell<'_>) {
        member(self.0, name, &value);
    }

    fn list(&mut self, name: &str, values: &mut dyn Iterator<Item = Cell<'_>>) {
        key(self.0, name);
        array(self.0, values, |out, cell| value(out, &cell));
        self.0.push(b',');
    }
}

pub(crate) fn fields(out: &mut Vec<u8>, fields: Option<LazyFields<'_>>) {
    out.push(b'{');
    if let Some(fields) = fields {
        fields(&mut Members(out));
    }
    close(out, b'}');
}

pub(super) fn stack(out: &mut Vec<u8>, stack: LazyStack<'_>) {
    out.push(b'[');
    stack(&mut |frame| {
        escape::json(out, frame.name_or_unknown());
        out.push(b',');
    });
    close(out, b']');
}

pub(super) fn event(out: &mut Vec<u8>, event: &EventRow<'_>) {
    let optional = |out: &mut Vec<u8>, id: Option<u32>| match id {
        Some(id) => number::integer(out, id),
        None => out.extend_from_slice(b"null"),
    };
    begin_row(out, event.table);
    out.extend_from_slice(b"\"time_ns\":");
    number::integer(out, event.time_ns);
    out.extend_from_slice(b",\"cpu\":");
    optional(out, event.cpu);
    out.extend_from_slice(b",\"pid\":");
    optional(out, event.pid);
    out.extend_from_slice(b",\"tid\":");
    number::integer(out, event.tid);
    out.extend_from_slice(b",\"comm\":");
    escape::json(out, event.comm_or_unknown());
    out.extend_from_slice(b",\"event\":");
    escape::json(out, event.event.as_bytes());
    out.extend_from_slice(b",\"fields\":");
    fields(out, event.fields);
    if let Some(frames) = event.stack {
        out.extend_from_slice(b",\"stack\":");
        stack(out, frames);
    }
    out.push(b',');
    end_row(out, event.extra.iter().map(|(name, cell)| (*name, cell)));
}
