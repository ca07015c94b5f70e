//! Who ended a sleep.

use std::num::NonZeroU64;

use perfscope_core::Event;

use super::events::Wake;

const PRESENT: NonZeroU64 = NonZeroU64::new(1 << 32).expect("it is not zero");
const INTERRUPT: u64 = 1 << 33;
const EXACT: u64 = 1 << 34;

/// Two words, even in an `Option`. Copying it as smaller fields stalls the CPU at every switch.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Waker {
    pub(crate) time_ns: u64,
    tid_and_flags: NonZeroU64,
}

impl Waker {
    #[inline(always)]
    pub(super) fn of(event: &Event<'_>, wake: &Wake, exact: bool) -> Self {
        let flags = (INTERRUPT * u64::from(wake.in_interrupt(event))) | (EXACT * u64::from(exact));
        let tid_and_flags = PRESENT | flags | u64::from(wake.current_tid(event));
        Self { time_ns: event.time_ns, tid_and_flags }
    }

    /// The task that was running: see [`Model::find`](super::Model::find). Under an interrupt it is a bystander.
    #[inline]
    pub(crate) fn kernel_tid(self) -> u32 {
        self.tid_and_flags.get() as u32
    }

    /// Whether it was a hard or soft interrupt, such as a timer or a device.
    #[inline]
    pub(crate) fn is_interrupt(self) -> bool {
        self.tid_and_flags.get() & INTERRUPT != 0
    }

    /// Whether `sched_waking` told this. `sched_wakeup` may blame an interrupt for a task's wakeup.
    #[inline]
    pub(super) fn is_exact(self) -> bool {
        self.tid_and_flags.get() & EXACT != 0
    }
}
