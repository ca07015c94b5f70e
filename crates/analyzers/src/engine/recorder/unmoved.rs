//! The threads that were found blocked and have not moved since, to be repeated at the head of each rotated file
//! or snapshot.

use std::collections::BTreeMap;

use perfscope_core::{Catalog, Event, Result, SideBand, UnderWay, Words};
use perfscope_tracefs::IntField;

/// An [`UnderWay`] that owns its stacks.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    thread: UnderWay<'static>,
    kernel_frames: Vec<u8>,
    user_stack: Vec<u8>,
    mixed_stack: Vec<u8>,
}

impl Found {
    pub(crate) fn new(found: &UnderWay<'_>) -> Self {
        let mut thread = UnderWay::default();
        (thread.pid, thread.tid, thread.state) = (found.pid, found.tid, found.state);
        (thread.cpu, thread.call, thread.lock_owner) = (found.cpu, found.call, found.lock_owner);
        (thread.stack_pointer, thread.program_counter) =
            (found.stack_pointer, found.program_counter);
        let (kernel_frames, user_stack) = (found.kernel_frames.into(), found.user_stack.into());
        Self { thread, kernel_frames, user_stack, mixed_stack: found.mixed_stack.as_bytes().into() }
    }

    pub(crate) fn record(&self) -> SideBand<'_> {
        let mut thread: UnderWay<'_> = self.thread;
        (thread.kernel_frames, thread.user_stack) = (&self.kernel_frames, &self.user_stack);
        thread.mixed_stack = Words::new(&self.mixed_stack);
        SideBand::UnderWay(thread)
    }

    pub(crate) fn stack_bytes(&self) -> usize {
        self.kernel_frames.len() + self.user_stack.len() + self.mixed_stack.len()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Unmoved {
    threads: BTreeMap<u32, Found>,
    /// For each event, the field that names a task which it wakes or gives a CPU.
    moved: Vec<Option<IntField>>,
}

impl Unmoved {
    /// `None` in a pid namespace, where those fields hold other numbers than the threads were found by.
    pub(crate) fn new(catalog: &Catalog) -> Option<Self> {
        let moved = catalog.events.iter().map(|event| {
            let format = event.format.as_ref().filter(|format| format.system() == "sched")?;
            format.int_field("next_pid").or_else(|_| format.int_field("pid")).ok()
        });
        let moved: Vec<_> = moved.collect();
        let is_readable = !catalog.origin.in_pid_namespace || moved.iter().all(Option::is_none);
        is_readable.then(|| Self { threads: BTreeMap::new(), moved })
    }

    #[inline]
    pub(crate) fn event(&mut self, event: &Event<'_>) {
        if !self.threads.is_empty() {
            self.threads.remove(&event.tid);
            if let Some(Some(field)) = self.moved.get(event.index) {
                self.threads.remove(&(field.read(event.payload) as u32));
            }
        }
    }

    pub(crate) fn side_band(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::UnderWay(found) if found.state != b'R' => {
                self.threads.insert(found.tid, Found::new(&found));
            }
            SideBand::Exit { tid, .. } | SideBand::Switch { tid, .. } => {
                self.threads.remove(&tid);
            }
            _ => {}
        }
    }

    /// Any of them may have moved unseen.
    pub(crate) fn lost(&mut self) {
        self.threads.clear();
    }

    pub(crate) fn repeat(&self, mut each: impl FnMut(&SideBand<'_>) -> Result<()>) -> Result<()> {
        self.threads.values().try_for_each(|found| each(&found.record()))
    }
}
