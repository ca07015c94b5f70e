//! The stack with which each of the target's tasks last left a CPU.

use perfscope_core::{Event, EventRequest, Result, Slot, StackRequest, UnderWay};

use super::{Interval, Model, PerTask, State, TaskFields, Thread};
use crate::{Context, StackId};

#[derive(Debug, Default)]
pub(crate) struct LeavingStacks {
    slot: Option<(usize, TaskFields)>,
    stacks: PerTask<Option<StackId>>,
}

impl LeavingStacks {
    /// The filter makes this an event apart from the model's switches, so only the target pays for stacks.
    /// Either of the two may come first.
    pub(crate) fn request() -> EventRequest {
        let switch = EventRequest::tracepoint("sched", "sched_switch");
        switch.with_filter("prev_pid != 0").with_stack(Some(StackRequest::default()))
    }

    pub(crate) fn bind(&mut self, slots: &[Slot], model: &Model) -> Result<()> {
        for slot in slots.iter().filter(|slot| !model.owns(slot)) {
            if let Some(format) = &slot.format {
                self.slot = Some((slot.number, TaskFields::new(format, "prev_")?));
            }
        }
        Ok(())
    }

    /// Takes the event if it is of this slot.
    #[inline(always)]
    pub(crate) fn takes(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
        model: &mut Model,
        cx: &mut Context<'_>,
    ) -> bool {
        let Some((_, prev)) = self.slot.as_ref().filter(|(number, _)| *number == slot.number)
        else {
            return false;
        };
        if let Some(task) = model.sight(prev, event, cx) {
            *self.stacks.of(task.id) = if model.is_wanted(&task) { cx.stack(event) } else { None };
        }
        true
    }

    /// Takes the stack of a thread that was found blocked.
    pub(crate) fn found(&mut self, (thread, record): (Thread, UnderWay<'_>), cx: &mut Context<'_>) {
        *self.stacks.of(thread.id) = cx.stack_under_way(&record);
    }

    /// The stack that the task waited with. Call it for every interval.
    pub(crate) fn of(&mut self, interval: &Interval) -> Option<StackId> {
        let stack = self.stacks.of(interval.task);
        // Its next switch may have no stack, as when it exits and its own events are gone.
        let is_back = interval.state != State::Running && interval.next == State::Running;
        if is_back { stack.take() } else { *stack }
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.stacks.values().flatten().copied()
    }

    /// After a gap, a task may have left by another way.
    pub(crate) fn lost(&mut self) {
        self.stacks.clear();
    }
}
