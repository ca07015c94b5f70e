//! Prints a slow pair: its two ends and, with `--detail`, what happened around them.

use std::collections::VecDeque;

use perfscope_core::{Event, Slot};
use rustc_hash::FxHashMap;

use super::DetailOptions;
use super::task_fields::TaskFields;
use crate::engine::History;
use crate::render::time_of;
use crate::report::Cell;
use crate::{Context, Decoration, HeldEvent, StackId};

/// How many events are kept to look back on.
const HISTORY_EVENTS: usize = 250_000;
/// How many pairs may wait for the time after them to pass.
const MAX_WAITING: usize = 10_000;

#[derive(Debug, Default)]
struct Past {
    event: HeldEvent,
    /// The keys that it had in the slots that it filled.
    keys: [Option<u64>; 2],
    /// For a switch, how long the outgoing task had run.
    ran_ns: Option<u64>,
}

#[derive(Debug)]
struct Waiting {
    start: HeldEvent,
    end: HeldEvent,
    key: u64,
}

#[derive(Debug)]
pub(crate) struct Detail {
    options: Option<DetailOptions>,
    fields: Vec<TaskFields>,
    history: History<Past>,
    switched_ns: FxHashMap<u32, u64>,
    waiting: VecDeque<Waiting>,
    end: HeldEvent,
}

impl Detail {
    /// With no options, only a pair's two ends are printed, and nothing is kept.
    pub(crate) fn new(options: Option<DetailOptions>) -> Self {
        let (fields, switched_ns, waiting, end) = Default::default();
        Self { options, fields, history: History::new(HISTORY_EVENTS), switched_ns, waiting, end }
    }

    #[cfg(feature = "bpf")]
    pub(crate) fn is_wanted(&self) -> bool {
        self.options.is_some()
    }

    pub(crate) fn bind(&mut self, slots: &[Slot]) {
        self.fields = slots.iter().map(TaskFields::of).collect();
    }

    /// The stacks of the events that it may yet print.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = StackId> {
        let past = self.history.items().iter().map(|past| &past.event);
        let waiting = self.waiting.iter().flat_map(|pair| [&pair.start, &pair.end]);
        past.chain(waiting).filter_map(|event| event.stack)
    }

    /// Takes note of any event, before it is paired.
    #[inline]
    pub(crate) fn observe(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
        key: Option<u64>,
        cx: &mut Context<'_>,
    ) {
        if self.options.is_some() {
            self.remember(slot, event, key, cx);
        }
    }

    #[inline(never)]
    fn remember(&mut self, slot: &Slot, event: &Event<'_>, key: Option<u64>, cx: &mut Context<'_>) {
        self.print_due(event.time_ns, cx);
        if let Some(last) = self.history.newest_mut().filter(|last| is_same(&last.event, event)) {
            last.keys = [key.or(last.keys[0]), last.keys[0]];
            return;
        }
        let past = self.history.push();
        cx.hold(slot, event, &mut past.event);
        past.keys = [key, None];
        // With a filter, the switch before may not have been seen.
        let is_every_switch = self.fields[slot.number].is_switch
            && slot.filter().is_none()
            && cx.catalog().events[slot.index].filter.is_none();
        let switched_ns =
            is_every_switch.then(|| self.switched_ns.insert(event.cpu, event.time_ns)).flatten();
        past.ran_ns = switched_ns.map(|since| event.time_ns.saturating_sub(since));
    }

    /// Prints a pair that has just ended, or waits for the time after it.
    #[inline(never)]
    pub(crate) fn pair(
        &mut self,
        start: &HeldEvent,
        slot: &Slot,
        end: &Event<'_>,
        key: u64,
        cx: &mut Context<'_>,
    ) {
        cx.hold(slot, end, &mut self.end);
        if self.options.is_none_or(|options| options.after_ns == 0) {
            return self.print(start, &self.end, key, cx);
        }
        if self.waiting.len() >= MAX_WAITING
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.print(&oldest.start, &oldest.end, oldest.key, cx);
        }
        self.waiting.push_back(Waiting { start: start.clone(), end: self.end.clone(), key });
    }

    /// Prints the waiting pairs whose time after them has passed by `now_ns`. Give `u64::MAX` at the end.
    pub(crate) fn print_due(&mut self, now_ns: u64, cx: &mut Context<'_>) {
        let after_ns = self.options.map_or(0, |options| options.after_ns);
        while let Some(pair) =
            self.waiting.pop_front_if(|pair| now_ns.saturating_sub(pair.end.time_ns) > after_ns)
        {
            self.print(&pair.start, &pair.end, pair.key, cx);
        }
    }

    /// Call it for each gap, and then `cut_off` for each start that had already been open too long.
    pub(crate) fn lost(&mut self, cx: &mut Context<'_>) {
        self.print_due(u64::MAX, cx);
        self.switched_ns.clear();
    }

    /// Prints a start whose end may have been lost at `lost_ns`.
    pub(crate) fn cut_off(&self, start: &HeldEvent, key: u64, lost_ns: u64, cx: &mut Context<'_>) {
        let at_least_ns = lost_ns.saturating_sub(start.time_ns);
        cx.print_line("");
        cx.print_held(
            start,
            Decoration::default().extra(&[("at_least_ns", Cell::Nanos(at_least_ns))]),
        );
        self.print_between(start, start, key, start.time_ns..=lost_ns, "between", cx);
        cx.print_line(format!("| >= {}, event2 may be lost.", time_of(at_least_ns)));
    }

    fn print(&self, start: &HeldEvent, end: &HeldEvent, key: u64, cx: &mut Context<'_>) {
        let DetailOptions { before_ns, after_ns, .. } = self.options.unwrap_or_default();
        cx.print_line("");
        if before_ns > 0 {
            cx.print_line(format!("-Previous {}", time_of(before_ns)));
            let before = start.time_ns.saturating_sub(before_ns)..=start.time_ns.saturating_sub(1);
            self.print_between(start, end, key, before, "before", cx);
        }
        cx.print_held(start, Decoration::default().extra(&[("pair", "start".into())]));
        self.print_between(start, end, key, start.time_ns..=end.time_ns, "between", cx);
        let latency = Cell::Nanos(end.time_ns.saturating_sub(start.time_ns));
        cx.print_held(
            end,
            Decoration::default().extra(&[("pair", "end".into()), ("latency_ns", latency)]),
        );
        if after_ns > 0 {
            cx.print_line(format!("`After {}", time_of(after_ns)));
            let after = end.time_ns.saturating_add(1)..=end.time_ns.saturating_add(after_ns);
            self.print_between(start, end, key, after, "after", cx);
        }
    }

    fn print_between(
        &self,
        start: &HeldEvent,
        end: &HeldEvent,
        key: u64,
        times: std::ops::RangeInclusive<u64>,
        place: &str,
        cx: &mut Context<'_>,
    ) {
        let Some(options) = self.options else { return };
        let history = self.history.items();
        if self.history.dropped() > 0
            && history.front().is_some_and(|oldest| oldest.event.time_ns > *times.start())
        {
            cx.print_line(format!(
                "| earlier events are gone: only the last {HISTORY_EVENTS} are kept"
            ));
        }
        let first = history.partition_point(|past| past.event.time_ns < *times.start());
        let mut likeness = Likeness::new(options, [start, end], key, &self.fields, cx);
        let (mut previous_ns, mut hidden) = (*times.start(), 0u64);
        let tell_hidden = |hidden: &mut u64, cx: &mut Context<'_>| {
            if let count @ 1.. = std::mem::take(hidden) {
                cx.print_line(format!("| {count} hidden"));
            }
        };
        for past in history.range(first..).take_while(|past| past.event.time_ns <= *times.end()) {
            let event = past.event.as_event();
            if is_same(start, &event)
                || is_same(end, &event)
                || !likeness.admits(past, &self.fields[past.event.slot], cx)
            {
                continue;
            }
            if event.time_ns.saturating_sub(std::mem::replace(&mut previous_ns, event.time_ns))
                < options.hide_ns
            {
                hidden += 1;
                continue;
            }
            tell_hidden(&mut hidden, cx);
            let offset = if place == "before" { "before_start_ns" } else { "after_start_ns" };
            let distance = Cell::Nanos(event.time_ns.abs_diff(start.time_ns));
            let ran = past.ran_ns.filter(|_| options.same_cpu).map_or(Cell::Null, Cell::Nanos);
            let extra = [("pair", place.into()), (offset, distance), ("ran_ns", ran)];
            cx.print_held(&past.event, Decoration::default().prefix("| ").extra(&extra));
        }
        tell_hidden(&mut hidden, cx);
    }
}

/// Whether two slots were filled by one occurrence.
fn is_same(held: &HeldEvent, event: &Event<'_>) -> bool {
    (held.time_ns, held.cpu) == (event.time_ns, event.cpu) && held.payload == event.payload
}

/// The `same...` tests of one pair. An event that passes any of them is shown.
struct Likeness {
    options: DetailOptions,
    key: u64,
    /// The CPUs of the ends that count, and last the one that the pair's thread was latest sent to.
    cpus: [Option<u32>; 3],
    /// The thread of each end that counts, as samples number it.
    threads: [Option<u32>; 2],
    processes: [Option<u32>; 2],
}

impl Likeness {
    fn new(
        options: DetailOptions,
        ends: [&HeldEvent; 2],
        key: u64,
        fields: &[TaskFields],
        cx: &Context<'_>,
    ) -> Self {
        let counts = [
            options.only_first || !options.only_second,
            options.only_second || !options.only_first,
        ];
        let [first, second] = [0, 1].map(|which| counts[which].then_some(ends[which]));
        // A wakeup that is keyed by its `pid` is about that thread, not about the waker.
        let thread = |end: Option<&HeldEvent>| {
            let keyed =
                fields[end?.slot].threads(&end?.payload).find(|&thread| u64::from(thread) == key);
            Some(keyed.map_or(end?.tid, |thread| cx.target().local_tid(thread)))
                .filter(|&tid| tid != 0)
        };
        let threads = [thread(first), thread(second)];
        let destination = first.and_then(|start| fields[start.slot].destination(&start.payload));
        Self {
            options,
            key,
            cpus: [first.map(|end| end.cpu), second.map(|end| end.cpu), destination],
            threads,
            processes: threads.map(|tid| tid.map(|tid| cx.process_of(tid).unwrap_or(tid))),
        }
    }

    fn admits(&mut self, past: &Past, fields: &TaskFields, cx: &Context<'_>) -> bool {
        let DetailOptions { same_cpu, same_pid, same_tid, same_key, .. } = self.options;
        let event = &past.event;
        let about = || fields.threads(&event.payload).map(|thread| cx.target().local_tid(thread));
        let destination = fields.destination(&event.payload);
        if destination.is_some() && about().next().is_some_and(|tid| self.threads[0] == Some(tid)) {
            self.cpus[2] = destination;
        }
        let processes = || about().map(|tid| cx.process_of(tid).unwrap_or(tid));
        !(same_cpu || same_pid || same_tid || same_key)
            || same_cpu
                && destination
                    .into_iter()
                    .chain([event.cpu])
                    .any(|cpu| self.cpus.contains(&Some(cpu)))
            || same_tid && about().chain([event.tid]).any(|tid| self.threads.contains(&Some(tid)))
            || same_pid
                && processes().chain([event.pid]).any(|pid| self.processes.contains(&Some(pid)))
            || same_key && past.keys.contains(&Some(self.key))
    }
}
