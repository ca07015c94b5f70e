//! `offcpu`: blocked time by stack, and the wall-clock profile that adds time on the CPU to it.

#[cfg(feature = "bpf")]
mod summed;

use perfscope_core::attr::events::Software;
use perfscope_core::{
    Attr, Event, EventRequest, Loss, Notice, Rate, Result, SideBand, Slot, StackRequest, Target,
};

use super::States;
use super::stack_totals::{Place, Spent, StackTotals, WokenBy};
use super::tracks::Tracks;
use crate::report::{Report, Table, Unit};
use crate::task_model::leaving::LeavingStacks;
use crate::task_model::{Interval, Model, PerTask, State, matches_any};
use crate::{Analyzer, Context, Needs, StackId, TaskName};

#[derive(Clone, Copy, Debug, Default)]
struct Off {
    waker_stack: Option<StackId>,
    /// The last waker's number and name. It may exit before its wakeup reaches another CPU.
    waker: Option<(u32, TaskName)>,
    /// How much of the current interval has been counted.
    counted_ns: u64,
}

/// Reports where tasks block, weighted by time, as the table `offcpu` and a profile.
#[derive(Debug, Default)]
pub struct OffCpu {
    model: Model,
    states: States,
    names: Vec<String>,
    than_ns: Option<u64>,
    sample_period_ns: Option<u64>,
    whole_stacks: bool,
    leaving: LeavingStacks,
    tasks: PerTask<Off>,
    totals: StackTotals,
    tracks: Tracks,
    #[cfg(feature = "bpf")]
    summed: summed::Summed,
}

impl OffCpu {
    /// Every blocked state but that of a kernel thread with no work.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts only these blocked states.
    #[must_use]
    pub fn states(self, states: States) -> Self {
        Self { states, ..self }
    }

    /// Counts only tasks whose name matches one of these globs.
    #[must_use]
    pub fn comms(mut self, globs: Vec<String>) -> Self {
        self.model.only_names(globs.clone());
        Self { names: globs, ..self }
    }

    /// Counts only longer waits.
    #[must_use]
    pub fn slower_than_ns(self, than_ns: impl Into<Option<u64>>) -> Self {
        Self { than_ns: than_ns.into(), ..self }
    }

    /// Divides each stack's time by the task and stack that woke it.
    #[must_use]
    pub fn wakers(mut self, wakers: bool) -> Self {
        self.model.watch.wakers = wakers;
        self.model.watch.waker_stack = wakers.then(StackRequest::default);
        self
    }

    /// Adds waits for a CPU, and time on it sampled this many times a second, so that a thread's
    /// stacks add up to the time on the wall clock.
    #[must_use]
    pub fn wall_clock(self, frequency_hz: impl Into<Option<u64>>) -> Self {
        let period_ns = frequency_hz.into().map(|hz| (1_000_000_000 / hz.max(1)).max(1));
        Self { sample_period_ns: period_ns, ..self }
    }

    /// Has text print stacks whole. By default it shortens them, to fit a screen.
    #[must_use]
    pub fn whole_stacks(self, whole_stacks: bool) -> Self {
        Self { whole_stacks, ..self }
    }

    fn counts(&self, state: State) -> bool {
        match state {
            State::Runnable => self.sample_period_ns.is_some(),
            State::Idle | State::Parked => false,
            _ => state.is_blocked() && self.states.has(state),
        }
    }

    fn count(&mut self, cx: &mut Context<'_>) {
        for interval in self.model.intervals() {
            let (thread, counts) = (self.model.thread(interval.task), self.counts(interval.state));
            let length_ns = interval.end_ns - interval.start_ns;
            let off = self.tasks.of(interval.task);
            let stack = self.leaving.of(interval);
            if interval.wanted {
                self.tracks.add(interval, thread, cx);
            }
            if interval.wanted && counts && self.than_ns.is_none_or(|than_ns| length_ns > than_ns) {
                cx.mark_slow(interval.start_ns..interval.end_ns);
                let woken_by = woken_by(&self.model, interval, off);
                let place = Place { name: thread.name, state: interval.state, stack, woken_by };
                let total_ns = length_ns.saturating_sub(off.counted_ns);
                let spent = Spent { count: interval.whole.into(), total_ns, max_ns: length_ns };
                self.totals.add(place, spent);
                off.counted_ns = length_ns;
                if interval.whole && interval.state.is_blocked() {
                    cx.heat_point("", Unit::Nanoseconds, interval.end_ns, length_ns as i64);
                }
            }
            match interval.next {
                next if next == interval.state => {}
                State::Running | State::Unknown => *off = Off::default(),
                _ => off.counted_ns = 0,
            }
        }
    }

    fn sample(&mut self, event: &Event<'_>, cx: &mut Context<'_>) {
        let name = cx.task_name(event.tid);
        // In a gap, time off the CPU is unknown, and time on it alone would tilt the picture.
        if event.tid != 0 && matches_any(&self.names, &name) && !self.model.is_blind(event.time_ns)
        {
            let place =
                Place { name, state: State::Running, stack: cx.stack(event), woken_by: None };
            self.totals.add(place, Spent { count: 1, total_ns: event.period, max_ns: 0 });
        }
    }
}

fn woken_by(model: &Model, sleep: &Interval, off: &Off) -> Option<WokenBy> {
    let ended = sleep.whole && sleep.state.is_blocked();
    let waker = sleep.waker.filter(|_| ended && model.watch.wakers)?;
    let name = || match off.waker {
        Some((tid, name)) if tid == waker.kernel_tid() => name,
        _ => model.find(waker.kernel_tid()).map(|thread| thread.name).unwrap_or_default(),
    };
    let stack = off.waker_stack;
    // The idle task wakes others only on behalf of an interrupt.
    Some(WokenBy { name: (!waker.is_interrupt() && waker.kernel_tid() != 0).then(name), stack })
}

impl Analyzer for OffCpu {
    fn marks_slow(&self) -> bool {
        self.than_ns.is_some()
    }

    fn needs(&self, _target: &Target) -> Needs {
        let stack = Some(StackRequest::default());
        let mut requests = self.model.watch.requests();
        requests.push(LeavingStacks::request());
        if let Some(period_ns) = self.sample_period_ns {
            let clock = Attr::from(Software::CPU_CLOCK);
            let mut clock = EventRequest::pmu("cpu-clock", clock).with_stack(stack);
            clock.rate = Rate::Period(period_ns);
            requests.push(clock);
        }
        let mut needs = Needs::events(requests).with_under_way();
        needs.prefers_dwarf = true;
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.model.bind(slots, cx)?;
        self.leaving.bind(slots, &self.model)?;
        #[cfg(feature = "bpf")]
        self.summed.earlier.bind(cx);
        if self.model.watch.wakers && !slots.iter().any(|slot| slot.name.ends_with("sched_waking"))
        {
            cx.notice(Notice::new("event_missing", "without sched:sched_waking, a wakeup from another CPU may be put down to an interrupt"));
        }
        Ok(())
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        if self.model.owns(slot) {
            self.model.event(slot, event, cx);
            let woken = self.model.woken(slot, event).filter(|task| self.model.is_wanted(task));
            if let Some(task) = woken.filter(|_| self.model.watch.wakers) {
                let off = self.tasks.of(task.id);
                off.waker_stack = cx.stack(event);
                off.waker = self.model.waker_tid(slot, event).map(|tid| {
                    // The model does not know a task that has yet to switch.
                    let known = self.model.find(tid).map(|thread| thread.name);
                    (tid, known.unwrap_or_else(|| cx.task_name(event.tid)))
                });
            }
            self.count(cx);
        } else if !self.leaving.takes(slot, event, &mut self.model, cx) {
            self.sample(event, cx);
        }
    }

    #[cfg(feature = "bpf")]
    fn snapshot(&mut self, snapshot: &perfscope_core::Snapshot<'_>, cx: &mut Context<'_>) {
        self.take_reading(snapshot, cx);
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        #[cfg(feature = "bpf")]
        if self.summed.earlier.is_active {
            return self.take_found(record, cx);
        }
        let found = self.model.side_band(time_ns, record, cx);
        self.count(cx);
        found.into_iter().for_each(|found| self.leaving.found(found, cx));
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        #[cfg(feature = "bpf")]
        self.summed.earlier.lost();
        self.model.lost(loss, cx);
        self.count(cx);
        self.leaving.lost();
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let wakers = self.tasks.values().filter_map(|off| off.waker_stack);
        let held = wakers.chain(self.leaving.stacks()).chain(self.totals.stacks());
        #[cfg(feature = "bpf")]
        let held = held.chain(self.summed.stacks());
        Some(held.collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let coverage = self.model.flush(cx);
        #[cfg(feature = "bpf")]
        let coverage = self.summed.missed.move_to(coverage);
        self.count(cx);
        #[cfg(feature = "bpf")]
        self.count_earlier(cx);
        let title =
            if self.sample_period_ns.is_some() { "Wall-clock time" } else { "Off-CPU time" };
        self.totals.is_brief = !self.whole_stacks;
        let hint =
            if self.whole_stacks { "" } else { " (text shortens the stacks, unless -g is given)" };
        let table = Table::new("offcpu").title(format!("{title}{hint}"));
        let (mut table, profile) = self.totals.take(table, self.model.watch.wakers, title, cx);
        let unseen = self.model.unseen_threads(cx);
        #[cfg(feature = "bpf")]
        let unseen = self.summed.unseen.unwrap_or(unseen);
        if unseen > 0 {
            table.note(format!("{unseen} of the target's threads have not run or woken yet, so where they wait is not known"));
        }
        let mut report = coverage.report([table]).with(profile);
        self.tracks.move_to(&mut report);
        report
    }
}
