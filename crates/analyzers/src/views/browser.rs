//! A ranking whose entries open into call trees, and what its keys do.

use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use perfscope_core::Result;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::Key;
use super::annotation::{Annotator, Subject};
use super::display::Display;
use super::page::Page;
use crate::render::{printable, width_of};
use crate::report::FrameKind;
use crate::samples::{
    Branch, Direction, Entry, Filter, Ranking, Samples, SortKey, TreeOptions, View, Weight,
};

/// How soon a new size, a notice or new samples are seen.
const POLL: Duration = Duration::from_millis(40);

const KEYS: [(&str, &str); 11] = [
    ("up down, j k", "Move; so do PgUp, PgDn, Home and End"),
    ("Enter", "Open or close the call tree"),
    ("right left, l h", "Open; close, or go to the line above in the tree"),
    ("e", "Open the heaviest path"),
    ("a", "Annotate the function"),
    ("c", "Switch between callers and callees"),
    ("s", "Rank by self time, or by time with children"),
    ("r", "Switch between absolute and relative shares"),
    ("/, Esc", "Search; show all again"),
    ("n", "Show the notices"),
    ("q, Ctrl-C", "Quit"),
];
const RECORDED_KEYS: [(&str, &str); 1] = [("Tab", "Go to the next event")];
const LIVE_KEYS: [(&str, &str); 2] = [
    ("t", "Switch between the latest samples and the whole run"),
    ("space", "Freeze the view; sampling goes on"),
];

/// What the user has chosen. It outlasts the samples in view.
pub(super) struct Choices {
    pub(super) view: View,
    pub(super) tree: TreeOptions,
    /// What chose the samples.
    pub(super) filter: Filter,
    pub(super) is_live: bool,
    pub(super) search: String,
    pub(super) is_typing: bool,
    /// The ids of the nodes that are open.
    pub(super) opened: FxHashSet<u64>,
    pub(super) selected: usize,
    /// The id of the node that the selection follows when the order changes.
    followed: Option<u64>,
    pub(super) first_shown: usize,
    /// The widest value that each key has had, so that columns do not jump about.
    pub(super) widths: Vec<usize>,
    /// What covers the ranking, and the function if that is an annotation.
    pub(super) page: Option<(Page, Option<Subject>)>,
}

impl Choices {
    pub(super) fn new(view: View, filter: Filter, is_live: bool) -> Self {
        let direction = if view.children { Direction::Callees } else { Direction::Callers };
        Self {
            tree: view.tree.unwrap_or(TreeOptions { direction, ..TreeOptions::default() }),
            widths: vec![0; view.sort.len()],
            view,
            filter,
            is_live,
            search: String::new(),
            is_typing: false,
            opened: FxHashSet::default(),
            selected: 0,
            followed: None,
            first_shown: 0,
            page: None,
        }
    }
}

/// One line. Those of an open node follow it, one level deeper.
pub(super) struct Node {
    /// A hash of the names that lead to it, so it is the same in later samples.
    pub(super) id: u64,
    pub(super) depth: usize,
    /// Of all samples, and of the node above.
    pub(super) shares: [f64; 2],
    pub(super) what: What,
}

pub(super) enum What {
    /// With the text of each key.
    Entry(Entry, Vec<String>),
    Branch(Branch, String),
}

/// Why [`Browser::run`] has returned.
pub(super) enum Leave {
    Quit,
    Outdated,
    /// A key that chooses other samples.
    Key(Key),
}

pub(super) struct Browser<'a> {
    pub(super) choices: &'a mut Choices,
    pub(super) samples: &'a Samples,
    pub(super) annotator: &'a mut Annotator<'a>,
    pub(super) title: String,
    ranking: Ranking<'a>,
    pub(super) whole: Weight,
    pub(super) has_stacks: bool,
    pub(super) nodes: Vec<Node>,
    /// How many nodes are in view.
    pub(super) length: usize,
    /// The annotation below the ranking, and the id of its entry.
    pub(super) glimpse: Option<(u64, Page)>,
}

fn id_of(names: impl Hash) -> u64 {
    FxBuildHasher.hash_one(names)
}

impl<'a> Browser<'a> {
    pub(super) fn new(
        samples: &'a Samples,
        title: String,
        choices: &'a mut Choices,
        annotator: &'a mut Annotator<'a>,
    ) -> Self {
        let mut browser = Self {
            ranking: Ranking::new(samples, &choices.view.sort),
            whole: choices.view.whole(samples),
            has_stacks: samples.has_stacks(),
            choices,
            samples,
            annotator,
            title,
            nodes: Vec::new(),
            length: 1,
            glimpse: None,
        };
        browser.list();
        browser
    }

    pub(super) fn run(
        &mut self,
        display: &mut Display,
        mut is_outdated: impl FnMut() -> bool,
    ) -> Result<Leave> {
        if let Some((page, Some(subject))) = &mut self.choices.page {
            let Page { first, visited, .. } = *page;
            *page = Page {
                first,
                visited,
                ..subject.page(self.samples, self.annotator, display.width)
            };
        }
        display.mark_stale();
        loop {
            if display.is_due() {
                self.paint(display)?;
            }
            match display.key(POLL)? {
                Some(key) => {
                    if let Some(leave) = self.press(key, display)? {
                        return Ok(leave);
                    }
                }
                None if is_outdated() => return Ok(Leave::Outdated),
                None => {}
            }
        }
    }

    /// Makes the nodes anew, and finds those that were open and selected.
    fn list(&mut self) {
        let Self { choices, ranking, whole, .. } = self;
        ranking.sort(choices.view.children);
        let wanted = choices.search.to_lowercase();
        let node = |entry: &Entry| {
            let weight = choices.view.weight_of(entry);
            let share = weight.share_of(*whole);
            if weight.samples == 0 || share < choices.view.least_share {
                return None;
            }
            let text = |&key: &SortKey| {
                let value = ranking.value(entry, key);
                value.as_bytes().map(printable).or(value.as_u64().map(|id| id.to_string()))
            };
            let cells: Vec<_> =
                ranking.keys().iter().map(|key| text(key).unwrap_or_default()).collect();
            let is_wanted =
                wanted.is_empty() || cells.iter().any(|cell| cell.to_lowercase().contains(&wanted));
            is_wanted.then(|| Node {
                id: id_of(&cells),
                depth: 0,
                shares: [share; 2],
                what: What::Entry(*entry, cells),
            })
        };
        self.nodes = ranking.entries().iter().filter_map(node).collect();
        for node in &self.nodes {
            let What::Entry(_, cells) = &node.what else { continue };
            for (width, cell) in self.choices.widths.iter_mut().zip(cells) {
                *width = width_of(cell).max(*width);
            }
        }
        let mut at = 0;
        while let Some(node) = self.nodes.get(at) {
            if self.choices.opened.contains(&node.id) {
                self.open(at);
            }
            at += 1;
        }
        let followed = self.nodes.iter().position(|node| Some(node.id) == self.choices.followed);
        self.choices.selected =
            followed.unwrap_or(self.choices.selected).min(self.nodes.len().saturating_sub(1));
    }

    fn list_from_the_top(&mut self) {
        (self.choices.selected, self.choices.followed) = (0, None);
        self.list();
    }

    /// How many lines stand under a node.
    fn below(&self, at: usize) -> usize {
        self.nodes[at + 1..].iter().take_while(|node| node.depth > self.nodes[at].depth).count()
    }

    /// The entry that the selection stands under.
    pub(super) fn selected_entry(&self) -> Option<usize> {
        self.nodes.get(..=self.choices.selected)?.iter().rposition(|node| node.depth == 0)
    }

    /// Says whether it has lines under it now.
    fn open(&mut self, at: usize) -> bool {
        let Node { id, depth, .. } = self.nodes[at];
        self.choices.opened.insert(id);
        if self.below(at) > 0 {
            return true;
        }
        let parent = match &self.nodes[at].what {
            What::Entry(entry, _) => {
                &self.ranking.tree(entry, self.choices.tree.direction, !self.choices.view.children)
            }
            What::Branch(branch, _) => branch,
        };
        let node = |branch: Branch| {
            let frame = self.ranking.frame(&branch);
            let mark = if frame.kind == FrameKind::Inlined { " (inlined)" } else { "" };
            Node {
                id: id_of((id, &frame.name, &frame.module)),
                depth: depth + 1,
                shares: [self.whole, parent.weight()].map(|of| branch.weight().share_of(of)),
                what: What::Branch(branch, printable(&frame.name) + mark),
            }
        };
        let nodes: Vec<_> = self.ranking.branches(parent).into_iter().map(node).collect();
        self.nodes.splice(at + 1..at + 1, nodes);
        self.below(at) > 0
    }

    /// Says whether it was open.
    fn close(&mut self, at: usize) -> bool {
        let lines = self.below(at);
        for node in self.nodes.drain(at + 1..at + 1 + lines) {
            self.choices.opened.remove(&node.id);
        }
        self.choices.opened.remove(&self.nodes[at].id)
    }

    /// The function of a node, in the tasks of its entry. An entry is a function only if the keys say so.
    pub(super) fn subject(&self, at: usize) -> Option<Subject> {
        let What::Entry(entry, _) = &self.nodes[self.selected_entry()?].what else { return None };
        let keys = self.ranking.keys();
        let frame = match &self.nodes[at].what {
            What::Branch(branch, _) => self.ranking.frame(branch),
            What::Entry(..) if !keys.contains(&SortKey::Symbol) => return None,
            What::Entry(..) => {
                self.ranking.frame(&self.ranking.tree(entry, Direction::Callers, false))
            }
        };
        let mut filter = self.choices.filter.clone();
        filter.events = vec![self.samples.event().to_owned()];
        (filter.symbols, filter.modules) = (vec![frame.name.clone()], vec![frame.module.clone()]);
        for &key in keys {
            let value = self.ranking.value(entry, key);
            match (key, value.as_bytes(), value.as_u64().map(|id| id as u32)) {
                // A task without a name goes by its number, as `:1234`.
                (SortKey::Comm, Some(name), _) if !name.starts_with(b":") => {
                    filter.comms = vec![name.into()]
                }
                (SortKey::Pid, _, Some(pid)) => filter.pids = vec![pid],
                (SortKey::Tid, _, Some(tid)) => filter.tids = vec![tid],
                (SortKey::Cpu, _, Some(cpu)) => filter.cpus = cpu.to_string().parse().ok(),
                _ => {}
            }
        }
        Some(Subject { frame: frame.clone(), filter })
    }

    fn press(&mut self, key: Key, display: &mut Display) -> Result<Option<Leave>> {
        let is_live = self.choices.is_live;
        let key = if key == Key::Char(' ') && !is_live && !self.choices.is_typing {
            Key::PageDown
        } else {
            key
        };
        match (key, &mut self.choices.page) {
            (Key::Interrupt, _) => return Ok(Some(Leave::Quit)),
            (_, Some((page, _))) => {
                if !page.press(key, display) {
                    self.choices.page = None;
                }
            }
            _ if self.choices.is_typing || key == Key::Escape => self.type_key(key),
            (Key::Char('q'), _) => return Ok(Some(Leave::Quit)),
            (Key::Tab, _) if !is_live => return Ok(Some(Leave::Key(key))),
            (Key::Char('t' | ' '), _) if is_live => return Ok(Some(Leave::Key(key))),
            (Key::Char('/'), _) => self.choices.is_typing = true,
            (Key::Char('?'), _) => {
                let own = if is_live { &LIVE_KEYS[..] } else { &RECORDED_KEYS[..] };
                let (most, last) = KEYS.split_at(KEYS.len() - 2);
                self.choices.page = Some((Page::of_keys(&[most, own, last].concat()), None));
            }
            (Key::Char('n'), _) => self.choices.page = Some((Page::of_notices(display), None)),
            (Key::Char('r'), _) => self.choices.tree.relative ^= true,
            (Key::Char('s'), _) => {
                self.choices.view.children ^= true;
                self.list_from_the_top();
            }
            _ if self.nodes.is_empty() => {}
            (Key::Char('a'), _) => self.annotate(display)?,
            _ => self.press_on_node(key),
        }
        Ok(None)
    }

    fn press_on_node(&mut self, key: Key) {
        let at = self.choices.selected;
        self.choices.selected = key.moves(at, self.length, self.nodes.len() - 1).unwrap_or(at);
        match key {
            Key::Enter | Key::Char('+') => _ = self.close(at) || self.open(at),
            Key::Right | Key::Char('l') => _ = self.open(at),
            Key::Left | Key::Char('-' | 'h') if !self.close(at) => {
                let parent =
                    self.nodes[..at].iter().rposition(|node| node.depth < self.nodes[at].depth);
                self.choices.selected = parent.unwrap_or(at);
            }
            Key::Char('e') => _ = (at..).find(|&heaviest| !self.open(heaviest)),
            Key::Char('c') => self.turn_trees(),
            _ => {}
        }
        // At the top, the selection stays with whatever is hottest.
        let (at, id) = (self.choices.selected, self.nodes[self.choices.selected].id);
        self.choices.followed = (at > 0 || self.choices.opened.contains(&id)).then_some(id);
    }

    fn annotate(&mut self, display: &mut Display) -> Result<()> {
        let titled = |title: &str| Page { title: title.into(), ..Page::default() };
        self.choices.page = Some(match self.subject(self.choices.selected) {
            Some(subject) => {
                // A recording is read again for it.
                titled("Annotating...").show(display)?;
                display.mark_stale();
                (subject.page(self.samples, self.annotator, display.width), Some(subject))
            }
            None => (titled("This line is no function: open it, or add `symbol` to --sort"), None),
        });
        Ok(())
    }

    fn turn_trees(&mut self) {
        let entry = self.selected_entry().map(|at| self.nodes[at].id);
        let choices = &mut *self.choices;
        let shows_callers = choices.tree.direction == Direction::Callers;
        choices.tree.direction =
            if shows_callers { Direction::Callees } else { Direction::Callers };
        (choices.opened, choices.followed) = (entry.into_iter().collect(), entry);
        self.list();
    }

    fn type_key(&mut self, key: Key) {
        let choices = &mut *self.choices;
        match key {
            Key::Char(letter) => choices.search.push(letter),
            Key::Backspace => _ = choices.search.pop(),
            Key::Escape if !choices.search.is_empty() => {
                (choices.search, choices.is_typing) = (String::new(), false);
            }
            _ => return choices.is_typing = false,
        }
        self.list_from_the_top();
    }
}
