//! A task's move to another CPU.

use perfscope_core::{Event, EventRequest, Result};
use perfscope_tracefs::{EventFormat, IntField};

use super::{MAX_CPUS, TaskFields};

/// The fields of `sched_migrate_task`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MigrateFields {
    pub(crate) task: TaskFields,
    from: IntField,
    to: IntField,
}

impl MigrateFields {
    pub(crate) fn request() -> EventRequest {
        EventRequest::tracepoint("sched", "sched_migrate_task").machine_wide()
    }

    pub(crate) fn new(format: &EventFormat) -> Result<Self> {
        let (from, to) = (format.int_field("orig_cpu")?, format.int_field("dest_cpu")?);
        Ok(Self { task: TaskFields::new(format, "")?, from, to })
    }

    /// From which CPU to which. The event also fires for a task that stays where it is.
    pub(crate) fn route(&self, event: &Event<'_>) -> Option<(u32, u32)> {
        let [from, to] = [self.from, self.to].map(|cpu| cpu.read(event.payload) as u32);
        (from != to && from.max(to) < MAX_CPUS).then_some((from, to))
    }
}
