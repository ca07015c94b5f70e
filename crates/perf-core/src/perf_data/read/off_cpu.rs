//! The event `offcpu-time` of `perf record --off-cpu`, whose period is a time spent asleep.
//!
//! A BPF program makes its samples. In newer perfs their task, period and stack are in the raw data, and the
//! sample's own fields are zero or another task's.

use rustc_hash::FxHashMap;

use crate::attr::{pmu, sample, software};
use crate::perf_data::fields::{Fields, Put};
use crate::{Catalog, Event, Privilege, SideBand, Words};

/// perf writes its sums after the run, with times from this on, so that they sort last.
pub(in crate::perf_data) const FIRST_MADE_UP_TIME: u64 = u64::MAX << 32;

#[derive(Debug)]
pub(super) struct OffCpu {
    index: usize,
    is_raw: bool,
    foreign: bool,
    /// Of each living thread that does not lead its process.
    process_of: FxHashMap<u32, u32>,
    callchain: Vec<u8>,
}

impl OffCpu {
    /// Finds the event, and describes it in the catalog as it will be delivered.
    pub(super) fn of(catalog: &mut Catalog, foreign: bool) -> Option<Self> {
        let (index, event) = catalog.events.iter_mut().enumerate().find(|(_, event)| {
            event.name == "offcpu-time"
                && (event.attr.pmu, event.attr.config) == (pmu::SOFTWARE, software::BPF_OUTPUT)
        })?;
        let is_raw = event.attr.samples(sample::RAW) && !event.attr.samples(sample::CALLCHAIN);
        if is_raw {
            event.attr.sample_type ^= sample::RAW | sample::CALLCHAIN;
        }
        Some(Self {
            index,
            is_raw,
            foreign,
            process_of: FxHashMap::default(),
            callchain: Vec::new(),
        })
    }

    pub(super) fn observe(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::Name { pid, tid, .. } | SideBand::Fork { pid, tid, .. } if pid != tid => {
                self.process_of.insert(tid, pid);
            }
            SideBand::Exit { tid, .. } => drop(self.process_of.remove(&tid)),
            _ => {}
        }
    }

    /// The sample as any other event would have it. `None` if its raw data is too short.
    pub(super) fn mend<'a>(
        &'a mut self,
        mut event: Event<'a>,
        latest_ns: u64,
    ) -> Option<Event<'a>> {
        if event.index != self.index {
            return Some(event);
        }
        if event.time_ns >= FIRST_MADE_UP_TIME {
            (event.time_ns, event.record) = (latest_ns, None);
        }
        if !self.is_raw {
            return Some(event);
        }
        let mut raw = Fields::new(event.payload, self.foreign);
        let (one, other, period, depth) = (raw.u32()?, raw.u32()?, raw.u64()?, raw.u64()?);
        // The samples that are made during the run have the thread first, and the sums the process.
        let (pid, tid) = match self.process_of.get(&one) {
            Some(&pid) if pid == other => (other, one),
            _ => (one, other),
        };
        let mut stack = raw.part(depth.checked_mul(8)?)?;
        self.callchain.clear();
        self.callchain.words(std::iter::from_fn(|| stack.u64()));
        let callchain = Words::new(&self.callchain);
        let (ip, privilege) = (callchain.get(1).unwrap_or(0), Privilege::User);
        Some(Event {
            pid,
            tid,
            ip,
            privilege,
            period,
            callchain,
            payload: &[],
            record: None,
            ..event
        })
    }
}
