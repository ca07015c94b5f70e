//! Sums stalls by the code that caused them.

use perfscope_core::{Event, Slot};
use rustc_hash::FxHashMap;

use crate::report::{Cell, Column, Frame, Profile, Report, Table, Unit};
use crate::{Context, TaskName, row};

/// Past this many rows in one report, further stalls lose their stacks.
const MAX_ROWS: usize = 10_000;
const TOP_ROWS: usize = 20;
/// Parts of the names of functions that wait, read a clock or switch interrupts on, for a caller that is to blame.
const INNOCENT: [&str; 16] = [
    "_raw_spin_",
    "_raw_read_",
    "_raw_write_",
    "queued_spin_",
    "local_irq_",
    "delay_tsc",
    "delay_halt",
    "__delay",
    "udelay",
    "sched_clock",
    "local_clock",
    "ktime_get",
    "read_tsc",
    "read_hpet",
    "clock_read",
    "_thunk",
];

/// An event's frames, leaf first.
pub(super) fn frames_of(slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) -> Vec<Frame> {
    let stack = cx.slot_stack(slot, event).filter(|&stack| !cx.stack_entries(stack).is_empty());
    let stack = stack.unwrap_or_else(|| cx.leaf(event));
    cx.frames(stack)
}

/// The innermost function that is not `INNOCENT`.
pub(super) fn guilty(frames: &[Frame]) -> Option<&[u8]> {
    // What lies above the return from an interrupt is the soft interrupts that ran in the stalled code's time.
    let is_return = |frame: &Frame| frame.name.starts_with(b"asm_sysvec_");
    let is_entering = frames.first().is_some_and(|leaf| {
        matches!(
            &leaf.name[..],
            b"handle_softirqs" | b"__do_softirq" | b"__softirqentry_text_start"
        )
    });
    let skipped = frames.iter().position(is_return).filter(|_| is_entering).map_or(0, |at| at + 1);
    let is_innocent = |name: &&[u8]| {
        INNOCENT.iter().any(|part| memchr::memmem::find(name, part.as_bytes()).is_some())
    };
    let names = || frames[skipped..].iter().map(|frame| &frame.name[..]);
    names().find(|name| !is_innocent(name)).or(names().next())
}

#[derive(Debug, Eq, Hash, PartialEq)]
pub(super) struct Cause {
    pub(super) kind: &'static str,
    pub(super) cpu: u32,
    pub(super) task: TaskName,
    pub(super) frames: Vec<Frame>,
}

/// The count, total and longest time of each cause.
#[derive(Debug, Default)]
pub(super) struct Stalls(FxHashMap<Cause, [u64; 3]>);

impl Stalls {
    pub(super) fn add(&mut self, mut cause: Cause, length_ns: u64) {
        if self.0.len() >= MAX_ROWS && !self.0.contains_key(&cause) {
            (cause.task, cause.frames) = (TaskName::new(b"[other]"), vec![Frame::new("[other]")]);
        }
        let [count, total_ns, max_ns] = self.0.entry(cause).or_default();
        *count += 1;
        (*total_ns, *max_ns) = (total_ns.saturating_add(length_ns), length_ns.max(*max_ns));
    }

    /// Takes all, longest first.
    pub(super) fn report(&mut self, name: &'static str, title: String) -> Report {
        let mut table = Table::new(name)
            .title(title)
            .with_columns(["kind", "cpu", "comm", "function"].map(Column::key))
            .with_columns(["count", "total_ns"].map(Column::counter))
            .with_columns([Column::gauge("max_ns"), Column::detail("stack")])
            .top(TOP_ROWS);
        let mut profile = Profile::new("stalls", Unit::Nanoseconds);
        for (Cause { kind, cpu, task, frames }, [count, total_ns, max_ns]) in self.0.drain() {
            let (total, max) = (Cell::Nanos(total_ns), Cell::Nanos(max_ns));
            let stack = Cell::stack(frames.iter().map(|frame| &frame.name));
            table.push(row![kind, cpu, task, guilty(&frames), count, total, max, stack]);
            profile
                .add_frames(frames.into_iter().chain([Frame::task(task.or_unknown())]), total_ns);
        }
        table.sort_descending("max_ns");
        Report::new().with(table).with(profile)
    }
}
