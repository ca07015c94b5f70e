//! Tables and findings in the page.

use super::add_note;
use crate::export::markup::{escape, grouped, put};
use crate::model::{Cell, Column, Histogram, Row, Table, Unit};
use crate::render::number::scaled;
use crate::render::text;

pub(super) const MAX_TABLES: usize = 200;
const MAX_ROWS: usize = 5000;

/// The rows that all reports gave for one table.
#[derive(Debug)]
pub(super) struct Gathered {
    pub(super) schema: Table,
    /// Each row, with the end of its report.
    pub(super) rows: Vec<(Option<u64>, Row)>,
    left_out: u64,
    notes: Vec<String>,
    tree_column: Option<usize>,
}

impl Gathered {
    pub(super) fn new(schema: Table) -> Self {
        Self { schema, rows: Vec::new(), left_out: 0, notes: Vec::new(), tree_column: None }
    }

    pub(super) fn add(&mut self, end_ns: Option<u64>, row: impl FnOnce() -> Row) {
        if self.rows.len() < MAX_ROWS {
            self.rows.push((end_ns, row()));
        } else {
            self.left_out += 1;
        }
    }

    pub(super) fn add_table(&mut self, table: &Table, end_ns: Option<u64>) {
        table.rows().iter().for_each(|row| self.add(end_ns, || row.clone()));
        table.notes().iter().for_each(|note| add_note(&mut self.notes, note));
        if table.rows().iter().any(|row| row.depth.is_some()) {
            self.tree_column = table.tree_column();
        }
    }

    pub(super) fn is_summary(&self) -> bool {
        self.schema.name() == "summary" && self.rows.len() == 1
    }

    pub(super) fn explains_no_findings(&self) -> bool {
        self.schema.name() == "finding" && !self.notes.is_empty()
    }

    fn has_intervals(&self) -> bool {
        self.rows.windows(2).any(|pair| pair[0].0 != pair[1].0)
    }

    pub(super) fn element(&self, out: &mut String) {
        let columns = self.schema.columns();
        // The class of each column, or nothing for one without a single value.
        let class = |index: usize| {
            // A time that has its share beside it would only widen the table.
            let share =
                columns[index].name().strip_suffix("_ns").map(|stem| format!("{stem}_share"));
            if columns[index].is_hidden_in_text()
                && share.is_some_and(|name| self.schema.column_index(&name).is_some())
            {
                return None;
            }
            let mut cells = self.rows.iter().filter_map(|(_, row)| row.cells.get(index));
            let first = cells.find(|cell| **cell != Cell::Null)?;
            Some(if first.as_f64().is_some() { " class=\"n\"" } else { "" })
        };
        let classes: Vec<_> = (0..columns.len()).map(class).collect();
        let interval =
            self.has_intervals().then(|| Column::detail("time_ns").heading("interval end (s)"));
        let histograms = self.rows.iter().any(|(_, row)| row.histogram.is_some());
        let octaves = self.octaves();
        // Sorting would tear a call tree apart.
        let sortable = if self.tree_column.is_none() { " class=\"sortable\"" } else { "" };

        put!(out, "<div class=\"scroll\"><table{sortable}><thead><tr>");
        if let Some(column) = &interval {
            put!(out, "<th class=\"n\">{}</th>", column.text_heading());
        }
        for (column, class) in columns.iter().zip(&classes) {
            if let Some(class) = class {
                put!(out, "<th{class}>{}</th>", escape(&*column.text_heading()));
            }
        }
        out.push_str(if histograms {
            "<td>distribution</td></tr></thead>"
        } else {
            "</tr></thead>"
        });
        out.push_str("<tbody>\n");
        for (end_ns, row) in &self.rows {
            out.push_str("<tr>");
            if let Some(column) = &interval {
                data_cell(out, column, &Cell::from(*end_ns), " class=\"n\"");
            }
            for (index, (column, cell)) in columns.iter().zip(&row.cells).enumerate() {
                match (classes[index], row.depth.filter(|_| self.tree_column == Some(index))) {
                    (None, _) => {}
                    (Some(class), None) => data_cell(out, column, cell, class),
                    (Some(_), Some(depth)) => {
                        let style = format!(" style=\"padding-left:{}px\"", 10 + 16 * depth);
                        data_cell(out, column, cell, &style);
                    }
                }
            }
            if histograms {
                out.push_str("<td>");
                if let Some(histogram) = &row.histogram {
                    sparkline(out, histogram, octaves, self.schema.histogram_unit());
                }
                out.push_str("</td>");
            }
            out.push_str("</tr>\n");
        }
        out.push_str("</tbody></table></div>");
        self.footnotes(out);
    }

    /// The powers of two that any row's histogram reaches, so that rows share one scale.
    fn octaves(&self) -> (u32, u32) {
        let histograms = self.rows.iter().filter_map(|(_, row)| row.histogram.as_deref());
        let low = histograms.clone().filter_map(Histogram::min).min().unwrap_or(0);
        (octave(low), octave(histograms.filter_map(Histogram::max).max().unwrap_or(0)))
    }

    fn footnotes(&self, out: &mut String) {
        if self.left_out > 0 {
            let (kept, more) = (grouped(self.rows.len() as u64), grouped(self.left_out));
            put!(
                out,
                "<p class=\"notice\">These are the first {kept} rows; {more} more are left out. JSON, CSV and Parquet list all.</p>"
            );
        }
        for note in &self.notes {
            put!(out, "<p class=\"note\">{}</p>", escape(note));
        }
    }

    /// Cards, from the columns `kind summary share next`. Other columns are listed as evidence.
    pub(super) fn findings(&self, out: &mut String) {
        if let Some(title) = self.schema.title_text().filter(|_| !self.has_intervals()) {
            put!(out, "<p class=\"lead\">{}</p>", escape(title));
        }
        out.push_str("<ol class=\"findings\">");
        let intervals = self.has_intervals();
        for (end_ns, row) in &self.rows {
            let cells = self.schema.columns().iter().zip(&row.cells);
            let cells = cells.filter(|(_, cell)| **cell != Cell::Null);
            let find = |name: &str| cells.clone().find(|(column, _)| column.name() == name);
            let text = |name: &str| find(name).map(|(column, cell)| cell_text(column, cell));
            out.push_str("<li><div class=\"share\">");
            if let Some(share) = find("share").and_then(|(_, cell)| cell.as_f64()) {
                let percent = 100.0 * share;
                put!(
                    out,
                    "<b>{percent:.1}%</b><i><i style=\"width:{:.1}%\"></i></i>",
                    percent.clamp(0.0, 100.0)
                );
            }
            let (kind, summary) =
                (text("kind").unwrap_or_default(), text("summary").unwrap_or_default());
            put!(out, "</div><div><p><span class=\"kind\">{kind}</span> {summary}</p>");
            if let Some(end_ns) = end_ns.filter(|_| intervals) {
                put!(
                    out,
                    "<div class=\"note\">interval ending at {:.3} s</div>",
                    end_ns as f64 / 1e9
                );
            }
            let is_evidence = |column: &Column| {
                !column.is_hidden_in_text()
                    && !["kind", "summary", "share", "next"].contains(&column.name())
            };
            for (column, cell) in cells.clone().filter(|(column, _)| is_evidence(column)) {
                let heading = escape(&*column.text_heading());
                let value = match cell {
                    Cell::List(facts) => facts
                        .iter()
                        .map(|fact| cell_text(column, fact))
                        .collect::<Vec<_>>()
                        .join(" · "),
                    Cell::Stack(names) => {
                        let names = names.iter().map(escape).collect::<Vec<_>>().join("<br>");
                        format!(
                            "<details><summary>{heading}</summary><code>{names}</code></details>"
                        )
                    }
                    _ => format!("{heading}: {}", cell_text(column, cell)),
                };
                put!(out, "<div class=\"note\">{value}</div>");
            }
            if let Some(next) = text("next") {
                put!(out, "<p class=\"next\">Next: <code>{next}</code></p>");
            }
            out.push_str("</div></li>\n");
        }
        out.push_str("</ol>");
        self.footnotes(out);
    }
}

/// A cell as markup.
pub(super) fn cell_text(column: &Column, cell: &Cell<'_>) -> String {
    match cell {
        Cell::Stack(names) if names.len() > 1 => {
            let callers: Vec<_> = names[1..].iter().map(escape).collect();
            let (leaf, callers) = (escape(&names[0]), callers.join("<br>"));
            format!("<details><summary>{leaf}</summary>{callers}</details>")
        }
        _ => {
            let mut plain = Vec::new();
            text::cell(&mut plain, column.name(), cell);
            escape(plain)
        }
    }
}

fn data_cell(out: &mut String, column: &Column, cell: &Cell<'_>, attributes: &str) {
    put!(out, "<td{attributes}");
    if let Some(value) = cell.as_f64().filter(|value| value.is_finite()) {
        put!(out, " data-value=\"{value}\"");
    }
    if let Cell::Share(share @ 0.005..) = *cell {
        put!(out, " data-bar style=\"--share:{:.0}%\"", 100.0 * share.min(1.0));
    }
    put!(out, ">{}</td>", cell_text(column, cell));
}

fn octave(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

fn sparkline(out: &mut String, histogram: &Histogram, (low, high): (u32, u32), unit: Unit) {
    let buckets = histogram.powers_of_two();
    let most = buckets.iter().map(|bucket| bucket.count).max().unwrap_or(1);
    let width = 6 * (high.saturating_sub(low) + 1);
    put!(out, "<svg class=\"bars\" width=\"{width}\" height=\"18\">");
    for bucket in buckets.iter().filter(|bucket| bucket.count > 0) {
        let height = (18.0 * bucket.count as f64 / most as f64).max(1.5);
        put!(
            out,
            "<rect x=\"{}\" y=\"{:.1}\" width=\"5\" height=\"{height:.1}\"><title>{} from {} to {}</title></rect>",
            6 * octave(bucket.low).saturating_sub(low),
            18.0 - height,
            grouped(bucket.count),
            scaled(bucket.low.into(), unit),
            scaled(bucket.high.into(), unit),
        );
    }
    out.push_str("</svg>");
}
