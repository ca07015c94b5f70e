//! A place for a program on sampling events, to be filled later.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::attr::pmu;
use crate::live::gate::Junction;
use crate::{Error, EventKind, EventRequest, Result, Unwind};

/// Lets a [`Companion`](super::Companion) run its program at the samples of events that are open already, in all the
/// threads that have inherited them. It keeps every sample.
#[derive(Debug)]
pub struct Relay(Arc<Junction>);

impl Relay {
    /// Sets one on the requests that sample a timer or counter with user stacks. `None` if there are none, if one has
    /// a filter program, or if eBPF is not allowed.
    pub fn for_stacks(requests: &mut [EventRequest]) -> Option<Self> {
        let is_wanting = |request: &&EventRequest| {
            request.stack.is_some_and(|stack| stack.user && stack.unwind != Unwind::Lbr)
                && match &request.kind {
                    EventKind::Pmu(attr) => attr.pmu != pmu::TRACEPOINT,
                    kind => *kind == EventKind::CpuTime,
                }
        };
        // Requests for one event are opened as one only if their programs are equal.
        let names: Vec<_> = requests.iter().filter(is_wanting).map(EventRequest::name).collect();
        let mut chosen: Vec<_> =
            requests.iter_mut().filter(|request| names.contains(&request.name())).collect();
        if chosen.is_empty() || chosen.iter().any(|request| request.program.is_some()) {
            return None;
        }
        let junction = Junction::open()?;
        chosen.iter_mut().for_each(|request| request.program = Some(junction.program()));
        Some(Self(junction))
    }

    pub(super) fn lead_to(&self, program: BorrowedFd<'_>) -> Result<()> {
        self.0.lead_to(program).map_err(|cause| Error::io("attach an eBPF program", cause))
    }
}
