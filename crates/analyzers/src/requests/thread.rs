//! Following one thread from the start of a request to its end, on whichever CPU that comes.

use perfscope_core::{Event, EventRequest, Notice, Scope, Slot, Target};
use perfscope_tracefs::IntField;

use crate::Context;

/// Tells apart the threads that fire one slot's events.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ThreadKey {
    common_pid: Option<IntField>,
}

impl ThreadKey {
    pub(super) fn new(slot: &Slot) -> Self {
        let format = slot.format.as_ref();
        Self { common_pid: format.and_then(|format| format.int_field("common_pid").ok()) }
    }

    /// The tid, where that is a thread's own. Every CPU's idle task is 0, and so is each task outside our
    /// pid namespace.
    #[inline]
    pub(super) fn of(&self, event: &Event<'_>) -> u64 {
        if event.tid != 0 && event.tid != Event::UNKNOWN {
            return event.tid.into();
        }
        match self.common_pid.map_or(0, |field| field.read(event.payload) as u32) {
            0 => 1 << 32 | u64::from(event.cpu),
            kernel_tid => 2 << 32 | u64::from(kernel_tid),
        }
    }
}

/// A thread can begin on a watched CPU and end on another. If that end went unseen, a later one would
/// be paired in its place; so with `-C`, ends are watched everywhere. A recording can bring its own `-C`,
/// and where the target is not some tasks, asking for every end costs nothing more.
pub(super) fn follow_off_cpus(end: &mut EventRequest, target: &Target) {
    if target.cpus.is_some() || !target.is_tasks() {
        end.scope = Scope::Machine;
    }
}

/// Says so if a recording of some CPUs yields only the ends that came on them.
pub(super) fn warn_of_unseen_ends(end: &Slot, cx: &mut Context<'_>) {
    let Some(cpus) = &cx.origin().target_cpus else { return };
    let recorded = cx.catalog().events.get(end.index).map(|event| event.scope);
    let fix = match (recorded, end.scope) {
        (Some(Scope::Machine), Scope::Machine) => return,
        (Some(Scope::Machine), _) => "give -C here too",
        _ => "record on all CPUs, and give -C here",
    };
    cx.notice(Notice::new("cpus_left_out", format!(
        "{} is seen only on CPUs {cpus}, so a thread that left them and came back may show too long a time; {fix}",
        end.name
    )));
}
