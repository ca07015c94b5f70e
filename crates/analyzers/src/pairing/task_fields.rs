//! The tasks and CPUs that an event's fields are about, beside those that fired it.

use perfscope_core::Slot;
use perfscope_tracefs::IntField;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TaskFields {
    /// The first two fields that hold a thread's id.
    pub(super) threads: [Option<IntField>; 2],
    /// The CPU that a wakeup or migration sends `threads[0]` to.
    pub(super) destination: Option<IntField>,
    pub(super) is_wakeup: bool,
    /// `threads` is then the task that leaves and the one that comes.
    pub(super) is_switch: bool,
}

/// Whether a field of this name holds a thread's id.
pub(super) fn names_thread(field: &str) -> bool {
    matches!(field, "pid" | "tid") || field.ends_with("_pid")
}

impl TaskFields {
    pub(super) fn of(slot: &Slot) -> Self {
        let Some(format) = &slot.format else { return Self::default() };
        let mut threads = format
            .fields()
            .iter()
            .filter(|field| names_thread(field.name()))
            .filter_map(|field| field.as_int());
        Self {
            threads: [threads.next(), threads.next()],
            destination: ["target_cpu", "dest_cpu"]
                .into_iter()
                .find_map(|name| format.find_field(name)?.as_int()),
            is_wakeup: format.name() == "sched_wakeup",
            is_switch: format.name() == "sched_switch",
        }
    }

    #[inline]
    pub(super) fn thread(&self, which: usize, payload: &[u8]) -> Option<u32> {
        self.threads[which].map(|field| field.read(payload) as u32)
    }

    pub(super) fn threads(&self, payload: &[u8]) -> impl Iterator<Item = u32> + use<> {
        [self.thread(0, payload), self.thread(1, payload)].into_iter().flatten()
    }

    #[inline]
    pub(super) fn destination(&self, payload: &[u8]) -> Option<u32> {
        self.destination.map(|field| field.read(payload) as u32)
    }
}
