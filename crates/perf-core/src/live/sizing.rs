//! How large the rings are, and when they wake us.

use crate::attr::{flag, pmu, sample, software};
use crate::{CatalogEvent, CpuSet, LiveSource};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct RingSizes {
    pub(super) sample_pages: usize,
    pub(super) side_band_pages: usize,
}

impl RingSizes {
    /// Room for a second or more of timed samples, or for a burst of some 150,000 events, within a budget for all `rings`.
    pub(super) fn choose(
        events: &[CatalogEvent],
        rings: usize,
        asked_pages: Option<usize>,
    ) -> Self {
        let need = |event: &CatalogEvent| {
            let stack = if event.attr.samples(sample::CALLCHAIN) { 400 } else { 0 };
            let fields = if event.feeder.is_some() { 200 } else { 100 };
            let record = fields + stack + u64::from(event.attr.sample_stack_user);
            let (attr, period) = (&event.attr, event.attr.sample_period);
            let is_clock = attr.pmu == pmu::SOFTWARE
                && matches!(attr.config, software::CPU_CLOCK | software::TASK_CLOCK);
            let (records, most) = match period {
                _ if period == 0 || attr.has(flag::FREQ) => (period, 32 * MIB),
                _ if is_clock => (4_000_000_000 / period, 32 * MIB),
                // A burst of events that each copy the stack fills the usual ring after a thousand.
                _ if attr.sample_stack_user > 0 => (150_000, 128 * MIB),
                _ => (150_000, 32 * MIB),
            };
            record.saturating_mul(records).min(most)
        };
        let wanted = events.iter().map(need).max().unwrap_or(0).max(256 * KIB).next_power_of_two();
        let share = share(rings, wanted > 32 * MIB);
        let pages = |bytes: u64| 1 << (bytes as usize / rustix::param::page_size()).max(1).ilog2();
        Self {
            sample_pages: asked_pages.unwrap_or(pages(wanted.min(share))),
            side_band_pages: pages((share / 4).min(MIB)),
        }
    }

    /// The next smaller sizes, for a user who is short of locked memory.
    pub(super) fn shrunk(self) -> Option<Self> {
        match (self.sample_pages, self.side_band_pages) {
            (1, 1) => None,
            (samples, side_band) if side_band > 1 && side_band * 4 > samples => {
                Some(Self { side_band_pages: side_band / 2, ..self })
            }
            (samples, _) => Some(Self { sample_pages: samples / 2, ..self }),
        }
    }
}

/// The most bytes for each of `rings`. Bursts of stack copies get more of a small machine's memory.
fn share(rings: usize, copies_stacks: bool) -> u64 {
    let info = rustix::system::sysinfo();
    #[allow(clippy::useless_conversion, reason = "it is 32 bits wide on some targets")]
    let memory = u64::from(info.totalram) * u64::from(info.mem_unit);
    let budget = memory / if copies_stacks { 12 } else { 32 };
    (budget.min(512 * MIB) / rings.max(1) as u64).max(128 * KIB)
}

impl LiveSource {
    /// How much of the stack to copy for events that come in bursts: 32 KiB, or down to 8 KiB where a ring would
    /// otherwise hold fewer than 4,000. A copy takes its whole size in the ring, however little of the stack is in use.
    pub fn stack_size_for_bursts() -> u32 {
        let rings = CpuSet::online().map_or(1, |cpus| cpus.len());
        ((1 << share(rings, true).ilog2()) / 4096).clamp(8 * KIB, 32 * KIB) as u32
    }
}

/// Each wakeup costs the traced CPU an interrupt, so there are few; but early enough to leave most of the ring free.
pub(super) fn wakeup_bytes(pages: usize, percent: Option<u8>) -> u32 {
    let size = (pages * rustix::param::page_size()) as u64;
    let bytes = percent.map_or((size / 8).min(2 * MIB), |percent| size * u64::from(percent) / 100);
    bytes.clamp(1, size - 1) as u32
}
