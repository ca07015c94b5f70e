//! `--collector`: the profiles of many hosts in place of a recording.

use std::path::Path;
use std::time::{Duration, SystemTime};

use perfscope_analyzers::Output;
use perfscope_analyzers::report::{Report, WallClock};
use perfscope_analyzers::samples::{Filter, Gathered, Label, Samples, SortKey, View};
use perfscope_remote::{Client, Merged, Query, parse_moment};

use super::options::SymbolArgs;
use crate::failure::Failure;
use crate::remote::ConnectionArgs;

const USUAL_SPAN: Duration = Duration::from_secs(3600);

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Collector")]
pub(super) struct FleetArgs {
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    selectors: Selectors,
}

#[derive(Clone, Default, PartialEq, clap::Args)]
struct Selectors {
    /// Only these hosts, as globs
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    host: Vec<String>,
    /// Only these containers, as globs or the starts of ids
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    container: Vec<String>,
    /// Only these cgroups and those below them, as globs
    #[arg(long, alias = "cgroups", value_name = "LIST", value_delimiter = ',')]
    cgroup: Vec<String>,
    /// Only these processes, as globs or pids
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    process: Vec<String>,
    /// From so long ago (15m, 2d), or a date (2026-01-02T05:13Z) [default: an hour before the end]
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Up to then [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// The profiles of this task, and not those that agents take by themselves
    #[arg(long, value_name = "ID")]
    task: Option<String>,
}

impl Selectors {
    fn query(&self, now: SystemTime) -> Result<Query, Failure> {
        let moment =
            |text: &Option<String>| text.as_ref().map(|text| parse_moment(text, now)).transpose();
        let mut query = Query::last(Duration::MAX);
        query.until = moment(&self.until)?;
        // A task has its own times.
        let usual = self.task.is_none().then(|| query.until.unwrap_or(now) - USUAL_SPAN);
        query.since = moment(&self.since)?.or(usual).unwrap_or(query.since);
        (query.hosts, query.containers) = (self.host.clone(), self.container.clone());
        (query.cgroups, query.processes) = (self.cgroup.clone(), self.process.clone());
        query.task.clone_from(&self.task);
        Ok(query)
    }

    /// Applies one side of a `diff`, such as `host=web-1,since=2h`. A key that is given twice makes a list.
    fn amended(&self, side: &Path) -> Result<Self, Failure> {
        let (side, mut amended, mut seen) = (side.to_string_lossy(), self.clone(), Vec::new());
        let misspelt = || {
            Failure::usage(format!(
                "'{side}' is not a selection: with --collector each side is KEY=VALUE,... \
                 of host, container, cgroup, process, since, until and task"
            ))
        };
        for pair in side.split(',') {
            let (key, value) =
                pair.split_once('=').filter(|pair| !pair.1.is_empty()).ok_or_else(misspelt)?;
            let is_new = !seen.contains(&key);
            seen.push(key);
            let list = |list: &mut Vec<String>| {
                list.retain(|_| !is_new);
                list.push(value.into());
            };
            match key {
                "host" => list(&mut amended.host),
                "container" => list(&mut amended.container),
                "cgroup" => list(&mut amended.cgroup),
                "process" => list(&mut amended.process),
                "since" if is_new => amended.since = Some(value.into()),
                "until" if is_new => amended.until = Some(value.into()),
                "task" if is_new => amended.task = Some(value.into()),
                _ => return Err(misspelt()),
            }
        }
        Ok(amended)
    }
}

/// A selection at a collector.
pub(super) struct Selection {
    pub(super) client: Client,
    query: Query,
}

impl FleetArgs {
    fn are_given(&self) -> Result<bool, Failure> {
        if self.connection.collector.is_none() && *self != Self::default() {
            return Err(Failure::usage(
                "--host, --since and the other options under Collector in --help need --collector",
            ));
        }
        Ok(self.connection.collector.is_some())
    }

    /// `None` without `--collector`.
    pub(super) fn selection(&self) -> Result<Option<Selection>, Failure> {
        let select = || self.select(self.selectors.query(SystemTime::now())?);
        self.are_given()?.then(select).transpose()
    }

    /// The two sides of a `diff`. With none given, the selection is compared with as long a time before it.
    pub(super) fn sides(
        &self,
        before: Option<&Path>,
        after: Option<&Path>,
    ) -> Result<Option<[Selection; 2]>, Failure> {
        if !self.are_given()? {
            return Ok(None);
        }
        let now = SystemTime::now();
        let side = |text| self.selectors.amended(text)?.query(now);
        let after = after.map_or_else(|| self.selectors.query(now), side)?;
        let before = match before {
            Some(text) => side(text)?,
            None if after.task.is_some() => {
                return Err(Failure::usage("say what to compare the task with, as in task=ID"));
            }
            None => {
                let mut before = after.clone();
                let length =
                    after.until.unwrap_or(now).duration_since(after.since).unwrap_or(USUAL_SPAN);
                (before.since, before.until) = (after.since - length, Some(after.since));
                before
            }
        };
        Ok(Some([self.select(before)?, self.select(after)?]))
    }

    fn select(&self, query: Query) -> Result<Selection, Failure> {
        Ok(Selection { client: self.connection.client()?, query })
    }
}

/// Whether a view tells apart what only a collector knows.
pub(super) fn needs_collector(view: &View) -> bool {
    view.sort.iter().any(|key| matches!(key, SortKey::Host | SortKey::Container))
        || view.labels.iter().any(|label| matches!(label, Label::Host | Label::Container))
}

impl Selection {
    pub(super) fn gathered(
        &self,
        merged: &Merged,
        samples: Vec<Samples>,
        output: &mut dyn Output,
    ) -> Gathered {
        let mut remarks = Report::new();
        remarks.note(merged.describe());
        for notice in merged.notices() {
            output.notice(&notice);
            remarks.note(notice);
        }
        Gathered::new(self.client.url().into(), samples, remarks, merged.summary())
    }

    /// Asks for no more detail than the filter and the view have use for.
    pub(super) fn merge(
        &self,
        filter: &Filter,
        view: &View,
        symbols: &SymbolArgs,
    ) -> Result<Merged, Failure> {
        let needs = |key, label| view.sort.contains(&key) || view.labels.contains(&label);
        if symbols.names_files() {
            return Err(Failure::usage(
                "the collector names the functions, so --symfs and --kallsyms do not apply",
            ));
        } else if view.sort.contains(&SortKey::Cpu)
            || filter.cpus.is_some()
            || filter.time_ns.is_some()
        {
            return Err(Failure::usage(
                "a collector's samples carry no CPU or time of their own; --since and --until choose profiles",
            ));
        }
        let mut query = self.query.clone();
        query.by_host = needs(SortKey::Host, Label::Host);
        query.by_container = needs(SortKey::Container, Label::Container);
        query.by_thread = needs(SortKey::Pid, Label::Pid)
            || needs(SortKey::Tid, Label::Tid)
            || !(filter.pids.is_empty() && filter.tids.is_empty());
        (query.inlines, query.lines) =
            (symbols.inline, view.sort.iter().any(|key| key.needs_lines()));
        let merged = self.client.merge(&query)?;
        if merged.is_empty() {
            let notes: String = merged.notes().iter().map(|note| format!("; {note}")).collect();
            let date = |time| format!("{:.19} UTC", WallClock::from(time).to_string());
            let (since, until) = (date(query.since), query.until.map_or("now".into(), date));
            return Err(Failure::new(format!(
                "{} has no profile in that selection, from {since} to {until}; \
                 widen --since, or see `perfscope task hosts`{notes}",
                self.client.url()
            )));
        }
        Ok(merged)
    }
}
