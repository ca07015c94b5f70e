//! The sink between a source and an analyzer: it routes events, keeps the totals and turns time into ticks.

use std::ops::ControlFlow;

use perfscope_core::{Event, Loss, Notice, Selection, SideBand, Sink, Snapshot, Totals};
use perfscope_tracefs::Expression;
use rustc_hash::FxHashMap;

use super::{Analyzer, Context, Decoration, Tap};
use crate::report::{Report, Summary};

/// A longer silence in a recording gets one report, not one an interval.
const MAX_EMPTY_TICKS: u64 = 1000;

pub(super) struct Driver<'a, 'b> {
    pub(super) analyzer: &'b mut dyn Analyzer,
    pub(super) cx: Context<'a>,
    pub(super) selection: Selection,
    /// The `exec=` expressions of each slot; empty if there are none at all.
    pub(super) side_effects: Vec<Vec<Expression>>,
    pub(super) taps: &'b mut [Box<dyn Tap>],
    pub(super) schedule: Schedule,
    pub(super) events_left: u64,
    /// Whether an event has nowhere to go but the analyzer: no taps, `exec=`, `-N` or `-vv`.
    pub(super) is_plain: bool,
    /// The totals at the last tick.
    pub(super) reported: Totals,
    /// The end of the latest gap on each CPU.
    pub(super) gap_ends_ns: FxHashMap<u32, u64>,
    pub(super) has_overflowed: bool,
}

/// When the next tick and the end fall, in event time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Schedule {
    interval_ns: Option<u64>,
    duration_ns: Option<u64>,
    start_ns: Option<u64>,
    next_tick_ns: u64,
    deadline_ns: u64,
    /// The earlier of the two; 0 until the start is known.
    pub(super) next_ns: u64,
}

impl Schedule {
    /// How much of the duration remains at this time.
    pub(super) fn left_ns(&self, time_ns: u64) -> Option<u64> {
        self.duration_ns.map(|_| self.deadline_ns.saturating_sub(time_ns))
    }

    pub(super) fn new(interval_ns: Option<u64>, duration_ns: Option<u64>) -> Self {
        Self { interval_ns, duration_ns, ..Self::default() }
    }
}

impl Driver<'_, '_> {
    pub(super) fn begin(&mut self, start_ns: u64) {
        let after =
            |length: Option<u64>| length.map_or(u64::MAX, |length| start_ns.saturating_add(length));
        let schedule = &mut self.schedule;
        (schedule.next_tick_ns, schedule.deadline_ns) =
            (after(schedule.interval_ns), after(schedule.duration_ns));
        schedule.next_ns = schedule.next_tick_ns.min(schedule.deadline_ns);
        schedule.start_ns = Some(start_ns);
        self.cx.span = start_ns..start_ns;
    }

    /// Makes the reports that are due by `time_ns`. It breaks once the run is over.
    #[cold]
    fn pass(&mut self, time_ns: u64) -> ControlFlow<()> {
        if self.schedule.start_ns.is_none() {
            self.begin(time_ns);
        }
        let Schedule { interval_ns, deadline_ns, .. } = self.schedule;
        let reached_ns = time_ns.min(deadline_ns.saturating_sub(1));
        while let Some(interval_ns) =
            interval_ns.filter(|_| self.schedule.next_tick_ns <= reached_ns && !self.cx.stopping)
        {
            let behind = (reached_ns - self.schedule.next_tick_ns) / interval_ns;
            self.cx.span.end = self.schedule.next_tick_ns
                + if behind > MAX_EMPTY_TICKS { behind * interval_ns } else { 0 };
            let report = self.analyzer.tick(&mut self.cx);
            self.publish(report);
            if self.cx.stacks.has_doubled() || self.cx.stacks.is_full() {
                self.cx.stacks.sweep(self.analyzer.release_stacks());
            }
            self.cx.span.start = self.cx.span.end;
            self.schedule.next_tick_ns = self.cx.span.end.saturating_add(interval_ns);
        }
        self.schedule.next_ns = self.schedule.next_tick_ns.min(deadline_ns);
        if time_ns >= deadline_ns && self.schedule.duration_ns.is_some() && !self.cx.stopping {
            (self.cx.span.end, self.cx.stopping) = (deadline_ns, true);
        }
        self.flow()
    }

    /// Ends a batch. Where there are reports, stacks are freed after those, when the fewest are held.
    pub(super) fn idle(&mut self) {
        self.analyzer.idle(&mut self.cx);
        let is_due = self.schedule.interval_ns.is_none() || self.cx.stacks.is_filling();
        if is_due && self.cx.stacks.has_doubled() {
            self.cx.stacks.sweep(self.analyzer.release_stacks());
        }
    }

    #[inline(always)]
    fn flow(&self) -> ControlFlow<()> {
        if self.cx.stopping { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// Moves the clock for anything but a sample. Such records do not start it: a recording opens with some of time 0.
    pub(super) fn reach(&mut self, time_ns: u64) -> ControlFlow<()> {
        self.flow()?;
        if self.schedule.start_ns.is_some() {
            if time_ns >= self.schedule.next_ns {
                self.pass(time_ns)?;
            }
            self.cx.span.end = self.cx.span.end.max(time_ns);
        }
        ControlFlow::Continue(())
    }

    pub(super) fn tap(&mut self, mut call: impl FnMut(&mut dyn Tap) -> perfscope_core::Result<()>) {
        let outcome = self.taps.iter_mut().try_for_each(|tap| call(&mut **tap));
        self.cx.check(outcome);
    }

    /// Stamps a report, qualifies it with what its span missed, and prints it.
    pub(super) fn publish(&mut self, mut report: Report) {
        let (now, before) = (self.cx.totals, std::mem::replace(&mut self.reported, self.cx.totals));
        let mut missed = Vec::new();
        if now.lost > before.lost {
            let (lost, seen) = (now.lost - before.lost, now.events.saturating_sub(before.events));
            let share = 100.0 * lost as f64 / (lost as f64 + seen as f64);
            let has_rings = self.cx.origin().live
                && self.has_overflowed
                && self.cx.catalog.events.iter().any(|event| !event.ids.is_empty());
            let fix = if has_rings { "; a filter or a larger -m would help" } else { "" };
            let text = if lost > now.unwatched - before.unwatched {
                format!("lost {lost} events ({share:.1}%), which these results lack{fix}")
            } else {
                "part of the target was not watched all the time, so these results may lack events"
                    .into()
            };
            missed.push(Notice::loss("events_lost", text));
        }
        if now.throttled > before.throttled {
            let times = now.throttled - before.throttled;
            let text = format!(
                "the kernel throttled sampling {times} times, which biases these results; sample less often"
            );
            missed.push(Notice::loss("throttled", text));
        }
        let has_tables = report.tables().next().is_some();
        for notice in missed {
            self.cx.output.notice(&notice);
            if has_tables {
                report.note(notice);
            }
        }
        report.so_far = Some(summary_of(now));
        report.span.get_or_insert(self.cx.span());
        report.wall_clock = report.wall_clock.or(self.cx.wall_clock(self.cx.span.end));
        self.cx.print_report(&report);
    }

    /// Gives an event to each slot that admits it, and does all else that the run asks for each event.
    #[inline(never)]
    fn route(&mut self, event: &Event<'_>) {
        let cx = &mut self.cx;
        let mut admitted = None;
        for slot in self.selection.slots_of(event.index) {
            if slot.is_tested() {
                let verdict = if slot.concerns(event, cx.target()) {
                    slot.filter().map_or(Some(1), |filter| cx.eval(filter, event))
                } else {
                    None
                };
                if matches!(verdict, None | Some(0)) {
                    continue;
                }
            }
            if let Some(expressions) = self.side_effects.get(slot.number) {
                expressions.iter().for_each(|expression| _ = cx.eval(expression, event));
            }
            self.analyzer.event(slot, event, cx);
            admitted = Some(slot);
        }
        if let Some(slot) = admitted {
            if cx.verbosity > 1 {
                cx.print_event(slot, event, Decoration::default());
            }
            if !self.taps.is_empty() {
                let outcome = self.taps.iter_mut().try_for_each(|tap| tap.event_in(event, cx));
                cx.check(outcome);
            }
            self.events_left -= 1;
            self.cx.stopping |= self.events_left == 0;
        }
    }

    /// Passes on what the symbolizer has to say and what `printf` wrote.
    pub(super) fn forward_messages(&mut self, at_end: bool) {
        for notice in self.cx.names.symbolizer.take_notices() {
            self.cx.notice(notice);
        }
        self.forward_printed(at_end);
    }

    #[inline(never)]
    fn forward_printed(&mut self, with_partial_line: bool) {
        const LONGEST_LINE: usize = 1 << 16;
        let mut printed = std::mem::take(&mut self.cx.names.printed);
        let whole = memchr::memrchr(b'\n', &printed).map_or(0, |last| last + 1);
        let end =
            if with_partial_line || printed.len() > LONGEST_LINE { printed.len() } else { whole };
        for line in printed[..end].split_inclusive(|&byte| byte == b'\n') {
            self.cx.print_line(line.strip_suffix(b"\n").unwrap_or(line));
        }
        printed.drain(..end);
        self.cx.names.printed = printed;
    }

    /// The last notices, and the table that ends every run.
    pub(super) fn summarize(&mut self) {
        let totals = self.cx.totals;
        let mut faults: Vec<_> = self.cx.faults.drain().collect();
        faults.sort();
        for (source, (count, cause)) in faults {
            self.cx.notice(Notice::loss(
                "expression_failed",
                format!("'{source}' failed for {count} events, which were left out: {cause}"),
            ));
        }
        if totals.events > 0 && self.cx.target().is_absent() {
            self.cx.notice(Notice::new(
                "target_absent",
                "the tasks or CPUs that were asked for fired no event in this recording",
            ));
        }
        if let lost @ 1.. = totals.lost_side_band {
            self.cx.notice(Notice::loss("side_band_lost", format!("lost {lost} records of names, mappings and forks; some tasks or functions may lack names")));
        }
        if let overflowed @ 1.. = self.cx.stacks.overflowed {
            self.cx.notice(Notice::loss("too_many_stacks", format!(
                "there were too many distinct stacks; {overflowed} were cut to their first frame"
            )));
        }
        let duration_ns =
            self.cx.span.end.saturating_sub(self.schedule.start_ns.unwrap_or(u64::MAX));
        let table = summary_of(totals).with("duration_ns", duration_ns).table();
        self.cx.print_report(&Report::new().with(table));
    }
}

fn summary_of(totals: Totals) -> Summary {
    Summary::new(totals.events, totals.lost, totals.late, totals.throttled)
        .with("lost_side_band", totals.lost_side_band)
}

impl Sink for Driver<'_, '_> {
    #[inline]
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.flow()?;
        if event.time_ns >= self.schedule.next_ns {
            self.pass(event.time_ns)?;
        }
        let cx = &mut self.cx;
        cx.totals.events += 1;
        cx.totals.late += u64::from(event.time_ns < cx.span.end);
        cx.span.end = cx.span.end.max(event.time_ns);
        cx.names.target.observe_event(event);

        match self.selection.slots_of(event.index) {
            [slot] if self.is_plain && !slot.is_tested() => self.analyzer.event(slot, event, cx),
            _ => self.route(event),
        }
        if !self.cx.names.printed.is_empty() {
            self.forward_printed(false);
        }
        self.flow()
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        if self.reach(time_ns).is_continue() {
            self.cx.totals.throttled += u64::from(*record == SideBand::Throttle { started: true });
            self.cx.names.observe(time_ns, record);
            self.analyzer.side_band(time_ns, record, &mut self.cx);
            self.tap(|tap| tap.side_band(time_ns, record));
        }
    }

    fn lost(&mut self, loss: &Loss) {
        if self.reach(loss.start_ns).is_break() {
            return;
        }
        self.cx.totals.add_loss(loss);
        // A ring's gap has a CPU, or at least a length. A return that could not be followed has neither.
        self.has_overflowed |= loss.cpu != Event::UNKNOWN || loss.end_ns > loss.start_ns;
        self.tap(|tap| tap.lost(loss));
        if self.cx.verbosity > 0 && loss.count > 0 {
            let Loss { count, cpu, start_ns, end_ns, .. } = *loss;
            self.cx.output.notice(&Notice::progress(
                "gap",
                format!("lost {count} records on CPU {cpu} between {start_ns} and {end_ns} ns"),
            ));
        }
        // A gap's count can follow the gap itself, and then voids nothing more.
        if !loss.side_band && self.gap_ends_ns.insert(loss.cpu, loss.end_ns) != Some(loss.end_ns) {
            self.analyzer.lost(loss, &mut self.cx);
        }
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        if self.schedule.start_ns.is_none() {
            self.begin(snapshot.time_ns);
        }
        if self.reach(snapshot.time_ns).is_continue() {
            self.analyzer.snapshot(snapshot, &mut self.cx);
            self.tap(|tap| tap.snapshot(snapshot));
        }
    }

    fn notice(&mut self, notice: &Notice) {
        self.cx.notice(notice);
        self.tap(|tap| tap.notice(notice));
    }
}

/// Takes what a live source still holds after the run's end, for the counts of gaps that began before it.
pub(super) struct LateLosses<'a, 'b, 'c>(pub(super) &'c mut Driver<'a, 'b>);

impl Sink for LateLosses<'_, '_, '_> {
    fn event(&mut self, _event: &Event<'_>) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    fn lost(&mut self, loss: &Loss) {
        if loss.start_ns < self.0.cx.span.end {
            self.0.cx.totals.add_loss(loss);
            self.0.tap(|tap| tap.lost(loss));
        }
    }

    fn notice(&mut self, notice: &Notice) {
        self.0.notice(notice);
    }
}
