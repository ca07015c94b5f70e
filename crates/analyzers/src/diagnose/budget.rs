//! Each thread's time, in parts that add up to its lifetime.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use super::cause::Activity;
use super::quota::{Quotas, Suspect};
use crate::report::{Cell, Column, Table};
use crate::task_model::Thread;
use crate::{TaskName, row};

/// The threads that have a row of their own. The least busy of those that have ended share one.
const MAX_ROWS: usize = if cfg!(test) { 200 } else { 20_000 };
const ROWS_IN_TEXT: usize = 3;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Part {
    User,
    Syscall,
    Fault,
    Kernel,
    RunQueue,
    Throttled,
    Disk,
    Lock,
    Task,
    Sleep,
    Unknown,
}

/// The column, its heading in text, and the label in a timeline, in the order of [`Part`].
const PARTS: [(&str, &str, &str); 11] = [
    ("user", "user", "user code"),
    ("syscall", "syscall", "system calls"),
    ("page_fault", "fault", "page faults"),
    ("kernel", "kernel", "other kernel work"),
    ("run_queue", "queue", "waiting for a CPU"),
    ("throttled", "quota", "throttled"),
    ("disk", "disk", "waiting for a disk"),
    ("lock", "lock", "waiting for a lock"),
    ("task", "task", "waiting for a task"),
    ("sleep", "sleep", "sleeping"),
    ("unknown", "unseen", "unknown"),
];

impl Part {
    pub(super) fn of(activity: Activity) -> Self {
        match activity {
            Activity::Unknown => Self::Unknown,
            Activity::User | Activity::Unsampled => Self::User,
            Activity::Syscall | Activity::HiddenKernel => Self::Syscall,
            Activity::Fault => Self::Fault,
            Activity::Kernel => Self::Kernel,
            Activity::Queue(..) => Self::RunQueue,
            Activity::Throttled => Self::Throttled,
            Activity::Disk(_) => Self::Disk,
            Activity::Lock(_) => Self::Lock,
            Activity::Sleep(_) => Self::Sleep,
        }
    }

    pub(super) fn label(self) -> &'static str {
        PARTS[self as usize].2
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Budget {
    parts_ns: [u64; PARTS.len()],
    /// The parts of `RunQueue` that may turn out to be `Throttled`.
    suspected_ns: Vec<(Suspect, u64)>,
}

impl Budget {
    #[inline]
    pub(super) fn add(&mut self, part: Part, spent_ns: u64) {
        self.parts_ns[part as usize] = self.parts_ns[part as usize].saturating_add(spent_ns);
    }

    pub(super) fn suspect(&mut self, suspect: Suspect, spent_ns: u64) {
        match self.suspected_ns.iter_mut().find(|(known, _)| *known == suspect) {
            Some((_, total_ns)) => *total_ns += spent_ns,
            None => self.suspected_ns.push((suspect, spent_ns)),
        }
    }

    pub(super) fn busy_ns(&self) -> u64 {
        sum(&self.parts_ns[..=Part::Lock as usize])
    }

    fn merge(&mut self, other: &Self) {
        for (own_ns, spent_ns) in self.parts_ns.iter_mut().zip(other.parts_ns) {
            *own_ns = own_ns.saturating_add(spent_ns);
        }
        other.suspected_ns.iter().for_each(|&(suspect, spent_ns)| self.suspect(suspect, spent_ns));
    }

    fn settle(&mut self, quotas: &Quotas) {
        for (_, spent_ns) in self.suspected_ns.iter().filter(|(it, _)| quotas.is_quota(*it)) {
            self.parts_ns[Part::RunQueue as usize] -= spent_ns;
            self.parts_ns[Part::Throttled as usize] += spent_ns;
        }
    }
}

fn sum(times_ns: &[u64]) -> u64 {
    times_ns.iter().fold(0, |sum, &time_ns| sum.saturating_add(time_ns))
}

/// The budgets for the next report.
#[derive(Debug, Default)]
pub(super) struct Budgets {
    rows: Vec<(Thread, Budget)>,
    others: Budget,
}

impl Budgets {
    pub(super) fn add(&mut self, thread: Thread, budget: Budget) {
        if sum(&budget.parts_ns) > 0 {
            self.rows.push((thread, budget));
        }
        if self.rows.len() > MAX_ROWS {
            self.sort();
            self.rows.drain(MAX_ROWS / 2..).for_each(|(_, budget)| self.others.merge(&budget));
        }
    }

    /// How many of these threads have no row.
    pub(super) fn missing(&self, tids: impl Iterator<Item = u32>) -> usize {
        let known: FxHashSet<_> = self.rows.iter().filter_map(|(thread, _)| thread.tid).collect();
        tids.filter(|tid| !known.contains(tid)).count()
    }

    fn sort(&mut self) {
        self.rows
            .sort_by_cached_key(|(thread, budget)| (Reverse(budget.busy_ns()), thread.kernel_tid));
    }

    /// Empties it into the table `thread`, busiest first. Text shows shares, and only of parts that matter.
    pub(super) fn take_table(&mut self, quotas: &Quotas) -> Table {
        self.sort();
        let Self { mut rows, others } = std::mem::take(self);
        let nobody = Thread { name: TaskName::new(b"[other]"), ..Thread::default() };
        rows.extend((sum(&others.parts_ns) > 0).then_some((nobody, others)));
        rows.iter_mut().for_each(|(_, budget)| budget.settle(quotas));

        let mut table = Table::new("thread")
            .title("Each thread's time, busiest first")
            .top(ROWS_IN_TEXT)
            .with_columns([Column::key("comm"), Column::key("pid").hidden_in_text()])
            .with_columns([Column::key("tid"), Column::counter("lifetime_ns")]);
        for (part, (name, heading, _)) in PARTS.into_iter().enumerate() {
            let matters = |(_, budget): &(Thread, Budget)| {
                budget.parts_ns[part] >= sum(&budget.parts_ns).div_ceil(200)
            };
            let share = Column::gauge(format!("{name}_share")).heading(heading);
            let is_shown = rows.iter().take(ROWS_IN_TEXT).any(matters);
            table = table
                .column(Column::counter(format!("{name}_ns")).hidden_in_text())
                .column(if is_shown { share } else { share.hidden_in_text() });
        }
        for (thread, budget) in rows {
            let lifetime_ns = sum(&budget.parts_ns);
            let mut cells = row![thread.name, thread.pid, thread.tid, Cell::Nanos(lifetime_ns)];
            for spent_ns in budget.parts_ns {
                cells.extend([Cell::Nanos(spent_ns), Cell::share(spent_ns, lifetime_ns)]);
            }
            table.push(cells);
        }
        table
    }
}
