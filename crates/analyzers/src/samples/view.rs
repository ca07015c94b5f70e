//! Samples as tables.

use super::set::{CUT, Row, file_name};
use super::{Direction, Entry, Label, Ranking, Samples, SortKey, Weigh, Weight};
use crate::render::printable;
use crate::report::{Cell, Column, FrameKind, Report, Table};
use crate::row;

const MAX_TREE_DEPTH: usize = 1024;
const MAX_TREE_ROWS: usize = 500_000;

/// How call trees are shown.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TreeOptions {
    /// Which way they grow.
    pub direction: Direction,
    /// Whether a branch's share is of its parent, and not of all samples.
    pub relative: bool,
    /// Branches below this fraction of all samples are left out.
    pub least_share: f64,
}

impl Default for TreeOptions {
    fn default() -> Self {
        Self { direction: Direction::Callees, relative: false, least_share: 0.005 }
    }
}

/// What to show of [`Samples`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct View {
    /// What to sum by.
    pub sort: Vec<SortKey>,
    /// Rank by total weight, and list callers that have no samples of their own.
    pub children: bool,
    /// Add the table `call_tree`.
    pub tree: Option<TreeOptions>,
    /// Entries below this fraction are left out.
    pub least_share: f64,
    /// Shares are of what the filter shows, and not of all tasks and functions.
    pub relative: bool,
    /// The rows that text shows.
    pub top: Option<usize>,
    /// Add each event's stacks, for exports.
    pub profiles: bool,
    /// What those weigh.
    pub weigh: Option<Weigh>,
    /// What to add to their names.
    pub labels: Vec<Label>,
}

impl Default for View {
    fn default() -> Self {
        Self {
            sort: vec![SortKey::Module, SortKey::Symbol],
            children: true,
            tree: None,
            least_share: 0.0,
            relative: false,
            top: None,
            profiles: true,
            weigh: None,
            labels: Vec::new(),
        }
    }
}

impl View {
    /// For each event a table: `function`, or `group` if the keys lack the symbol.
    pub fn report(&self, events: &[Samples]) -> Report {
        let mut report = Report::new();
        let (sampled, silent): (Vec<_>, Vec<_>) =
            events.iter().partition(|samples| samples.whole().samples > 0);
        for samples in &sampled {
            let mut ranking = Ranking::new(samples, &self.sort);
            ranking.sort(self.children);
            let whole = self.whole(samples);
            let is_listed = |entry: &&Entry| {
                let weight = self.weight_of(entry);
                weight.samples > 0 && weight.share_of(whole) >= self.least_share
            };
            let entries: Vec<_> = ranking.entries().iter().filter(is_listed).collect();
            report.push(self.ranking_table(&ranking, &entries, whole));
            if let Some(options) = self.tree {
                report.push(self.tree_table(&ranking, &entries, whole, options));
            }
            if self.profiles {
                report.push(samples.profile(self.weigh, &self.labels));
            }
        }
        match silent[..] {
            _ if sampled.is_empty() => report.note("there are no samples"),
            [] => {}
            [one] => report.note(format!("{} has no samples", printable(one.event().as_bytes()))),
            _ => report.note(format!("{} more events have no samples", silent.len())),
        }
        report
    }

    /// What shares are of.
    pub fn whole(&self, samples: &Samples) -> Weight {
        if self.relative { samples.shown() } else { samples.whole() }
    }

    /// What an entry is ranked by.
    pub fn weight_of(&self, entry: &Entry) -> Weight {
        if self.children { entry.total } else { entry.own }
    }

    /// A line that says what the samples are.
    pub fn title(&self, samples: &Samples) -> String {
        let (shown, whole) = (samples.shown(), samples.whole());
        let mut title = shown.samples.to_string();
        if shown != whole {
            title += &format!(" of {}", whole.samples);
        }
        title += &format!(" samples of {}", printable(samples.event().as_bytes()));
        if shown.period != shown.samples {
            title += &format!(", event count {}", shown.period);
        }
        title
    }

    fn ranking_table(&self, ranking: &Ranking<'_>, entries: &[&Entry], whole: Weight) -> Table {
        let samples = ranking.samples;
        let shown_if =
            |shown: bool, column: Column| if shown { column } else { column.hidden_in_text() };
        let has_totals = self.children && samples.has_stacks();
        let by_symbol = self.sort.contains(&SortKey::Symbol);
        let mut keys = self.sort.clone();
        keys.extend((by_symbol && !keys.contains(&SortKey::Module)).then_some(SortKey::Module));
        let key_column = |&key: &SortKey| {
            let is_blank = |cell: Cell<'_>| cell == Cell::Null || cell.as_bytes() == Some(b"");
            let says_nothing = entries.iter().all(|entry| is_blank(ranking.value(entry, key)));
            shown_if(self.sort.contains(&key) && !(says_nothing && by_symbol), key.column())
        };
        let mut table = Table::new(if by_symbol { "function" } else { "group" })
            .title(self.title(samples))
            .column(Column::key("event").hidden_in_text())
            .column(shown_if(has_totals, Column::gauge("total_share").heading("children%")))
            .column(Column::gauge("self_share").heading("self%"))
            .column(shown_if(has_totals, Column::counter("total").heading("children")))
            .column(Column::counter("self"))
            .with_columns(
                ["total_period", "self_period"].map(|name| Column::counter(name).hidden_in_text()),
            )
            .with_columns(keys.iter().map(key_column));
        for &entry in entries {
            let Entry { own, total, .. } = *entry;
            let share = |weight: Weight| Cell::Share(weight.share_of(whole));
            let weights = row![
                samples.event(),
                share(total),
                share(own),
                total.samples,
                own.samples,
                total.period,
                own.period
            ];
            table
                .push(weights.into_iter().chain(keys.iter().map(|&key| ranking.value(entry, key))));
        }
        let is_cut = |row: &&Row| {
            samples.frames(row).last().is_some_and(|&root| samples.names.resolve(root).name == CUT)
        };
        let cut: u64 = samples
            .rows
            .iter()
            .filter(is_cut)
            .map(|row| row.weight.samples)
            .fold(0, u64::saturating_add);
        if cut > 0 && has_totals {
            table.note(format!("{cut} stacks are cut, so the totals of outer callers are too low"));
        }
        match self.top {
            Some(rows) => table.top(rows),
            None => table,
        }
    }

    fn tree_table(
        &self,
        ranking: &Ranking<'_>,
        entries: &[&Entry],
        whole: Weight,
        options: TreeOptions,
    ) -> Table {
        let event = ranking.samples.event();
        let title = match (options.direction, self.children) {
            (Direction::Callers, _) => "what called each entry",
            (Direction::Callees, true) => "what each entry calls",
            (Direction::Callees, false) => "the paths to each entry, outermost caller first",
        };
        let of = if options.relative { "the line above them" } else { "all samples" };
        let mut table = Table::new("call_tree")
            .title(format!("{title}; shares are of {of}"))
            .column(Column::key("event").hidden_in_text())
            .column(Column::gauge("share"))
            .column(Column::counter("samples"))
            .with_columns(["module", "inlined"].map(|name| Column::detail(name).hidden_in_text()))
            .column(Column::key("symbol"));
        let is_drawn = |weight: Weight| weight.share_of(whole) >= options.least_share;
        // Each function of a stack has a tree of all the others, so the rows grow as the square of its depth.
        let (mut rows, mut is_cut) = (0, false);
        for &entry in entries.iter().take_while(|entry| is_drawn(self.weight_of(entry))) {
            if rows == MAX_TREE_ROWS {
                is_cut = true;
                break;
            }
            let root = ranking.tree(entry, options.direction, !self.children);
            // The paths can be deeper than the call stack allows, so there is no recursion.
            let mut pending = vec![(root, 0, whole)];
            while let Some((branch, depth, parent)) = pending.pop() {
                if depth > MAX_TREE_DEPTH || rows == MAX_TREE_ROWS {
                    is_cut = true;
                    continue;
                }
                rows += 1;
                let (frame, weight) = (ranking.frame(&branch), branch.weight());
                let share = weight.share_of(if options.relative { parent } else { whole });
                let name = match depth {
                    0 if !self.sort.contains(&SortKey::Symbol) => ranking.describe(entry).into(),
                    _ => Cell::from(&frame.name[..]),
                };
                let (module, inlined) =
                    (file_name(&frame.module), frame.kind == FrameKind::Inlined);
                table
                    .push(row![event, Cell::Share(share), weight.samples, module, inlined, name])
                    .indent(depth);
                let next = ranking.branches(&branch).into_iter().rev();
                let next = next.filter(|branch| is_drawn(branch.weight()));
                pending.extend(next.map(|branch| (branch, depth + 1, weight)));
            }
        }
        if is_cut {
            table.note(format!(
                "the trees end at {MAX_TREE_DEPTH} levels and {MAX_TREE_ROWS} rows; --symbols chooses the entries to draw"
            ));
        }
        table
    }
}

impl Ranking<'_> {
    /// An entry's keys on one line that is safe on a terminal.
    pub fn describe(&self, entry: &Entry) -> String {
        let word = |&key: &SortKey| {
            let value = self.value(entry, key);
            value.as_bytes().map(printable).or(value.as_u64().map(|id| id.to_string()))
        };
        let words: Vec<_> = self.keys().iter().filter_map(word).filter(|w| !w.is_empty()).collect();
        words.join("  ")
    }
}
