//! Two events that sample the same occurrences of a software event, such as page faults.
//!
//! Some kernels, 6.12 among them, prepare one sample for all such events. Each then gets the id, the time and the
//! stack of whichever came first. Clocks and tracepoints are not affected.

use super::descriptor::{Descriptor, Place};
use super::features::Features;
use super::plan::is_counted;
use super::ring::Ring;
use crate::attr::events::Software;
use crate::attr::software;
use crate::attr::{flag, pmu};
use crate::record::{Header, kind};
use crate::{Attr, CatalogEvent, Error, ErrorKind, Result};

/// A sample's id follows its address, task and time.
const ID_AT: usize = Header::SIZE + 24;

/// Refuses twins if this kernel would mix up their samples.
pub(super) fn refuse_if_mixed_up(events: &[CatalogEvent], features: Features) -> Result<()> {
    let shared: Vec<_> = events.iter().filter(|event| shares_samples(event)).collect();
    let twins = shared.iter().enumerate().find_map(|(at, one)| {
        Some((one, shared[at + 1..].iter().find(|other| overlap(one, other))?))
    });
    match twins {
        Some((one, other)) if mixes_up(features) == Some(true) => Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "{} and {} sample the same occurrences, and this kernel would give the samples of both to one; \
                 keep one of the two",
                one.name, other.name
            ),
        )),
        _ => Ok(()),
    }
}

fn shares_samples(event: &CatalogEvent) -> bool {
    use software::{CPU_CLOCK, DUMMY, TASK_CLOCK};
    event.attr.pmu == pmu::SOFTWARE
        && !matches!(event.attr.config, CPU_CLOCK | TASK_CLOCK | DUMMY)
        && !is_counted(event)
}

fn overlap(one: &CatalogEvent, other: &CatalogEvent) -> bool {
    let both_see = |excluded| !one.attr.has(excluded) && !other.attr.has(excluded);
    let cpus = one.cpus.as_ref().zip(other.cpus.as_ref());
    one.attr.config == other.attr.config
        && (both_see(flag::EXCLUDE_USER) || both_see(flag::EXCLUDE_KERNEL))
        && cpus.is_none_or(|(ones, others)| !ones.intersection(others).is_empty())
}

/// Samples a page fault of our own twice, and looks whether the samples have one id.
fn mixes_up(features: Features) -> Option<bool> {
    let mut ring = Ring::open(&features.silent(0), Place::THIS_THREAD, 1).ok()?.ok()?;
    let mut attr = Attr::from(Software::PAGE_FAULTS);
    (attr.sample_period, attr.flags) = (1, flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV);
    features.complete(&mut attr);
    let open = || {
        let twin = Descriptor::open(&attr, Place::THIS_THREAD, None).ok()?;
        twin.set_output(&ring.owner).and_then(|()| twin.enable()).ok().map(|()| twin)
    };
    let twins = [open()?, open()?];
    // Faults from before the second was enabled say nothing.
    take_ids(&mut ring);
    let mut fresh = memmap2::MmapMut::map_anon(1).ok()?;
    *std::hint::black_box(&mut fresh[0]) = 1;
    drop(twins);
    match take_ids(&mut ring)[..] {
        [.., one, other] => Some(one == other),
        _ => None,
    }
}

fn take_ids(ring: &mut Ring) -> Vec<[u8; 8]> {
    let mut ids = Vec::new();
    ring.exchange();
    while let Some((header, record)) = ring.peek() {
        let id = record.get(ID_AT..).and_then(<[u8]>::first_chunk);
        ids.extend(id.filter(|_| header.kind == kind::SAMPLE));
        ring.consume(header.size);
    }
    ring.exchange();
    ids
}
