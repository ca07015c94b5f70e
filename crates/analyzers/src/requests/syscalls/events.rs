//! The events of `syscalls`: its own two, as the user may have retyped them, and any that are only context.

use perfscope_core::{Error, EventRequest, Result, Scope, StackRequest, Target};

use crate::requests::thread::follow_off_cpus;
use crate::{Needs, TypedEvent};

/// The places of the requests. Those of context follow.
pub(super) const ENTER: usize = 0;
pub(super) const EXIT: usize = 1;
const NAMES: [&str; 2] = ["sys_enter", "sys_exit"];

#[derive(Debug, Default)]
pub(super) struct Events {
    own: [Option<TypedEvent>; 2],
    context: Vec<TypedEvent>,
    pub(super) stacks: bool,
}

impl Events {
    pub(super) fn add(&mut self, event: TypedEvent) -> Result<()> {
        let spec = event.spec();
        let refuse = |why: &str| Err(Error::usage(format!("in '{spec}': {why}")));
        if spec.has("untraced") || event.is_fed() {
            if spec.has("key") {
                return refuse("calls are paired by thread, so --detail=sametid needs no key");
            }
            self.context.push(event);
            return Ok(());
        }
        let name = spec.name().strip_prefix("raw_syscalls:");
        let Some(place) = NAMES.iter().position(|&known| Some(known) == name) else {
            return refuse(
                "syscalls pairs raw_syscalls:sys_enter with raw_syscalls:sys_exit; mark another event \
                 //untraced/ to have --detail show it, or pair it with multi-trace",
            );
        };
        if self.own[place].is_some() {
            return refuse("it is given twice; join the filters with ||");
        }
        if spec.value("key").is_some_and(|key| key != "common_pid") {
            return refuse("calls are paired by thread, so the only key is common_pid");
        }
        if place == EXIT && spec.has("cpus") {
            return refuse("a call can end on any CPU; give cpus= to sys_enter, or use -C");
        }
        self.own[place] = Some(event);
        Ok(())
    }

    /// The typed event behind a request.
    pub(super) fn typed(&self, request: usize) -> Option<&TypedEvent> {
        self.own
            .get(request)
            .map_or_else(|| self.context.get(request - NAMES.len()), Option::as_ref)
    }

    /// Whether they are the two own events, whole, as they would be if none had been typed.
    #[cfg(feature = "bpf")]
    pub(super) fn are_plain(&self) -> bool {
        let is_plain = |event: &TypedEvent| {
            let spec = event.spec();
            spec.filter().is_none() && spec.attributes().all(|(name, _)| name == "key")
        };
        self.context.is_empty() && self.own.iter().flatten().all(is_plain)
    }

    pub(super) fn filter(&self, request: usize) -> Option<&str> {
        self.typed(request)?.spec().filter()
    }

    /// The filter of exits, if the analyzer has to apply it. An exit that the kernel hid would leave its
    /// call open, for a later exit to close. Only a choice of calls that both events make is safe.
    pub(super) fn late_filter(&self) -> Option<&str> {
        let can_differ =
            |filter: &&str| ["ret", "cpu", "CPU"].iter().any(|word| filter.contains(word));
        self.filter(EXIT).filter(|filter| self.filter(ENTER).is_none() || can_differ(filter))
    }

    pub(super) fn needs(&self, target: &Target) -> Needs {
        let mut needs = Needs::default();
        for (typed, name) in self.own.iter().zip(NAMES) {
            match typed {
                Some(typed) => _ = needs.push_typed(typed),
                None => needs.requests.push(EventRequest::tracepoint("raw_syscalls", name)),
            }
        }
        let enter = &mut needs.requests[ENTER];
        enter.stack = enter.stack.or(self.stacks.then(StackRequest::default));
        *enter = enter.clone().with_user_registers(crate::engine::abi_registers());
        let exit = &mut needs.requests[EXIT];
        exit.filter.take_if(|_| self.late_filter().is_some());
        follow_off_cpus(exit, target);
        for typed in &self.context {
            needs.push_typed(typed).scope = Scope::Machine;
        }
        needs.with_under_way()
    }
}
