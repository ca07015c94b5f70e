//! `watchdog`: CPUs that are on their way to a lockup.

use std::collections::BTreeMap;

use perfscope_core::attr::events::{Hardware, Software};
use perfscope_core::{
    Attr, Event, EventRequest, Loss, Notice, Privilege, Rate, Result, SideBand, Slot, Snapshot,
    StackRequest, Target,
};

use super::stalls::{Cause, Stalls, frames_of, guilty};
use crate::machine::ticks::{self, Tick, Ticks};
use crate::report::{Cell, Frame, FrameKind, Report};
use crate::{Analyzer, Context, Decoration, Needs, StackId};

const SECOND_NS: u64 = 1_000_000_000;
/// `TRACE_FLAG_NEED_RESCHED`, as the timer's own interrupt sees it.
const WANTED_ELSEWHERE: &str = "common_flags & 4";
/// A healthy kernel may meet a pending reschedule at one tick, and by chance at the next.
const PENDING_TICKS: u32 = 3;
/// The place of the cycle counter among the requests.
const CYCLES: usize = 3;

/// Prints the stack of a CPU that is stuck, about once a second. Its table is `lockup`.
///
/// A `soft` lockup is time in the kernel with no task switch, although another task is waiting for the CPU. A `hard`
/// one is time with no timer interrupt; its stacks come from a cycle counter, or else from the moment that it ends.
#[derive(Debug)]
pub struct Watchdog {
    period_ns: u64,
    soft_ns: u64,
    hard_ns: u64,
    ticks: Ticks,
    cpus: BTreeMap<u32, Cpu>,
    stalls: Stalls,
}

#[derive(Debug, Default)]
struct Cpu {
    /// When its last tick came, unless some may have been missed since.
    tick_ns: Option<u64>,
    was_lost: bool,
    is_silent: bool,
    unswitched_ns: u64,
    pending_ticks: u32,
    stuck: Option<Stuck>,
}

#[derive(Debug)]
struct Stuck {
    /// With the frames that its samples share. The first and the latest may lie outside the culprit, and do not count.
    cause: Cause,
    latest: Vec<Frame>,
    samples: u64,
    length_ns: u64,
    printed_ns: Option<u64>,
}

impl Watchdog {
    /// Looks every `period_ns`, and reports a CPU once it has been stuck for `soft_ns` or `hard_ns`.
    pub fn new(period_ns: u64, soft_ns: u64, hard_ns: u64) -> Self {
        let (ticks, cpus, stalls) = Default::default();
        Self { period_ns, soft_ns, hard_ns, ticks, cpus, stalls }
    }
}

impl Cpu {
    /// Takes a sample of the CPU as it is stuck, and prints it if that is due.
    fn sample(
        &mut self,
        (kind, length_ns, is_long): (&'static str, u64, bool),
        (slot, event): (&Slot, &Event<'_>),
        stalls: &mut Stalls,
        cx: &mut Context<'_>,
    ) {
        if self.stuck.as_ref().is_some_and(|stuck| stuck.cause.kind != kind) {
            self.recover(stalls);
        }
        let (frames, task) = (frames_of(slot, event, cx), cx.task_name(event.tid));
        let stuck = self.stuck.get_or_insert_with(|| Stuck {
            cause: Cause { kind, cpu: event.cpu, task, frames: frames.clone() },
            latest: Vec::new(),
            samples: 0,
            length_ns,
            printed_ns: None,
        });
        stuck.samples += 1;
        let (known, frames) =
            (&mut stuck.cause.frames, std::mem::replace(&mut stuck.latest, frames));
        if stuck.samples == 2 {
            known.clone_from(&stuck.latest);
        }
        let pairs = known.iter().rev().zip(frames.iter().rev());
        let shared = pairs.take_while(|(one, other)| one.name == other.name).count();
        let first_shared = known.len() - shared;
        if known.get(first_shared).is_some_and(|frame| frame.kind == FrameKind::Kernel) {
            known.drain(..if stuck.samples > 2 { first_shared } else { 0 });
        } else if frames.len() > known.len() {
            // The kernel's unwinder stopped short in one of the two.
            *known = frames;
        }
        stuck.length_ns = length_ns;
        if is_long && stuck.printed_ns.is_none_or(|at| length_ns.saturating_sub(at) >= SECOND_NS) {
            stuck.printed_ns = Some(length_ns);
            let (length, function) = (Cell::Nanos(length_ns), guilty(known).into());
            let extra = [("lockup", kind.into()), ("stuck_ns", length), ("function", function)];
            cx.print_event(slot, event, Decoration::default().extra(&extra));
        }
    }

    fn recover(&mut self, stalls: &mut Stalls) {
        if let Some(stuck) = self.stuck.take().filter(|stuck| stuck.printed_ns.is_some()) {
            stalls.add(stuck.cause, stuck.length_ns);
        }
    }
}

impl Analyzer for Watchdog {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.events(true)
    }

    fn needs(&self, _target: &Target) -> Needs {
        let stack = Some(StackRequest::default());
        let switches = Attr::from(Software::CONTEXT_SWITCHES);
        let mut needs = Needs::events([
            ticks::timer(self.period_ns, stack),
            EventRequest::pmu("context-switches", switches),
            EventRequest::tracepoint("timer", "hrtimer_expire_entry").with_filter(WANTED_ELSEWHERE),
            EventRequest::pmu("cycles", Attr::from(Hardware::CPU_CYCLES))
                .with_stack(stack)
                .optional(),
        ]);
        needs.requests[1..CYCLES].iter_mut().for_each(|request| request.rate = Rate::Counted);
        needs.requests[CYCLES].rate = Rate::Frequency(SECOND_NS.div_ceil(self.period_ns.max(1)));
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        if slots.get(CYCLES).is_some_and(|slot| slot.request != CYCLES) {
            return Err(ticks::lacks("the recording has one of its events twice", "watchdog"));
        }
        self.ticks = Ticks::bind(&slots[..CYCLES], "watchdog", cx)?;
        if self.hard_ns.min(self.soft_ns) / 2 < self.ticks.period_ns {
            return Err(perfscope_core::Error::usage(format!(
                "the timer ticks every {} ns, so --than must be at least twice that; or give a higher -F",
                self.ticks.period_ns
            )));
        }
        if slots.len() == CYCLES {
            cx.notice(Notice::new("no_cycle_counter", "without a cycle counter, a CPU that has interrupts off shows its stack only once they are on again"));
        }
        slots.iter().for_each(|slot| cx.set_label(slot, "watchdog"));
        Ok(())
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        self.ticks.snapshot(snapshot, cx);
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let (cpu, stalls) = (self.cpus.entry(event.cpu).or_default(), &mut self.stalls);
        if slot.request == CYCLES {
            let silent_ns = cpu.tick_ns.map_or(0, |tick_ns| event.time_ns.saturating_sub(tick_ns));
            if silent_ns >= self.hard_ns {
                cpu.sample(("hard", silent_ns, true), (slot, event), stalls, cx);
            }
            return;
        }
        let Some(Tick { elapsed_ns, counts: &[switches, pending] }) =
            self.ticks.of_sample(event, cx)
        else {
            return;
        };
        (cpu.tick_ns, cpu.is_silent) = (Some(event.time_ns), false);
        let was_lost = std::mem::take(&mut cpu.was_lost);
        let is_hard = elapsed_ns >= self.hard_ns && !was_lost;
        if is_hard {
            cpu.sample(("hard", elapsed_ns, true), (slot, event), stalls, cx);
        }
        let is_idle = event.tid == 0 && pending == 0;
        if is_hard || is_idle || switches > 0 || event.privilege != Privilege::Kernel {
            (cpu.unswitched_ns, cpu.pending_ticks) = (0, 0);
            return cpu.recover(stalls);
        }
        cpu.unswitched_ns = cpu.unswitched_ns.saturating_add(elapsed_ns);
        cpu.pending_ticks = if pending > 0 { cpu.pending_ticks.saturating_add(1) } else { 0 };
        if pending == 0 {
            return cpu.recover(stalls);
        }
        let is_long = cpu.unswitched_ns >= self.soft_ns && cpu.pending_ticks >= PENDING_TICKS;
        cpu.sample(("soft", cpu.unswitched_ns, is_long), (slot, event), stalls, cx);
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, _cx: &mut Context<'_>) {
        if matches!(record, SideBand::Throttle { started: true }) {
            self.cpus.values_mut().for_each(|cpu| cpu.tick_ns = None);
        }
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        let is_hit = |number: u32| number == loss.cpu || loss.cpu == Event::UNKNOWN;
        for (_, cpu) in self.cpus.iter_mut().filter(|(number, _)| is_hit(**number)) {
            (cpu.tick_ns, cpu.was_lost) = (None, true);
        }
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        for (number, cpu) in &mut self.cpus {
            let Some(tick_ns) = cpu.tick_ns.filter(|_| !cpu.is_silent) else { continue };
            cpu.is_silent = cx.span().end.saturating_sub(tick_ns) >= self.hard_ns;
            if cpu.is_silent {
                let since = tick_ns as f64 / 1e9;
                cx.notice(Notice::new(
                    "cpu_stalled",
                    format!("CPU {number} has taken no timer interrupt since {since:.6}"),
                ));
            }
        }
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(Vec::new())
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        let [soft, hard] = [self.soft_ns, self.hard_ns].map(|ns| ns as f64 / 1e9);
        let title =
            format!("CPUs stuck for {soft} s with no task switch, or {hard} s with no interrupt");
        self.stalls.report("lockup", title)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.cpus.values_mut().for_each(|cpu| cpu.recover(&mut self.stalls));
        self.tick(cx)
    }
}
