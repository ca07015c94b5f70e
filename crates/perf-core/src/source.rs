//! Where events come from, and where they go.

use std::ops::ControlFlow;

use crate::forward::PeerTotals;
use crate::{Catalog, Event, Launched, Notice, Result, SideBand};

/// A span of time in which records were dropped.
///
/// It is delivered at its start, before any event of another CPU that falls inside it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// The time of the last record before the gap.
    pub start_ns: u64,
    /// A time by which the gap was over.
    pub end_ns: u64,
    /// The CPU whose records were dropped, or [`Event::UNKNOWN`].
    pub cpu: u32,
    /// How many. A gap can be announced with 0 and its count given later, with the same span.
    pub count: u64,
    /// Whether they were [`SideBand`] records and not samples.
    pub side_band: bool,
    /// Whether a live source had no events there, as on a CPU that had just come online. Nobody knows how many
    /// there would have been, so `count` is 1.
    pub unwatched: bool,
}

impl Loss {
    /// Lost samples.
    pub fn new(start_ns: u64, end_ns: u64, cpu: u32, count: u64) -> Self {
        let end_ns = end_ns.max(start_ns);
        Self { start_ns, end_ns, cpu, count, side_band: false, unwatched: false }
    }

    pub(crate) fn unwatched(start_ns: u64, end_ns: u64, cpu: u32) -> Self {
        Self { unwatched: true, ..Self::new(start_ns, end_ns, cpu, 1) }
    }
}

/// Values that were read, not sampled: a counter, or an entry of an eBPF map.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Snapshot<'a> {
    /// Which event of the [`Catalog`] was read.
    pub index: usize,
    /// When.
    pub time_ns: u64,
    /// What the values are about, such as a CPU and a thread. The source documents it.
    pub key: &'a [u64],
    /// The values.
    pub values: &'a [u64],
}

impl<'a> Snapshot<'a> {
    /// A reading.
    pub fn new(index: usize, time_ns: u64, key: &'a [u64], values: &'a [u64]) -> Self {
        Self { index, time_ns, key, values }
    }
}

/// Takes what a [`Source`] delivers, in time order.
pub trait Sink {
    /// A sample. `Break` makes the source return after it.
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()>;

    /// A sample from a [peer](crate::CatalogEvent::peer), with the name of the task that fired it there.
    /// Side-band records say nothing of a peer's tasks and addresses.
    fn peer_event(&mut self, event: &Event<'_>, _task_name: &[u8]) -> ControlFlow<()> {
        self.event(event)
    }

    /// A change to tasks or mappings. The time is 0 for what was there before the first event.
    fn side_band(&mut self, _time_ns: u64, _record: &SideBand<'_>) {}

    /// A gap.
    fn lost(&mut self, _loss: &Loss) {}

    /// A reading.
    fn snapshot(&mut self, _snapshot: &Snapshot<'_>) {}

    /// Something that the user should be told, such as a fallback that was taken.
    fn notice(&mut self, _notice: &Notice) {}
}

/// How far a [`Source`] has come.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Progress {
    /// Everything before this time has been delivered, and more may follow.
    Until(u64),
    /// Everything has been delivered. The stream covers the time up to this.
    Ended(u64),
}

/// A stream of events: the kernel, a file or a peer.
///
/// It may deliver more than was asked of it; a [`Selection`](crate::Selection) keeps the rest out.
pub trait Source {
    /// What the events are and where they come from. It does not change once the source is open.
    fn catalog(&self) -> &Catalog;

    /// Begins. A live source gives the time from which it sees everything, and a file `None`.
    fn start(&mut self, _sink: &mut dyn Sink) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Delivers a batch, and returns within about 100 ms so that the caller can look at signals.
    ///
    /// `wanted_ns` is the next time that the caller cares about, such as the end of an interval. A live
    /// source does not sleep past it, and one that takes [`Snapshot`]s takes them just before it.
    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress>;

    /// Asks for an early end. Further calls of `advance` deliver what is under way, then `Ended`.
    fn stop(&mut self);

    /// Hands over the launched command if it is running, so that [`stop`](Self::stop) does not end it.
    /// A source that wraps another must pass this on.
    fn take_command(&mut self) -> Option<Launched> {
        None
    }

    /// How the launched command ended, as a shell would say, if it ended by itself.
    fn exit_status(&self) -> Option<u8> {
        None
    }

    /// What has come from each of the other hosts whose events it delivers.
    fn peers(&self) -> Vec<PeerTotals> {
        Vec::new()
    }
}

/// What a run saw and what it missed.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Totals {
    /// Samples read.
    pub events: u64,
    /// Samples that the kernel produced and we did not get.
    pub lost: u64,
    /// The part of `lost` that stands for [unwatched](field@Loss::unwatched) spans.
    pub unwatched: u64,
    /// Names, mappings, forks and exits that we did not get.
    pub lost_side_band: u64,
    /// Samples that came after a later one.
    pub late: u64,
    /// Times that the kernel paused an event for firing too often.
    pub throttled: u64,
}

impl Totals {
    /// Adds a gap's count to the right total.
    pub fn add_loss(&mut self, loss: &Loss) {
        let total = if loss.side_band { &mut self.lost_side_band } else { &mut self.lost };
        *total = total.saturating_add(loss.count);
        self.unwatched += u64::from(loss.unwatched);
    }
}
