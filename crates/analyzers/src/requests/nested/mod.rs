//! `nested-trace`: entries and exits that nest, as a call tree with times.

mod open;
mod tree;

use perfscope_core::calls::CallFields;
use perfscope_core::{Error, Event, Loss, Result, Scope, SideBand, Slot, Target};
use perfscope_tracefs::Expression;

use self::open::{Occurrence, OpenCalls};
use self::tree::{Counts, Function, Instance, MAX_PATHS, Tree};
use super::slow::{SlowPairs, Threshold};
use super::thread::{ThreadKey, follow_off_cpus, warn_of_unseen_ends};
use crate::engine::compile;
use crate::pairing::DetailOptions;
use crate::pairing::probed_calls::{call_fields, is_by_thread};
use crate::report::{Report, Unit};
use crate::{Analyzer, Context, Needs, StackId, TypedEvent};

/// What [`NestedTrace`] reports.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum NestedView {
    /// The table `call`: a tree with counts.
    Calls,
    /// The same tree with times.
    #[default]
    Times,
    /// The table `latency`: a row for each pair of events, wherever it was called from.
    Flat,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Role {
    Entry(usize),
    Exit(usize),
    Context,
}

#[derive(Debug)]
struct Part {
    role: Role,
    key: Option<Expression>,
    thread: ThreadKey,
    /// Where its pair is a probed function, whose events say which call they are of.
    call: Option<CallFields>,
}

/// Builds call trees from pairs of entry and exit events.
///
/// Calls nest within a thread, and within each CPU's idle task, unless a key says otherwise.
#[derive(Debug, Default)]
pub struct NestedTrace {
    events: Vec<(TypedEvent, Role)>,
    key: Option<String>,
    per_instance: bool,
    parts: Vec<Part>,
    open: OpenCalls,
    tree: Tree,
    slow: SlowPairs,
    unlisted: u64,
}

impl NestedTrace {
    /// The attributes that its events may have, besides those of every analyzer.
    pub const ATTRIBUTES: &[&str] = &["key", "untraced"];

    /// Each list holds an entry, then its exit, and any `untraced` events for [`detail`](Self::detail) to show.
    pub fn new(lists: Vec<Vec<TypedEvent>>) -> Result<Self> {
        let mut trace = Self::default();
        for (function, list) in lists.into_iter().enumerate() {
            let is_traced = |event: &&TypedEvent| !event.spec().has("untraced") && !event.is_fed();
            let count = list.iter().filter(is_traced).count();
            if count != 2 {
                return Err(Error::usage(format!(
                    "each -e takes an entry and its exit, as in -e irq:softirq_entry,irq:softirq_exit; \
                     list {} has {count} traced events",
                    function + 1
                )));
            }
            let mut roles = [Role::Entry(function), Role::Exit(function)].into_iter();
            for event in list {
                let role = is_traced(&&event).then(|| roles.next()).flatten();
                trace.events.push((event, role.unwrap_or(Role::Context)));
            }
            trace.tree.functions.push(Function::default());
        }
        Ok(trace)
    }

    /// What calls nest within, for events that have no `key=`.
    #[must_use]
    pub fn key(self, key: Option<String>) -> Self {
        Self { key, ..self }
    }

    /// What is reported.
    #[must_use]
    pub fn view(mut self, view: NestedView) -> Self {
        self.tree.view = view;
        self
    }

    /// Gives each key its own tree. With no key, that is each thread of a target of tasks, or else each CPU.
    #[must_use]
    pub fn per_instance(self, per_instance: bool) -> Self {
        Self { per_instance, ..self }
    }

    /// Counts and prints each call that takes longer.
    #[must_use]
    pub fn slower_than_ns(mut self, than_ns: impl Into<Option<u64>>) -> Self {
        self.slow.threshold = Threshold(than_ns.into());
        self
    }

    /// Prints the events around each slow call too.
    #[must_use]
    pub fn detail(mut self, options: Option<DetailOptions>) -> Self {
        self.slow.set_detail(options);
        self
    }

    fn key_source<'a>(&'a self, (event, role): &'a (TypedEvent, Role)) -> Option<&'a str> {
        event.spec().value("key").or(self.key.as_deref().filter(|_| *role != Role::Context))
    }

    fn is_keyed(&self) -> bool {
        self.events.iter().any(|event| event.1 != Role::Context && self.key_source(event).is_some())
    }

    #[inline]
    fn enter(&mut self, at: Occurrence, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let instance = match self.tree.instance {
            None => 0,
            Some(Instance::Cpu) => event.cpu.into(),
            Some(Instance::Thread) => event.tid.into(),
            Some(Instance::Key) => at.key,
        };
        if let Some(frame) = self.open.enter(at, event.time_ns, instance, &mut self.tree) {
            self.slow.hold(slot, event, &mut frame.event, cx);
        }
    }

    #[inline]
    fn exit(&mut self, at: Occurrence, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let Some(frame) = self.open.exit(at, event.time_ns) else { return };
        let latency_ns = event.time_ns.saturating_sub(frame.start_ns);
        let is_slow = self.slow.ended(&frame.event, slot, event, at.key, cx);
        let series = &self.tree.functions[at.function].series;
        cx.heat_point(series, Unit::Nanoseconds, event.time_ns, latency_ns as i64);
        self.unlisted += u64::from(frame.path.is_none());
        if let Some(path) = frame.path
            && let Some(counts) =
                self.tree.rows.record((frame.instance, path), latency_ns, Counts::default)
        {
            if self.per_instance {
                counts.name = cx.task_name(event.tid);
            }
            counts.own_ns =
                counts.own_ns.saturating_add(latency_ns.saturating_sub(frame.callees_ns));
            counts.slow += u64::from(is_slow);
        }
    }
}

impl Analyzer for NestedTrace {
    fn gives(&self) -> crate::Gives {
        crate::Gives::TABLES.stacks().heat_points().events(self.marks_slow())
    }

    fn marks_slow(&self) -> bool {
        self.slow.threshold.0.is_some()
    }

    fn needs(&self, target: &Target) -> Needs {
        let mut needs = Needs::default();
        for event in &self.events {
            let key = self.key_source(event);
            let request = needs.push_typed(&event.0);
            match (event.1, key) {
                (Role::Entry(_), _) => {}
                (Role::Exit(_), None | Some("common_pid" | "_pid")) => {
                    follow_off_cpus(request, target)
                }
                (Role::Exit(_), Some("_cpu")) if !target.is_tasks() => {}
                // Any task may fire the exit of a key that is not the task itself.
                (Role::Exit(_) | Role::Context, _) => request.scope = Scope::Machine,
            }
        }
        needs
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        let is_keyed = self.is_keyed();
        for slot in slots {
            let event @ (typed, role) = &self.events[slot.request];
            let (label, source) = (typed.label(slot), self.key_source(event));
            let key = source.map(|source| compile("the key", source, slot)).transpose()?;
            let refuse = |why: &str| Err(Error::usage(format!("in '{}': {why}", typed.spec())));
            if key.as_ref().is_some_and(Expression::is_text) {
                return refuse("the key is text; calls are keyed by a number, such as a pid");
            }
            if *role != Role::Context && is_keyed && key.is_none() {
                return refuse("other events have a key, so it needs one too: give key= or -k");
            }
            if *role != Role::Context && self.parts.iter().any(|part| part.role == *role) {
                return refuse("it matches several events, but an entry or exit is one");
            }
            match *role {
                Role::Entry(function) => self.tree.functions[function].entry = label.into(),
                Role::Exit(function) => self.tree.functions[function].exit = label.into(),
                Role::Context => {}
            }
            if matches!(role, Role::Exit(_))
                && key.as_ref().is_none_or(|key| key.source() != "_cpu")
            {
                warn_of_unseen_ends(slot, cx);
            }
            cx.set_label(slot, label);
            self.parts.push(Part { role: *role, key, thread: ThreadKey::new(slot), call: None });
        }
        for function in 0..self.tree.functions.len() {
            let slot_of = |role| slots.iter().find(|slot| self.parts[slot.number].role == role);
            let by_thread =
                |slot: &&Slot| is_by_thread(self.key_source(&self.events[slot.request]));
            let ends = [Role::Entry(function), Role::Exit(function)]
                .map(|role| slot_of(role).filter(by_thread));
            if let [Some(entry), Some(exit)] = ends
                && let Some(fields) = call_fields(entry, exit)
            {
                [self.parts[entry.number].call, self.parts[exit.number].call] = fields.map(Some);
            }
        }
        for function in &mut self.tree.functions {
            let short =
                |label: &str| label.split_once(':').map_or(label, |(_, name)| name).to_owned();
            function.series = format!("{}-{}", short(&function.entry), short(&function.exit));
        }
        let unkeyed = if cx.target().is_tasks() { Instance::Thread } else { Instance::Cpu };
        self.tree.instance =
            self.per_instance.then_some(if is_keyed { Instance::Key } else { unkeyed });
        self.slow.bind(slots, self.events.iter().any(|(event, _)| event.request().stack.is_some()));
        Ok(())
    }

    #[inline]
    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let part = &self.parts[slot.number];
        let key = match &part.key {
            Some(key) => cx.eval(key, event).map(|key| key as u64),
            None => (part.role != Role::Context).then(|| part.thread.of(event)),
        };
        self.slow.detail.observe(slot, event, key, cx);
        let call = part.call.map(|fields| fields.read(event));
        let at = |function, key| Occurrence { function, key, call };
        match (part.role, key) {
            (Role::Entry(function), Some(key)) => self.enter(at(function, key), slot, event, cx),
            (Role::Exit(function), Some(key)) => self.exit(at(function, key), slot, event, cx),
            _ => {}
        }
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, _cx: &mut Context<'_>) {
        if let SideBand::Exit { tid, .. } | SideBand::Fork { tid, .. } = *record
            && (!self.is_keyed() || self.key.as_deref() == Some("common_pid"))
        {
            self.open.abandon(tid.into());
        }
    }

    fn lost(&mut self, loss: &Loss, cx: &mut Context<'_>) {
        self.slow.detail.lost(cx);
        self.open.lost(loss);
    }

    fn idle(&mut self, cx: &mut Context<'_>) {
        self.slow.detail.print_due(cx.span().end, cx);
    }

    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        let open = self.open.frames().filter_map(|frame| frame.event.stack);
        Some(open.chain(self.slow.stacks()).collect())
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut table = self.tree.table(self.slow.threshold);
        self.open.add_notes(&mut table, &cx.span());
        if let unanswered @ 1.. = std::mem::take(&mut self.open.unanswered) {
            table.note(format!(
                "{unanswered} entries were dropped because their exit was never seen"
            ));
        }
        if let unlisted @ 1.. = std::mem::take(&mut self.unlisted) {
            table.note(format!(
                "the tree holds {MAX_PATHS} paths; {unlisted} calls on further ones are left out"
            ));
        }
        let mut report = Report::new().with(table);
        self.slow.add_stacks(&mut report, "time from entry to exit", cx);
        report
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.slow.detail.print_due(u64::MAX, cx);
        self.open.finish();
        self.tick(cx)
    }

    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        Some(format!("{} keys with open calls", self.open.keys()))
    }
}
