//! `kvm-exit` from the kernel's sums.

use perfscope_core::bpf::{Pair, Pairs, Reading, Sum, Tally, What};
use perfscope_core::{Event, Snapshot};

use super::{Exit, KvmExits, slow_cells, slow_schema};
use crate::in_kernel::{Plan, Sealed, Subjects, Summable, add_lengths, count_events};
use crate::report::{Cell, Column};
use crate::requests::payload::compose;
use crate::{Context, row};

#[derive(Debug, Default)]
pub(super) struct Summed {
    subjects: Subjects,
    scheduling: bool,
}

impl Summable for KvmExits {}

impl Sealed for KvmExits {
    fn plan(&self) -> Plan {
        let pairs = Pairs::KvmExits { scheduling: self.summed.scheduling };
        Plan::new(pairs, self.threshold.0, self.per_vcpu).unless(self.filter.is_some(), "--filter")
    }
}

impl KvmExits {
    /// Adds to each slow exit how often its thread left the CPU, and its time runnable and asleep.
    /// Only [`Engine::Bpf`](crate::in_kernel::Engine::Bpf) knows these.
    #[must_use]
    pub fn scheduling(mut self, scheduling: bool) -> Self {
        self.summed.scheduling = scheduling;
        self
    }

    pub(super) fn take_reading(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        match Reading::of(snapshot) {
            Some(Reading::Subject(subject)) => self.summed.subjects.learn(&subject, None),
            Some(Reading::Sum(sum)) => self.add_sum(&sum, cx),
            Some(Reading::Slow(pair, words)) => self.print_slow(&pair, words, snapshot.time_ns, cx),
            Some(Reading::Open(pair)) => {
                cx.count_summed(1);
                if let Some(exit) = self.exit_of(pair.what, pair.pid, pair.tid, cx) {
                    self.count(exit, None, false, cx);
                }
            }
            Some(Reading::Unseen(_)) => self.summed.subjects.end_interval(),
            _ => {}
        }
    }

    fn exit_of(&mut self, what: What, pid: u32, tid: u32, cx: &mut Context<'_>) -> Option<Exit> {
        let (What::Exit { kind, code, vcpu }, Some(reasons)) = (what, &mut self.reasons) else {
            return None;
        };
        let (kind, code) = (&[kind.into()][..], &[code.into()][..]);
        let fields = [("isa", kind), ("ret", kind), ("exit_reason", code), ("esr_ec", code)];
        let payload = compose(&reasons.format, &fields);
        let reason = reasons.number(&Event::new(0, 0, 0, pid, tid, &payload), cx);
        Some(Exit { reason, pid, tid, vcpu, guest_ip: None })
    }

    fn add_sum(&mut self, sum: &Sum, cx: &mut Context<'_>) {
        count_events(sum, cx);
        let thread = self.summed.subjects.get(sum.subject);
        let Some(exit) = self.exit_of(sum.what, thread.pid, thread.tid, cx) else { return };
        let Some((latency, counts)) = self.row(exit, cx) else { return };
        match sum.tally {
            Tally::Untimed => counts.untimed += sum.count,
            _ => add_lengths(latency, sum),
        }
        if sum.tally == Tally::Slow {
            counts.slow += sum.count;
        }
    }

    fn print_slow(&mut self, pair: &Pair, words: &[u64; 8], end_ns: u64, cx: &mut Context<'_>) {
        let [vcpu, guest_ip, switches, away_ns, run_delay_ns, ..] = *words;
        let Some(exit) = self.exit_of(pair.what, pair.pid, pair.tid, cx) else { return };
        let (What::Exit { code, .. }, Some(reasons)) = (pair.what, &self.reasons) else { return };
        let exit = Exit { vcpu: (vcpu as u32).checked_sub(1), guest_ip: Some(guest_ip), ..exit };
        let mut cells = slow_cells(exit, &reasons.get(exit.reason).name, pair.start_ns..end_ns, cx);
        let mut schema = slow_schema();
        if self.summed.scheduling {
            let names = ["exit_reason", "run_delay_ns", "wait_ns", "switches"];
            schema = schema.with_columns(names.map(|name| Column::detail(name).width(12)));
            // The scheduler's clock is not quite ours.
            let run_delay_ns = run_delay_ns.min(away_ns);
            let asleep = Cell::Nanos(away_ns - run_delay_ns);
            cells.extend(row![code, Cell::Nanos(run_delay_ns), asleep, switches]);
        }
        cx.print_row(&schema, &cells);
    }
}
