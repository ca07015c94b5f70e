//! Comma-separated values, one record a line. Nested values are JSON within their field.

use super::{escape, json, number};
use crate::model::{Cell, EventRow, FieldSink};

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
        out.extend_from_slice(b"\"{");
        if let Some(fields) = event.fields {
            fields(&mut QuotedMembers(out));
        }
        json::close(out, b'}');
        out.extend_from_slice(b"\",");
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
    out.push(b'"');
    doubling_quotes(out, write);
    out.extend_from_slice(b"\",");
}

/// Writes the members of a JSON object that stands within quotes.
struct QuotedMembers<'a>(&'a mut Vec<u8>);

impl QuotedMembers<'_> {
    #[inline(always)]
    fn string(&mut self, text: &[u8], end: &[u8]) {
        if escape::is_plain(text, *b"\"\\") {
            escape::enclose(self.0, b"\"\"", text, end);
        } else {
            doubling_quotes(self.0, |out| escape::json_then(out, text, &end[1..]));
        }
    }
}

impl FieldSink for QuotedMembers<'_> {
    fn field(&mut self, name: &str, value: Cell<'_>) {
        self.string(name.as_bytes(), b"\"\":");
        match &value {
            Cell::Int(value) => number::integer(self.0, *value),
            Cell::UInt(value) => number::integer(self.0, *value),
            Cell::Text(text) => self.string(text, b"\"\""),
            _ => doubling_quotes(self.0, |out| json::value(out, &value)),
        }
        self.0.push(b',');
    }

    fn list(&mut self, name: &str, values: &mut dyn Iterator<Item = Cell<'_>>) {
        self.string(name.as_bytes(), b"\"\":");
        doubling_quotes(self.0, |out| {
            json::array(out, values, |out, cell| json::value(out, &cell))
        });
        self.0.push(b',');
    }
}

/// Appends a text field and its comma.
fn text(out: &mut Vec<u8>, value: &[u8]) {
    // A spreadsheet runs a field that starts with one of these, even in quotes or after spaces.
    let formula = matches!(value.trim_ascii_start().first(), Some(b'=' | b'+' | b'-' | b'@'));
    // Where the decimal mark is a comma, a spreadsheet splits at semicolons.
    if !formula && escape::is_plain(value, *b",;\"") {
        return escape::enclose(out, b"", value, b",");
    }
    nested(out, |out| {
        out.extend(formula.then_some(b'\''));
        escape::terminal(out, value);
    });
}

/// Doubles each quote that `write` appends.
fn doubling_quotes(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    write(out);
    let mut end = out.len();
    let mut quotes = memchr::memchr_iter(b'"', &out[start..]).count();
    out.resize(end + quotes, b'"');
    while let Some(quote) = memchr::memrchr(b'"', &out[start..end]) {
        let quote = start + quote;
        out.copy_within(quote..end, quote + quotes);
        quotes -= 1;
        out[quote + quotes] = b'"';
        end = quote;
    }
}
