//! Aligned tables.

use std::io::Write;

use super::{escape, findings, number, text};
use crate::model::{Cell, Histogram, Role, Table, Unit, WallClock};

/// A longer value overflows its column, so that one C++ name does not widen every row.
const MAX_PADDED_WIDTH: usize = 72;
const BAR_WIDTH: usize = 40;

/// How one column is set.
#[derive(Debug)]
struct Slot {
    column: usize,
    width: usize,
    left: bool,
}

#[derive(Debug, Default)]
pub(super) struct TextTables {
    pub(super) histograms: bool,
    /// Whether the next table needs a blank line above it.
    pub(super) separate: bool,
    /// The schemas whose headings have been printed since the last whole table.
    streams: Vec<(Table, Vec<Slot>)>,
    scratch: Vec<u8>,
}

impl TextTables {
    pub(super) fn restart(&mut self) {
        self.separate = false;
        self.streams.clear();
    }

    fn begin(&mut self, out: &mut Vec<u8>, table: &Table, stamp: Option<WallClock>) {
        if std::mem::replace(&mut self.separate, true) {
            out.push(b'\n');
        }
        if let Some(stamp) = stamp {
            line(out, 0, &stamp.to_ascii());
        }
        if let Some(title) = table.title_text() {
            line(out, 0, title.as_bytes());
        }
    }

    pub(super) fn table(&mut self, out: &mut Vec<u8>, table: &Table, stamp: Option<WallClock>) {
        self.streams.clear();
        self.begin(out, table, stamp);
        if findings::write(out, table) {
            return;
        }
        let (rows, tree) = (table.rows_in_text(), table.tree_column());
        let indent = |depth: Option<usize>| tree.zip(depth);
        let slots =
            self.lay_out(table, rows.iter().map(|row| (row.cells_in_text(), indent(row.depth))));
        headings(out, table, &slots);
        let unit = table.histogram_unit();
        for row in rows {
            cells(out, table, &slots, row.cells_in_text(), indent(row.depth));
            if let Some(histogram) = row.histogram.as_deref().filter(|_| self.histograms) {
                bars(out, histogram, unit);
            }
        }
        // Writing to a vector cannot fail.
        let _ = match table.rows().len() - rows.len() {
            0 if rows.is_empty() => writeln!(out, "(no rows)"),
            0 => Ok(()),
            1 => writeln!(out, "... 1 more row (--format json or csv lists all)"),
            more => writeln!(out, "... {more} more rows (--format json or csv lists all)"),
        };
        table.notes().iter().for_each(|note| line(out, 0, note.as_bytes()));
    }

    pub(super) fn streamed_row(&mut self, out: &mut Vec<u8>, schema: &Table, row: &[Cell<'_>]) {
        let same =
            |known: &Table| known.name() == schema.name() && known.columns() == schema.columns();
        if let Some((_, slots)) = self.streams.iter().find(|(known, _)| same(known)) {
            return cells(out, schema, slots, row, None);
        }
        self.begin(out, schema, None);
        let mut slots = self.lay_out(schema, std::iter::once((row, None)));
        // Later rows are not known yet, so leave room where the schema gives no width.
        for slot in slots.iter_mut().filter(|s| schema.columns()[s.column].least_width() == 0) {
            slot.width = slot.width.max(if slot.left { 16 } else { 10 });
        }
        headings(out, schema, &slots);
        cells(out, schema, &slots, row, None);
        self.streams.retain(|(known, _)| known.name() != schema.name());
        self.streams.push((schema.schema(), slots));
    }

    fn lay_out<'a>(
        &mut self,
        table: &Table,
        rows: impl Iterator<Item = (&'a [Cell<'a>], Option<(usize, usize)>)> + Clone,
    ) -> Vec<Slot> {
        let mut slots = Vec::new();
        for (index, column) in table.columns().iter().enumerate() {
            let values = rows.clone().filter_map(|(row, indent)| Some((row.get(index)?, indent)));
            let mut known =
                values.clone().map(|(cell, _)| cell).filter(|cell| **cell != Cell::Null);
            let left = match known.next() {
                _ if column.is_hidden_in_text() => continue,
                Some(Cell::Stack(_)) => continue,
                None if column.name() == "stack" => continue,
                None => matches!(column.role(), Role::Key | Role::Detail),
                Some(cell) => matches!(cell, Cell::Text(_) | Cell::List(_) | Cell::Object(_)),
            };
            let mut width = escape::width(column.text_heading().as_bytes());
            for (cell, indent) in values {
                self.scratch.clear();
                indented_cell(&mut self.scratch, table, index, cell, indent);
                width = width.max(escape::width(&self.scratch).min(MAX_PADDED_WIDTH));
            }
            slots.push(Slot { column: index, width: width.max(column.least_width()), left });
        }
        slots
    }
}

fn line(out: &mut Vec<u8>, indent: usize, text: &[u8]) {
    number::spaces(out, indent);
    escape::terminal(out, text);
    out.push(b'\n');
}

/// `indent` is the tree's column and the row's depth.
fn indented_cell(
    out: &mut Vec<u8>,
    table: &Table,
    column: usize,
    cell: &Cell<'_>,
    indent: Option<(usize, usize)>,
) {
    if let Some((_, depth)) = indent.filter(|&(tree, _)| tree == column) {
        number::spaces(out, 2 * depth);
    }
    text::cell(out, table.columns()[column].name(), cell);
}

fn aligned_line(out: &mut Vec<u8>, slots: &[Slot], mut write: impl FnMut(&mut Vec<u8>, &Slot)) {
    for slot in slots {
        let start = out.len();
        write(out, slot);
        if slot.left {
            let padding = slot.width.saturating_sub(escape::width(&out[start..]));
            number::spaces(out, padding);
        } else {
            text::align_right(out, start, slot.width);
        }
        out.extend_from_slice(b"  ");
    }
    while out.pop_if(|byte| *byte == b' ').is_some() {}
    out.push(b'\n');
}

fn headings(out: &mut Vec<u8>, table: &Table, slots: &[Slot]) {
    aligned_line(out, slots, |out, slot| {
        escape::terminal(out, table.columns()[slot.column].text_heading().as_bytes());
    });
    aligned_line(out, slots, |out, slot| out.resize(out.len() + slot.width, b'-'));
}

fn cells(
    out: &mut Vec<u8>,
    table: &Table,
    slots: &[Slot],
    row: &[Cell<'_>],
    indent: Option<(usize, usize)>,
) {
    aligned_line(out, slots, |out, slot| {
        indented_cell(out, table, slot.column, row.get(slot.column).unwrap_or(&Cell::Null), indent);
    });
    let mut stacks = 0;
    for (index, (column, cell)) in table.columns().iter().zip(row).enumerate() {
        if let Cell::Stack(names) = cell
            && !column.is_hidden_in_text()
            && slots.iter().all(|slot| slot.column != index)
        {
            if stacks > 0 && !names.is_empty() {
                out.extend_from_slice(b"  ");
                escape::terminal(out, column.text_heading().as_bytes());
                out.extend_from_slice(b":\n");
            }
            names.iter().for_each(|name| line(out, 4, name));
            stacks += 1;
        }
    }
}

fn bars(out: &mut Vec<u8>, histogram: &Histogram, unit: Unit) {
    let buckets = histogram.powers_of_two();
    let Some(most) = buckets.iter().map(|bucket| bucket.count).max() else { return };
    let digits = most.to_string().len();
    for bucket in buckets {
        let low = number::scaled(bucket.low.into(), unit);
        let end = i128::from(bucket.high) + i128::from(unit == Unit::Nanoseconds);
        let high = number::scaled(end, unit);
        // Rounded up, so that a lone outlier shows.
        let length = (u128::from(bucket.count) * BAR_WIDTH as u128).div_ceil(most.into());
        let (count, bar) = (bucket.count, "#".repeat(length as usize));
        let _ = writeln!(out, "    {low:>10} .. {high:<10} {count:>digits$} |{bar:<BAR_WIDTH$}|");
    }
    out.push(b'\n');
}
