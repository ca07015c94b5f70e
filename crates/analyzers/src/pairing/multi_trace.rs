//! `multi-trace`: the time from one event to the next with the same key.

use perfscope_core::calls::CallFields;
use perfscope_core::{Error, Event, Loss, Result, SideBand, Slot, Target};
use rustc_hash::FxHashMap;

use super::StackTimes;
use super::measure::{Pair, Tally};
use super::probed_calls::{call_fields, call_key, is_by_thread};
use super::stage::{Instance, Key, Part, StageEvent};
use super::{Detail, DetailOptions, Measure, OpenPairs};
use crate::report::Report;
use crate::{Analyzer, Context, Decoration, HeldEvent, Needs, StackId, TypedEvent};

#[derive(Debug, Default)]
struct Start {
    slot: u32,
    key: u64,
    /// Filled only when it may have to be printed, or has a stack.
    event: HeldEvent,
}

/// Pairs the events of successive stages: A, B and C give A to B and B to C.
///
/// One event is held for each key. An event past the first stage ends the pair of the one that is
/// held; an event before the last stage is then held itself.
///
/// ```
/// use perfscope_analyzers::pairing::MultiTrace;
/// use perfscope_analyzers::{Collected, Run};
/// use perfscope_core::{Script, Target};
///
/// let mut script = Script::default();
/// script.define("app:ask", &["id"])?;
/// script.define("app:answer", &["id"])?;
/// script.event("app:ask", 1_000, 0, 42, &[("id", 7.into())])?;
/// script.event("app:answer", 4_000, 1, 43, &[("id", 7.into())])?;
///
/// let mut pairs = MultiTrace::parse(&["app:ask", "app:answer"], false)?.key("id");
/// let mut output = Collected::default();
/// Run::new(Target::machine()).source(&mut script, &mut pairs, &mut output)?;
/// assert_eq!(output.table("latency").unwrap().get(0, "max_ns").unwrap().as_u64(), Some(3_000));
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[derive(Debug)]
pub struct MultiTrace {
    events: Vec<StageEvent>,
    key: Option<String>,
    than_ns: Option<u64>,
    lower_ns: Option<u64>,
    only_slow: bool,
    holds_events: bool,
    parts: Vec<Part>,
    open: OpenPairs<Start>,
    tally: Tally,
    stacks: StackTimes,
    detail: Detail,
    /// The thread that runs on each CPU, where the events show it.
    current: FxHashMap<u32, u32>,
    by_thread: bool,
    /// For each slot, if pairs are the calls of probed functions. Those are held by call, and not by key.
    calls: Vec<CallFields>,
}

impl MultiTrace {
    /// The attributes that its events may have, besides those of every analyzer.
    pub const ATTRIBUTES: &[&str] = &["key", "printkey", "role", "trigger", "untraced"];

    /// Each stage is a list of alternatives. With `cycle` the last stage leads back to the first.
    pub fn new(stages: Vec<Vec<TypedEvent>>, cycle: bool) -> Result<Self> {
        if stages.len() < if cycle { 1 } else { 2 } {
            return Err(Error::usage(
                "a pair needs two stages, as in -e START -e END; or one -e with --cycle",
            ));
        }
        let last = stages.len() - 1;
        let mut events = Vec::new();
        for (stage, alternatives) in stages.into_iter().enumerate() {
            if alternatives.iter().all(|typed| typed.spec().has("untraced") || typed.is_fed()) {
                return Err(Error::usage(format!(
                    "stage {} has only untraced events; put them in another -e list",
                    stage + 1
                )));
            }
            let (may_start, may_end) = (cycle || stage < last, cycle || stage > 0);
            events.extend(alternatives.into_iter().map(|typed| StageEvent {
                typed,
                is_first: stage == 0,
                may_start,
                may_end,
            }));
        }
        Ok(Self {
            events,
            key: None,
            than_ns: None,
            lower_ns: None,
            only_slow: false,
            holds_events: false,
            parts: Vec::new(),
            open: OpenPairs::default(),
            tally: Tally::default(),
            stacks: StackTimes::default(),
            detail: Detail::new(None),
            current: FxHashMap::default(),
            by_thread: false,
            calls: Vec::new(),
        })
    }

    /// As `new`, from one event list for each stage.
    pub fn parse(stages: &[&str], cycle: bool) -> Result<Self> {
        let parse = |list: &&str| TypedEvent::parse_list(list, "multi-trace", Self::ATTRIBUTES);
        Self::new(stages.iter().map(parse).collect::<Result<_>>()?, cycle)
    }

    /// The key of every event that has no `key=`. Without either, it is the thread for a target of tasks
    /// and for system calls and user probes, and otherwise the CPU.
    #[must_use]
    pub fn key(self, expression: impl Into<String>) -> Self {
        Self { key: Some(expression.into()), ..self }
    }

    /// What is reported of the pairs.
    #[must_use]
    pub fn measure(mut self, measure: Measure) -> Self {
        self.tally.measure = measure;
        self
    }

    /// Gives each key rows of its own.
    #[must_use]
    pub fn per_key(mut self, per_key: bool) -> Self {
        self.tally.per_key = per_key;
        self
    }

    /// Counts and prints each pair that takes longer.
    #[must_use]
    pub fn slower_than_ns(self, than_ns: impl Into<Option<u64>>) -> Self {
        Self { than_ns: than_ns.into(), ..self }
    }

    /// An interval that has no slow pair gets no table.
    #[must_use]
    pub fn only_slow(self, only_slow: bool) -> Self {
        Self { only_slow, ..self }
    }

    /// Prints each pair that takes less.
    #[must_use]
    pub fn faster_than_ns(self, lower_ns: impl Into<Option<u64>>) -> Self {
        Self { lower_ns: lower_ns.into(), ..self }
    }

    /// Prints the events around each printed pair too.
    #[must_use]
    pub fn detail(self, options: Option<DetailOptions>) -> Self {
        Self { detail: Detail::new(options), ..self }
    }

    fn instance(&self, is_tasks: bool) -> Instance {
        let in_task =
            self.events.iter().filter(|event| event.is_traced()).any(StageEvent::is_in_task);
        if is_tasks || in_task { Instance::Thread } else { Instance::Cpu }
    }

    /// One host's thread or CPU number means nothing on another, so no key is assumed across them.
    fn refuse_keys_of_two_hosts(&self, slots: &[Slot]) -> Result<()> {
        let traced = || slots.iter().filter(|slot| self.events[slot.request].is_traced());
        let host =
            |slot: &Slot| slot.peer.as_ref().filter(|peer| !peer.is_vm).map(|peer| peer.number);
        let spans_hosts = traced().zip(traced().skip(1)).any(|(one, next)| host(one) != host(next));
        match traced().find(|slot| self.events[slot.request].key(self.key.as_deref()).is_none()) {
            Some(slot) if spans_hosts => Err(Error::usage(format!(
                "the events come from different hosts, whose threads and CPUs do not match; give {} a key= \
                 that means the same on both, or a guest's events vm=",
                slot.name
            ))),
            _ => Ok(()),
        }
    }

    /// A task that is woken before it has gone to sleep is never switched in, so its wakeup starts nothing.
    #[inline]
    fn wakes_running_task(&self, part: &Part, event: &Event<'_>, cx: &Context<'_>) -> bool {
        let Some(woken) =
            part.tasks.is_wakeup.then(|| part.tasks.thread(0, event.payload)).flatten()
        else {
            return false;
        };
        if part.host != 0 {
            return woken == event.tid;
        }
        let current = part.tasks.destination(event.payload).and_then(|cpu| self.current.get(&cpu));
        cx.target().local_tid(woken) == event.tid || current == Some(&woken)
    }

    /// The fields of each slot, if the first stage is the entries of functions and the second their returns.
    fn call_fields(&self, slots: &[Slot]) -> Option<Vec<CallFields>> {
        let in_role = |role| {
            let has_role = move |slot: &&Slot| {
                let event = &self.events[slot.request];
                event.is_traced() && (event.may_start, event.may_end) == role
            };
            slots.iter().filter(has_role).collect::<Vec<_>>()
        };
        let (entries, exits) = (in_role((true, false)), in_role((false, true)));
        let is_plain = |event: &StageEvent| {
            !event.is_traced()
                || event.may_start != event.may_end && is_by_thread(event.key(self.key.as_deref()))
        };
        if entries.len() != exits.len() || !self.events.iter().all(is_plain) {
            return None;
        }
        let mut fields = Vec::new();
        for (entry, exit) in entries.into_iter().zip(exits) {
            let [of_entry, of_exit] = call_fields(entry, exit)?;
            fields.resize(slots.len(), of_entry);
            (fields[entry.number], fields[exit.number]) = (of_entry, of_exit);
        }
        Some(fields)
    }

    /// What the start of an event's pair is held under.
    #[inline]
    fn held_by(&self, slot: &Slot, event: &Event<'_>, key: u64) -> u64 {
        self.calls.get(slot.number).map_or(key, |fields| call_key(fields.read(event)))
    }

    /// Ends the pair that is open for `key`, and returns whether there was one.
    #[inline]
    fn end(&mut self, slot: &Slot, event: &Event<'_>, key: u64, cx: &mut Context<'_>) -> bool {
        let held_by = self.held_by(slot, event, key);
        // In a cycle, one occurrence can fill two slots, and must not pair with itself.
        let is_itself = |(start_ns, start): (u64, &mut Start)| {
            start_ns == event.time_ns
                && start.slot as usize > slot.number
                && self.parts[start.slot as usize].index == slot.index
        };
        if self.parts[slot.number].has_twin && self.open.get(held_by).is_some_and(is_itself) {
            return false;
        }
        let Some((start_ns, start)) = self.open.close(held_by) else { return false };
        let latency_ns = event.time_ns.saturating_sub(start_ns);
        let is_slow = self.than_ns.is_some_and(|than_ns| latency_ns > than_ns);
        let pair = Pair {
            start_slot: start.slot,
            end_slot: slot.number as u32,
            end: event,
            key,
            latency_ns,
            is_slow,
        };
        self.tally.paired(&pair, &self.parts, cx);
        if let Some(stack) = start.event.stack.filter(|_| is_slow || self.than_ns.is_none()) {
            self.stacks.add(start.event.name, stack, latency_ns);
        }
        if is_slow {
            cx.mark_slow(start_ns..event.time_ns);
        }
        if is_slow || self.lower_ns.is_some_and(|lower_ns| latency_ns < lower_ns) {
            self.detail.pair(&start.event, slot, event, key, cx);
        }
        true
    }

    #[inline]
    fn start(&mut self, slot: &Slot, event: &Event<'_>, key: u64, cx: &mut Context<'_>) {
        let held_by = self.held_by(slot, event, key);
        if self.tally.measure == Measure::Pair {
            self.abandon(held_by, cx);
        }
        if let Some(start) = self.open.open(held_by, event.time_ns) {
            (start.slot, start.key) = (slot.number as u32, key);
            if self.holds_events {
                cx.hold(slot, event, &mut start.event);
            }
        }
    }

    /// Drops the start that is open for `key`, as no end will come for it.
    #[inline(never)]
    fn abandon(&mut self, key: u64, cx: &mut Context<'_>) {
        if let Some((_, start)) =
            self.open.close(key).filter(|_| self.tally.measure == Measure::Pair)
        {
            self.tally.unpaired(start.slot);
            cx.print_held(
                &start.event,
                Decoration::default().extra(&[("pair", "unpaired".into())]),
            );
        }
    }

    #[cold]
    fn trigger(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let report = self.tick(cx);
        cx.print_report(&report);
        cx.print_event(slot, event, Decoration::default());
    }

    /// The open starts, oldest first.
    fn open_keys(&self) -> Vec<(u64, u64)> {
        let mut open: Vec<_> = self.open.iter().map(|(key, start_ns, _)| (start_ns, key)).collect();
        open.sort_unstable();
        open
    }
}

impl Analyzer for MultiTrace {
    fn gives(&self) -> crate::Gives {
        let prints = self.than_ns.or(self.lower_ns).is_some()
            || self.tally.measure == Measure::Pair
            || self.events.iter().any(|event| event.typed.spec().has("trigger"));
        crate::Gives::TABLES.stacks().heat_points().events(prints)
    }

    fn needs(&self, target: &Target) -> Needs {
        let mut needs = Needs::default();
        for event in &self.events {
            let request = needs.push_typed(&event.typed);
            request.scope =
                event.scope(self.key.as_deref(), self.instance(target.is_tasks()), target);
            // A system call's or a user probe's stack may have no kernel frames at all.
            let has_user_frames = event.typed.is_fed() || event.is_in_task();
            request.stack.iter_mut().for_each(|stack| stack.user = has_user_frames);
        }
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let instance = self.instance(cx.target().is_tasks());
        for slot in slots {
            let event = &self.events[slot.request];
            let mut part = Part::bind(event, slot, self.key.as_deref(), instance, cx)?;
            part.has_twin = slots.iter().filter(|other| other.index == slot.index).count() > 1;
            cx.set_label(slot, &part.label);
            self.parts.push(part);
        }
        let has_stack = |event: &StageEvent| {
            event.may_start && event.is_traced() && event.typed.request().stack.is_some()
        };
        self.holds_events = self.events.iter().any(has_stack)
            || self.than_ns.or(self.lower_ns).is_some()
            || self.tally.measure == Measure::Pair;
        self.by_thread = self
            .parts
            .iter()
            .all(|part| part.host == 0 && (part.key_is_thread || matches!(part.key, Key::None)));
        self.calls = self.call_fields(slots).unwrap_or_default();
        self.refuse_keys_of_two_hosts(slots)?;
        self.detail.bind(slots);
        Ok(())
    }

    #[inline]
    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let part = &self.parts[slot.number];
        let key = part.key(event, cx);
        let (may_end, may_start) = part.roles(event, cx);
        if let Some(next) =
            part.shows_current.then(|| part.tasks.thread(1, event.payload)).flatten()
        {
            self.current.insert(event.cpu, next);
        }
        self.detail.observe(slot, event, key, cx);
        if let Some(key) = key {
            let ended = may_end && self.end(slot, event, key, cx);
            let part = &self.parts[slot.number];
            if may_start && !self.wakes_running_task(part, event, cx) {
                // A later stage carries on what the target began, wherever it fires.
                if ended && !part.is_first || part.concerns_target(event, key, cx) {
                    self.start(slot, event, key, cx);
                } else {
                    self.abandon(self.held_by(slot, event, key), cx);
                }
            }
        }
        if self.parts[slot.number].is_trigger {
            self.trigger(slot, event, cx);
        }
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        // A new thread inherits no open pair from a dead one with its number.
        if let SideBand::Fork { tid, .. } = *record
            && self.by_thread
            && !cx.origin().in_pid_namespace
        {
            self.abandon(tid.into(), cx);
        }
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        let only_its_cpu = loss.cpu != Event::UNKNOWN
            && self.parts.iter().all(|part| matches!(part.key, Key::Cpu | Key::None));
        self.detail.lost(cx);
        if let Some(than_ns) = self.than_ns {
            let mut slow: Vec<_> = self
                .open
                .iter()
                .filter(|&(_, start_ns, _)| loss.start_ns.saturating_sub(start_ns) > than_ns)
                .collect();
            slow.sort_unstable_by_key(|&(_, start_ns, _)| start_ns);
            for (.., start) in
                slow.into_iter().filter(|&(key, ..)| !only_its_cpu || key == u64::from(loss.cpu))
            {
                self.detail.cut_off(&start.event, start.key, loss.start_ns, cx);
            }
        }
        self.current.clear();
        if only_its_cpu { self.open.lost_on_key(loss.cpu.into()) } else { self.open.lost(loss) }
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        self.detail.print_due(cx.span().end, cx);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let open = self.open.iter().filter_map(|(.., start)| start.event.stack);
        Some(open.chain(self.stacks.stacks()).chain(self.detail.stacks()).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let is_wanted = self.tally.any_slow || !self.only_slow;
        let mut table = self.tally.table(&self.parts, self.than_ns.is_some(), cx);
        self.open.add_notes(&mut table, &cx.span());
        let mut report = if is_wanted { Report::new().with(table) } else { Report::new() };
        self.stacks.drain_into(&mut report, "time in pairs", cx);
        report
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.detail.print_due(u64::MAX, cx);
        for (_, key) in self.open_keys() {
            self.abandon(key, cx);
        }
        self.tick(cx)
    }

    fn marks_slow(&self) -> bool {
        self.than_ns.is_some()
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(format!("{} open pairs", self.open.iter().count()))
    }
}
