//! Which counters to open, and which of uProf's columns each adds to.

use std::path::Path;

use super::sysfs::{self, Generation, Pmu};
use super::{Error, Group};

const TOTAL: &str = "Total Mem Bw (GB/s)";
const READ: &str = "Total Mem RdBw (GB/s)";
const WRITE: &str = "Total Mem WrBw (GB/s)";
const LOCAL_READ: &str = "Local DRAM Read Data Bytes (GB/s)";
const LOCAL_WRITE: &str = "Local DRAM Write Data Bytes (GB/s)";
const REMOTE_READ: &str = "Remote DRAM Read Data Bytes (GB/s)";
const REMOTE_WRITE: &str = "Remote DRAM Write Data Bytes (GB/s)";

/// A unit mask, and the columns that its count adds to.
type Traffic = (u64, &'static [&'static str]);

/// The kernel's tables have only their sum, 0x38. docs/amd-pcm.md names the sources of the two halves.
const ZEN2: &[Traffic] = &[(0x30, &[TOTAL, READ]), (0x08, &[TOTAL, WRITE])];
const ZEN4: &[Traffic] = &[
    (0x7fe, &[TOTAL, READ, LOCAL_READ]),
    (0x7ff, &[TOTAL, WRITE, LOCAL_WRITE]),
    (0xbfe, &[TOTAL, READ, REMOTE_READ]),
    (0xbff, &[TOTAL, WRITE, REMOTE_WRITE]),
];
/// Zen 5 lists no event that tells local reads from remote ones.
const ZEN5: &[Traffic] = &[
    (0xffe, &[TOTAL, READ]),
    (0x7ff, &[TOTAL, WRITE, LOCAL_WRITE]),
    (0xbff, &[TOTAL, WRITE, REMOTE_WRITE]),
];
const CONTROLLER: &[Traffic] = &[(1, &[TOTAL, READ]), (2, &[TOTAL, WRITE])];

/// The events of successive channels are this far apart.
const CHANNEL_STRIDE: u64 = 0x40;
const CAS_COMMANDS: u64 = 0x0a;

#[derive(Debug)]
pub(super) struct Planned {
    pub(super) pmu: String,
    pub(super) kind: u32,
    pub(super) config: [u64; 3],
    pub(super) cpu: u32,
    pub(super) package: u32,
    pub(super) columns: &'static [&'static str],
}

/// The section's name, and the counters.
pub(super) fn plan(root: &Path, group: Group) -> Result<(&'static str, Vec<Planned>), Error> {
    let generation = sysfs::generation(root)?;
    let fabric = if group == Group::Memory { Pmu::find(root, "amd_df")? } else { Vec::new() };
    if !fabric.is_empty() {
        let (first, channels, traffic) = match generation {
            Generation::Zen2Or3 => (0x07, 8, ZEN2),
            Generation::Zen4 => (0x1f, 12, ZEN4),
            Generation::Zen5 => (0x1f, 12, ZEN5),
        };
        let events: Vec<_> =
            (0..channels).map(|channel| first + channel * CHANNEL_STRIDE).collect();
        return Ok(("DF METRICS", counters(&fabric, &events, "umask", traffic)?));
    }
    let has_controllers = generation != Generation::Zen2Or3;
    let controllers = if has_controllers { Pmu::find(root, "amd_umc")? } else { Vec::new() };
    match group {
        _ if !controllers.is_empty() => {
            Ok(("UMC METRICS", counters(&controllers, &[CAS_COMMANDS], "rdwrmask", CONTROLLER)?))
        }
        Group::Umc if !has_controllers => Err(Error::UmcNeedsZen5),
        Group::Umc => Err(Error::NoPmu("amd_umc")),
        Group::Memory => Err(Error::NoPmu("amd_df")),
    }
}

fn counters(
    pmus: &[Pmu],
    events: &[u64],
    mask_term: &str,
    traffic: &[Traffic],
) -> Result<Vec<Planned>, Error> {
    let mut planned = Vec::new();
    for pmu in pmus {
        for &event in events {
            for &(mask, columns) in traffic {
                let config = pmu.encode(&[("event", event), (mask_term, mask)])?;
                let on = |&(cpu, package)| Planned {
                    pmu: pmu.name.clone(),
                    kind: pmu.kind,
                    config,
                    cpu,
                    package,
                    columns,
                };
                planned.extend(pmu.cpus.iter().map(on));
            }
        }
    }
    Ok(planned)
}
