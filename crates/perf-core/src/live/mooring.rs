//! Keeps each task's events with that task, as a uprobe needs.
//!
//! When a CPU switches between a parent and its child, or between siblings, the kernel may swap their events to save
//! time. A uprobe's event still names the task that it was made for. So once one of the two has ended, no event names
//! the other, and the kernel takes its breakpoints out for good.

use perfscope_tracefs::{ProbeKind, TraceFs};

use super::descriptor::{Descriptor, Place, Subject};
use crate::attr::{flag, pmu, sample, software};
use crate::{Attr, CatalogEvent, Notice};

/// Whether it is a kprobe or a uprobe. Their formats are alike.
pub(crate) fn is_probe(event: &CatalogEvent) -> bool {
    let has = |field| event.format.as_ref().is_some_and(|it| it.find_field(field).is_some());
    has("__probe_ip") || has("__probe_func")
}

pub(crate) fn has_uprobes(events: &[CatalogEvent]) -> bool {
    let formats = || events.iter().filter(|it| is_probe(it)).filter_map(|it| it.format.as_ref());
    let probes = formats().next().and_then(|_| TraceFs::find_or_mount().ok()?.probes().ok());
    probes.iter().flatten().filter(|probe| probe.kind == ProbeKind::User).any(|probe| {
        formats().any(|format| format.system() == probe.group && format.name() == probe.name)
    })
}

/// An idle event that forbids the swap for a thread and all its descendants. Before Linux 6.12 it does so only
/// between the thread and its own children, by being an event that they lack.
pub(crate) fn open(subject: Subject) -> Option<Descriptor> {
    matches!(subject, Subject::Thread(_)).then_some(())?;
    let place = Place { subject, cpu: None };
    idle(place, flag::INHERIT).or_else(|| idle(place, 0))
}

/// Whether a run of these events can lose hits in tasks that the target's children create.
pub(crate) fn falls_short(events: &[CatalogEvent]) -> bool {
    has_uprobes(events) && idle(Place::THIS_THREAD, flag::INHERIT).is_none()
}

pub(super) fn shortfall() -> Notice {
    Notice::loss(
        "probe_missed",
        "a child of the target has started tasks of its own, and before Linux 6.12 the kernel can drop their uprobes, \
         so counts may be low; attach to that child with -p, or use --cgroups or -a",
    )
}

fn idle(place: Place, inherit: u64) -> Option<Descriptor> {
    let mut attr = Attr::new(pmu::SOFTWARE, software::DUMMY);
    attr.flags = inherit | flag::DISABLED | flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV;
    attr.sample_type = sample::READ | sample::TID;
    Descriptor::open(&attr, place, None).ok()
}
