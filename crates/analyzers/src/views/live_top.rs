//! `top -e` on a terminal: a table that refreshes, sorts and scrolls.

use std::cmp::Ordering;
use std::time::Duration;

use perfscope_core::{Event, Result, Slot, Target};

use super::display::Display;
use super::page::Page;
use super::{Key, Line, Screen, Style};
use crate::query::Top;
use crate::render::{Format, Renderer, time_of};
use crate::report::{Cell, Report, Row, Table};
use crate::{Analyzer, Context, Needs};

const REFRESH_NS: u64 = 1_000_000_000;
/// The title, the headings and the keys.
const FRAME_LINES: usize = 3;

const KEYS: [(&str, &str); 8] = [
    ("up down, j k", "Scroll; so do PgUp, PgDn, Home and End"),
    ("< >, left right, 1-9", "Sort by a column"),
    ("0", "Restore the first order"),
    ("r", "Reverse the order"),
    ("t", "Switch between the last second and the whole run (not with -i)"),
    ("space", "Freeze the view; counting goes on"),
    ("n", "Show the notices"),
    ("q, Esc, Ctrl-C", "Quit"),
];

/// Shows a [`Top`] on a screen while it runs. The last report is printed as usual, so it stays.
pub struct LiveTop {
    top: Top,
    /// With an interval the ticks refresh the view; without, it does so itself and can show totals.
    has_interval: bool,
    screen: Option<Box<dyn Screen>>,
    display: Option<Display>,
    /// What covers the table.
    cover: Option<Page>,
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

impl std::fmt::Debug for LiveTop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LiveTop").finish_non_exhaustive()
    }
}

impl LiveTop {
    /// A view that is refreshed every second.
    pub fn new(top: Top, screen: impl Screen + 'static) -> Self {
        Self {
            top,
            has_interval: false,
            screen: Some(Box::new(screen)),
            display: None,
            cover: None,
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

    /// Says that the run has an interval, which then refreshes the view.
    #[must_use]
    pub fn has_interval(self, has_interval: bool) -> Self {
        Self { has_interval, ..self }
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

    fn press(&mut self, key: Key, page: usize, display: &Display, cx: &mut Context<'_>) {
        if key != Key::Interrupt && self.cover.is_some() {
            return self.cover =
                self.cover.take().and_then(|mut it| it.press(key, display).then_some(it));
        }
        let columns = self.visible_columns();
        let place = columns.iter().position(|&column| Some(column) == self.sort_column);
        let mut sort_by = |place: usize| {
            self.sort_column = columns.get(place).copied().or(self.sort_column);
            (self.is_reversed, self.first_row) = (false, 0);
        };
        match key {
            Key::Char('q') | Key::Escape | Key::Interrupt => cx.stop(),
            Key::Char('?') => self.cover = Some(Page::of_keys(&KEYS)),
            Key::Char('n') => self.cover = Some(Page::of_notices(display)),
            Key::Char('>') | Key::Right => {
                sort_by(place.map_or(0, |place| (place + 1) % columns.len()));
            }
            Key::Char('<') | Key::Left => {
                sort_by(
                    place.filter(|&place| place > 0).unwrap_or(columns.len()).saturating_sub(1),
                );
            }
            Key::Char(digit @ '1'..='9') => sort_by(digit as usize - '1' as usize),
            Key::Char('0') => (self.sort_column, self.is_reversed) = (None, false),
            Key::Char('r') => self.is_reversed ^= true,
            Key::Char(' ') => self.is_paused ^= true,
            Key::Char('t') if !self.has_interval => {
                (self.shows_totals, self.is_paused) = (!self.shows_totals, false);
                self.refresh(cx);
            }
            _ => {
                let moved = key.moves(self.first_row, page, self.table.rows().len());
                self.first_row = moved.unwrap_or(self.first_row);
            }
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
            "perfscope top - {} in {}{}, {} rows",
            self.table.title_text().unwrap_or_default(),
            if self.shows_totals { "all " } else { "" },
            time_of(self.covered_ns),
            self.table.rows().len()
        );
        if let lost @ 1.. = cx.totals().lost {
            title += &format!(", LOST {lost} so far");
        }
        title
            + if self.is_reversed { ", reversed" } else { "" }
            + if self.is_paused { ", paused" } else { "" }
    }

    fn update(&mut self, display: &mut Display, cx: &mut Context<'_>) -> Result<()> {
        let length = |display: &Display| {
            let frame = FRAME_LINES + usize::from(display.notice_line().is_some());
            display.height.saturating_sub(frame).max(1)
        };
        while let Some(key) = display.key(Duration::ZERO)? {
            self.press(key, length(display), display, cx);
            if key == Key::Interrupt {
                return Ok(());
            }
        }
        if std::mem::take(&mut self.is_stale) {
            display.mark_stale();
        }
        if !display.is_due() {
            return Ok(());
        } else if let Some(page) = &self.cover {
            return page.show(display);
        }
        let mut top = vec![Line::new(Style::Title, self.title(cx))];
        let style = |at| if at == 0 { Style::Bar } else { Style::Plain };
        top.extend(
            self.page(length(display))
                .into_iter()
                .enumerate()
                .map(|(at, text)| Line::new(style(at), text)),
        );
        let totals = if self.has_interval { "" } else { "  t totals" };
        let keys =
            format!("? keys  q quit  < > sort  r reverse  space pause{totals}  up down scroll");
        let bottom = display.notice_line().into_iter().chain([Line::new(Style::Bar, keys)]);
        display.show(top, bottom.collect())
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

impl Analyzer for LiveTop {
    fn gives(&self) -> crate::Gives {
        self.top.gives()
    }

    fn needs(&self, target: &Target) -> Needs {
        self.top.needs(target)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.top.bind(slots, cx)?;
        self.table = self.top.so_far(cx);
        self.display = self.screen.take().map(Display::open).transpose()?;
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
        if let Some(mut display) = self.display.take() {
            match self.update(&mut display, cx) {
                Ok(()) => self.display = Some(display),
                Err(error) => cx.fail(error),
            }
        }
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        self.refresh(cx);
        let report = self.top.tick(cx);
        report.tables().fold(Report::new(), |all, table| all.with(table.clone().hidden_in_text()))
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.display = None;
        self.top.finish(cx)
    }

    fn describe_state(&mut self, cx: &mut Context<'_>) -> Option<String> {
        self.top.describe_state(cx)
    }
}
