//! Ratios between counters: CPUs used, instructions a cycle, miss rates.

use perfscope_core::EventKind;
use perfscope_core::attr::{pmu, software};

use super::lines::Line;

const CYCLES: u64 = 0;
const INSTRUCTIONS: u64 = 1;
const CACHE_REFERENCES: u64 = 2;
const CACHE_MISSES: u64 = 3;
const BRANCHES: u64 = 4;
const BRANCH_MISSES: u64 = 5;
const STALLED_FRONTEND: u64 = 7;
const STALLED_BACKEND: u64 = 8;
/// The bit of a cache event that asks for misses and not accesses.
const MISSES: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Metric {
    pub(super) value: f64,
    pub(super) unit: &'static str,
}

fn identity(line: &Line<'_>) -> Option<(u32, u64)> {
    let EventKind::Pmu(attr) = &line.counter.request.kind else { return None };
    Some((attr.pmu, attr.config))
}

fn is_clock(line: &Line<'_>) -> bool {
    matches!(identity(line), Some((pmu::SOFTWARE, software::CPU_CLOCK | software::TASK_CLOCK)))
}

/// `peers` are the lines of the same CPU or thread.
pub(super) fn of(line: &Line<'_>, peers: &[Line<'_>], elapsed_ns: u64) -> Option<Metric> {
    let count = line.count.value()? as f64;
    let per = |whole: Option<u64>, times: f64, unit| {
        whole
            .filter(|&whole| whole > 0)
            .map(|whole| Metric { value: times * count / whole as f64, unit })
    };
    let peers = || peers.iter().filter(|peer| peer.counter.cgroup == line.counter.cgroup);
    let clock_ns = || peers().find(|peer| is_clock(peer))?.count.value();
    let (kind, config) = identity(line).unwrap_or((pmu::TRACEPOINT, 0));
    // On a hybrid CPU the upper half names the kind of core, and a ratio stays within one.
    let (core, event) = (config >> 32 << 32, config & u64::from(u32::MAX));
    let peer = |event: u64| {
        let same_levels =
            |peer: &Line<'_>| peer.counter.request.exclude == line.counter.request.exclude;
        peers()
            .find(|peer| identity(peer) == Some((kind, core | event)) && same_levels(peer))?
            .count
            .value()
    };
    let ratio = match (kind, event) {
        _ if is_clock(line) => return per(Some(elapsed_ns), 1.0, "CPUs utilized"),
        (pmu::HARDWARE, CYCLES) => per(clock_ns(), 1.0, "GHz"),
        (pmu::HARDWARE, INSTRUCTIONS) => per(peer(CYCLES), 1.0, "insn per cycle"),
        (pmu::HARDWARE, CACHE_MISSES) => per(peer(CACHE_REFERENCES), 100.0, "% of all cache refs"),
        (pmu::HARDWARE, BRANCH_MISSES) => per(peer(BRANCHES), 100.0, "% of all branches"),
        (pmu::HARDWARE, STALLED_FRONTEND | STALLED_BACKEND) => {
            per(peer(CYCLES), 100.0, "% of all cycles")
        }
        (pmu::HW_CACHE, _) if event & MISSES != 0 => {
            per(peer(event & !MISSES), 100.0, "% of all accesses")
        }
        _ => None,
    };
    ratio.or_else(|| per(clock_ns(), 1e9, "/sec").filter(|_| line.counter.unit.is_empty()))
}
