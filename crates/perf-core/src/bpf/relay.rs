//! A place for a program on sampling events or summed sleeps, to be filled later.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::maps::RawMap;
use crate::attr::pmu;
use crate::live::gate::Junction;
use crate::{Error, EventKind, EventRequest, Result, Unwind};

/// Lets a [`Companion`](super::Companion) run its program at the samples of events that are open already, in all the
/// threads that have inherited them. It keeps every sample.
#[derive(Debug)]
pub struct Relay(Place);

#[derive(Debug)]
enum Place {
    Samples(Arc<Junction>),
    /// The maps of `scheduler.c` for the program, and for the map that it answers in.
    Sleeps {
        walker: Box<RawMap>,
        digests: Box<RawMap>,
    },
}

impl Relay {
    /// Sets one on the requests that sample a timer or counter with user stacks, or that
    /// [name leaves](EventRequest::naming_leaf). `None` if there are none, if one has
    /// a filter program, or if eBPF is not allowed.
    pub fn for_stacks(requests: &mut [EventRequest]) -> Option<Self> {
        let is_wanting = |request: &&EventRequest| {
            let names_leaf = request.names_leaf && !request.exclude.user;
            request.stack.map_or(names_leaf, |stack| stack.user && stack.unwind != Unwind::Lbr)
                && request.feeder.is_none()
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
        Some(Self(Place::Samples(junction)))
    }

    pub(super) fn of_sleeps(walker: RawMap, digests: RawMap) -> Self {
        Self(Place::Sleeps { walker: walker.into(), digests: digests.into() })
    }

    /// Whether it is that of sleeps which the kernel sums. Its program is then a `raw_tracepoint` one, and leaves a word
    /// in its per-CPU array `digest`. Sleeps are told apart by that word too, and their subjects have it.
    pub fn is_of_sleeps(&self) -> bool {
        matches!(self.0, Place::Sleeps { .. })
    }

    pub(super) fn share(&self, digest: BorrowedFd<'_>) -> Result<()> {
        match &self.0 {
            Place::Samples(_) => Ok(()),
            Place::Sleeps { digests, .. } => digests.put(0, &[digest.as_raw_fd() as u64]),
        }
    }

    pub(super) fn lead_to(&self, program: BorrowedFd<'_>) -> Result<()> {
        match &self.0 {
            Place::Samples(junction) => junction
                .lead_to(program)
                .map_err(|cause| Error::io("attach an eBPF program", cause)),
            Place::Sleeps { walker, .. } => walker.put(0, &[program.as_raw_fd() as u64]),
        }
    }
}
