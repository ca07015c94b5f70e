//! What an analyzer is.

use perfscope_core::forward::{Endpoint, Pull};
use perfscope_core::{
    Event, EventKind, EventRequest, Loss, Result, SideBand, Slot, Snapshot, Target,
};
use perfscope_tracefs::glob_match;

use super::{Context, Gives, StackId, TypedEvent};
use crate::report::Report;

/// Turns events into reports. It never touches `/proc`, a clock or a descriptor, and so runs unchanged
/// on the kernel, on a recording and on a [`Script`](perfscope_core::Script).
///
/// Everything arrives in time order.
pub trait Analyzer {
    /// The events that it wants.
    fn needs(&self, target: &Target) -> Needs;

    /// What it may give besides tables. An export that needs something else is refused before the run.
    fn gives(&self) -> Gives {
        Gives::ANYTHING
    }

    /// Resolves its fields, once. There is a slot for each event that a request matched.
    fn bind(&mut self, _slots: &[Slot], _cx: &mut Context<'_>) -> Result<()> {
        Ok(())
    }

    /// One event. An occurrence that fills several slots comes once for each, the last slot first.
    fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>);

    /// A fork, exit, name or the like. The context has already taken it in.
    fn side_band(&mut self, _time_ns: u64, _record: &SideBand<'_>, _cx: &mut Context<'_>) {}

    /// A reading of a counter or map.
    fn snapshot(&mut self, _snapshot: &Snapshot<'_>, _cx: &mut Context<'_>) {}

    /// Samples were lost. Whatever is open now, or begins before the gap's end, cannot be trusted.
    fn lost(&mut self, _loss: &Loss, _cx: &mut Context<'_>) {}

    /// A batch is over. From a live source this comes about every 20 ms, with or without events.
    fn idle(&mut self, _cx: &mut Context<'_>) {}

    /// What happened in [`Context::span`] alone: exports add successive reports up.
    fn tick(&mut self, cx: &mut Context<'_>) -> Report;

    /// The last report, for the last partial interval or the whole run.
    fn finish(&mut self, cx: &mut Context<'_>) -> Report {
        self.tick(cx)
    }

    /// Whether it has a threshold, and calls [`Context::mark_slow`] for what passes it.
    fn marks_slow(&self) -> bool {
        false
    }

    /// Lets a long run free stacks: it drops what it has cached by [`StackId`], and lists the ids that it
    /// still needs. All others become invalid, and are given out again. With `None`, all stay.
    /// An analyzer that takes no ids, and only prints events, need not say so.
    fn release_stacks(&mut self) -> Option<Vec<StackId>> {
        None
    }

    /// A line on what it holds in memory, for a user who asks.
    fn describe_state(&mut self, _cx: &mut Context<'_>) -> Option<String> {
        None
    }
}

/// What an [`Analyzer`] asks of its source.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Needs {
    /// The events. [`Slot::request`] points into this.
    pub requests: Vec<EventRequest>,
    /// For a process or command, unwind user stacks by DWARF unless the user says otherwise.
    pub prefers_dwarf: bool,
    /// Its stacks come in bursts, so where rings are small, less of each is copied.
    pub(crate) copies_in_bursts: bool,
    /// Set if it follows a heap.
    pub(crate) heap: Option<HeapWishes>,
    /// Follow code mappings although no event takes a stack.
    pub mappings: bool,
    /// Deliver mappings of data too.
    pub data_mappings: bool,
    /// Tell what the target's threads have [under way](perfscope_core::UnderWay), with stacks if an event takes any.
    pub under_way: bool,
    /// The first of the three requests for single system calls, and what eBPF is to copy for each call.
    pub(crate) calls: Option<(usize, perfscope_core::system_calls::Capture)>,
    /// The `exec=` expressions of each request.
    pub(super) side_effects: Vec<(usize, String)>,
    /// The requests with `pull=`, and those with `push=`.
    pub(super) pulled: Vec<(usize, Pull)>,
    pub(super) pushed: Vec<(usize, Endpoint)>,
}

/// How a heap is to be followed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HeapWishes {
    /// Whether by eBPF, if that is not left to the run.
    pub(crate) in_kernel: Option<bool>,
    pub(crate) sample_bytes: Option<u32>,
}

impl Needs {
    /// Needs these events.
    pub fn events(requests: impl IntoIterator<Item = EventRequest>) -> Self {
        Self { requests: requests.into_iter().collect(), ..Self::default() }
    }

    /// The same, and what the target's threads have under way.
    #[must_use]
    pub fn with_under_way(self) -> Self {
        Self { under_way: true, ..self }
    }

    /// Whether it asks for single system calls, with what their arguments point at.
    pub fn has_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// Whether some request names this tracepoint, or has a glob that matches it.
    pub fn has_tracepoint(&self, its_system: &str, its_name: &str) -> bool {
        self.requests.iter().any(|request| {
            matches!(&request.kind, EventKind::Tracepoint { system, name }
                if glob_match(system.as_bytes(), its_system.as_bytes())
                    && glob_match(name.as_bytes(), its_name.as_bytes()))
        })
    }

    /// Adds an event that the user typed, and gives its request to adjust. The frame sees to `exec=`, `push=` and `pull=`.
    pub fn push_typed(&mut self, event: &TypedEvent) -> &mut EventRequest {
        let position = self.requests.len();
        let expressions = event.spec().attributes().filter(|&(name, _)| name == "exec");
        self.side_effects.extend(expressions.map(|(_, source)| (position, source.to_owned())));
        self.pulled.extend(event.pull.clone().map(|pull| (position, pull)));
        self.pushed.extend(event.push.clone().map(|endpoint| (position, endpoint)));
        self.requests.push(event.request().clone());
        &mut self.requests[position]
    }
}
