//! One function's samples as a page: by instruction, or by line if a language's runtime named it.

use perfscope_core::Result;

use super::page::Page;
use super::{Line, Style};
use crate::render::printable;
use crate::report::{Cell, Frame, FrameKind, Report, Table};
use crate::samples::{Annotate, Filter, Samples};

/// Gives the report of [`Annotate`] for a filter.
pub(super) type Annotator<'a> = dyn FnMut(Filter) -> Result<Report> + 'a;

/// A function, and the filter that chooses its samples.
#[derive(Debug)]
pub(super) struct Subject {
    pub(super) frame: Frame,
    pub(super) filter: Filter,
}

impl Subject {
    /// What cannot be annotated gives a page that says why.
    pub(super) fn page(
        &self,
        samples: &Samples,
        annotator: &mut Annotator<'_>,
        width: usize,
    ) -> Page {
        // Go's functions are machine code in a file.
        let report = match self.frame.kind.is_language() && self.frame.kind != FrameKind::Go {
            true => Annotate::new(self.filter.clone(), 0.0).by_line(samples),
            false => annotator(self.filter.clone()),
        };
        let mut page = Page::default();
        match report {
            Ok(report) => fill(&mut page, &report),
            Err(error) => {
                page.title = format!("{} has no annotation", printable(&self.frame.name));
                let why = printable(error.to_string().as_bytes());
                let lines = crate::render::wrapped(&why, width).into_iter();
                page.lines.extend(lines.map(|text| Line::new(Style::Warning, text)));
            }
        }
        page
    }
}

fn fill(page: &mut Page, report: &Report) {
    let mut hot = Vec::new();
    for (index, table) in report.tables().enumerate() {
        let title = table.title_text().unwrap_or_default();
        match index {
            0 => page.title = title.into(),
            _ => page.lines.push(Line::new(Style::Title, title)),
        }
        page.lines.extend(table.notes().iter().map(|note| Line::new(Style::Warning, note)));
        for row in 0..table.rows().len() {
            let samples = add_row(&mut page.lines, table, row);
            hot.extend((samples > 0).then_some((std::cmp::Reverse(samples), page.lines.len() - 1)));
        }
    }
    hot.sort_unstable();
    page.hot = hot.into_iter().map(|(_, line)| line).collect();
}

/// A screen has no room for the source beside an instruction, so it goes above. Gives the row's samples.
fn add_row(lines: &mut Vec<Line>, table: &Table, row: usize) -> u64 {
    let number = |name| table.get(row, name).and_then(Cell::as_u64);
    let text = |name| printable(table.get(row, name).and_then(Cell::as_bytes).unwrap_or_default());
    let share = table.get(row, "share").and_then(Cell::as_f64).unwrap_or(0.0);
    let (samples, source) = (number("samples").unwrap_or(0), text("source").replace("\\t", "    "));
    let weight =
        if samples > 0 { format!("{:.2}% {samples:>7}", 100.0 * share) } else { String::new() };
    let code = match number("address") {
        Some(address) => {
            lines.extend(
                (!source.is_empty()).then(|| Line::new(Style::Faint, format!("{:17}{source}", ""))),
            );
            format!("{address:>8x}  {}", text("instruction"))
        }
        None => format!("{:>5}  {source}", number("line").unwrap_or(0)),
    };
    lines.push(Line::new(Style::of_share(share), format!("{weight:>15}  {code}")));
    samples
}
