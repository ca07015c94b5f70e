//! The interactive call trees of `report`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use perfscope_analyzers::render::printable;
use perfscope_analyzers::report::{FrameKind, Item};
use perfscope_analyzers::samples::Gathered;
use perfscope_analyzers::samples::{Branch, Direction, Entry, Ranking, Samples, TreeOptions, View};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use ratatui::{DefaultTerminal, Frame};

use crate::analyze::stop_on_signals;

const KEYS: &str = "Enter open  e hot path  c callers/callees  s self/children  r relative  / search  Tab event  q quit";

/// One line. Those of an open node follow it, one level deeper.
struct Node {
    depth: usize,
    label: String,
    /// Of all samples, and of the node above.
    shares: [f64; 2],
    what: What,
}

enum What {
    Entry(Entry),
    Branch(Branch),
}

struct Browser<'a> {
    name: &'a str,
    warning: String,
    events: Vec<&'a Samples>,
    event: usize,
    view: View,
    tree: TreeOptions,
    ranking: Ranking<'a>,
    nodes: Vec<Node>,
    selected: usize,
    first_shown: usize,
    page: usize,
    search: String,
    is_typing: bool,
}

/// At least one event must have samples.
pub(super) fn browse(gathered: &Gathered, view: &View, tree: TreeOptions) -> io::Result<()> {
    let events: Vec<_> =
        gathered.samples.iter().filter(|samples| samples.shown().samples > 0).collect();
    let note = |item: &Item| if let Item::Note(text) = item { Some(text.clone()) } else { None };
    let mut browser = Browser {
        name: &gathered.name,
        warning: gathered.remarks.items.iter().filter_map(note).collect::<Vec<_>>().join("; "),
        ranking: Ranking::new(events[0], &view.sort),
        events,
        event: 0,
        view: view.clone(),
        tree,
        nodes: Vec::new(),
        selected: 0,
        first_shown: 0,
        page: 1,
        search: String::new(),
        is_typing: false,
    };
    browser.list_entries();
    let outcome = ratatui::try_init().and_then(|mut terminal| browser.run(&mut terminal));
    outcome.and(ratatui::try_restore())
}

impl Browser<'_> {
    fn run(&mut self, terminal: &mut DefaultTerminal) -> io::Result<()> {
        let stop = Arc::default();
        stop_on_signals(&stop)?;
        loop {
            terminal.draw(|frame| self.draw(frame))?;
            while !event::poll(Duration::from_millis(100))? {
                if stop.load(Ordering::Relaxed) {
                    return Ok(());
                }
            }
            if let Event::Key(key) = event::read()?
                && !self.press(key)
            {
                return Ok(());
            }
        }
    }

    fn list_entries(&mut self) {
        self.ranking.sort(self.view.children);
        let (whole, wanted) =
            (self.view.whole(self.events[self.event]), self.search.to_lowercase());
        let node = |entry: &Entry| {
            let (weight, label) = (self.view.weight_of(entry), self.ranking.describe(entry));
            let share = weight.share_of(whole);
            (weight.samples > 0
                && share >= self.view.least_share
                && label.to_lowercase().contains(&wanted))
            .then_some(Node { depth: 0, label, shares: [share; 2], what: What::Entry(*entry) })
        };
        self.nodes = self.ranking.entries().iter().filter_map(node).collect();
        self.selected = 0;
    }

    /// How many lines stand under a node.
    fn below(&self, at: usize) -> usize {
        self.nodes[at + 1..].iter().take_while(|node| node.depth > self.nodes[at].depth).count()
    }

    /// Says whether it has lines under it now.
    fn open(&mut self, at: usize) -> bool {
        if self.below(at) > 0 {
            return true;
        }
        let parent = match &self.nodes[at].what {
            What::Entry(entry) => {
                &self.ranking.tree(entry, self.tree.direction, !self.view.children)
            }
            What::Branch(branch) => branch,
        };
        let (depth, whole) = (self.nodes[at].depth + 1, self.view.whole(self.events[self.event]));
        let node = |branch: Branch| {
            let frame = self.ranking.frame(&branch);
            let mark = if frame.kind == FrameKind::Inlined { " (inlined)" } else { "" };
            let shares = [whole, parent.weight()].map(|of| branch.weight().share_of(of));
            Node { depth, label: printable(&frame.name) + mark, shares, what: What::Branch(branch) }
        };
        let nodes: Vec<_> = self.ranking.branches(parent).into_iter().map(node).collect();
        self.nodes.splice(at + 1..at + 1, nodes);
        self.below(at) > 0
    }

    /// Closes a node; one that is closed already hands the selection to its parent.
    fn close(&mut self, at: usize) {
        match self.below(at) {
            0 => {
                let parent =
                    self.nodes[..at].iter().rposition(|node| node.depth < self.nodes[at].depth);
                self.selected = parent.unwrap_or(at);
            }
            lines => drop(self.nodes.drain(at + 1..=at + lines)),
        }
    }

    /// Says whether to go on.
    fn press(&mut self, key: KeyEvent) -> bool {
        let (at, last) = (self.selected, self.nodes.len().saturating_sub(1));
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            code if self.is_typing => self.type_key(code),
            KeyCode::Char('q') => return false,
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Esc => self.type_key(KeyCode::Esc),
            KeyCode::Up | KeyCode::Char('k') => self.selected = at.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.selected = (at + 1).min(last),
            KeyCode::PageUp => self.selected = at.saturating_sub(self.page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.selected = (at + self.page).min(last),
            KeyCode::Home => self.selected = 0,
            KeyCode::End => self.selected = last,
            KeyCode::Char('r') => self.tree.relative ^= true,
            KeyCode::Char('s') => {
                self.view.children ^= true;
                self.list_entries();
            }
            KeyCode::Tab => {
                self.event = (self.event + 1) % self.events.len();
                self.ranking = Ranking::new(self.events[self.event], &self.view.sort);
                self.list_entries();
            }
            _ if self.nodes.is_empty() => {}
            KeyCode::Char('c') => self.turn_trees(),
            KeyCode::Enter | KeyCode::Char('+') if self.below(at) > 0 => self.close(at),
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('+' | 'l') => _ = self.open(at),
            KeyCode::Left | KeyCode::Char('-' | 'h') => self.close(at),
            KeyCode::Char('e') => _ = (at..).find(|&heaviest| !self.open(heaviest)),
            _ => {}
        }
        true
    }

    fn turn_trees(&mut self) {
        let shows_callers = self.tree.direction == Direction::Callers;
        self.tree.direction = if shows_callers { Direction::Callees } else { Direction::Callers };
        let entries_so_far =
            self.nodes[..=self.selected].iter().filter(|node| node.depth == 0).count();
        self.nodes.retain(|node| node.depth == 0);
        self.selected = entries_so_far - 1;
        self.open(self.selected);
    }

    fn type_key(&mut self, code: KeyCode) {
        match code {
            KeyCode::Char(letter) => self.search.push(letter),
            KeyCode::Backspace => _ = self.search.pop(),
            KeyCode::Esc => (self.search, self.is_typing) = (String::new(), false),
            _ => return self.is_typing = false,
        }
        self.list_entries();
    }

    fn line(&self, at: usize, width: usize) -> Line<'static> {
        let (node, whole) = (&self.nodes[at], self.view.whole(self.events[self.event]));
        let is_open = self.nodes.get(at + 1).is_some_and(|next| next.depth > node.depth);
        let shown = |share: f64| format!("{:.2}%", 100.0 * share);
        let [first, second] = match &node.what {
            What::Entry(entry) => {
                [entry.total, entry.own].map(|weight| shown(weight.share_of(whole)))
            }
            What::Branch(_) => [shown(node.shares[usize::from(self.tree.relative)]), String::new()],
        };
        // Deep trees are shifted left, so that the selection stays in view.
        let shift = (2 * self.nodes[self.selected].depth).saturating_sub(width / 2);
        let (indent, mark) =
            ((2 * node.depth).saturating_sub(shift).min(width), if is_open { '-' } else { '+' });
        let text = format!("{first:>8} {second:>8}  {:indent$}{mark} {}", "", node.label);
        let line = Line::from(format!("{text:width$}"));
        match node.shares[0] {
            _ if at == self.selected => line.reversed(),
            0.05.. => line.red(),
            0.005.. => line.green(),
            _ => line,
        }
    }

    fn draw(&mut self, frame: &mut Frame<'_>) {
        let heights = [
            Constraint::Length(2 + u16::from(!self.warning.is_empty())),
            Constraint::Fill(1),
            Constraint::Length(1),
        ];
        let [top, list, bottom] = Layout::vertical(heights).areas(frame.area());
        self.page = usize::from(list.height).max(1);
        self.first_shown =
            self.first_shown.clamp((self.selected + 1).saturating_sub(self.page), self.selected);

        let title = format!(
            "{}: {}",
            printable(self.name.as_bytes()),
            self.view.title(self.events[self.event])
        );
        let opens = match (self.tree.direction, self.view.children) {
            (Direction::Callers, _) => "callers",
            (Direction::Callees, true) => "callees",
            (Direction::Callees, false) => "paths",
        };
        let shares = if self.tree.relative { "relative" } else { "absolute" };
        let keys: Vec<_> = self.view.sort.iter().map(|key| key.name()).collect();
        let headings =
            format!("children     self    {}  (opens {opens}, {shares} shares)", keys.join("  "));
        let mut heading = vec![Line::from(title).bold(), Line::from(headings).underlined()];
        if !self.warning.is_empty() {
            heading.insert(1, Line::from(printable(self.warning.as_bytes())).yellow());
        }
        frame.render_widget(Paragraph::new(heading), top);

        let shown = (self.first_shown..self.nodes.len()).take(self.page);
        let lines: Vec<_> = shown.map(|at| self.line(at, list.width.into())).collect();
        frame.render_widget(Paragraph::new(lines), list);
        let footer = match (self.is_typing, printable(self.search.as_bytes())) {
            (true, search) => format!("/{search}"),
            (false, search) if search.is_empty() => KEYS.to_owned(),
            (false, search) => format!("only '{search}' (Esc shows all)  {KEYS}"),
        };
        frame.render_widget(Line::from(footer).dim(), bottom);
    }
}
