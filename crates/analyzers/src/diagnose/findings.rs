//! From the time of each cause to ranked findings, one of each kind.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::cause::{Activity, Cause, Kind, Rival, Tally, Until};
use super::culprit::{Namer, Place, task};
use crate::render::scaled;
use crate::report::{Cell, Column, Table, Unit};
use crate::{Context, row};

/// A kind with less of the time than this is no finding.
const LEAST_SHARE: f64 = 0.01;
/// Text gives only the share of findings below this, and of those after the first few.
const LEAST_SHARE_IN_FULL: f64 = 0.05;
const MOST_IN_FULL: usize = 3;
/// A summary says how much it speaks for, if that is less than this of its kind.
const NEARLY_ALL: f64 = 0.8;

/// One cause, with its names.
pub(super) struct Line {
    pub(super) cause: Cause,
    pub(super) spent_ns: u64,
    tally: Tally,
    place: Place,
    predicate: String,
}

impl Line {
    pub(super) fn new(
        cause: Cause,
        spent_ns: u64,
        tally: Tally,
        namer: &mut Namer<'_>,
        cx: &mut Context<'_>,
    ) -> Self {
        let mut place = namer.place(&cause, cx);
        let waiter_call = if cause.outsider { place.call.take() } else { None };
        // Only the target is sampled.
        let predicate = match cause.activity {
            Activity::Unsampled if cause.outsider => "runs".into(),
            activity => namer.predicate(activity, &place),
        };
        place.call = place.call.or(waiter_call);
        Self { cause, spent_ns, tally, place, predicate }
    }

    fn subject(&self) -> String {
        let outside = if self.cause.outsider { ", outside the target," } else { "" };
        format!("{}{outside}", task(self.cause.task))
    }

    /// The sentence for the largest part of the largest kind.
    pub(super) fn gist(lines: &[Self]) -> Option<String> {
        let kinds = ranked(&lines.iter().collect::<Vec<_>>(), |line| line.cause.activity.kind());
        kinds.first().map(|(_, _, lines)| chief_of(lines).0.sentence())
    }

    /// Who does what, and where.
    fn sentence(&self) -> String {
        let (subject, predicate) = (self.subject(), &self.predicate);
        let Some(function) = &self.place.function else { return format!("{subject} {predicate}") };
        let names_call = self.place.call.as_ref().is_some_and(|call| predicate.ends_with(call));
        match self.cause.activity {
            _ if self.cause.outsider => {
                format!("{subject} {predicate} while {function} waits for it")
            }
            Activity::Queue(..) | Activity::Throttled => {
                format!("{subject} {predicate} while in {function}")
            }
            _ if names_call => format!("{subject} {predicate}, called from {function}"),
            _ => format!("{subject} {predicate} in {function}"),
        }
    }
}

/// The groups of `lines` by a key, largest first.
fn ranked<'a, K: Ord>(
    lines: &[&'a Line],
    key: impl Fn(&'a Line) -> Option<K>,
) -> Vec<(K, u64, Vec<&'a Line>)> {
    let mut groups: BTreeMap<K, Vec<&Line>> = BTreeMap::new();
    for (key, line) in lines.iter().filter_map(|&line| Some((key(line)?, line))) {
        groups.entry(key).or_default().push(line);
    }
    let mut groups: Vec<_> =
        groups.into_iter().map(|(key, lines)| (key, spent(&lines), lines)).collect();
    groups.sort_by_key(|&(_, spent_ns, _)| Reverse(spent_ns));
    groups
}

fn spent(lines: &[&Line]) -> u64 {
    lines.iter().fold(0, |sum, line| sum.saturating_add(line.spent_ns))
}

pub(super) fn duration(time_ns: u64) -> String {
    scaled(time_ns.into(), Unit::Nanoseconds)
}

/// What the findings are drawn from.
pub(super) struct Verdict<'a> {
    pub(super) lines: &'a [Line],
    /// The time that shares are of, that which was not seen included.
    pub(super) whole_ns: u64,
    /// What the holders of locks did while others waited.
    pub(super) holding: &'a [Line],
    /// What follows a command's name to give it the same target.
    pub(super) target: &'a str,
    pub(super) is_live: bool,
    pub(super) has_samples: bool,
    pub(super) sees_wakers: bool,
}

impl Verdict<'_> {
    fn share(&self, spent_ns: u64) -> f64 {
        spent_ns as f64 / self.whole_ns.max(1) as f64
    }

    fn percent(&self, spent_ns: u64) -> String {
        format!("{:.0}%", 100.0 * self.share(spent_ns))
    }

    pub(super) fn findings(&self, title: String, namer: &Namer<'_>, cx: &mut Context<'_>) -> Table {
        let all: Vec<_> = self.lines.iter().collect();
        let mut kinds = ranked(&all, |line| line.cause.activity.kind());
        kinds.retain(|&(_, spent_ns, _)| self.share(spent_ns) >= LEAST_SHARE);
        let large =
            kinds.iter().filter(|(_, ns, _)| self.share(*ns) >= LEAST_SHARE_IN_FULL).count();
        let mut table = Table::new("finding")
            .title(title)
            .top(large.clamp(1, MOST_IN_FULL))
            .with_columns([Column::key("kind"), Column::detail("summary"), Column::gauge("share")])
            .with_columns([Column::detail("next"), Column::counter("spent_ns").hidden_in_text()])
            .with_columns(["comm", "function"].map(|name| Column::detail(name).hidden_in_text()))
            .with_columns(["evidence", "stack"].map(Column::detail));
        for (kind, kind_ns, lines) in kinds {
            let (chief, chief_ns) = chief_of(&lines);
            let mut summary = chief.sentence();
            if (chief_ns as f64) < NEARLY_ALL * kind_ns as f64 {
                summary += &format!(" (the largest part, {})", self.percent(chief_ns));
            }
            let evidence = self.evidence(kind, &lines).into_iter().map(Cell::from).collect();
            table.push(row![
                kind.name(),
                summary + ".",
                Cell::share(kind_ns, self.whole_ns),
                self.next(chief, namer),
                Cell::Nanos(kind_ns),
                chief.cause.task,
                chief.place.function.as_ref(),
                Cell::List(evidence),
                chief.cause.stack.map(|stack| cx.stack_cell(Some(stack)))
            ]);
        }
        table
    }

    fn evidence(&self, kind: Kind, lines: &[&Line]) -> Vec<String> {
        // The path may hold only a part of a cause's time, and then has that part of its count.
        let whole_ns = |line: &Line| line.tally.own_ns.saturating_add(line.tally.followed_ns);
        let part = |line: &Line| (line.spent_ns as f64 / whole_ns(line) as f64).min(1.0);
        let counted: f64 = lines.iter().map(|line| line.tally.count as f64 * part(line)).sum();
        let all: u64 = lines.iter().map(|line| line.tally.count).sum();
        let is_part = counted < 0.98 * all as f64;
        let (count, about) = if is_part { (counted.round() as u64, "about ") } else { (all, "") };
        // A wait for another task may be made of several causes.
        let most_ns =
            |line: &Line| if line.tally.followed_ns > 0 { spent(lines) } else { line.spent_ns };
        let longest = |line: &&Line| line.tally.longest_ns.min(most_ns(line));
        let longest_ns = lines.iter().map(longest).max().unwrap_or(0);
        let mut facts = vec![duration(spent(lines))];
        match (kind, count) {
            (_, 0) => {}
            (Kind::Cpu | Kind::Syscall | Kind::PageFault, 1) => facts.push("1 sample".into()),
            (Kind::Cpu | Kind::Syscall | Kind::PageFault, _) => {
                facts.push(format!("{about}{count} samples"))
            }
            (_, 1) => facts.push(format!("1 wait of {}", duration(longest_ns))),
            _ => facts.push(format!("{about}{count} waits of up to {}", duration(longest_ns))),
        }
        let mut list = |lead: &str, least: usize, key: &dyn Fn(&Line) -> Option<String>| {
            let mut groups = ranked(lines, key);
            groups.retain(|&(_, spent_ns, _)| self.share(spent_ns) >= LEAST_SHARE);
            let parts =
                groups.iter().take(3).map(|(name, ns, _)| format!("{name} {}", self.percent(*ns)));
            if groups.len() >= least {
                facts.push(format!("{lead} {}", parts.collect::<Vec<_>>().join(", ")));
            }
        };
        let library = |line: &Line| line.place.library.clone().filter(|_| !line.cause.outsider);
        match kind {
            Kind::Cpu | Kind::PageFault => list("inside", 1, &library),
            Kind::RunQueue => list("behind", 2, &|line| match line.cause.activity {
                Activity::Queue(Rival::Own(name) | Rival::Other(name, _), _) => Some(task(name)),
                Activity::Queue(Rival::Idle, _) => Some("an idle CPU".into()),
                _ => None,
            }),
            Kind::Throttle => {}
            _ => list("calls", 2, &|line| line.place.call.clone()),
        }
        if !matches!(kind, Kind::RunQueue | Kind::Throttle) {
            list("from", 2, &|line| line.place.function.clone());
        }
        list("in threads", 2, &|line| Some(task(line.cause.task)));
        if let Some(holder) = Line::gist(self.holding).filter(|_| kind == Kind::Lock) {
            facts.push(format!("holding it, {holder}"));
        }
        facts
    }

    /// A recording can be given only to the analyzers whose events it holds.
    fn next(&self, chief: &Line, namer: &Namer<'_>) -> String {
        let command = match chief.cause.activity {
            Activity::User | Activity::Unsampled if !self.sees_wakers => "profile -g".into(),
            _ if !self.sees_wakers && self.is_live => {
                return format!("sudo perfscope diagnose {}", self.target);
            }
            _ if !self.sees_wakers => "profile -g".into(),
            Activity::Queue(..) => "rundelay --than 1ms".into(),
            Activity::Throttled => "rundelay --than 10ms".into(),
            _ if chief.cause.outsider
                && self.is_live
                && chief.cause.activity.kind() != Some(Kind::Io) =>
            {
                "offcpu --wakers".into()
            }
            Activity::Disk(_) | Activity::Lock(_) | Activity::Sleep(_) if !self.is_live => {
                "task-state --perins".into()
            }
            _ if !self.is_live && !self.has_samples => "oncpu".into(),
            Activity::Syscall if self.is_live => "syscalls".into(),
            Activity::Fault if self.is_live => "page-faults --by stack".into(),
            Activity::Disk(Some(device)) => format!("blktrace -d {}", namer.disk(device)),
            Activity::Disk(None) => "blktrace".into(),
            Activity::Sleep(Until::Timer) => "offcpu".into(),
            Activity::Lock(_) | Activity::Sleep(_) => "offcpu --wakers".into(),
            _ => "profile -g".to_owned(),
        };
        format!("perfscope {command} {}", self.target)
    }

    /// The table `cause`: the time of every finding, by thread name, function and what was done.
    pub(super) fn causes(&self) -> Table {
        let mut table = Table::new("cause")
            .title("Causes")
            .hidden_in_text()
            .with_columns([Column::gauge("share"), Column::counter("spent_ns")])
            .with_columns(["kind", "comm", "activity", "function", "in_target"].map(Column::key));
        let all: Vec<_> = self.lines.iter().collect();
        let groups = ranked(&all, |line| {
            let Cause { activity, task, outsider, .. } = line.cause;
            Some((activity.kind()?, task, &line.predicate, &line.place.function, !outsider))
        });
        for ((kind, name, predicate, function, in_target), spent_ns, _) in groups {
            let share = Cell::share(spent_ns, self.whole_ns);
            table.push(row![
                share,
                Cell::Nanos(spent_ns),
                kind.name(),
                name,
                predicate,
                function.as_ref(),
                in_target
            ]);
        }
        table
    }
}

/// The line that speaks for a finding, and the time of all that its sentence is true of.
fn chief_of<'a>(lines: &[&'a Line]) -> (&'a Line, u64) {
    let largest = |lines: Vec<&'a Line>, key: &dyn Fn(&'a Line) -> Option<(&'a [u8], bool)>| {
        ranked(&lines, key).into_iter().next().map_or(lines, |(_, _, lines)| lines)
    };
    let alike =
        largest(lines.to_vec(), &|line| Some((line.predicate.as_bytes(), line.cause.outsider)));
    let in_function =
        largest(alike.clone(), &|line| Some((line.place.function.as_ref()?.as_bytes(), false)));
    // Where a thread happened to be when it lost the CPU is not why it waits.
    let is_anywhere = matches!(lines[0].cause.activity, Activity::Queue(..) | Activity::Throttled);
    let chief_ns = spent(if is_anywhere { &alike } else { &in_function });
    let in_thread = largest(in_function, &|line| Some((&line.cause.task, false)));
    (in_thread.into_iter().max_by_key(|line| line.spent_ns).unwrap_or(lines[0]), chief_ns)
}
