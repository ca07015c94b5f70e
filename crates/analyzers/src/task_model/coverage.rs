//! How much of a report's span the model could see, and what it could not explain.

use std::ops::Range;

use perfscope_core::{CpuSet, Loss};

use crate::render::time_of;
use crate::report::{Cell, Column, Report, Table};
use crate::row;

/// The spans in which events were lost.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gaps {
    /// The end of the latest.
    pub(super) until_ns: u64,
    blind_ns: u64,
}

impl Gaps {
    /// Adds a gap, and gives the start of the part of it that is new.
    pub(crate) fn add(&mut self, loss: &Loss, span_start_ns: u64) -> u64 {
        let start_ns = loss.start_ns.max(self.until_ns).max(span_start_ns);
        self.blind_ns += loss.end_ns.saturating_sub(start_ns);
        self.until_ns = self.until_ns.max(loss.end_ns);
        start_ns
    }

    /// Ends a report. A gap is announced at its start, and may reach into later ones.
    pub(crate) fn take(&mut self, span: &Range<u64>) -> Coverage {
        let later_ns = self.until_ns.saturating_sub(span.end).min(self.blind_ns);
        let blind_ns = std::mem::replace(&mut self.blind_ns, later_ns) - later_ns;
        Coverage { span_ns: span.end.saturating_sub(span.start), blind_ns, ..Coverage::default() }
    }
}

/// What happened to the model since the last report.
#[derive(Clone, Debug, Default)]
pub(crate) struct Coverage {
    pub(super) span_ns: u64,
    pub(super) blind_ns: u64,
    /// The target's intervals that were open when a gap began.
    pub(super) voided: u64,
    /// The target's intervals whose end was never seen, outside any gap.
    pub(crate) missed_switches: u64,
    /// The time in those that no state was given.
    pub(crate) unexplained_ns: u64,
    pub(crate) missed_wakeups: u64,
    /// Switches that had no event and were given a time, and the most that those times can be out by.
    pub(crate) inferred_switches: u64,
    pub(crate) inferred_ns: u64,
    pub(super) all_switches: bool,
    pub(super) lacks_cpus: bool,
    /// The CPUs that the target's tasks were woken onto, and that have shown no switch.
    pub(super) silent_cpus: CpuSet,
    /// The idle task was said to sleep, which it never does.
    pub(super) idle_slept: bool,
    pub(crate) exited: u64,
    pub(super) evicted: u64,
}

impl Coverage {
    /// The time in which no events were being lost.
    pub(crate) fn covered_ns(&self) -> u64 {
        self.span_ns.saturating_sub(self.blind_ns)
    }

    /// Makes a report of `tables`, each of which says so if it covers less than the whole span.
    pub(crate) fn report(&self, tables: impl IntoIterator<Item = Table>) -> Report {
        let (span_ns, covered_ns) = (self.span_ns, self.covered_ns());
        let qualifier = (self.blind_ns > 0 || self.voided > 0).then(|| {
            let (span, lacking) = (time_of(span_ns), time_of(span_ns - covered_ns));
            let text = format!("events were lost: this covers all but {lacking} of {span}");
            match self.voided {
                0 => text,
                voided => format!("{text}, and {voided} intervals that a gap cut have no length"),
            }
        });
        let mut report = Report::new();
        for mut table in tables {
            qualifier.iter().for_each(|text| table.note(text));
            report.push(table);
        }
        if let Some(text) = qualifier.filter(|_| report.is_empty()) {
            report.note(text);
        }
        if self.idle_slept {
            report.note(
                "these states are wrong: as some kernels from 4.14 to 4.19 do, this one gives a preempted \
                 task as S, S as D, and so on. Time on the CPU is right",
            );
        }
        if self.lacks_cpus {
            report.note(
                "the recording left CPUs out, so a wait counts only once it has ended, and not if the task may have \
                 been on one of those; record all CPUs",
            );
        }
        if !self.silent_cpus.is_empty() {
            report.note(format!(
                "tasks were woken onto CPU {}, where no context switch is recorded. If the recording left \
                 CPUs out, time spent there is missing; record all CPUs",
                self.silent_cpus
            ));
        }
        if self.missed_switches > 0 {
            let fix = "; that is usual unless the whole machine is recorded, as `perfscope sched record` does";
            report.note(format!(
                "{} context switches are not among the events, so {} of task time is left out{}",
                self.missed_switches,
                time_of(self.unexplained_ns),
                if self.all_switches { "" } else { fix }
            ));
        }
        if self.inferred_switches > 0 {
            report.note(format!(
                "the kernel gave no event for {} context switches, so up to {} may be put down to the wrong task or state",
                self.inferred_switches,
                time_of(self.inferred_ns)
            ));
        }
        if self.missed_wakeups > 0 {
            report.note(format!(
                "{} wakeups are not among the events; each such wait for a CPU counts as part of the sleep before it",
                self.missed_wakeups
            ));
        }
        if self.evicted > 0 {
            report.note(format!(
                "there were too many tasks, so the state of the {} quietest was forgotten",
                self.evicted
            ));
        }
        let columns = [
            "span_ns",
            "covered_ns",
            "voided",
            "missed_switches",
            "unexplained_ns",
            "missed_wakeups",
            "inferred_switches",
            "inferred_ns",
            "exited",
            "evicted",
        ];
        let mut table =
            Table::new("coverage").with_columns(columns.map(Column::counter)).hidden_in_text();
        table.push(row![
            Cell::Nanos(span_ns),
            Cell::Nanos(covered_ns),
            self.voided,
            self.missed_switches,
            Cell::Nanos(self.unexplained_ns),
            self.missed_wakeups,
            self.inferred_switches,
            Cell::Nanos(self.inferred_ns),
            self.exited,
            self.evicted
        ]);
        report.with(table)
    }
}
