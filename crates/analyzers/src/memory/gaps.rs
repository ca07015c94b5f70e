//! Whether allocations went unseen, so that a report's numbers are too low.

use perfscope_core::SideBand;
use rustc_hash::FxHashSet;

use crate::TaskName;
use crate::probes::HeapGap;
use crate::report::Column;

/// The most processes that a note names.
const NAMED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Gaps {
    /// The running processes whose allocators are not probed.
    hidden: FxHashSet<u32>,
    named: Vec<(u32, TaskName, HeapGap)>,
    has_more: bool,
    /// The calls whose blocks were not seen, as of the last report.
    unseen: u64,
    in_interval: bool,
    in_last_interval: bool,
    in_run: bool,
}

impl Gaps {
    /// The column that says whether a row's numbers lack some allocations.
    pub(super) fn column(is_partial: bool) -> Column {
        let column = Column::detail("partial");
        if is_partial { column } else { column.hidden_in_text() }
    }

    pub(super) fn add(&mut self, pid: u32, name: TaskName, gap: HeapGap) {
        self.in_interval = true;
        self.hidden.extend((gap == HeapGap::Hidden).then_some(pid));
        if !self.named.iter().any(|&(other, _, its)| (other, its) == (pid, gap)) {
            self.has_more |= self.named.len() == NAMED;
            self.named.extend((!self.has_more).then_some((pid, name, gap)));
        }
    }

    pub(super) fn lost(&mut self) {
        self.in_interval = true;
    }

    pub(super) fn observe(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::Fork { pid, parent_pid, .. } if self.hidden.contains(&parent_pid) => {
                self.hidden.insert(pid);
            }
            SideBand::Exit { pid, tid } | SideBand::Name { pid, tid, exec: true, .. }
                if pid == tid =>
            {
                self.hidden.remove(&pid);
            }
            _ => {}
        }
    }

    /// `unseen` counts from the start of the run.
    pub(super) fn end_interval(&mut self, unseen: u64) {
        self.in_last_interval = self.in_interval || unseen > self.unseen;
        self.in_run |= self.in_last_interval;
        (self.in_interval, self.unseen) = (!self.hidden.is_empty(), unseen);
    }

    /// Of the interval that was ended last.
    pub(super) fn is_interval_partial(&self) -> bool {
        self.in_last_interval
    }

    pub(super) fn is_run_partial(&self) -> bool {
        self.in_run
    }

    pub(super) fn notes(&self) -> impl Iterator<Item = String> {
        let describe = |(pid, name, gap): &(u32, TaskName, HeapGap)| {
            let name = String::from_utf8_lossy(name.or_unknown());
            match gap {
                HeapGap::Late => {
                    format!("partial: {name} ({pid}) began before its allocator could be probed")
                }
                HeapGap::Hidden => {
                    format!("partial: the allocator of {name} ({pid}) could not be probed")
                }
            }
        };
        let more = self.has_more.then(|| "partial: more processes were not seen whole".to_owned());
        let unseen = (self.unseen > 0).then(|| {
            format!("partial: the blocks of {} calls are left out, as their address or size could not be seen", self.unseen)
        });
        self.named.iter().map(describe).chain(more).chain(unseen)
    }
}
