//! One page with everything, which needs no network. Only the timeline needs scripts to show.

mod tables;
mod timeline;

use std::io::{self, Write};

use super::markup::{SVG_STYLE, escape, grouped, put};
use super::pictures::Pictures;
use super::run_notices::RunNotices;
use super::{flame_svg, heat_svg};
use crate::Notice;
use crate::model::{Cell, Column, EventRow, Item, Report, Row, Table, Timeline, Unit};
use crate::render::number::scaled;
use crate::render::text;
use tables::Gathered;

const MAX_NOTES: usize = 200;

#[derive(Debug, Default)]
pub(super) struct Page {
    tables: Vec<Gathered>,
    notes: Vec<String>,
    /// Streamed events as instants, shown if no report brings a timeline.
    events: Timeline,
}

impl Page {
    fn gathered(
        &mut self,
        fits: impl Fn(&Table) -> bool,
        new: impl Fn() -> Table,
    ) -> &mut Gathered {
        let index = self.tables.iter().position(|known| fits(&known.schema)).unwrap_or_else(|| {
            self.tables.push(Gathered::new(new()));
            self.tables.len() - 1
        });
        &mut self.tables[index]
    }

    fn gathered_like(&mut self, table: &Table) -> &mut Gathered {
        let fits = |known: &Table| {
            // Titles tell apart the tables of one report, such as the results of two queries.
            // The findings of all intervals make one list.
            known.name() == table.name()
                && (known.title_text() == table.title_text() || table.name() == "finding")
                && known.columns() == table.columns()
        };
        self.gathered(fits, || table.schema())
    }

    pub(super) fn notice(&mut self, notice: &Notice) {
        add_note(&mut self.notes, notice);
    }

    pub(super) fn report(&mut self, report: &Report) {
        let end_ns = report.span.as_ref().map(|span| span.end);
        for item in &report.items {
            match item {
                // The summary comes last, and says whether the rest can be trusted.
                Item::Table(table)
                    if self.tables.len() >= tables::MAX_TABLES && table.name() != "summary" =>
                {
                    let note =
                        format!("Later `{}` tables are left out: the page is full.", table.name());
                    add_note(&mut self.notes, &note);
                }
                Item::Table(table) => self.gathered_like(table).add_table(table, end_ns),
                Item::Note(note) => add_note(&mut self.notes, note),
                _ => {}
            }
        }
    }

    pub(super) fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) {
        self.gathered_like(schema).add(None, || Row::new(cells.iter().cloned()));
    }

    pub(super) fn event(&mut self, event: &EventRow<'_>) {
        self.events.name_thread(event.pid.unwrap_or(event.tid), event.tid, event.comm);
        self.events.mark(event.tid, event.time_ns, event.event);
        let columns = ["time_ns", "cpu", "tid", "comm", "event", "fields", "stack"];
        let fits = |known: &Table| {
            known.name() == event.table && known.columns().iter().map(Column::name).eq(columns)
        };
        let new = || Table::new(event.table.to_owned()).with_columns(columns.map(Column::detail));
        self.gathered(fits, new).add(None, || {
            let (mut fields, mut names) = (Vec::new(), Vec::new());
            text::event_fields(&mut fields, event);
            text::event_extras(&mut fields, event);
            if let Some(stack) = event.stack {
                stack(&mut |frame| names.push(frame.name_or_unknown().to_vec().into()));
            }
            let stack = event.stack.map(|_| Cell::Stack(names));
            let (time, comm) = (Cell::Time(event.time_ns), event.comm_or_unknown());
            let fields = fields.trim_ascii_start();
            Row::new(crate::row![time, event.cpu, event.tid, comm, event.event, fields, stack])
        });
    }

    /// Returns whether there was anything to write.
    pub(super) fn write(
        &self,
        file: &mut impl Write,
        title: Option<&str>,
        pictures: &Pictures,
    ) -> io::Result<bool> {
        let sections = self.sections(pictures);
        if sections.is_empty() {
            return Ok(false);
        }
        let title = escape(title.unwrap_or("perfscope report"));
        let out = &mut String::new();
        put!(
            out,
            r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{title}</title><style>{}{SVG_STYLE}{}{}</style></head>
<body><header><p class="brand">perfscope {}</p><h1>{title}</h1>"#,
            include_str!("page.css"),
            flame_svg::STYLE,
            heat_svg::STYLE,
            env!("CARGO_PKG_VERSION"),
        );
        self.facts(out, pictures);
        out.push_str("</header>\n<nav>");
        for (index, (heading, _)) in sections.iter().enumerate() {
            put!(out, "<a href=\"#s{index}\">{}</a>", escape(heading));
        }
        out.push_str("</nav>\n<main>");
        for note in &self.notes {
            put!(out, "<p class=\"notice\">{}</p>", escape(note));
        }
        for (index, (heading, body)) in sections.iter().enumerate() {
            put!(out, "<section id=\"s{index}\"><h2>{}</h2>\n{body}</section>\n", escape(heading));
        }
        out.push_str("</main>\n");
        let own = [include_str!("tables.js"), include_str!("timeline.js")];
        for script in [flame_svg::SCRIPT, heat_svg::SCRIPT].into_iter().chain(own) {
            put!(out, "<script>\n{script}</script>\n");
        }
        out.push_str("</body></html>\n");
        file.write_all(out.as_bytes()).map(|()| true)
    }

    /// The tiles under the title: when, how long, and the summary's counts.
    fn facts(&self, out: &mut String, pictures: &Pictures) {
        out.push_str("<dl>");
        if let Some(wall_clock) = pictures.wall_clock {
            put!(out, "<div><dt>ended</dt><dd>{}</dd></div>", wall_clock.with_zone());
        }
        if pictures.duration_ns() > 0 {
            let duration = scaled(pictures.duration_ns().into(), Unit::Nanoseconds);
            put!(out, "<div><dt>covers</dt><dd>{duration}</dd></div>");
        }
        for summary in self.tables.iter().filter(|table| table.is_summary()) {
            for (column, cell) in summary.schema.columns().iter().zip(&summary.rows[0].1.cells) {
                let harmful =
                    matches!(column.name(), "lost" | "late" | "throttled" | "lost_side_band");
                // The length is shown above, and of the things that can go wrong only loss is worth a zero.
                let is_rare = matches!(column.name(), "late" | "throttled" | "lost_side_band");
                if is_rare && cell.as_u64() == Some(0) || column.name() == "duration_ns" {
                    continue;
                }
                let class = if harmful && cell.as_u64() > Some(0) { " class=\"bad\"" } else { "" };
                let (name, value) =
                    (escape(&*column.text_heading()), tables::cell_text(column, cell));
                put!(out, "<div{class}><dt>{name}</dt><dd>{value}</dd></div>");
            }
        }
        out.push_str("</dl>");
    }

    fn sections(&self, pictures: &Pictures) -> Vec<(String, String)> {
        let mut sections = Vec::new();
        let mut section = |heading: &str, fill: &dyn Fn(&mut String)| {
            let mut body = String::new();
            fill(&mut body);
            sections.push((heading.to_owned(), body));
        };
        let tables = self
            .tables
            .iter()
            .filter(|table| !table.rows.is_empty() || table.explains_no_findings());
        let (findings, tables): (Vec<_>, Vec<_>) =
            tables.partition(|t| t.schema.name() == "finding");
        for table in findings {
            section("Findings", &|out| table.findings(out));
        }
        for timeline in &pictures.timelines {
            section("Threads", &|out| timeline::element(out, timeline));
        }
        if pictures.timelines.is_empty() {
            match pictures.profiles().find(|profile| !profile.samples().is_empty()) {
                Some(profile) => section("Threads", &|out| timeline::samples(out, profile)),
                None if self.events.is_empty() => {}
                None => section("Threads", &|out| timeline::element(out, &self.events)),
            }
        }
        let profiles: Vec<_> = pictures.profiles().filter(|profile| profile.total() > 0).collect();
        if !profiles.is_empty() {
            section(if profiles.len() == 1 { "Flame graph" } else { "Flame graphs" }, &|out| {
                profiles.iter().for_each(|profile| {
                    flame_svg::element(out, profile, profile.name(), &RunNotices::default(), "")
                });
            });
        }
        if !pictures.heat_maps.is_empty() {
            section(if pictures.heat_maps.len() == 1 { "Heat map" } else { "Heat maps" }, &|out| {
                pictures.heat_maps.iter().for_each(|map| heat_svg::element(out, map));
            });
        }
        for table in tables.into_iter().filter(|table| !table.is_summary()) {
            let heading = table.schema.title_text().unwrap_or(table.schema.name());
            section(heading, &|out| table.element(out));
        }
        sections
    }
}

/// Keeps a note once, however many intervals repeat it.
fn add_note(notes: &mut Vec<String>, note: &str) {
    if notes.len() <= MAX_NOTES && !notes.iter().any(|known| known == note) {
        let full = format!("Notes after the first {} are left out.", grouped(MAX_NOTES as u64));
        notes.push(if notes.len() == MAX_NOTES { full } else { note.to_owned() });
    }
}
