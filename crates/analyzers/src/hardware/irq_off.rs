//! `irq-off`: stretches in which a CPU took no interrupts.

use perfscope_core::{
    Error, Event, Exclude, Loss, Notice, Privilege, Result, Slot, Snapshot, StackRequest, Target,
};
use rustc_hash::FxHashSet;

use super::stalls::{Cause, Stalls, frames_of, guilty};
use crate::machine::ticks::{self, Ticks};
use crate::report::{Cell, Report};
use crate::{Analyzer, Context, Decoration, Needs, StackId};

/// Prints each tick of a timer that came long after the one before. Its table is `irq_off`.
///
/// The delayed tick fires as soon as interrupts are on again, so its stack is that of the code that held them off.
#[derive(Debug)]
pub struct IrqOff {
    period_ns: u64,
    than_ns: u64,
    exclude: Exclude,
    ticks: Ticks,
    /// The CPUs whose last tick was seen.
    unbroken: FxHashSet<u32>,
    stalls: Stalls,
}

impl IrqOff {
    /// Ticks every `period_ns`, and reports gaps of more than `than_ns`.
    pub fn new(period_ns: u64, than_ns: u64) -> Self {
        let (exclude, ticks, unbroken, stalls) = Default::default();
        Self { period_ns, than_ns, exclude, ticks, unbroken, stalls }
    }

    /// Leaves out the gaps that end at these levels. The [`Run`](crate::Run) must exclude none, as every tick is needed.
    #[must_use]
    pub fn exclude(self, exclude: Exclude) -> Self {
        Self { exclude, ..self }
    }

    fn is_excluded(&self, privilege: Privilege) -> bool {
        let Exclude { user, kernel, host, guest, .. } = self.exclude;
        match privilege {
            Privilege::User => user || host,
            Privilege::GuestUser => user || guest,
            Privilege::GuestKernel => kernel || guest,
            _ => kernel || host,
        }
    }
}

impl Analyzer for IrqOff {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.events(true)
    }

    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([ticks::timer(self.period_ns, Some(StackRequest::default()))])
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        self.ticks = Ticks::bind(slots, "irq-off", cx)?;
        if self.than_ns <= self.ticks.period_ns {
            return Err(Error::usage(format!(
                "every tick comes {} ns after the last, so --than must be longer than that",
                self.ticks.period_ns
            )));
        }
        self.unbroken = crate::machine::watched_cpus(cx).collect();
        cx.set_label(&slots[0], "irq-off");
        Ok(())
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>, cx: &mut Context<'_>) {
        self.ticks.snapshot(snapshot, cx);
    }

    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let Some(gap_ns) = self.ticks.of_sample(event, cx).map(|tick| tick.elapsed_ns) else {
            return;
        };
        if self.unbroken.insert(event.cpu)
            || gap_ns <= self.than_ns
            || self.is_excluded(event.privilege)
        {
            return;
        }
        let frames = frames_of(slot, event, cx);
        // In a pid namespace, every task outside it has the idle task's number.
        let is_idle = event.tid == 0
            && (!cx.origin().in_pid_namespace
                || frames.iter().any(|frame| frame.name == b"cpu_startup_entry"));
        let kind = match event.privilege {
            Privilege::Kernel if is_idle => "idle",
            Privilege::Kernel => "kernel",
            Privilege::GuestKernel | Privilege::GuestUser => "guest",
            _ => "user",
        };
        if kind != "kernel" {
            cx.notice(Notice::new("gap_outside_kernel", "programs and idle CPUs do not hold interrupts off: a gap that ends there is an interrupt handler's, the firmware's or the hypervisor's"));
        }
        let extra = [("gap_ns", Cell::Nanos(gap_ns)), ("function", guilty(&frames).into())];
        cx.print_event(slot, event, Decoration::default().extra(&extra));
        self.stalls
            .add(Cause { kind, cpu: event.cpu, task: cx.task_name(event.tid), frames }, gap_ns);
    }

    fn lost(&mut self, loss: &Loss, _cx: &mut Context<'_>) {
        self.unbroken.retain(|&cpu| cpu != loss.cpu && loss.cpu != Event::UNKNOWN);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        Some(Vec::new())
    }

    fn tick(&mut self, _cx: &mut Context<'_>) -> Report {
        let title = format!("Gaps of more than {} ms between ticks", self.than_ns as f64 / 1e6);
        self.stalls.report("irq_off", title)
    }
}
