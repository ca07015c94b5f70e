//! A kernel timer on each CPU, whose samples come with the counts of other events.

use perfscope_core::attr::events::Software;
use perfscope_core::attr::{flag, sample};
use perfscope_core::counters::Reading;
use perfscope_core::{
    Attr, Error, Event, EventRequest, Rate, Result, Slot, Snapshot, StackRequest,
};
use rustc_hash::FxHashMap;

use crate::{Context, Needs, TypedEvent};

/// The kernel lengthens any shorter period of `cpu-clock`.
const SHORTEST_PERIOD_NS: u64 = 10_000;
const NO_COUNTS: &str = "the recording's cpu-clock samples come without counts";

/// The timer. Its own count is the time for which it ran, and stands still while the kernel throttles it.
pub(crate) fn timer(period_ns: u64, stack: Option<StackRequest>) -> EventRequest {
    let mut attr = Attr::from(Software::CPU_CLOCK);
    attr.sample_type = sample::READ;
    let mut request = EventRequest::pmu("cpu-clock", attr).with_stack(stack);
    request.rate = Rate::Period(period_ns.max(SHORTEST_PERIOD_NS));
    request
}

/// The kernel's frames alone, unless the user asks for more.
pub(crate) fn kernel_stack() -> StackRequest {
    let mut stack = StackRequest::default();
    stack.user = false;
    stack
}

/// Refuses what a count cannot give.
pub(crate) fn check_countable(events: &[TypedEvent]) -> Result<()> {
    let is_sampled = |event: &&TypedEvent| {
        event.is_fed() || event.request().stack.is_some() || event.spec().has("exec")
    };
    match events.iter().find(is_sampled) {
        Some(event) => Err(Error::usage(format!(
            "in '{}': events are only counted here, so give tracepoints or probes, without stack or exec=",
            event.spec()
        ))),
        None => Ok(()),
    }
}

/// The timer, and then the events that it reads.
pub(crate) fn needs(timer: EventRequest, events: &[TypedEvent]) -> Needs {
    let mut needs = Needs::events([timer]);
    events.iter().for_each(|event| needs.push_typed(event).rate = Rate::Counted);
    needs
}

/// What a CPU counted between two readings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tick<'a> {
    pub(crate) elapsed_ns: u64,
    /// One for each counted slot.
    pub(crate) counts: &'a [u64],
}

/// Gathers the readings that come before each sample of a timer.
#[derive(Debug, Default)]
pub(crate) struct Ticks {
    pub(crate) period_ns: u64,
    command: &'static str,
    /// The catalog index of the timer, and then of each counted slot.
    indexes: Vec<usize>,
    /// By CPU, what each of those has added since the last sample. It is empty if there was no reading.
    added: FxHashMap<u32, Vec<u64>>,
    taken: Vec<u64>,
    has_sample: bool,
}

impl Ticks {
    /// `slots` are the timer's and then those that it reads. `command` is the one that records them.
    pub(crate) fn bind(slots: &[Slot], command: &'static str, cx: &Context<'_>) -> Result<Self> {
        let timer = slots.first().ok_or_else(|| lacks("there is no timer", command))?;
        if slots.get(1).is_some_and(|next| next.request == timer.request) {
            return Err(lacks("the recording has several cpu-clock events", command));
        }
        if cx.target().is_tasks() {
            return Err(Error::usage(format!("{command} watches whole CPUs, not tasks")));
        }
        if let Some(slot) = slots.iter().find(|slot| slot.filter().is_some()) {
            return Err(lacks(&format!("{} was counted without that filter", slot.name), command));
        }
        if timer.attr.has(flag::FREQ) {
            return Err(lacks(NO_COUNTS, command));
        }
        let indexes = slots.iter().map(|slot| slot.index).collect();
        Ok(Self { period_ns: timer.attr.sample_period.max(1), command, indexes, ..Self::default() })
    }

    pub(crate) fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &Context<'_>) {
        let reading = Reading::of(snapshot);
        let Some(cpu) = reading.cpu.filter(|&cpu| cx.target().has_cpu(cpu)) else { return };
        let added = self.added.entry(cpu).or_default();
        added.resize(self.indexes.len(), 0);
        for (sum, _) in added.iter_mut().zip(&self.indexes).filter(|(_, at)| **at == snapshot.index)
        {
            *sum = sum.saturating_add(reading.raw);
        }
    }

    /// What the CPU of a sample has counted since its last.
    pub(crate) fn of_sample(
        &mut self,
        event: &Event<'_>,
        cx: &mut Context<'_>,
    ) -> Option<Tick<'_>> {
        // A rotated recording can begin between a sample and its readings.
        if std::mem::replace(&mut self.has_sample, true) && self.added.is_empty() {
            cx.fail(lacks(NO_COUNTS, self.command));
        }
        self.take(event.cpu)
    }

    /// The CPUs that have readings and no sample after them, as they do when a live run ends.
    pub(crate) fn unfinished(&self) -> Vec<u32> {
        self.added.iter().filter(|(_, added)| !added.is_empty()).map(|(&cpu, _)| cpu).collect()
    }

    pub(crate) fn take(&mut self, cpu: u32) -> Option<Tick<'_>> {
        self.taken.clear();
        self.taken.append(self.added.get_mut(&cpu)?);
        let (&elapsed_ns, counts) = self.taken.split_first()?;
        Some(Tick { elapsed_ns, counts })
    }
}

pub(crate) fn lacks(what: &str, command: &str) -> Error {
    Error::input(format!("{what}; `perfscope {command} --record FILE` records what is needed"))
}
