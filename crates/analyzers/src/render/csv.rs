//! Comma-separated values, one record a line. Nested values are JSON within their field.

use super::{escape, json, number};
use crate::report::{Cell, EventRow};

const EVENT_COLUMNS: &[u8] = b"time_ns,cpu,pid,tid,comm,event,fields,stack,";

#[derive(Debug, Default)]
pub(super) struct Csv {
    /// The table's name and the column names that the last header stands for.
    current: Vec<u8>,
    scratch: Vec<u8>,
}

impl Csv {
    pub(super) fn row<'a>(
        &mut self,
        out: &mut Vec<u8>,
        table: &str,
        cells: impl Iterator<Item = (&'a str, &'a Cell<'a>)> + Clone,
    ) {
        self.begin(out, table, b"", cells.clone().map(|(name, _)| name));
        cells.for_each(|(_, cell)| field(out, cell));
        json::close(out, b'\n');
    }

    pub(super) fn event(&mut self, out: &mut Vec<u8>, event: &EventRow<'_>) {
        self.begin(out, event.table, EVENT_COLUMNS, event.extra.iter().map(|(name, _)| *name));
        for id in [Some(event.time_ns), event.cpu.map(u64::from), event.pid.map(u64::from)] {
            if let Some(id) = id {
                number::integer(out, id);
            }
            out.push(b',');
        }
        number::integer(out, event.tid);
        out.push(b',');
        text(out, event.comm_or_unknown());
        text(out, event.event.as_bytes());
        nested(out, |json| json::fields(json, event.fields));
        match event.stack {
            Some(stack) => nested(out, |json| json::stack(json, stack)),
            None => out.push(b','),
        }
        event.extra.iter().for_each(|(_, cell)| field(out, cell));
        json::close(out, b'\n');
    }

    /// Writes a header if the last one does not fit, and then the `table` field.
    fn begin<'a>(
        &mut self,
        out: &mut Vec<u8>,
        table: &str,
        fixed: &[u8],
        names: impl Iterator<Item = &'a str>,
    ) {
        self.scratch.clear();
        text(&mut self.scratch, table.as_bytes());
        let table_end = self.scratch.len();
        self.scratch.extend_from_slice(fixed);
        names.for_each(|name| text(&mut self.scratch, name.as_bytes()));
        if self.scratch != self.current {
            self.current.clone_from(&self.scratch);
            out.extend_from_slice(b"table,");
            out.extend_from_slice(&self.current[table_end..]);
            json::close(out, b'\n');
        }
        out.extend_from_slice(&self.current[..table_end]);
    }
}

fn field(out: &mut Vec<u8>, cell: &Cell<'_>) {
    match cell {
        Cell::Text(value) => return text(out, value),
        Cell::Stack(_) | Cell::List(_) | Cell::Object(_) => {
            return nested(out, |json| json::value(json, cell));
        }
        Cell::Null => {}
        Cell::Float(value) | Cell::Share(value) if !value.is_finite() => {}
        Cell::Address(value) => number::address(out, *value),
        _ => json::value(out, cell),
    }
    out.push(b',');
}

fn nested(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    write(out);
    quote(out, start);
    out.push(b',');
}

/// Appends a text field and its comma.
fn text(out: &mut Vec<u8>, value: &[u8]) {
    let start = out.len();
    // A spreadsheet runs a field that starts with one of these, even in quotes or after spaces.
    if matches!(value.trim_ascii_start().first(), Some(b'=' | b'+' | b'-' | b'@')) {
        out.push(b'\'');
    }
    escape::terminal(out, value);
    // Where the decimal mark is a comma, a spreadsheet splits at semicolons.
    if memchr::memchr3(b',', b'"', b';', &out[start..]).is_some() {
        quote(out, start);
    }
    out.push(b',');
}

/// Puts the bytes from `start` on in quotes, and doubles the quotes among them.
fn quote(out: &mut Vec<u8>, start: usize) {
    let end = out.len();
    let quotes = out[start..].iter().filter(|&&byte| byte == b'"').count();
    out.resize(end + quotes + 2, b'"');
    let field = &mut out[start..];
    let mut to = field.len() - 1;
    for from in (0..end - start).rev() {
        let byte = field[from];
        field[to - 1] = byte;
        to -= 1 + usize::from(byte == b'"');
        field[to] = byte;
    }
    field[0] = b'"';
}
