//! A kernel timer on each CPU, whose samples carry the counts of other events.

use perfscope_core::attr::{flag, pmu, read, sample, software};
use perfscope_core::{
    Attr, Error, Event, EventRequest, Rate, Result, Slot, Snapshot, StackRequest,
};
use rustc_hash::FxHashMap;

use crate::{Context, Needs, TypedEvent};

/// The kernel lengthens any shorter period of `cpu-clock`.
const SHORTEST_PERIOD_NS: u64 = 10_000;
/// Longer than it takes to enable the events of all CPUs.
const START_SLACK_NS: u64 = 100_000_000;

/// The timer. Its own count is the time for which it ran, and stands still while the kernel throttles it.
pub(crate) fn timer(period_ns: u64, stack: Option<StackRequest>) -> EventRequest {
    let mut attr = Attr::new(pmu::SOFTWARE, software::CPU_CLOCK);
    (attr.sample_type, attr.read_format) = (sample::READ, read::GROUP | read::ID);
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
pub(super) fn check_countable(events: &[TypedEvent]) -> Result<()> {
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
pub(super) fn needs(timer: EventRequest, events: &[TypedEvent]) -> Needs {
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

/// Turns the running totals in a timer's samples into what each tick adds.
#[derive(Debug, Default)]
pub(crate) struct Ticks {
    pub(crate) period_ns: u64,
    timer_index: usize,
    read_format: u64,
    /// From a descriptor's id to its places in `growth`. An event that was asked for twice has two.
    places: FxHashMap<u64, Vec<usize>>,
    totals: FxHashMap<u32, Vec<u64>>,
    /// The timer's, then each counted slot's.
    growth: Vec<u64>,
    start_ns: Option<u64>,
}

impl Ticks {
    /// `slots` are the timer's and then those that it reads. `command` is the one that records them.
    pub(crate) fn bind(slots: &[Slot], command: &str, cx: &Context<'_>) -> Result<Self> {
        let lacks = |what: &str| {
            Error::input(format!(
                "{what}; `perfscope {command} --record FILE` records what is needed"
            ))
        };
        let timer = slots.first().ok_or_else(|| lacks("there is no timer"))?;
        let (attr, wanted) = (timer.attr, read::GROUP | read::ID);
        if !attr.samples(sample::READ) || attr.read_format & wanted != wanted {
            return Err(lacks("the recording's cpu-clock samples carry no counts"));
        }
        if cx.origin().target_tids.is_some() || cx.target().is_tasks() {
            return Err(Error::usage(format!("{command} watches whole CPUs, not tasks")));
        }
        let mut places: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
        for (place, slot) in slots.iter().enumerate() {
            if place > 0 && slot.attr.sample_period != 0 {
                return Err(lacks(&format!("{} was not counted with the timer", slot.name)));
            }
            if slot.filter().is_some() {
                return Err(lacks(&format!("{} was counted without that filter", slot.name)));
            }
            for &id in &cx.catalog().events[slot.index].ids {
                places.entry(id).or_default().push(place);
            }
        }
        let rate = attr.sample_period.max(1);
        Ok(Self {
            period_ns: if attr.has(flag::FREQ) { 1_000_000_000 / rate } else { rate }.max(1),
            timer_index: timer.index,
            read_format: attr.read_format,
            places,
            growth: vec![0; slots.len()],
            ..Self::default()
        })
    }

    /// What a sample of the timer adds to its CPU's last.
    pub(crate) fn of_sample(&mut self, event: &Event<'_>, cx: &Context<'_>) -> Option<Tick<'_>> {
        let counts = event.details().counts;
        self.read(event.index, event.cpu, event.time_ns, |at| counts.get(at), cx)
    }

    /// The same for the reading that ends a run, and its CPU.
    pub(crate) fn of_snapshot(
        &mut self,
        snapshot: &Snapshot<'_>,
        cx: &Context<'_>,
    ) -> Option<(u32, Tick<'_>)> {
        let (cpu, word) = (*snapshot.key.first()? as u32, |at| snapshot.values.get(at).copied());
        Some((cpu, self.read(snapshot.index, cpu, snapshot.time_ns, word, cx)?))
    }

    fn read(
        &mut self,
        index: usize,
        cpu: u32,
        time_ns: u64,
        word: impl Fn(usize) -> Option<u64>,
        cx: &Context<'_>,
    ) -> Option<Tick<'_>> {
        if index != self.timer_index || !cx.target().has_cpu(cpu) {
            return None;
        }
        let fields = |bits: u64| (self.read_format & bits).count_ones() as usize;
        let first = 1 + fields(read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING);
        let is_first = !self.totals.contains_key(&cpu);
        let totals = self.totals.entry(cpu).or_insert_with(|| vec![0; self.growth.len()]);
        self.growth.fill(0);
        for at in (first..).step_by(2 + fields(read::LOST)).take(word(0)? as usize) {
            let (total, id) = (word(at)?, word(at + 1)?);
            for &place in self.places.get(&id).into_iter().flatten() {
                self.growth[place] = total.saturating_sub(totals[place]);
                totals[place] = total;
            }
        }
        // The later files of a rotated recording begin with totals from before their time.
        let start_ns = *self.start_ns.get_or_insert(cx.span().start);
        let possible_ns = time_ns.saturating_sub(start_ns).saturating_add(self.period_ns);
        let is_inherited = is_first && self.growth[0].saturating_sub(START_SLACK_NS) > possible_ns;
        (cx.origin().live || !is_inherited)
            .then(|| Tick { elapsed_ns: self.growth[0], counts: &self.growth[1..] })
    }
}
