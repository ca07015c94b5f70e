//! The tracepoints that the model reads, and their fields.

use perfscope_core::attr::events::Software;
use perfscope_core::{Attr, Error, Event, EventRequest, Rate, Result, Slot, StackRequest};
use perfscope_tracefs::{EventFormat, IntField, TextField};

use super::MigrateFields;
use super::state::StateDecoder;

const HEARTBEAT_NS: u64 = 50_000_000;

/// What to ask a source for. These requests must be the first of an analyzer's.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Watch {
    /// Watch `sched_waking` too. `sched_wakeup` may fire in an interrupt on the woken task's CPU,
    /// and then says nothing of the waker.
    pub(crate) wakers: bool,
    /// Sample each CPU a few times a second, which finds a task that never leaves it.
    pub(crate) heartbeat: bool,
    /// Do without wakeups, as only time on the CPU matters.
    pub(crate) switches_only: bool,
    /// Go on if a recording has no wakeups.
    pub(crate) wakeups_optional: bool,
    /// The stack of every switch on the machine.
    pub(crate) switch_stack: Option<StackRequest>,
    /// The stack of every waker on the machine.
    pub(crate) waker_stack: Option<StackRequest>,
}

impl Watch {
    pub(crate) fn requests(&self) -> Vec<EventRequest> {
        let sched = |name| EventRequest::tracepoint("sched", name).machine_wide();
        let mut requests = vec![sched("sched_switch").with_stack(self.switch_stack)];
        if !self.switches_only {
            let waking = sched("sched_waking").with_stack(self.waker_stack);
            let wakeup_stack = self.waker_stack.filter(|_| !self.wakers);
            requests.extend([
                sched("sched_wakeup").with_stack(wakeup_stack).optional(),
                if self.wakers { waking.optional() } else { waking.fallback() },
                sched("sched_wakeup_new").optional(),
                // Only a recording can lack the CPU that a task is moved to.
                sched("sched_migrate_task").fallback(),
            ]);
        }
        if self.heartbeat {
            let clock = Attr::from(Software::CPU_CLOCK);
            let mut clock = EventRequest::pmu("cpu-clock", clock).machine_wide().optional();
            clock.rate = Rate::Period(HEARTBEAT_NS);
            requests.push(clock.without_addresses());
        }
        requests
    }
}

/// A field whose low 32 bits say it all. Reading it usually takes one load.
#[derive(Clone, Copy, Debug)]
pub(super) struct Word {
    /// Where four little-endian bytes begin with it, or else past any payload.
    offset: usize,
    mask: u32,
    field: IntField,
}

impl Word {
    fn new(format: &EventFormat, name: &str) -> Result<Self> {
        let place = format.field(name)?;
        Ok(Self {
            offset: if format.layout().is_big_endian() { usize::MAX } else { place.offset() },
            mask: u32::MAX >> (32 - 8 * place.size().clamp(1, 4)),
            field: format.int_field(name)?,
        })
    }

    #[inline(always)]
    pub(super) fn read(&self, event: &Event<'_>) -> u32 {
        match event.payload.get(self.offset..).and_then(<[u8]>::first_chunk) {
            Some(&bytes) => u32::from_le_bytes(bytes) & self.mask,
            None => self.read_slowly(event.payload),
        }
    }

    #[cold]
    fn read_slowly(&self, payload: &[u8]) -> u32 {
        self.field.read(payload) as u32 & self.mask
    }
}

/// The fields that name a task.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TaskFields {
    pid: Word,
    comm: TextField,
    /// Where the name is, if it is the usual array of 16 bytes.
    comm_offset: Option<usize>,
}

impl TaskFields {
    pub(crate) fn new(format: &EventFormat, prefix: &str) -> Result<Self> {
        let comm = format!("{prefix}comm");
        let array = format.fields().iter().find(|field| field.name() == comm && field.size() == 16);
        Ok(Self {
            pid: Word::new(format, &format!("{prefix}pid"))?,
            comm: format.text_field(&comm)?,
            comm_offset: array.map(|field| field.offset()),
        })
    }

    /// The thread as the kernel numbers it.
    #[inline(always)]
    pub(crate) fn tid(&self, event: &Event<'_>) -> u32 {
        self.pid.read(event)
    }

    #[inline(always)]
    pub(crate) fn name<'a>(&self, event: &Event<'a>) -> &'a [u8] {
        self.comm.read(event.payload)
    }

    /// The name with whatever follows its NUL. Comparing that costs two instructions.
    #[inline(always)]
    pub(super) fn name_bytes(&self, event: &Event<'_>) -> Option<[u8; 16]> {
        event.payload.get(self.comm_offset?..)?.first_chunk().copied()
    }
}

#[derive(Debug)]
pub(super) struct Switch {
    pub(super) prev: TaskFields,
    pub(super) next: TaskFields,
    pub(super) prev_state: Word,
    pub(super) states: StateDecoder,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Wake {
    pub(super) woken: TaskFields,
    common_pid: Word,
    common_flags: Option<Word>,
    /// Before Linux 4.3 the event also fires, with 0 here, for a task that was awake.
    success: Option<Word>,
    target_cpu: Option<Word>,
}

impl Wake {
    fn new(format: &EventFormat) -> Result<Self> {
        Ok(Self {
            woken: TaskFields::new(format, "")?,
            common_pid: Word::new(format, "common_pid")?,
            common_flags: Word::new(format, "common_flags").ok(),
            success: Word::new(format, "success").ok(),
            target_cpu: Word::new(format, "target_cpu").ok(),
        })
    }

    #[inline(always)]
    pub(super) fn failed(&self, event: &Event<'_>) -> bool {
        matches!(&self.success, Some(success) if success.read(event) == 0)
    }

    #[inline(always)]
    pub(super) fn target_cpu(&self, event: &Event<'_>) -> Option<u32> {
        Some(self.target_cpu.as_ref()?.read(event)).filter(|&cpu| cpu < super::MAX_CPUS)
    }

    #[inline(always)]
    pub(super) fn current_tid(&self, event: &Event<'_>) -> u32 {
        self.common_pid.read(event)
    }

    #[inline(always)]
    pub(super) fn in_interrupt(&self, event: &Event<'_>) -> bool {
        /// `TRACE_FLAG_HARDIRQ` and `TRACE_FLAG_SOFTIRQ`. An NMI sets the first too.
        const INTERRUPT: u32 = 0x08 | 0x10;
        matches!(&self.common_flags, Some(flags) if flags.read(event) & INTERRUPT != 0)
    }
}

/// What one slot's events mean.
#[derive(Clone, Copy, Debug)]
pub(super) enum Meaning {
    Switch,
    /// The waker has begun. The task may not have left its CPU yet.
    Waking(Wake),
    /// The task is on a run queue.
    Wakeup(Wake),
    Born(Wake),
    Migration(MigrateFields),
    Heartbeat,
}

/// The model's slots, which are the first ones.
#[derive(Debug)]
pub(super) struct Bound {
    pub(super) meanings: Vec<Meaning>,
    pub(super) switch: Switch,
    pub(super) has_wakeup: bool,
    pub(super) has_waking: bool,
}

impl Bound {
    pub(super) fn new(watch: &Watch, slots: &[Slot]) -> Result<Self> {
        let requests = watch.requests().len();
        let (mut meanings, mut switch) = (Vec::new(), None);
        for slot in slots.iter().take_while(|slot| slot.request < requests) {
            meanings.push(match slot.format.as_deref().map(|format| (format.name(), format)) {
                Some(("sched_switch", format)) => {
                    switch = Some(Switch {
                        prev: TaskFields::new(format, "prev_")?,
                        next: TaskFields::new(format, "next_")?,
                        prev_state: Word::new(format, "prev_state")?,
                        states: StateDecoder::new(format)?,
                    });
                    Meaning::Switch
                }
                Some(("sched_waking", format)) => Meaning::Waking(Wake::new(format)?),
                Some(("sched_wakeup", format)) => Meaning::Wakeup(Wake::new(format)?),
                Some(("sched_wakeup_new", format)) => Meaning::Born(Wake::new(format)?),
                Some(("sched_migrate_task", format)) => {
                    Meaning::Migration(MigrateFields::new(format)?)
                }
                _ => Meaning::Heartbeat,
            });
        }
        let has_wakeup = meanings.iter().any(|meaning| matches!(meaning, Meaning::Wakeup(_)));
        let has_waking = meanings.iter().any(|meaning| matches!(meaning, Meaning::Waking(_)));
        match switch {
            Some(switch)
                if has_wakeup || has_waking || watch.switches_only || watch.wakeups_optional =>
            {
                Ok(Self { meanings, switch, has_wakeup, has_waking })
            }
            _ => Err(Error::input(
                "the recording lacks sched:sched_wakeup and sched:sched_waking, so sleep cannot be \
                 told from waiting for a CPU. This would record what is needed:\n    \
                 perfscope sched record -- COMMAND",
            )),
        }
    }
}
