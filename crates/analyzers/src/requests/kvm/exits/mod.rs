//! `kvm-exit`: the time from a virtual CPU's exit to its next entry, by reason.

#[cfg(feature = "bpf")]
mod summed;

use std::ops::Range;

use perfscope_core::{Event, EventRequest, Loss, Result, SideBand, Slot, Target};
use perfscope_tracefs::IntField;

use super::reason::Reasons;
use crate::pairing::{LatencyRows, OpenPairs};
use crate::report::{Cell, Column, Histogram, Report, Table, Unit};
use crate::requests::slow::Threshold;
use crate::requests::thread::{ThreadKey, follow_off_cpus, warn_of_unseen_ends};
use crate::{Analyzer, Context, Needs, TaskName, row};

/// The places of the requests.
const EXIT: usize = 0;
const ENTRY: usize = 1;

#[derive(Clone, Copy, Debug, Default)]
struct Exit {
    reason: u16,
    pid: u32,
    tid: u32,
    vcpu: Option<u32>,
    guest_ip: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Fields {
    thread: ThreadKey,
    /// x86 has it in entries, and from Linux 5.10 in exits; arm64 in neither.
    vcpu: Option<IntField>,
    guest_ip: Option<IntField>,
}

#[derive(Debug, Default)]
struct Counts {
    untimed: u64,
    slow: u64,
    vcpu: Option<u32>,
    name: TaskName,
}

/// Counts and times the exits of virtual CPUs.
///
/// An exit that no entry follows, such as a guest's last, is counted and has no time.
#[derive(Debug, Default)]
pub struct KvmExits {
    filter: Option<String>,
    threshold: Threshold,
    per_vcpu: bool,
    fields: [Fields; 2],
    reasons: Option<Reasons>,
    open: OpenPairs<Exit>,
    /// By process and thread, which are 0 unless `per_vcpu`, and by reason.
    rows: LatencyRows<(u32, u32, u16), Counts>,
    #[cfg(feature = "bpf")]
    summed: summed::Summed,
}

impl KvmExits {
    /// All exits, with a row for each reason.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes only the exits that pass a filter on the fields of `kvm:kvm_exit`.
    #[must_use]
    pub fn filter(self, filter: Option<String>) -> Self {
        Self { filter, ..self }
    }

    /// Counts and prints each exit that takes longer, but for those of an idle guest.
    #[must_use]
    pub fn slower_than_ns(self, than_ns: impl Into<Option<u64>>) -> Self {
        Self { threshold: Threshold(than_ns.into()), ..self }
    }

    /// Gives each virtual CPU its own rows.
    #[must_use]
    pub fn per_vcpu(self, per_vcpu: bool) -> Self {
        Self { per_vcpu, ..self }
    }

    #[inline]
    fn row(&mut self, exit: Exit, cx: &Context<'_>) -> Option<(&mut Histogram, &mut Counts)> {
        let (pid, tid) = if self.per_vcpu { (exit.pid, exit.tid) } else { (0, 0) };
        let (latency, counts) = self.rows.row((pid, tid, exit.reason), Counts::default)?;
        if self.per_vcpu {
            counts.name = cx.task_name(tid);
        }
        counts.vcpu = exit.vcpu.or(counts.vcpu);
        Some((latency, counts))
    }

    #[inline]
    fn count(&mut self, exit: Exit, latency_ns: Option<u64>, is_slow: bool, cx: &Context<'_>) {
        let Some((latency, counts)) = self.row(exit, cx) else { return };
        counts.slow += u64::from(is_slow);
        match latency_ns {
            Some(latency_ns) => latency.record(latency_ns),
            None => counts.untimed += 1,
        }
    }

    /// No entry will come for this thread's last exit.
    #[inline]
    fn abandon(&mut self, key: u64, cx: &Context<'_>) {
        if let Some((_, &mut exit)) = self.open.close(key) {
            self.count(exit, None, false, cx);
        }
    }

    fn entered(&mut self, key: u64, vcpu: Option<u32>, time_ns: u64, cx: &mut Context<'_>) {
        let (Some((exit_ns, &mut exit)), Some(reasons)) = (self.open.close(key), &self.reasons)
        else {
            return;
        };
        let exit = Exit { vcpu: exit.vcpu.or(vcpu), ..exit };
        let (reason, latency_ns) = (reasons.get(exit.reason), time_ns.saturating_sub(exit_ns));
        let is_slow = self.threshold.is_passed_by(latency_ns) && !reason.is_idle;
        if is_slow {
            cx.mark_slow(exit_ns..time_ns);
            let cells = slow_cells(exit, &reason.name, exit_ns..time_ns, cx);
            cx.print_row(&slow_schema(), &cells);
        }
        cx.heat_point("", Unit::Nanoseconds, time_ns, latency_ns as i64);
        self.count(exit, Some(latency_ns), is_slow, cx);
    }
}

fn slow_cells<'a>(
    exit: Exit,
    reason: &'a str,
    span: Range<u64>,
    cx: &Context<'_>,
) -> Vec<Cell<'a>> {
    let mut cells = row![Cell::Time(span.start), exit.pid, exit.tid, cx.task_name(exit.tid)];
    cells.extend(row![exit.vcpu, reason, exit.guest_ip.map(Cell::Address)]);
    cells.push(Cell::Nanos(span.end.saturating_sub(span.start)));
    cells
}

fn slow_schema() -> Table {
    let columns = [
        ("time_ns", 16),
        ("pid", 7),
        ("tid", 7),
        ("comm", 15),
        ("vcpu", 4),
        ("reason", 20),
        ("guest_ip", 18),
        ("latency_ns", 12),
    ];
    Table::new("slow").with_columns(columns.map(|(name, width)| Column::detail(name).width(width)))
}

impl Analyzer for KvmExits {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.heat_points()
    }

    fn marks_slow(&self) -> bool {
        self.threshold.0.is_some()
    }

    fn needs(&self, target: &Target) -> Needs {
        let mut requests =
            ["kvm_exit", "kvm_entry"].map(|name| EventRequest::tracepoint("kvm", name));
        requests[EXIT].filter.clone_from(&self.filter);
        follow_off_cpus(&mut requests[ENTRY], target);
        Needs::events(requests)
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        for slot in slots {
            let format = slot.require_format()?;
            self.fields[slot.request] = Fields {
                thread: ThreadKey::new(slot),
                vcpu: format.int_field("vcpu_id").ok(),
                guest_ip: format
                    .int_field("guest_rip")
                    .or_else(|_| format.int_field("vcpu_pc"))
                    .ok(),
            };
            if slot.request == EXIT {
                self.reasons = Some(Reasons::new(slot)?);
            } else {
                warn_of_unseen_ends(slot, cx);
            }
        }
        Ok(())
    }

    #[inline]
    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let fields = self.fields[slot.request];
        let read = |field: Option<IntField>| field.map(|field| field.read(event.payload) as u64);
        let (key, vcpu) = (fields.thread.of(event), read(fields.vcpu).map(|vcpu| vcpu as u32));
        if slot.request == ENTRY {
            return self.entered(key, vcpu, event.time_ns, cx);
        }
        self.abandon(key, cx);
        let Some(reason) = self.reasons.as_mut().map(|reasons| reasons.number(event, cx)) else {
            return;
        };
        if let Some(exit) = self.open.open(key, event.time_ns) {
            let guest_ip = read(fields.guest_ip);
            *exit = Exit { reason, pid: event.pid, tid: event.tid, vcpu, guest_ip };
        }
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        if let SideBand::Exit { tid, .. } | SideBand::Fork { tid, .. } = *record {
            self.abandon(tid.into(), cx);
        }
    }

    #[cfg(feature = "bpf")]
    fn snapshot(&mut self, snapshot: &perfscope_core::Snapshot<'_>, cx: &mut Context<'_>) {
        self.take_reading(snapshot, cx);
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.open.lost(loss);
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let thread_columns = self.per_vcpu.then(|| ["pid", "tid", "comm", "vcpu"].map(Column::key));
        let mut table = Table::new("exit")
            .with_columns(thread_columns.into_iter().flatten())
            .column(Column::key("reason"))
            .latency_columns()
            .column(Column::gauge("time_share").heading("time%"))
            .column(Column::counter("untimed").hidden_in_text())
            .with_columns(self.threshold.columns());
        let mut rows = self.rows.take(&mut table);
        rows.sort_by_key(|((pid, tid, _), latency, _)| {
            (*pid, *tid, std::cmp::Reverse(latency.total()))
        });
        for thread in rows.chunk_by(|(a, ..), (b, ..)| (a.0, a.1) == (b.0, b.1)) {
            let whole_ns = thread.iter().map(|(_, latency, _)| latency.total());
            let whole_ns = whole_ns.fold(0, u64::saturating_add);
            let vcpu = thread.iter().find_map(|(.., counts)| counts.vcpu);
            for &((pid, tid, reason), ref latency, ref counts) in thread {
                let mut cells =
                    if self.per_vcpu { row![pid, tid, counts.name, vcpu] } else { row![] };
                cells.push(self.reasons.as_ref().map(|reasons| &reasons.get(reason).name).into());
                cells.push((latency.count() + counts.untimed).into());
                cells.extend(latency.latency_cells().into_iter().skip(1));
                cells.extend(row![Cell::share(latency.total(), whole_ns), counts.untimed]);
                cells.extend(self.threshold.cells(counts.slow, latency.count()));
                table.push(cells).attach(latency.clone());
            }
        }
        if let untimed @ 1.. = rows.iter().map(|(.., counts)| counts.untimed).sum::<u64>() {
            table.note(format!(
                "no entry followed {untimed} of these exits; they are counted, with no time"
            ));
        }
        self.open.add_notes(&mut table, &cx.span());
        Report::new().with(table)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        for key in self.open.iter().map(|(key, ..)| key).collect::<Vec<_>>() {
            self.abandon(key, cx);
        }
        self.tick(cx)
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(format!("{} virtual CPUs outside their guests", self.open.iter().count()))
    }
}
