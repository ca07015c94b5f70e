//! `diff`: how shares moved between two runs.

use std::collections::BTreeMap;

use perfscope_core::{Error, Result};

use super::filter::names_event;
use super::{Ranking, Samples, SortKey, View, Weigh, Weight};
use crate::render::printable;
use crate::report::{Cell, Column, Report, Table};
use crate::row;

impl View {
    /// A table `diff` and a differential profile for each event that both runs have.
    ///
    /// Shares are compared, since two runs are rarely of one length. Runs of one event each are
    /// compared whatever the events are called.
    pub fn diff(&self, before: &[Samples], after: &[Samples]) -> Result<Report> {
        fn sampled(run: &[Samples]) -> Vec<&Samples> {
            run.iter().filter(|samples| samples.whole().samples > 0).collect()
        }
        let (mut before, after) = (sampled(before), sampled(after));
        let names = |run: &[&Samples]| match run {
            [] => "no samples".to_owned(),
            _ => printable(run.iter().map(|s| s.event()).collect::<Vec<_>>().join(", ").as_bytes()),
        };
        let held = format!("the first has {}, and the second {}", names(&before), names(&after));
        let is_single = before.len() == 1 && after.len() == 1;
        let mut report = Report::new();
        let mut unmatched = Vec::new();
        for new in after {
            let exact = before.iter().position(|old| old.event() == new.event());
            let is_like = |old: &&Samples| {
                names_event(old.event(), new.event()) || names_event(new.event(), old.event())
            };
            let Some(at) = exact.or(before.iter().position(is_like)).or(is_single.then_some(0))
            else {
                unmatched.push(new);
                continue;
            };
            let old = before.remove(at);
            report.push(self.diff_table(old, new)?);
            if self.profiles {
                let agreed = if old.weigh == new.weigh { new.weigh } else { Weigh::Period };
                let weigh = self.weigh.or(Some(agreed));
                let mut profile = new.profile(weigh, &self.labels);
                profile.compare_with(&old.profile(weigh, &self.labels));
                report.push(profile);
            }
        }
        if report.is_empty() {
            return Err(Error::input(format!("the runs have no event in common: {held}")));
        }
        unmatched.extend(before);
        if !unmatched.is_empty() {
            report.note(format!("only one run has {}", names(&unmatched)));
        }
        Ok(report)
    }

    fn diff_table(&self, old: &Samples, new: &Samples) -> Result<Table> {
        // By a key that only one run has, such as the binary beside folded stacks, no rows would match.
        let rankings = [old, new].map(|samples| Ranking::new(samples, &self.sort));
        let has = |ranking: &Ranking<'_>, key| {
            let unknown = [Cell::Null, Cell::from(&b""[..])];
            ranking.entries().iter().any(|entry| !unknown.contains(&ranking.value(entry, key)))
        };
        let (sort, one_sided): (Vec<SortKey>, Vec<SortKey>) =
            self.sort.iter().partition(|&&key| has(&rankings[0], key) == has(&rankings[1], key));
        let one_sided = one_sided.iter().map(|key| key.name()).collect::<Vec<_>>().join(" or ");
        if sort.is_empty() && !one_sided.is_empty() {
            return Err(Error::input(format!(
                "one run names no {one_sided}, so they cannot be compared by it; use --sort symbol"
            )));
        }
        let rankings = match one_sided.is_empty() {
            true => rankings,
            false => [old, new].map(|samples| Ranking::new(samples, &sort)),
        };
        let mut merged: BTreeMap<String, (Vec<Cell<'_>>, [Weight; 2])> = BTreeMap::new();
        for (side, ranking) in rankings.iter().enumerate() {
            for entry in ranking.entries().iter().filter(|entry| self.weight_of(entry).samples > 0)
            {
                let keys: Vec<_> = sort.iter().map(|&key| ranking.value(entry, key)).collect();
                let row = merged.entry(format!("{keys:?}")).or_insert((keys, Default::default()));
                row.1[side] += self.weight_of(entry);
            }
        }
        let wholes = [self.whole(old), self.whole(new)];
        let shares = |weights: [Weight; 2]| [0, 1].map(|side| weights[side].share_of(wholes[side]));
        let change = |weights| shares(weights)[1] - shares(weights)[0];
        let mut rows: Vec<_> = merged.into_values().collect();
        rows.retain(|row| change(row.1).abs() >= self.least_share);
        rows.sort_by(|a, b| change(b.1).abs().total_cmp(&change(a.1).abs()));

        let mut table = Table::new("diff")
            .title(format!("before: {}; after: {}", self.title(old), self.title(new)))
            .column(Column::key("event").hidden_in_text())
            .column(Column::gauge("before_share").heading("before%"))
            .column(Column::gauge("after_share").heading("after%"))
            .column(Column::gauge("delta"))
            .with_columns(["before", "after"].map(Column::counter))
            .with_columns(sort.iter().map(|key| key.column()));
        if !one_sided.is_empty() {
            table.note(format!("one run names no {one_sided}, so rows are not told apart by it"));
        }
        for (keys, weights) in rows {
            let [before, after] = shares(weights).map(Cell::Share);
            let delta = Cell::Share(change(weights));
            let numbers =
                row![new.event(), before, after, delta, weights[0].samples, weights[1].samples];
            table.push(numbers.into_iter().chain(keys));
        }
        Ok(match self.top {
            Some(rows) => table.top(rows),
            None => table,
        })
    }
}
