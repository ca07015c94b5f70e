//! The lines that a [`Browser`] shows.

use perfscope_core::Result;

use super::browser::{Browser, What};
use super::display::Display;
use super::{Line, Style};
use crate::render::{fitted, printable};
use crate::samples::Direction;

/// The two shares and the mark, which stand before the keys.
const LEAD: usize = 21;
const GAP: &str = "  ";
/// With fewer lines for the ranking, no annotation is shown below it.
const ROOM_FOR_GLIMPSE: usize = 14;

impl Browser<'_> {
    pub(super) fn paint(&mut self, display: &mut Display) -> Result<()> {
        if let Some((page, _)) = &self.choices.page {
            return page.show(display);
        }
        let names: Vec<_> =
            self.choices.view.sort.iter().map(|key| key.name().to_owned()).collect();
        let headings = format!("children     self    {}", self.columns(&names, display.width));
        let mut top =
            vec![Line::new(Style::Title, &self.title), Line::new(Style::Headings, headings)];
        let mut bottom = Vec::from_iter(display.notice_line());
        bottom.push(Line::new(Style::Faint, self.footer()));

        let room = display.height.saturating_sub(top.len() + bottom.len());
        if room >= ROOM_FOR_GLIMPSE {
            let mut glimpse = self.glimpse(room * 2 / 5, display.width);
            glimpse.append(&mut bottom);
            bottom = glimpse;
        }
        self.length = display.height.saturating_sub(top.len() + bottom.len()).max(1);
        let selected = self.choices.selected;
        let first = self.choices.first_shown.min(self.nodes.len().saturating_sub(self.length));
        let first = first.clamp((selected + 1).saturating_sub(self.length), selected);
        self.choices.first_shown = first;
        top.extend(
            (first..self.nodes.len()).take(self.length).map(|at| self.line(at, display.width)),
        );
        display.show(top, bottom)
    }

    /// In a live view, the hottest code of the selected entry while that is open.
    fn glimpse(&mut self, length: usize, width: usize) -> Vec<Line> {
        let is_shown =
            |&at: &usize| self.choices.is_live && self.choices.opened.contains(&self.nodes[at].id);
        let Some(at) = self.selected_entry().filter(is_shown) else { return Vec::new() };
        let id = self.nodes[at].id;
        if self.glimpse.as_ref().is_none_or(|(known, _)| *known != id) {
            let subject = self.subject(at);
            self.glimpse = subject.map(|it| (id, it.page(self.samples, self.annotator, width)));
        }
        self.glimpse.as_ref().map_or_else(Vec::new, |(_, page)| page.window(Style::Bar, length))
    }

    fn footer(&self) -> String {
        let choices = &*self.choices;
        let opens = match (choices.tree.direction, choices.view.children) {
            _ if !self.has_stacks && !self.nodes.is_empty() => "(no stacks without -g)",
            (Direction::Callers, _) => "Enter callers",
            (Direction::Callees, true) => "Enter callees",
            (Direction::Callees, false) => "Enter paths",
        };
        let relative = if choices.tree.relative { " (relative shares)" } else { "" };
        let keys = format!("? keys  q quit  {opens}{relative}  a annotate");
        match printable(choices.search.as_bytes()) {
            search if choices.is_typing => format!("/{search}"),
            search if search.is_empty() => format!("{keys}  / search"),
            search => format!("only '{search}' (Esc shows all)  {keys}"),
        }
    }

    /// Keys that no entry has are left out. All but the last are cut to their share of the screen.
    fn columns(&self, cells: &[String], width: usize) -> String {
        let choices = &*self.choices;
        let all = cells.iter().zip(&choices.widths).zip(&choices.view.sort);
        let shown: Vec<_> = all.filter(|((_, widest), _)| **widest > 0).collect();
        let Some((((last, _), _), others)) = shown.split_last() else { return String::new() };
        let most = (width.saturating_sub(LEAD) / shown.len()).saturating_sub(GAP.len());
        let mut text = String::new();
        for &((cell, &widest), key) in others {
            text += &fitted(cell, widest.min(most).max(key.name().len()));
            text += GAP;
        }
        text + last.as_str()
    }

    fn line(&self, at: usize, width: usize) -> Line {
        let (node, choices) = (&self.nodes[at], &*self.choices);
        let shown = |share: f64| format!("{:.2}%", 100.0 * share);
        let ([first, second], label) = match &node.what {
            What::Entry(entry, cells) => {
                let shares =
                    [entry.total, entry.own].map(|weight| shown(weight.share_of(self.whole)));
                (shares, self.columns(cells, width))
            }
            What::Branch(_, name) => (
                [shown(node.shares[usize::from(choices.tree.relative)]), String::new()],
                name.clone(),
            ),
        };
        // Deep trees are shifted left, so that the selection stays in view.
        let shift = (2 * self.nodes[choices.selected].depth).saturating_sub(width / 3);
        let indent = (2 * node.depth).saturating_sub(shift).min(width);
        let mark = if choices.opened.contains(&node.id) { '-' } else { '+' };
        let style =
            if at == choices.selected { Style::Bar } else { Style::of_share(node.shares[0]) };
        Line::new(style, format!("{first:>8} {second:>8}  {:indent$}{mark} {label}", ""))
    }
}
