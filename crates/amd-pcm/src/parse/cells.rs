//! From a line to its cells.
//!
//! A CSV library will not do: the preamble has bare quotes, and a stream cannot be read ahead to find its separator.

use std::borrow::Cow;

pub(super) struct Cells<'a> {
    /// Trimmed, without the empty ones at the end.
    pub(super) cells: Vec<&'a str>,
    /// The count with those at the end.
    pub(super) width: usize,
    pub(super) separator: char,
}

impl<'a> Cells<'a> {
    pub(super) fn split(line: &'a str) -> Self {
        // A comma comes last, because beside any other separator it is a decimal mark.
        let unquoted =
            |separator: &char| line.split('"').step_by(2).any(|part| part.contains(*separator));
        let between_cells = |separator: &char| *separator != '\t' || !is_padded_with_tabs(line);
        let separator =
            [';', '|', '\t'].into_iter().filter(between_cells).find(unquoted).unwrap_or(',');
        let mut in_quotes = false;
        let is_boundary = |character| {
            in_quotes ^= character == '"';
            character == separator && !in_quotes
        };
        let mut cells: Vec<_> = line.split(is_boundary).map(unquote).collect();
        let width = cells.len();
        cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        Self { cells, width, separator }
    }

    /// The cells that hold something.
    pub(super) fn filled(&self) -> impl Iterator<Item = &'a str> + Clone {
        self.cells.iter().copied().filter(|cell| !cell.is_empty())
    }

    /// The number of empty cells at the start.
    pub(super) fn indent(&self) -> usize {
        self.cells.iter().take_while(|cell| cell.is_empty()).count()
    }
}

fn is_padded_with_tabs(line: &str) -> bool {
    line.contains(",\t")
        || (line.contains(',')
            && !line.trim().contains('\t')
            && line.trim().matches(',').count() > 1)
}

fn unquote(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|inner| inner.strip_suffix('"')).map_or(cell, str::trim)
}

/// Drops the colour and cursor sequences that the tool may write to a terminal.
pub(super) fn without_escapes(line: &str) -> Cow<'_, str> {
    if !line.contains("\x1b[") {
        return line.into();
    }
    let mut parts = line.split("\x1b[");
    let first = parts.next();
    let rest = parts.map(|part| {
        part.split_once(|c: char| c.is_ascii_alphabetic()).map_or("", |(_, text)| text)
    });
    first.into_iter().chain(rest).collect::<String>().into()
}
