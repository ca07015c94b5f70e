//! The events that the kernel numbers the same on every machine, under the names that perf gives them.

use crate::Attr;
use crate::attr::events::{Cache, CacheId, CacheOp, CacheResult, Hardware, Software};

/// The names of each `PERF_COUNT_HW_*`, by number.
pub(super) const HARDWARE: [&[&str]; 10] = [
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];

/// The names of each `PERF_COUNT_SW_*`, by number.
pub(super) const SOFTWARE: [&[&str]; 12] = [
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];

/// The names of each `PERF_COUNT_HW_CACHE_*`, and the operations that make sense for it.
const CACHES: [(&[&str], &[u64]); 7] = [
    (&["L1-dcache", "l1-d", "l1d", "L1-data"], &[0, 1, 2]),
    (&["L1-icache", "l1-i", "l1i", "L1-instruction"], &[0, 2]),
    (&["LLC", "L2"], &[0, 1, 2]),
    (&["dTLB", "d-tlb", "Data-TLB"], &[0, 1, 2]),
    (&["iTLB", "i-tlb", "Instruction-TLB"], &[0]),
    (&["branch", "bpu", "btb", "bpc"], &[0]),
    (&["node"], &[0, 1, 2]),
];
const OPERATIONS: [&[&str]; 3] =
    [&["load", "loads", "read"], &["store", "stores", "write"], &["prefetch", "prefetches"]];
const RESULTS: [&[&str]; 2] = [&["refs", "reference", "ops", "access"], &["misses", "miss"]];

pub(super) fn find(name: &str) -> Option<Attr> {
    (position(&HARDWARE, name).map(|number| Hardware(number).into()))
        .or_else(|| position(&SOFTWARE, name).map(|number| Software(number).into()))
        .or_else(|| find_cache(name))
}

fn position(table: &[&[&str]], word: &str) -> Option<u64> {
    let has = |names: &&[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(word));
    table.iter().position(has).map(|position| position as u64)
}

/// `CACHE[-OPERATION][-RESULT]`, where loads and accesses go without saying.
fn find_cache(name: &str) -> Option<Attr> {
    let name = name.to_ascii_lowercase() + "-";
    let (cache, rest) = CACHES.iter().enumerate().find_map(|(cache, (names, _))| {
        let strip = |prefix: &&str| name.strip_prefix(&(prefix.to_ascii_lowercase() + "-"));
        Some((cache, names.iter().find_map(strip)?))
    })?;
    let (mut operation, mut result) = (None, None);
    for word in rest.split_terminator('-') {
        let earlier = match position(&OPERATIONS, word) {
            Some(found) => operation.replace(found),
            None => result.replace(position(&RESULTS, word)?),
        };
        if earlier.is_some() {
            return None;
        }
    }
    let operation = operation.unwrap_or(0);
    let event = Cache {
        which: CacheId(cache as u8),
        operation: CacheOp(operation as u8),
        result: CacheResult(result.unwrap_or(0) as u8),
    };
    CACHES[cache].1.contains(&operation).then(|| event.into())
}

/// Every cache event by its usual name.
pub(super) fn cache_names() -> Vec<String> {
    let mut all = Vec::new();
    for (names, operations) in CACHES {
        for words in operations.iter().map(|&operation| OPERATIONS[operation as usize]) {
            all.push(format!("{}-{}", names[0], words[1]));
            all.push(format!("{}-{}-misses", names[0], words[0]));
        }
    }
    all
}
