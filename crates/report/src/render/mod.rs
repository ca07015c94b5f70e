//! Prints reports and streamed rows as text, JSON lines or CSV.
//!
//! ```
//! use perfscope_report::render::{Format, Renderer};
//! use perfscope_report::model::{Column, Report, Table};
//! use perfscope_report::row;
//!
//! let mut table = Table::new("fruit").column(Column::key("name")).column(Column::counter("count"));
//! table.push(row!["plum", 3u64]);
//!
//! let json = Renderer::to_string(&Report::new().with(table), Format::Json);
//! assert_eq!(json, "{\"table\":\"fruit\",\"name\":\"plum\",\"count\":3}\n");
//! ```

mod csv;
pub mod escape;
mod findings;
mod fit;
pub(crate) mod json;
pub(crate) mod number;
pub(crate) mod text;
mod text_table;

use std::fmt;
use std::io::{self, Write};
use std::str::FromStr;

pub use self::fit::{fitted, width_of, wrapped};
pub use self::number::{scaled, time_of};
use crate::Notice;
use crate::model::{Cell, Column, EventRow, Item, Report, Table};

/// Output is handed to the writer in pieces of about this size, which is what a pipe holds.
const BUFFER_BYTES: usize = 64 * 1024;

/// How results are printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Aligned tables, for people.
    #[default]
    Text,
    /// One object a line, each with a `table`.
    Json,
    /// Comma-separated values. The first column is `table`, and a new header line comes whenever
    /// the table or its columns change.
    Csv,
}

/// A word that names no [`Format`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("unknown format `{0}`: use text, json or csv")]
pub struct UnknownFormat(String);

impl FromStr for Format {
    type Err = UnknownFormat;

    fn from_str(name: &str) -> Result<Self, UnknownFormat> {
        match name {
            "text" => Ok(Format::Text),
            "json" => Ok(Format::Json),
            "csv" => Ok(Format::Csv),
            _ => Err(UnknownFormat(name.to_owned())),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Format::Text => "text",
            Format::Json => "json",
            Format::Csv => "csv",
        })
    }
}

/// Hostile bytes as one line that is safe on a terminal, for titles, notes and messages.
///
/// ```
/// assert_eq!(perfscope_report::render::printable(b"a\x1b[2J\xff"), r"a\x1b[2J\xff");
/// ```
pub fn printable(text: &[u8]) -> String {
    let mut out = Vec::with_capacity(text.len());
    escape::terminal(&mut out, text);
    into_string(out)
}

/// Appends hostile text so that a terminal only shows it. With `multiline`, tabs and line breaks stay.
pub fn push_printable(out: &mut Vec<u8>, text: &[u8], multiline: bool) {
    // With no early exit this compiles to vector instructions.
    let is_plain = |text: &[u8]| {
        !text.iter().fold(false, |found, byte| found | (byte.wrapping_sub(b' ') > 94))
    };
    if is_plain(text) {
        return out.extend_from_slice(text);
    }
    let is_kept = |byte: &u8| multiline && matches!(byte, b'\n' | b'\t');
    for piece in text.split_inclusive(is_kept) {
        let (piece, end) =
            piece.split_at(piece.len() - usize::from(piece.last().is_some_and(is_kept)));
        if is_plain(piece) {
            out.extend_from_slice(piece);
        } else {
            out.extend_from_slice(printable(piece).as_bytes());
        }
        out.extend_from_slice(end);
    }
}

/// Escaped output is always UTF-8, so nothing is ever replaced here.
pub(crate) fn into_string(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|e| String::from_utf8_lossy(e.as_bytes()).into_owned())
}

/// Writes one format to one writer.
///
/// Streamed rows are buffered, and only whole lines reach the writer. Call
/// [`flush`](Renderer::flush) when the source falls idle and at the end: dropping flushes too, but
/// cannot report an error.
#[derive(Debug)]
pub struct Renderer<W: Write> {
    writer: W,
    format: Format,
    out: Vec<u8>,
    csv: csv::Csv,
    text: text_table::TextTables,
    nanosecond_times: bool,
    /// The notices told since the last table. A report may repeat them as notes, for the sake of text.
    told: Vec<Notice>,
}

impl Renderer<Vec<u8>> {
    /// One report as a string.
    pub fn to_string(report: &Report, format: Format) -> String {
        let mut renderer = Renderer::new(Vec::new(), format);
        // Writing to a vector cannot fail.
        let _ = renderer.report(report);
        into_string(std::mem::take(&mut renderer.writer))
    }
}

impl<W: Write> Renderer<W> {
    /// A renderer. The writer needs no buffer of its own.
    pub fn new(writer: W, format: Format) -> Self {
        Self {
            writer,
            format,
            out: Vec::with_capacity(2 * BUFFER_BYTES),
            csv: csv::Csv::default(),
            text: text_table::TextTables::default(),
            nanosecond_times: false,
            told: Vec::new(),
        }
    }

    /// Has text draw the histogram of each row that carries one.
    #[must_use]
    pub fn histograms(mut self, show: bool) -> Self {
        self.text.histograms = show;
        self
    }

    /// Has text give the times of events to nine decimals, not six.
    #[must_use]
    pub fn nanosecond_times(mut self, show: bool) -> Self {
        self.nanosecond_times = show;
        self
    }

    /// The format being written.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Prints a report's tables and notes, and flushes.
    pub fn report(&mut self, report: &Report) -> io::Result<()> {
        let mut stamp = report.wall_clock;
        for item in &report.items {
            match (item, self.format) {
                (Item::Table(table), Format::Text) if !table.is_hidden_in_text() => {
                    self.text.table(&mut self.out, table, stamp.take());
                }
                (Item::Table(table), Format::Json | Format::Csv) => self.table_as_data(table)?,
                (Item::Note(note), Format::Text) => self.line(note)?,
                (Item::Note(note), _) => self.note_as_data(note)?,
                _ => {}
            }
        }
        if report.tables().next().is_some() {
            self.told.clear();
        }
        self.flush()
    }

    /// Prints a notice: a line of text, or a row of the table `note`. JSON and CSV leave out mere progress.
    pub fn notice(&mut self, notice: &Notice) -> io::Result<()> {
        const MAX_TOLD: usize = 100;
        if self.format == Format::Text {
            return self.line(notice.as_bytes());
        } else if notice.is_progress() {
            return Ok(());
        }
        // Remarks leave half of the room to losses.
        let room = if notice.is_loss() { 2 * MAX_TOLD } else { MAX_TOLD };
        self.told.extend((self.told.len() < room).then(|| notice.clone()));
        self.note_row(notice, notice.code().into())
    }

    fn table_as_data(&mut self, table: &Table) -> io::Result<()> {
        let depth_name = table.needs_depth_column().then_some("depth");
        for row in table.rows() {
            let depth = Cell::from(row.depth.unwrap_or(0));
            let cells = table.columns().iter().map(Column::name).zip(&row.cells);
            self.data_row(table.name(), cells.chain(depth_name.map(|name| (name, &depth))))?;
        }
        table.notes().iter().try_for_each(|note| self.note_as_data(note))
    }

    fn note_as_data(&mut self, note: &str) -> io::Result<()> {
        if self.told.iter().any(|told| told == note) {
            return Ok(());
        }
        self.note_row(note, Cell::Null)
    }

    fn note_row(&mut self, text: &str, code: Cell<'_>) -> io::Result<()> {
        self.data_row("note", [("text", &Cell::from(text)), ("code", &code)].into_iter())
    }

    fn data_row<'a>(
        &mut self,
        table: &str,
        cells: impl Iterator<Item = (&'a str, &'a Cell<'a>)> + Clone,
    ) -> io::Result<()> {
        match self.format {
            Format::Csv => self.csv.row(&mut self.out, table, cells),
            _ => json::row(&mut self.out, table, cells),
        }
        self.flush_if_full()
    }

    /// Prints an event, with no allocation.
    pub fn event(&mut self, event: &EventRow<'_>) -> io::Result<()> {
        match self.format {
            Format::Text => {
                self.text.separate = true;
                text::event(&mut self.out, event, self.nanosecond_times);
            }
            Format::Json => json::event(&mut self.out, event),
            Format::Csv => self.csv.event(&mut self.out, event),
        }
        self.flush_if_full()
    }

    /// Prints one row now, with no allocation. `schema` gives the name and columns; its own rows
    /// are not used. Text prints the headings before the first row of a run.
    pub fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) -> io::Result<()> {
        debug_assert_eq!(cells.len(), schema.columns().len(), "cells of `{}`", schema.name());
        if self.format != Format::Text {
            return self
                .data_row(schema.name(), schema.columns().iter().map(Column::name).zip(cells));
        }
        if !schema.is_hidden_in_text() {
            self.text.streamed_row(&mut self.out, schema, cells);
        }
        self.flush_if_full()
    }

    /// Prints one line of decoration in text, and nothing in JSON and CSV. Control characters are
    /// escaped, a line break too.
    pub fn line(&mut self, text: impl AsRef<[u8]>) -> io::Result<()> {
        if self.format == Format::Text {
            self.text.separate = !text.as_ref().is_empty();
            escape::terminal(&mut self.out, text.as_ref());
            self.out.push(b'\n');
        }
        self.flush_if_full()
    }

    #[inline]
    fn flush_if_full(&mut self) -> io::Result<()> {
        if self.out.len() < BUFFER_BYTES { Ok(()) } else { self.write_out() }
    }

    fn write_out(&mut self) -> io::Result<()> {
        let result = self.writer.write_all(&self.out);
        self.out.clear();
        result
    }

    /// Hands everything buffered to the writer, and flushes that.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write_out()?;
        self.writer.flush()
    }

    /// Flushes, and goes on in another writer, where headers are printed again. Returns the old one.
    pub fn replace_writer(&mut self, writer: W) -> io::Result<W> {
        let flushed = self.flush();
        self.csv = csv::Csv::default();
        self.text.restart();
        let old = std::mem::replace(&mut self.writer, writer);
        flushed.map(|()| old)
    }

    /// The writer, which holds what has been flushed.
    pub fn get_ref(&self) -> &W {
        &self.writer
    }

    /// The writer. Flush before writing to it.
    pub fn get_mut(&mut self) -> &mut W {
        &mut self.writer
    }
}

impl<W: Write> Drop for Renderer<W> {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
