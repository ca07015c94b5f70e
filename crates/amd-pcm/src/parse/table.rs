//! The two shapes of table: a column per metric with a row per sample, and a row per metric with a column per scope.

use std::collections::HashMap;
use std::sync::Arc;

use super::cells::Cells;
use super::number::{self, NotANumber, Numbers};
use crate::{Metric, Sample, Scope};

/// Each column keeps a copy of its headings, so long ones would multiply.
pub(super) const MAX_HEADING: usize = 256;
pub(super) const MAX_COLUMNS: usize = 200_000;

/// A header row whose labels each stand over the first of their columns.
#[derive(Clone, Debug)]
pub(super) struct Spans<T> {
    labels: Vec<(usize, T)>,
    width: usize,
}

impl<T> Spans<T> {
    pub(super) fn new(row: &Cells<'_>, label: impl Fn(&str) -> T) -> Self {
        let labelled = row
            .cells
            .iter()
            .enumerate()
            .filter(|(_, cell)| !cell.is_empty() && !is_timestamp(cell));
        Self {
            labels: labelled.map(|(column, cell)| (column, label(cell))).collect(),
            width: row.width,
        }
    }

    fn over(&self, column: usize) -> Option<&T> {
        let after = self.labels.partition_point(|(start, _)| *start <= column);
        self.labels.get(after.saturating_sub(1)).map(|(_, label)| label)
    }

    pub(super) fn only(&self) -> Option<&T> {
        self.over(0).filter(|_| self.labels.len() == 1)
    }

    /// 1 if the row has no cell for the timestamp in `column`, as in uProf 4.
    fn shift(&self, names: &Cells<'_>, column: usize) -> usize {
        let [(first, _), (second, _), ..] = self.labels[..] else { return 0 };
        // A spreadsheet pads all rows to one width, so first look for where the names begin to repeat.
        let repeats_at = |at: usize| names.cells.get(at) == names.cells.get(column + 1);
        let is_short = repeats_at(second + 1) || (!repeats_at(second) && self.width < names.width);
        usize::from(first == column && is_short)
    }
}

pub(super) fn is_timestamp(cell: &str) -> bool {
    cell.eq_ignore_ascii_case("timestamp")
}

#[derive(Debug)]
pub(super) struct Series {
    /// `None` where the heading is empty or is the timestamp's.
    columns: Vec<Option<Arc<Metric>>>,
    timestamp: Option<usize>,
    /// The cells in the last row, or in the header before any.
    last_width: usize,
}

impl Series {
    pub(super) fn new(
        sections: Option<&Spans<String>>,
        scopes: Option<&Spans<Scope>>,
        names: &Cells<'_>,
    ) -> Self {
        let timestamp = Some(names.indent())
            .filter(|&column| names.cells.get(column).is_some_and(|c| is_timestamp(c)));
        let scope_shift = scopes.zip(timestamp).map_or(0, |(row, column)| row.shift(names, column));
        // A section begins where one of its scopes does.
        let section_shift =
            sections.zip(timestamp).map_or(0, |(row, column)| match (scopes, row.labels.get(1)) {
                (Some(scopes), Some(&(start, _))) => {
                    usize::from(!scopes.labels.iter().any(|(at, _)| at + scope_shift == start))
                }
                _ => row.shift(names, column),
            });
        let mut seen = HashMap::new();
        let metric = |(column, heading): (usize, &&str)| {
            if heading.is_empty() || Some(column) == timestamp {
                return None;
            }
            let section = sections.and_then(|row| row.over(column.saturating_sub(section_shift)));
            let scope = scopes.and_then(|row| row.over(column.saturating_sub(scope_shift)));
            let mut metric = Metric::new(
                section.map_or("", |name| name),
                scope.cloned().unwrap_or(Scope::System),
                heading,
            );
            let times = seen.entry(metric.clone()).and_modify(|times| *times += 1).or_insert(1);
            if *times > 1 {
                metric.name = format!("{} #{times}", metric.name);
            }
            Some(Arc::new(metric))
        };
        Self {
            columns: names.cells.iter().enumerate().map(metric).collect(),
            timestamp,
            last_width: names.width,
        }
    }

    fn metrics(&self) -> impl Iterator<Item = &Arc<Metric>> {
        self.columns.iter().flatten()
    }

    /// The first column's metric, which tells this table from the others in a report.
    pub(super) fn identity(&self) -> Option<&Arc<Metric>> {
        self.metrics().next()
    }

    /// Whether `other` has the same headings, scopes and sections aside.
    pub(super) fn has_names_of(&self, other: &Self) -> bool {
        let stem = |metric: &Arc<Metric>| {
            (metric.name.split(" #").next().map(String::from), metric.unit.clone())
        };
        self.metrics().map(stem).eq(other.metrics().map(stem))
    }

    /// Takes a lone scope above the next rows. That is possible only if the table had a single one.
    pub(super) fn move_to(&mut self, scope: &Scope) -> bool {
        let old = self.identity().map(|metric| &metric.scope);
        if self.metrics().any(|metric| Some(&metric.scope) != old) {
            return false;
        }
        self.columns
            .iter_mut()
            .flatten()
            .for_each(|metric| Arc::make_mut(metric).scope = scope.clone());
        true
    }

    /// Whether a last line with no line end is narrower than those before it, and so may end inside a number.
    pub(super) fn is_cut_short(&self, row: &Cells<'_>) -> bool {
        row.width < self.last_width
    }

    pub(super) fn read(
        &mut self,
        row: &Cells<'_>,
        index: u64,
        numbers: &mut Numbers,
        out: &mut Vec<Sample>,
    ) -> Result<(), String> {
        check_width(row, self.columns.len())?;
        let cell = |column: usize| row.cells.get(column).copied().unwrap_or_default();
        let time = self.timestamp.map(cell);
        if let Some(time) = time.filter(|time| !time.starts_with(|c: char| c.is_ascii_digit())) {
            return Err(format!("{} is not a time", quoted(time)));
        }
        let elapsed = time.and_then(number::elapsed);
        for (column, metric) in self.columns.iter().enumerate() {
            if let Some(metric) = metric {
                let value = value(cell(column), row, numbers)?;
                out.push(Sample { index, elapsed, metric: Arc::clone(metric), value });
            } else if Some(column) != self.timestamp && !cell(column).is_empty() {
                return Err(format!("{} is under no heading", quoted(cell(column))));
            }
        }
        self.last_width = row.width;
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct Cumulative {
    pub(super) section: String,
    pub(super) scopes: Vec<Scope>,
    /// The column of the metrics' names.
    pub(super) indent: usize,
    pub(super) index: u64,
}

impl Cumulative {
    pub(super) fn read(
        &self,
        row: &Cells<'_>,
        numbers: &mut Numbers,
        out: &mut Vec<Sample>,
    ) -> Result<(), String> {
        check_width(row, self.indent + 1 + self.scopes.len())?;
        let heading = row
            .cells
            .get(self.indent)
            .filter(|heading| !number::is_value(heading) && heading.len() <= MAX_HEADING);
        let heading = heading.ok_or("it does not begin with a metric's name")?;
        for (scope, column) in self.scopes.iter().zip(self.indent + 1..) {
            let value = value(row.cells.get(column).unwrap_or(&""), row, numbers)?;
            let metric = Arc::new(Metric::new(&self.section, scope.clone(), heading));
            out.push(Sample { index: self.index, elapsed: None, metric, value });
        }
        Ok(())
    }
}

fn check_width(row: &Cells<'_>, columns: usize) -> Result<(), String> {
    if row.cells.len() > columns || row.width < columns {
        return Err(format!(
            "the header has {columns} cells and this line has {}",
            row.cells.len()
        ));
    }
    Ok(())
}

fn value(cell: &str, row: &Cells<'_>, numbers: &mut Numbers) -> Result<Option<f64>, String> {
    numbers.read(cell, row.separator).map_err(|why| match why {
        NotANumber::Text => format!("{} is not a number", quoted(cell)),
        NotANumber::Ambiguous => {
            format!("{cell} could be thousands or a fraction; save the file without digit grouping")
        }
    })
}

fn quoted(cell: &str) -> String {
    format!("{:?}", &cell[..cell.floor_char_boundary(40)])
}
