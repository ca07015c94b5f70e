//! Text that covers a view until it is closed: its keys, its notices, or an annotation.

use super::display::Display;
use super::{Key, Line, Style};
use crate::render::wrapped;

/// The title and the keys.
const FRAME_LINES: usize = 2;

#[derive(Debug, Default)]
pub(super) struct Page {
    pub(super) title: String,
    pub(super) lines: Vec<Line>,
    /// The lines that have samples, hottest first.
    pub(super) hot: Vec<usize>,
    /// The first line in view. Until it is set, the hottest is in the middle.
    pub(super) first: Option<usize>,
    /// Which of `hot` was last gone to.
    pub(super) visited: usize,
}

impl Page {
    pub(super) fn of_keys(keys: &[(&str, &str)]) -> Self {
        let line =
            |(key, does): &(&str, &str)| Line::new(Style::Plain, format!("  {key:<22}{does}"));
        Self { title: "Keys".into(), lines: keys.iter().map(line).collect(), ..Self::default() }
    }

    pub(super) fn of_notices(display: &Display) -> Self {
        let title = if display.notices.is_empty() {
            "There are no notices"
        } else {
            "Notices, newest first"
        };
        let mut page = Self { title: title.into(), ..Self::default() };
        for notice in display.notices.iter().rev() {
            let lines = wrapped(notice, display.width).into_iter().chain([""]);
            page.lines.extend(lines.map(|text| Line::new(Style::Plain, text)));
        }
        page
    }

    fn first_of(&self, length: usize) -> usize {
        let around_hot =
            || self.hot.get(self.visited).map_or(0, |at| at.saturating_sub(length / 2));
        self.first.unwrap_or_else(around_hot).min(self.lines.len().saturating_sub(length))
    }

    /// The title, and so many lines in view.
    pub(super) fn window(&self, title: Style, length: usize) -> Vec<Line> {
        let lines = self.lines.iter().skip(self.first_of(length)).take(length).cloned();
        [Line::new(title, &self.title)].into_iter().chain(lines).collect()
    }

    pub(super) fn show(&self, display: &mut Display) -> perfscope_core::Result<()> {
        let hot = if self.hot.is_empty() { "" } else { "  Tab next hottest" };
        let keys = Line::new(Style::Bar, format!("Esc or q back  up down scroll{hot}"));
        display
            .show(self.window(Style::Title, display.height.saturating_sub(FRAME_LINES)), vec![keys])
    }

    /// Says whether the page stays open.
    pub(super) fn press(&mut self, key: Key, display: &Display) -> bool {
        let length = display.height.saturating_sub(FRAME_LINES);
        match key {
            Key::Escape | Key::Left | Key::Enter | Key::Char('q' | 'h' | 'a' | 'n' | '?') => {
                return false;
            }
            Key::Tab => {
                (self.first, self.visited) = (None, (self.visited + 1) % self.hot.len().max(1))
            }
            _ => {
                let key = if key == Key::Char(' ') { Key::PageDown } else { key };
                let last = self.lines.len().saturating_sub(length);
                self.first = key.moves(self.first_of(length), length, last).or(self.first);
            }
        }
        true
    }
}
