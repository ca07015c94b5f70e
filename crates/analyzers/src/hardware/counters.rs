//! `hwstat`, `llcstat` and `tlbstat`: which counters each processor has for them.

use perfscope_core::counters::Pmus;
use perfscope_core::{Error, ErrorKind, Result};

use crate::machine::CountTable;
use crate::machine::count_table::Formula::{Count, Hits, Ratio, Running};

/// `threadmask=3,sliceid=3,enallcores=1,enallslices=1`. From Zen 4 on, the latency events are defined with
/// that slice, which the kernel's defaults lack.
const SLICE_3: u64 = 3 << 56 | 3 << 48 | 1 << 47 | 1 << 46;

/// What decides the meaning of a raw event.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "family and model are those of /proc/cpuinfo")]
pub enum Processor {
    /// An Intel CPU.
    Intel { family: u32, model: u32 },
    /// An AMD or Hygon CPU.
    Amd { family: u32, model: u32 },
    /// Any other.
    Other,
}

impl Processor {
    /// The first processor in the text of `/proc/cpuinfo`.
    pub fn from_cpuinfo(text: &str) -> Self {
        let value = |key: &str| {
            let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
            pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
        };
        let [family, model] = ["cpu family", "model"].map(|key| value(key)?.parse().ok());
        match (value("vendor_id"), family, model) {
            (Some("GenuineIntel"), Some(family), Some(model)) => Self::Intel { family, model },
            (Some("AuthenticAMD" | "HygonGenuine"), Some(family), Some(model)) => {
                Self::Amd { family, model }
            }
            _ => Self::Other,
        }
    }
}

impl CountTable {
    /// The table `hwstat`: cycles, instructions and their ratio.
    pub fn hwstat(pmus: &Pmus) -> Result<Self> {
        let columns = vec![
            ("cycles", Count(0)),
            ("instructions", Count(1)),
            ("ipc", Ratio(1, 0, 1.0)),
            ("running_share", Running),
        ];
        Ok(Self::new("hwstat", pmus.parse("{cycles,instructions}")?, columns))
    }

    /// The table `tlbstat`: loads and stores, and how many missed the data TLB.
    pub fn tlbstat(pmus: &Pmus, processor: Processor) -> Result<Self> {
        let columns = vec![
            ("loads", Count(0)),
            ("load_misses", Count(1)),
            ("load_hit_share", Hits { accesses: 0, misses: 1 }),
            ("stores", Count(2)),
            ("store_misses", Count(3)),
            ("store_hit_share", Hits { accesses: 2, misses: 3 }),
            ("running_share", Running),
        ];
        let events = "{dTLB-loads,dTLB-load-misses},{dTLB-stores,dTLB-store-misses}";
        let mut table = Self::new("tlbstat", pmus.parse(events)?, columns);
        table.note = matches!(processor, Processor::Amd { family: 0x17.., .. }).then_some(
            "on this processor, loads are only the accesses that missed the first-level TLB, \
             so the hit rate is the second level's",
        );
        Ok(table)
    }

    /// The table `llcstat`: references to the last-level cache, its misses, and on AMD their mean latency.
    pub fn llcstat(pmus: &Pmus, processor: Processor) -> Result<Self> {
        let mut columns = vec![
            ("references", Count(0)),
            ("misses", Count(1)),
            ("hit_share", Hits { accesses: 0, misses: 1 }),
            ("running_share", Running),
        ];
        // The generic `cache-references` counts the L2 cache on AMD, and the L1 cache on Arm.
        let mut counters = match processor {
            Processor::Intel { .. } => pmus.parse("{cache-references,cache-misses}")?,
            Processor::Other => pmus.parse("{LLC-loads,LLC-load-misses}")?,
            Processor::Amd { family, model } => {
                // The unit mask, then the event.
                let (time, fills, name, scale) = match (family, model) {
                    (0x17 | 0x18, _) => (0x0090, 0x3f9a, "miss_cycles", 16.0),
                    (0x19, ..=0x0f | 0x20..=0x5f) => (0x0090, 0xff9a, "miss_cycles", 16.0),
                    _ => (SLICE_3 | 0x3fac, SLICE_3 | 0x3fad, "miss_ns", 10.0),
                };
                columns.push((name, Ratio(2, 3, scale)));
                let events = [0xff04, 0x0104, time, fills]
                    .map(|config| format!("amd_l3/config={config:#x}/"));
                pmus.parse(&events.join(",")).map_err(|_| {
                    Error::new(
                        ErrorKind::Unsupported,
                        "this machine has no PMU amd_l3, which counts the L3 cache of a Zen CPU; try `modprobe amd_uncore`. \
                         A virtual machine does not have it",
                    )
                })?
            }
        };
        let names = ["llc-references", "llc-misses", "llc-fill-time", "llc-fills"];
        for (counter, name) in counters.iter_mut().zip(names) {
            counter.request.label = Some(name.into());
        }
        Ok(Self::new("llcstat", counters, columns))
    }
}
