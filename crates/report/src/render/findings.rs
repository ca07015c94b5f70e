//! The table `finding` as a numbered list, since sentences do not fit in columns.

use super::{escape, number};
use crate::model::{Cell, Table};

const WIDTH: usize = 100;
/// Where the sentences begin.
const MARGIN: usize = 21;
const NEXT: &[u8] = b"next: ";

/// Writes the table if it is one of findings, and says whether it was.
pub(super) fn write(out: &mut Vec<u8>, table: &Table) -> bool {
    let has = |name: &&str| table.column_index(name).is_some();
    if table.name() != "finding" || !["kind", "summary", "share", "next"].iter().all(has) {
        return false;
    }
    let text = |row, name| table.get(row, name).and_then(Cell::as_bytes).unwrap_or_default();
    let kind = |row| super::printable(text(row, "kind"));
    let percent = |row| 100.0 * table.get(row, "share").and_then(Cell::as_f64).unwrap_or(0.0);
    let in_full = table.rows_in_text().len();
    for row in 0..in_full {
        let lead = format!("{}. {:>5.1}% {:<10} ", row + 1, percent(row), kind(row));
        wrap(out, &lead, text(row, "summary"));
        if let Some(Cell::List(facts)) = table.get(row, "evidence") {
            let facts: Vec<_> = facts.iter().filter_map(Cell::as_bytes).collect();
            wrap(out, &" ".repeat(MARGIN), &facts.join(&b"; "[..]));
        }
        // A command is not wrapped, so that it can be copied. A long program to launch is given once.
        let next = text(row, "next");
        let is_long = row > 0 && MARGIN + NEXT.len() + next.len() > WIDTH;
        let launch = memchr::memmem::find(next, b" -- ").filter(|_| is_long);
        number::spaces(out, MARGIN);
        out.extend_from_slice(NEXT);
        escape::terminal(out, &next[..launch.unwrap_or(next.len())]);
        out.extend_from_slice(if launch.is_some() { b" -- ...\n" } else { b"\n" });
    }
    let rest =
        (in_full..table.rows().len()).map(|row| format!("{:.1}% {}", percent(row), kind(row)));
    wrap(out, "Then: ", rest.collect::<Vec<_>>().join(", ").as_bytes());
    table.notes().iter().for_each(|note| wrap(out, "Note: ", note.as_bytes()));
    true
}

/// Writes `text` after `lead`, broken at spaces, with later lines indented as far.
fn wrap(out: &mut Vec<u8>, lead: &str, text: &[u8]) {
    if text.is_empty() {
        return;
    }
    let mut escaped = Vec::new();
    escape::terminal(&mut escaped, text);
    out.extend_from_slice(lead.as_bytes());
    let mut column = lead.len();
    for (index, word) in escaped.split(|&byte| byte == b' ').enumerate() {
        let width = escape::width(word);
        if index > 0 && column + 1 + width > WIDTH {
            out.push(b'\n');
            number::spaces(out, lead.len());
            column = lead.len();
        } else if index > 0 {
            out.push(b' ');
            column += 1;
        }
        out.extend_from_slice(word);
        column += width;
    }
    out.push(b'\n');
}
