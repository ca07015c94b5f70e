//! The push parser. Each line is judged by its own look and by what came before it, never by what follows.

mod cells;
mod lines;
mod number;
mod preamble;
mod table;

use std::collections::HashMap;
use std::fmt;

use self::cells::Cells;
use self::lines::{Lines, MAX_LINE};
use self::number::Numbers;
pub use self::preamble::Preamble;
use self::table::{Cumulative, MAX_COLUMNS, MAX_HEADING, Series, Spans, is_timestamp};
use crate::metric::split_unit;
use crate::{Metric, Sample, Scope};

const MAX_TABLES: usize = 16_384;

/// What a line turned out to be.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The values on one line.
    Samples(&'a [Sample]),
    /// A remark of the tool's, such as `Error: Failed to process args.`
    Message(&'a str),
    /// A line that was skipped.
    BadLine(&'a BadLine),
}

/// A line that could not be read. None of its values are used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BadLine {
    /// Counted from 1.
    pub line: u64,
    /// What was wrong, safe to print.
    pub reason: String,
}

impl fmt::Display for BadLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.reason)
    }
}

/// The input ended without a single row of values.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "no table of metrics was found; expected the output of AMDuProfPcm, with a header and at least one row of values"
)]
#[non_exhaustive]
pub struct NoTable;

/// Turns the output of AMDuProfPcm, in chunks of any size, into samples. See the [crate] page for an example.
#[derive(Debug, Default)]
pub struct Parser {
    lines: Lines,
    reader: Reader,
}

impl Parser {
    /// A parser at the start of its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads more input, and reports on each line that it completes.
    pub fn push(&mut self, bytes: &[u8], mut on_event: impl FnMut(Event<'_>)) {
        self.lines.push(bytes, &mut |line| self.reader.line(line, true, &mut on_event));
    }

    /// Reads a last line that has no line end.
    ///
    /// # Errors
    /// If the whole input held no row of values.
    pub fn finish(&mut self, mut on_event: impl FnMut(Event<'_>)) -> Result<(), NoTable> {
        if self.lines.is_partial() {
            self.lines.end_line(&mut |line| self.reader.line(line, false, &mut on_event));
        }
        if self.reader.any_samples { Ok(()) } else { Err(NoTable) }
    }

    /// Whether the input so far ends inside a line. If its writer was killed, that line cannot be trusted.
    #[cfg(feature = "exporter")]
    pub(crate) fn is_inside_line(&self) -> bool {
        self.lines.is_partial()
    }

    /// The facts read so far.
    pub fn preamble(&self) -> &Preamble {
        &self.reader.preamble
    }

    /// How many lines have been skipped.
    pub fn bad_lines(&self) -> u64 {
        self.reader.bad_lines
    }
}

#[derive(Debug, Default)]
enum Place {
    #[default]
    Preamble,
    /// Rows of numbers that are not samples.
    Topology,
    /// Free text.
    Abbreviations,
    /// After `Profile Time`, a section or a scope: any row of names can be a header here.
    Header,
    Series(Series),
    Cumulative(Cumulative),
}

#[derive(Debug, Default)]
struct Reader {
    line: u64,
    bad_lines: u64,
    any_samples: bool,
    preamble: Preamble,
    place: Place,
    sections: Option<Spans<String>>,
    scopes: Option<Spans<Scope>>,
    /// Whether `scopes` came after the names in use.
    scopes_are_new: bool,
    numbers: Numbers,
    /// Readings so far of each table, by its first metric, so that stacked scopes count alike.
    readings: HashMap<Metric, u64>,
    samples: Vec<Sample>,
}

impl Reader {
    fn line(&mut self, text: Option<&str>, is_ended: bool, on_event: &mut dyn FnMut(Event<'_>)) {
        self.line += 1;
        self.samples.clear();
        let text = text.map(cells::without_escapes);
        let result = match text.as_deref() {
            None => Err(format!("it is longer than {} MiB", MAX_LINE >> 20)),
            Some(text) if is_decoration(text) => Ok(()),
            Some(text) if is_message(text) => return on_event(Event::Message(text.trim())),
            Some(text) => self.row(&Cells::split(text), is_ended),
        };
        match result {
            Ok(()) if self.samples.is_empty() => {}
            Ok(()) => {
                self.any_samples = true;
                on_event(Event::Samples(&self.samples));
            }
            Err(reason) => {
                self.bad_lines += 1;
                on_event(Event::BadLine(&BadLine { line: self.line, reason }));
            }
        }
    }

    fn row(&mut self, row: &Cells<'_>, is_ended: bool) -> Result<(), String> {
        let Some(first) = row.filled().next() else { return Ok(()) };
        if row.cells.len() > MAX_COLUMNS {
            self.restart(Place::Preamble);
            return Err(format!("it has more than {MAX_COLUMNS} cells"));
        }
        let is_text = row.filled().all(|cell| cell.len() <= MAX_HEADING && !number::is_value(cell));
        let labels = row.filled().filter(|cell| !is_timestamp(cell));
        if first.eq_ignore_ascii_case("AMDuProfPcm Report") {
            self.preamble = Preamble::default();
            self.restart(Place::Preamble);
        } else if self.is_in_table() && is_total(first) && !is_text {
            // Its numbers add up other rows, which have been read.
        } else if let Some((key, value)) = preamble::fact(row) {
            return self.fact(key, &value);
        } else if is_text
            && labels.clone().next().is_some_and(is_section)
            && labels.clone().all(is_section)
        {
            self.restart(Place::Header);
            self.sections = Some(Spans::new(row, str::to_owned));
        } else if is_text && first.eq_ignore_ascii_case("Metric") && row.filled().nth(1).is_some() {
            self.cumulative_header(row)?;
        } else if is_text
            && labels.clone().next().and_then(Scope::known).is_some()
            && !is_names(row)
        {
            self.scopes = Some(Spans::new(row, Scope::parse));
            self.scopes_are_new = true;
            if !matches!(self.place, Place::Series(_)) {
                self.place = Place::Header;
            }
        } else if is_text && self.is_series_header(row) {
            return self.series_header(row);
        } else {
            return self.values(row, is_ended);
        }
        Ok(())
    }

    fn is_in_table(&self) -> bool {
        matches!(self.place, Place::Series(_) | Place::Cumulative(_))
    }

    fn restart(&mut self, place: Place) {
        (self.place, self.sections, self.scopes, self.scopes_are_new) = (place, None, None, false);
    }

    fn fact(&mut self, key: &str, value: &str) -> Result<(), String> {
        let lower = key.to_ascii_lowercase();
        if key == preamble::PROFILE_TIME {
            self.restart(Place::Header);
        } else if lower.ends_with("topology") {
            self.restart(Place::Topology);
        } else if lower.starts_with("abbreviation") {
            self.restart(Place::Abbreviations);
        } else if self.is_in_table() {
            return Err("it is not a row of the table".to_owned());
        } else if matches!(self.place, Place::Topology) {
            self.place = Place::Preamble;
        }
        self.preamble.set(key, value);
        Ok(())
    }

    fn section(&self) -> &str {
        self.sections.as_ref().and_then(Spans::only).map_or("", |section| section)
    }

    fn cumulative_header(&mut self, row: &Cells<'_>) -> Result<(), String> {
        self.place = Place::Header;
        let indent = row.indent();
        if row.filled().count() != row.cells.len() - indent {
            return Err("a column of the header has no scope".to_owned());
        }
        let scopes: Vec<_> = row.filled().skip(1).map(Scope::parse).collect();
        let section = self.section().to_owned();
        let count = readings(&mut self.readings, &Metric::new(&section, scopes[0].clone(), ""))?;
        self.place = Place::Cumulative(Cumulative { section, scopes, indent, index: *count });
        *count += 1;
        Ok(())
    }

    fn is_series_header(&self, row: &Cells<'_>) -> bool {
        let is_expected = matches!(self.place, Place::Header) || self.scopes_are_new;
        // Such as "progress 50%", which must not displace the table around it.
        let is_stray = self.is_in_table() && !is_expected && row.filled().count() == 1;
        let is_prose = row.filled().any(|cell| {
            cell.contains(": ") || cell.contains(|c: char| c.is_control() || c == '\u{fffd}')
        });
        !is_prose && !is_stray && (is_names(row) || (is_expected && row.width > 1))
    }

    fn series_header(&mut self, row: &Cells<'_>) -> Result<(), String> {
        let series = Series::new(self.sections.as_ref(), self.scopes.as_ref(), row);
        let is_side_by_side = self.scopes.as_ref().is_some_and(|scopes| scopes.only().is_none());
        if let Place::Series(current) = &self.place
            && !self.scopes_are_new
            && is_side_by_side
            && !current.has_names_of(&series)
            && current.identity().is_some_and(|metric| self.readings.contains_key(metric))
        {
            // The scopes above the old names say nothing about where these ones begin and end.
            self.restart(Place::Preamble);
            return Err("these names have no row of scopes above them".to_owned());
        }
        (self.place, self.scopes_are_new) = (Place::Series(series), false);
        Ok(())
    }

    fn values(&mut self, row: &Cells<'_>, is_ended: bool) -> Result<(), String> {
        // A bad line must not teach us a decimal mark.
        let mut numbers = self.numbers;
        match &mut self.place {
            Place::Series(series) => {
                if self.scopes_are_new {
                    if !self
                        .scopes
                        .as_ref()
                        .and_then(Spans::only)
                        .is_some_and(|scope| series.move_to(scope))
                    {
                        return Err("the scopes above it have no row of names".to_owned());
                    }
                    self.scopes_are_new = false;
                }
                if !is_ended && series.is_cut_short(row) {
                    return Err("the input ends in the middle of it".to_owned());
                }
                let count = readings(
                    &mut self.readings,
                    series.identity().ok_or("its header names no metric")?,
                )?;
                series.read(row, *count, &mut numbers, &mut self.samples)?;
                *count += 1;
            }
            Place::Cumulative(table) => table.read(row, &mut numbers, &mut self.samples)?,
            Place::Topology | Place::Abbreviations if !has_fractions(row) => {}
            Place::Preamble if row.cells.last().is_some_and(|cell| is_cpu_list(cell)) => {}
            _ => return Err("it belongs to no table".to_owned()),
        }
        self.numbers = numbers;
        Ok(())
    }
}

fn readings<'a>(all: &'a mut HashMap<Metric, u64>, table: &Metric) -> Result<&'a mut u64, String> {
    if all.len() == MAX_TABLES && !all.contains_key(table) {
        return Err(format!("the input has more than {MAX_TABLES} different tables"));
    }
    Ok(all.entry(table.clone()).or_default())
}

/// The rules of `top`, and Excel's note of the separator.
fn is_decoration(line: &str) -> bool {
    let line = line.trim();
    let is_rule =
        (line.contains("---") || line.contains("===")) && line.chars().all(|c| "-=+| ".contains(c));
    is_rule || line.starts_with("sep=") || line == "\x1a"
}

/// The label of a row that a spreadsheet's user has added below a table.
fn is_total(cell: &str) -> bool {
    let label = cell.trim_end_matches(':');
    ["total", "totals", "subtotal", "grand total", "sum"]
        .iter()
        .any(|word| word.eq_ignore_ascii_case(label))
}

fn is_message(line: &str) -> bool {
    let line = line.trim_start_matches(['"', ' ', ',', ';', '\t']);
    let starts_with =
        |word: &&str| line.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word));
    ["Info:", "Warning:", "Error:", "Note:", "Profiling "].iter().any(starts_with)
}

/// Such as `DF METRICS`, and unlike the preamble's sentence about metrics.
fn is_section(cell: &str) -> bool {
    let Some((subject, last)) = cell.rsplit_once(' ') else { return false };
    last == "METRICS" || (last.eq_ignore_ascii_case("metrics") && !subject.contains(' '))
}

/// Whether a row of text can be told from prose with no help from the rows above.
fn is_names(row: &Cells<'_>) -> bool {
    row.filled().any(|cell| {
        !split_unit(cell).1.is_empty() || cell.starts_with('$') || cell.starts_with("IPC (")
    })
}

fn has_fractions(row: &Cells<'_>) -> bool {
    row.filled()
        .any(|cell| cell.contains(['.', ',']) && number::is_value(cell) && !cell.ends_with("00"))
}

fn is_cpu_list(cell: &str) -> bool {
    cell.contains(' ') && cell.chars().all(|c| c == ' ' || c.is_ascii_digit())
}
