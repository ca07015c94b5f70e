//! `top` on a terminal: a table that refreshes, sorts and scrolls.

use std::cmp::Ordering;
use std::io;

use perfscope_analyzers::query::Top;
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{Cell, Report, Row, Table};
use perfscope_analyzers::{Analyzer, Context, Needs};
use perfscope_core::{Error, Event, Result, Slot, Target};
use ratatui::crossterm::event::{Event as Input, KeyCode, KeyEvent, KeyModifiers};

use super::screen::Screen;

const REFRESH_NS: u64 = 1_000_000_000;
/// The title, the headings and the keys.
const FRAME_LINES: usize = 3;

/// Shows a [`Top`] on the screen while it runs. The last report is printed as usual, so it stays.
pub(super) struct View {
    top: Top,
    /// With `-i` the ticks refresh the view; without, it does so itself and can show totals.
    has_interval: bool,
    screen: Option<Screen>,
    table: Table,
    /// The time that `table` covers, and when it was taken.
    covered_ns: u64,
    refreshed_ns: Option<u64>,
    sort_column: Option<usize>,
    is_reversed: bool,
    shows_totals: bool,
    is_paused: bool,
    first_row: usize,
    is_stale: bool,
}

impl View {
    pub(super) fn new(top: Top, has_interval: bool) -> Self {
        Self {
            top,
            has_interval,
            screen: None,
            table: Table::new("top"),
            covered_ns: 0,
            refreshed_ns: None,
            sort_column: None,
            is_reversed: false,
            shows_totals: false,
            is_paused: false,
            first_row: 0,
            is_stale: true,
        }
    }

    fn refresh(&mut self, cx: &mut Context<'_>) {
        let span = cx.span();
        let since_ns = self.refreshed_ns.replace(span.end).unwrap_or(span.start);
        let recent = self.top.recent(cx);
        if !self.is_paused {
            (self.table, self.covered_ns) = match self.shows_totals {
                true => (self.top.so_far(cx), span.end - span.start),
                false => (recent, span.end.saturating_sub(since_ns)),
            };
        }
        self.is_stale = true;
    }

    fn visible_columns(&self) -> Vec<usize> {
        let columns = self.table.columns().iter().enumerate();
        columns.filter(|(_, column)| !column.is_hidden_in_text()).map(|(at, _)| at).collect()
    }

    fn press(&mut self, key: KeyEvent, page: usize, cx: &mut Context<'_>) {
        let columns = self.visible_columns();
        let place = columns.iter().position(|&column| Some(column) == self.sort_column);
        let mut sort_by = |place: usize| {
            self.sort_column = columns.get(place).copied().or(self.sort_column);
            (self.is_reversed, self.first_row) = (false, 0);
        };
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => cx.stop(),
            KeyCode::Char('q') | KeyCode::Esc => cx.stop(),
            KeyCode::Char('>') | KeyCode::Right => {
                sort_by(place.map_or(0, |place| (place + 1) % columns.len()));
            }
            KeyCode::Char('<') | KeyCode::Left => {
                sort_by(
                    place.filter(|&place| place > 0).unwrap_or(columns.len()).saturating_sub(1),
                );
            }
            KeyCode::Char(digit @ '1'..='9') => sort_by(digit as usize - '1' as usize),
            KeyCode::Char('0') => (self.sort_column, self.is_reversed) = (None, false),
            KeyCode::Char('r') => self.is_reversed ^= true,
            KeyCode::Char(' ') => self.is_paused ^= true,
            KeyCode::Char('t') if !self.has_interval => {
                (self.shows_totals, self.is_paused) = (!self.shows_totals, false);
                self.refresh(cx);
            }
            KeyCode::Down | KeyCode::Char('j') => self.first_row += 1,
            KeyCode::Up | KeyCode::Char('k') => self.first_row = self.first_row.saturating_sub(1),
            KeyCode::PageDown => self.first_row += page,
            KeyCode::PageUp => self.first_row = self.first_row.saturating_sub(page),
            KeyCode::Home => self.first_row = 0,
            KeyCode::End => self.first_row = self.table.rows().len(),
            _ => {}
        }
    }

    /// The rows in view, as the lines that a report would have: headings first.
    fn page(&mut self, length: usize) -> Vec<String> {
        let mut rows: Vec<&Row> = self.table.rows().iter().collect();
        if let Some(column) = self.sort_column {
            rows.sort_by(|a, b| natural_order(&a.cells[column], &b.cells[column]));
        }
        if self.is_reversed {
            rows.reverse();
        }
        self.first_row = self.first_row.min(rows.len().saturating_sub(length));
        let columns = self.table.columns().iter().enumerate().map(|(at, column)| {
            let mark = if Some(at) == self.sort_column { "*" } else { "" };
            column.clone().heading(format!("{mark}{}", column.text_heading()))
        });
        let mut page = Table::new("top").with_columns(columns);
        for row in rows.into_iter().skip(self.first_row).take(length) {
            page.push(row.cells.iter().cloned());
        }
        let text = Renderer::to_string(&Report::new().with(page), Format::Text);
        // The second line is the rule, which the bar of headings replaces.
        text.lines()
            .enumerate()
            .filter(|&(at, _)| at != 1)
            .map(|(_, line)| line.to_owned())
            .collect()
    }

    fn title(&self, cx: &Context<'_>) -> String {
        let mut title = format!(
            "perfscope top - {} in {}{:.1} s, {} rows",
            self.table.title_text().unwrap_or_default(),
            if self.shows_totals { "all " } else { "" },
            self.covered_ns as f64 / 1e9,
            self.table.rows().len()
        );
        if let lost @ 1.. = cx.totals().lost {
            title += &format!(", LOST {lost} so far");
        }
        title
            + if self.is_reversed { ", reversed" } else { "" }
            + if self.is_paused { ", paused" } else { "" }
    }

    fn update(&mut self, screen: &Screen, cx: &mut Context<'_>) -> io::Result<()> {
        let length = screen.size().1.saturating_sub(FRAME_LINES).max(1);
        while let Some(input) = screen.input()? {
            self.is_stale = true;
            if let Input::Key(key) = input {
                self.press(key, length, cx);
            }
        }
        if !std::mem::take(&mut self.is_stale) {
            return Ok(());
        }
        let mut lines = vec![self.title(cx)];
        lines.extend(self.page(length));
        lines.resize(length + 2, String::new());
        let totals = if self.has_interval { "" } else { "  t totals" };
        lines.push(format!("q quit  < > 1-9 sort  r reverse  space pause{totals}  up down scroll"));
        screen.draw(
            lines.iter().enumerate().map(|(at, line)| (&line[..], at == 1 || at == length + 2)),
        )
    }
}

/// Numbers from the largest down, then text from A to Z.
fn natural_order(a: &Cell<'_>, b: &Cell<'_>) -> Ordering {
    let real = |cell: &Cell<'_>| cell.as_f64().unwrap_or(f64::NEG_INFINITY);
    real(b)
        .total_cmp(&real(a))
        .then(b.as_u64().cmp(&a.as_u64()))
        .then(a.as_bytes().cmp(&b.as_bytes()))
}

fn terminal_error(cause: io::Error) -> Error {
    Error::io("use the terminal", cause)
}

impl Analyzer for View {
    fn gives(&self) -> perfscope_analyzers::Gives {
        self.top.gives()
    }

    fn needs(&self, target: &Target) -> Needs {
        self.top.needs(target)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.top.bind(slots, cx)?;
        self.table = self.top.so_far(cx);
        self.screen = Some(Screen::open().map_err(terminal_error)?);
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        self.top.event(slot, event, cx);
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        let span = cx.span();
        let age_ns = span.end.saturating_sub(self.refreshed_ns.unwrap_or(span.start));
        if !self.has_interval && age_ns >= REFRESH_NS {
            self.refresh(cx);
        }
        if let Some(screen) = self.screen.take() {
            match self.update(&screen, cx) {
                Ok(()) => self.screen = Some(screen),
                Err(cause) => cx.fail(terminal_error(cause)),
            }
        }
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.refresh(cx);
        let report = self.top.tick(cx);
        report.tables().fold(Report::new(), |all, table| all.with(table.clone().hidden_in_text()))
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.screen = None;
        self.top.finish(cx)
    }

    fn describe_state(&mut self, cx: &mut Context<'_>) -> Option<String> {
        self.top.describe_state(cx)
    }
}
