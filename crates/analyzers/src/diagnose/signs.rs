//! What an interrupt was for, as the event before a wakeup on the same CPU shows.

use std::ops::Range;

use crate::task_model::MAX_CPUS;

/// A wakeup that comes later than this after a sign is not explained by it.
const FRESH_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Sign {
    Timer,
    /// A request to this device was completed.
    Disk(u32),
    /// This task sent a packet within the machine. It is delivered by a soft interrupt, in the sender's time.
    Packet(u32),
}

#[derive(Debug, Default)]
pub(super) struct Signs {
    /// The latest timer, and the latest of the rest.
    by_cpu: Vec<[Option<(u64, Sign)>; 2]>,
    last_completion: Option<(u64, u32)>,
    /// Whether the refills of CPU quotas are among the events.
    pub(super) sees_refills: bool,
}

impl Signs {
    pub(super) fn note(&mut self, cpu: u32, time_ns: u64, sign: Sign) {
        if let Sign::Disk(device) = sign {
            self.last_completion = Some((time_ns, device));
        }
        if cpu < MAX_CPUS {
            self.by_cpu.resize(self.by_cpu.len().max(cpu as usize + 1), [None; 2]);
            self.by_cpu[cpu as usize][usize::from(sign != Sign::Timer)] = Some((time_ns, sign));
        }
    }

    /// What explains a wakeup. A timer wakes one task only, and may interrupt the rest.
    pub(super) fn explain(&mut self, cpu: u32, time_ns: u64) -> Option<Sign> {
        let [timer, other] = self.by_cpu.get_mut(cpu as usize)?;
        let fresh = [timer.take(), *other].into_iter().flatten();
        let fresh = fresh.filter(|&(sign_ns, _)| time_ns.saturating_sub(sign_ns) <= FRESH_NS);
        fresh.max_by_key(|&(sign_ns, _)| sign_ns).map(|(_, sign)| sign)
    }

    /// The device that completed a request just before a wait ended.
    pub(super) fn completed(&self, wait: &Range<u64>) -> Option<u32> {
        let earliest_ns = wait.start.max(wait.end.saturating_sub(FRESH_NS));
        self.last_completion
            .filter(|&(time_ns, _)| time_ns >= earliest_ns)
            .map(|(_, device)| device)
    }
}
