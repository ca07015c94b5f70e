//! From sums to result lines: the mean of several runs, its spread, and the tables.

use perfscope_core::counters::{Count, Counter, Tally};

use super::derived::{self, Derived};
use super::metric::{self, Metric};
use super::{Counts, CpuGroup, Split, Stat};
use crate::report::{Cell, Column, Report, Table};
use crate::{TaskName, row};

/// One counter on one CPU or thread, or on all.
pub(super) struct Line<'a> {
    pub(super) counter: &'a Counter,
    pub(super) instance: Option<u32>,
    pub(super) group: Option<&'a CpuGroup>,
    pub(super) task: TaskName,
    pub(super) count: Count,
    pub(super) spread: Option<f64>,
    pub(super) running_ns: u64,
    pub(super) running_share: f64,
    pub(super) slices: Vec<Count>,
    pub(super) metric: Option<Metric>,
}

pub(super) struct Results<'a> {
    pub(super) lines: Vec<Line<'a>>,
    pub(super) derived: Vec<Derived<'a>>,
    pub(super) split: Split,
    pub(super) cpu_groups: &'a [CpuGroup],
    pub(super) has_slices: bool,
    pub(super) runs: usize,
    /// The end of the interval, counted from the start.
    pub(super) time_ns: Option<u64>,
    pub(super) elapsed: Mean,
    pub(super) user_and_system: Option<[Mean; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Mean {
    pub(super) value: u64,
    /// The standard error of the mean as a fraction of it, if there are several values.
    pub(super) spread: Option<f64>,
}

impl Mean {
    fn of(values: impl Iterator<Item = u64>) -> Option<Self> {
        let values: Vec<u64> = values.collect();
        let (count, sum) =
            (values.len() as u128, values.iter().map(|&v| u128::from(v)).sum::<u128>());
        let value = (sum + count / 2).checked_div(count)? as u64;
        let (count, mean) = (count as f64, sum as f64 / count as f64);
        let squares: f64 = values.iter().map(|&value| (value as f64 - mean).powi(2)).sum();
        let error = (squares / (count - 1.0) / count).sqrt();
        let spread = (values.len() > 1).then_some(if sum == 0 { 0.0 } else { error / mean });
        Some(Self { value, spread })
    }
}

impl Line<'_> {
    /// The count in the counter's unit.
    pub(super) fn value(&self) -> Option<f64> {
        self.count.value().map(|count| count as f64 * self.counter.scale)
    }
}

impl<'a> Results<'a> {
    pub(super) fn new(stat: &'a Stat, runs: &[Counts], time_ns: Option<u64>) -> Self {
        let mut lines = Vec::new();
        for (&(instance, index), first) in runs.iter().take(1).flat_map(|run| &run.sums) {
            let tallies =
                || runs.iter().filter_map(|run| Some(run.sums.get(&(instance, index))?.tally));
            let mean = Mean::of(tallies().filter_map(|tally| tally.count().value()));
            let mut all = Tally::default();
            tallies().for_each(|tally| all.merge(&tally));
            lines.push(Line {
                counter: &stat.counters[index],
                instance,
                group: instance.and_then(|at| stat.cpu_groups.get(at as usize)),
                task: first.task,
                count: mean.map_or(all.count(), |mean| Count::Value(mean.value)),
                spread: mean.and_then(|mean| mean.spread),
                running_ns: all.running_ns() / runs.len() as u64,
                running_share: all.running_share(),
                slices: first.slices.iter().map(Tally::count).collect(),
                metric: None,
            });
        }
        let elapsed = Mean::of(runs.iter().map(|run| run.elapsed_ns));
        let elapsed = elapsed.unwrap_or(Mean { value: 0, spread: None });
        for peers in lines.chunk_by_mut(|a, b| a.instance == b.instance) {
            for at in 0..peers.len() {
                peers[at].metric = metric::of(&peers[at], peers, elapsed.value);
            }
        }
        let times = || runs.iter().filter_map(|run| run.times);
        let (user, system) =
            (Mean::of(times().map(|t| t.user_ns)), Mean::of(times().map(|t| t.system_ns)));
        Self {
            derived: derived::of(&stat.metrics, &lines),
            lines,
            split: stat.split,
            cpu_groups: &stat.cpu_groups,
            has_slices: stat.period_ns.is_some(),
            runs: runs.len(),
            time_ns,
            elapsed,
            user_and_system: user.zip(system).map(Into::into),
        }
    }

    pub(super) fn report(&self, hidden_in_text: bool) -> Report {
        let mut times = Table::new("time")
            .with_columns(["elapsed_ns", "user_ns", "system_ns"].map(Column::counter))
            .with_columns(["spread", "runs"].map(Column::gauge));
        let [user, system] =
            [0, 1].map(|at| self.user_and_system.map(|t| Cell::Nanos(t[at].value)));
        let spread = self.elapsed.spread.map(Cell::Share);
        times.push(row![Cell::Nanos(self.elapsed.value), user, system, spread, self.runs]);
        let hide = |table: Table| if hidden_in_text { table.hidden_in_text() } else { table };
        let metrics = (!self.derived.is_empty()).then(|| self.metric_table());
        let tables = [Some(self.counter_table()), metrics, Some(times)];
        tables.into_iter().flatten().map(hide).fold(Report::new(), Report::with)
    }

    /// The columns that say when and where, and whether each applies.
    fn place_columns(&self) -> [(bool, Column); 8] {
        let by_group = !self.cpu_groups.is_empty();
        let by_core = self.cpu_groups.iter().any(|group| group.die_and_core.is_some());
        [
            (self.time_ns.is_some(), Column::detail("time_ns")),
            (self.split == Split::Cpu && !by_group, Column::key("cpu")),
            (by_group, Column::key("socket")),
            (by_core, Column::key("die")),
            (by_core, Column::key("core")),
            (by_group, Column::detail("cpus")),
            (self.split == Split::Thread, Column::key("tid")),
            (self.split == Split::Thread, Column::key("comm")),
        ]
    }

    /// A table that begins with those, and has the `columns` that apply.
    fn table(&self, name: &'static str, columns: &[(bool, Column)]) -> Table {
        let all = self.place_columns().into_iter().chain(columns.iter().cloned());
        Table::new(name).with_columns(all.filter(|(is_used, _)| *is_used).map(|(_, column)| column))
    }

    fn push<'c>(
        &self,
        table: &mut Table,
        line: &Line<'_>,
        columns: &[(bool, Column)],
        cells: impl IntoIterator<Item = Cell<'c>>,
    ) {
        let (die, core) = line.group.and_then(|group| group.die_and_core).unzip();
        let place = row![
            self.time_ns.map(Cell::Time),
            line.instance,
            line.group.map(|group| group.socket),
            die,
            core,
            line.group.map(|group| group.cpus.len()),
            line.instance,
            line.instance.map(|_| line.task),
        ];
        let place = place.into_iter().zip(self.place_columns()).filter(|(_, used)| used.0);
        let cells = cells.into_iter().zip(columns).filter(|(_, used)| used.0);
        table.push(place.map(|(cell, _)| cell).chain(cells.map(|(cell, _)| cell)));
    }

    fn metric_table(&self) -> Table {
        let columns = [
            (true, Column::key("name")),
            (self.derived.iter().any(|one| one.metric.pmu.is_some()), Column::key("pmu")),
            (true, Column::gauge("value")),
            (true, Column::detail("unit")),
            (true, Column::detail("status")),
            (true, Column::gauge("running_share")),
        ];
        let mut table = self.table("metric", &columns);
        for Derived { metric, line, value, running_share } in &self.derived {
            let status = status(value.err().unwrap_or(Count::Value(0)));
            let share = value.ok().map(|_| Cell::Share(*running_share));
            let cells = row![metric.name, metric.pmu, value.ok(), metric.unit, status, share];
            self.push(&mut table, &self.lines[*line], &columns, cells);
        }
        table
    }

    fn counter_table(&self) -> Table {
        let has_cgroups = self.lines.iter().any(|line| line.counter.cgroup.is_some());
        let has_filters = self.lines.iter().any(|line| line.counter.request.filter.is_some());
        let columns = [
            (true, Column::key("event")),
            (has_filters, Column::key("filter")),
            (has_cgroups, Column::key("cgroup")),
            (true, Column::counter("count")),
            (true, Column::detail("status")),
            (true, Column::counter("value")),
            (true, Column::detail("unit")),
            (true, Column::gauge("running_share")),
            (true, Column::gauge("metric")),
            (true, Column::detail("metric_unit")),
            (self.runs > 1, Column::gauge("spread")),
            (self.has_slices, Column::detail("slices")),
        ];
        let mut table = self.table("counter", &columns);
        for line in &self.lines {
            let share = match line.count {
                Count::Value(_) => Some(line.running_share),
                Count::NotCounted => Some(0.0),
                Count::NotSupported => None,
            };
            let slices: Vec<Cell<'_>> =
                line.slices.iter().map(|slice| slice.value().into()).collect();
            let cells = row![
                line.counter.name(),
                line.counter.request.filter.as_ref(),
                line.counter.cgroup.as_ref(),
                line.count.value(),
                status(line.count),
                line.value(),
                &line.counter.unit,
                share.map(Cell::Share),
                line.metric.map(|metric| metric.value),
                line.metric.map(|metric| metric.unit),
                line.spread.map(Cell::Share),
                slices,
            ];
            self.push(&mut table, line, &columns, cells);
        }
        table
    }
}

fn status(count: Count) -> &'static str {
    match count {
        Count::Value(_) => "counted",
        Count::NotCounted => "not counted",
        Count::NotSupported => "not supported",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spread_is_the_standard_error_of_the_mean() {
        let mean = Mean::of([90, 110].into_iter());
        assert_eq!(mean, Some(Mean { value: 100, spread: Some(0.1) }));
        assert_eq!(Mean::of([7].into_iter()), Some(Mean { value: 7, spread: None }));
    }
}
