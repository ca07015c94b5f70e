//! The part that one event plays in `multi-trace`: its stage, its key, and where it must be watched.

use perfscope_core::{Error, Event, EventKind, Result, Scope, Slot, Target};
use perfscope_tracefs::{Expression, IntField};

use super::task_fields::{TaskFields, names_thread};
use crate::engine::compile;
use crate::{Context, TypedEvent};

const MAY_START: i64 = 1;
const MAY_END: i64 = 2;

/// A typed event, and the `-e` list that it was in.
#[derive(Clone, Debug)]
pub(super) struct StageEvent {
    pub(super) typed: TypedEvent,
    pub(super) is_first: bool,
    pub(super) may_start: bool,
    pub(super) may_end: bool,
}

/// What pairs are keyed by when no key is given.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Instance {
    Cpu,
    Thread,
}

impl StageEvent {
    pub(super) fn is_traced(&self) -> bool {
        !self.typed.spec().has("untraced") && !self.typed.is_fed()
    }

    /// Whether it always fires in the task that it is about. That task can sleep and change CPU between two such events.
    pub(super) fn is_in_task(&self) -> bool {
        match &self.typed.request().kind {
            _ if self.typed.spec().has("vm") => true,
            EventKind::Tracepoint { system, .. } => {
                matches!(system.as_str(), "syscalls" | "raw_syscalls" | "exceptions")
            }
            EventKind::Probe(probe) => probe.starts_with('u'),
            _ => false,
        }
    }

    pub(super) fn key<'a>(&'a self, shared_key: Option<&'a str>) -> Option<&'a str> {
        self.typed.spec().value("key").or(shared_key.filter(|_| self.is_traced()))
    }

    pub(super) fn scope(
        &self,
        shared_key: Option<&str>,
        instance: Instance,
        target: &Target,
    ) -> Scope {
        let key = self.key(shared_key);
        let by_cpu = key.map_or(instance == Instance::Cpu, |key| key == "_cpu");
        let by_firing_task =
            key.map_or(instance == Instance::Thread, |key| matches!(key, "common_pid" | "_pid"));
        let is_scheduler = matches!(&self.typed.request().kind, EventKind::Tracepoint { system, .. } if system == "sched");
        let is_local = if target.cpus.is_some() {
            // A pair that is not keyed by CPU can end on another, and would then be closed by a later end.
            by_cpu && !target.is_tasks()
        } else if self.is_traced() {
            self.is_in_task() || by_firing_task || !self.may_end && !is_scheduler
        } else {
            self.is_in_task()
        };
        if is_local { Scope::Target } else { Scope::Machine }
    }
}

#[derive(Debug)]
pub(super) enum Key {
    None,
    Cpu,
    /// The sample's own tid, for an event that has no `common_pid`.
    Tid,
    Field(IntField),
    Expression(Expression),
}

/// A [`StageEvent`] bound to one slot.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) label: String,
    /// Its event's place in the catalog, and whether another slot has the same.
    pub(super) index: usize,
    pub(super) has_twin: bool,
    /// 0 for this machine, and another number for each host that events are pulled from.
    pub(super) host: u32,
    pub(super) is_first: bool,
    pub(super) key: Key,
    pub(super) key_is_thread: bool,
    pub(super) key_is_address: bool,
    pub(super) key_is_signed: bool,
    pub(super) printkey: Option<Expression>,
    role: Option<Expression>,
    roles: i64,
    pub(super) is_trigger: bool,
    pub(super) tasks: TaskFields,
    /// Whether it is a `sched_switch` that shows every switch on every CPU.
    pub(super) shows_current: bool,
    /// Whether it can be delivered although it does not concern the target.
    may_be_foreign: bool,
}

impl Part {
    pub(super) fn bind(
        event: &StageEvent,
        slot: &Slot,
        shared_key: Option<&str>,
        instance: Instance,
        cx: &Context<'_>,
    ) -> Result<Self> {
        let spec = event.typed.spec();
        let field = |name: &str| slot.format.as_ref()?.find_field(name);
        let source = event.key(shared_key).map(str::trim);
        let key = match (source, instance) {
            (Some("_cpu"), _) => Key::Cpu,
            (Some(source), _) => match field(source).and_then(|field| field.as_int()) {
                Some(field) => Key::Field(field),
                None => Key::Expression(compile("the key", source, slot)?),
            },
            (None, _) if !event.is_traced() => Key::None,
            (None, Instance::Cpu) => Key::Cpu,
            // The kernel's own number for the thread, which is what the keys of other stages hold.
            (None, Instance::Thread) => {
                field("common_pid").and_then(|field| field.as_int()).map_or(Key::Tid, Key::Field)
            }
        };
        if matches!(&key, Key::Expression(key) if key.is_text()) {
            return Err(Error::usage(format!(
                "the key of {} is text; pairs are keyed by a number, such as a pid",
                slot.name
            )));
        }
        let printkey = spec.value("printkey").map(|source| {
            Expression::compile(source, &perfscope_tracefs::Scope::empty().with_variable("key"))
        });
        let tasks = TaskFields::of(slot);
        let opened = &cx.catalog().events[slot.index];
        // Nothing says that a peer pushes the switches of all its tasks.
        let is_everywhere =
            slot.peer.is_none() && (cx.target().is_everything() || slot.scope == Scope::Machine);
        Ok(Self {
            index: slot.index,
            has_twin: false,
            host: slot.peer.as_ref().map_or(0, |peer| peer.number as u32 + 1),
            is_first: event.is_first,
            label: event.typed.label(slot).to_owned(),
            key_is_thread: source.map_or(instance == Instance::Thread, |source| {
                names_thread(source) && source != "_pid"
            }),
            key_is_address: source.and_then(field).is_some_and(|field| field.is_pointer()),
            key_is_signed: match &key {
                Key::Field(field) => field.is_signed(),
                Key::Expression(key) => key.is_signed(),
                _ => false,
            },
            key,
            printkey: printkey.transpose()?,
            role: event.typed.expression("role", slot)?,
            roles: i64::from(event.is_traced())
                * (i64::from(event.may_start) * MAY_START + i64::from(event.may_end) * MAY_END),
            is_trigger: spec.has("trigger"),
            shows_current: tasks.is_switch
                && is_everywhere
                && event.typed.request().filter.is_none()
                && opened.filter.is_none(),
            tasks,
            may_be_foreign: slot.scope == Scope::Machine && !cx.target().is_everything(),
        })
    }

    #[inline]
    pub(super) fn key(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Option<u64> {
        match &self.key {
            Key::Field(field) => Some(field.read(event.payload) as u64),
            _ => self.other_key(event, cx),
        }
    }

    /// Kept apart, so that the usual key needs no jump table.
    #[inline(never)]
    fn other_key(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Option<u64> {
        match &self.key {
            Key::Field(field) => Some(field.read(event.payload) as u64),
            Key::Cpu => Some(event.cpu.into()),
            Key::Tid => Some(event.tid.into()),
            Key::Expression(key) => cx.eval(key, event).map(|key| key as u64),
            Key::None => None,
        }
    }

    /// Whether this occurrence may end a pair, and whether it may start one.
    #[inline]
    pub(super) fn roles(&self, event: &Event<'_>, cx: &mut Context<'_>) -> (bool, bool) {
        let roles =
            self.roles & self.role.as_ref().map_or(!0, |role| cx.eval(role, event).unwrap_or(0));
        (roles & MAY_END != 0, roles & MAY_START != 0)
    }

    /// Whether a pair that begins with this occurrence is the target's.
    #[inline]
    pub(super) fn concerns_target(&self, event: &Event<'_>, key: u64, cx: &Context<'_>) -> bool {
        if !self.may_be_foreign {
            return true;
        }
        let target = cx.target();
        let is_task = if self.key_is_thread {
            target.has_field_pid(key as u32)
        } else {
            target.has_thread(event.tid)
                || self.tasks.threads(event.payload).any(|thread| target.has_field_pid(thread))
        };
        is_task && target.has_cpu(self.tasks.destination(event.payload).unwrap_or(event.cpu))
    }
}
