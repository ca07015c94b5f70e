//! One peer's events as the merge sees them: on our clock, with a gap wherever some are missing.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::batch::Item;
use super::clock::EventClock;
use super::fetch::{News, Received, Signals};
use super::stacks::PeerStacks;
use super::vm::Vm;
use super::wire::Fields;
use super::{Peer, PeerTotals};
use crate::{CatalogEvent, Error, Event, Loss, Notice, Result, Sink};

/// A gap for a silent peer is announced this far ahead at a time.
const GAP_STEP_NS: u64 = 50_000_000;
const WAIT_STEP: Duration = Duration::from_millis(10);
/// An event from further in the future than this is the work of a clock that has jumped.
const MAX_AHEAD_NS: u64 = 1_000_000_000;

/// How the merge stands to the present.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    pub(super) clock: EventClock,
    pub(super) patience_ns: u64,
    /// Nothing else waits for this lane, so it may lag as long as it speaks.
    pub(super) is_alone: bool,
}

#[derive(Debug)]
pub(super) struct Lane {
    pub(super) news: Receiver<News>,
    pub(super) signals: Arc<Signals>,
    pub(super) totals: PeerTotals,
    pub(super) events: Vec<CatalogEvent>,
    pub(super) vm: Option<Vm>,
    /// Where its events begin in the merged catalog.
    pub(super) first_index: usize,
    /// Added to its times, after the offset that comes with each batch.
    pub(super) shift_ns: i64,
    /// `None` if everything is recorded, and there is no hurry.
    pub(super) pace: Option<Pace>,
    pub(super) state: State,
}

#[derive(Debug, Default)]
pub(super) struct State {
    batch: Received,
    /// The bytes of the batch that have been delivered.
    at: usize,
    start_ns: u64,
    /// Once the batch is delivered, so is everything before this time.
    pub(super) known_ns: u64,
    /// The latest time for which the peer was not waited for. Events from before its end come too late.
    gap: Range<u64>,
    too_late: u64,
    heard_ns: u64,
    has_begun: bool,
    pub(super) down_since: Option<Instant>,
    is_silent: bool,
    told_error_ns: u64,
    payload: Vec<u8>,
    stacks: PeerStacks,
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.signals.is_closed.store(true, Ordering::Relaxed);
    }
}

impl Lane {
    pub(super) fn peer(&self) -> &Arc<Peer> {
        &self.totals.peer
    }

    fn tell(&self, sink: &mut dyn Sink, notice: Notice) {
        sink.notice(&notice.about(format_args!("pull={}", self.peer().endpoint)));
    }

    /// Our time for one of the peer's, if our clock had begun by then.
    fn our_time(&self, time_ns: u64) -> Option<u64> {
        time_ns.checked_add_signed(self.shift_ns.wrapping_sub(self.state.batch.offset.ns))
    }

    pub(super) fn begin(&mut self, start_ns: Option<u64>, sink: &mut dyn Sink) {
        let state = &mut self.state;
        state.start_ns = start_ns.unwrap_or(0);
        (state.known_ns, state.heard_ns) = (state.start_ns, state.start_ns);
        state.told_error_ns = self.totals.clock_error_ns.unwrap_or(0);
        self.signals.is_ready.store(true, Ordering::Relaxed);
        let Peer { hostname, kernel_release, .. } = &**self.peer();
        let seconds = self.totals.clock_offset_ns as f64 / 1e9;
        let clock = match self.totals.clock_error_ns {
            Some(0) => "it has this machine's clock".into(),
            Some(error_ns) => {
                format!("its clock differs by {seconds:+.6} s, give or take {}", micros(error_ns))
            }
            None => "its times are placed by its date and time, whose error is not known".into(),
        };
        self.tell(
            sink,
            Notice::new("peer_clock", format!("{hostname}, Linux {kernel_release}; {clock}")),
        );
        if self.vm.as_ref().is_some_and(|vm| !vm.is_pinned()) {
            self.tell(
                sink,
                Notice::new(
                    "vcpus_unpinned",
                    "not all of the guest's CPUs are pinned, so events of those have no CPU",
                ),
            );
        }
    }

    fn next_time_ns(&self) -> Option<u64> {
        let time_ns = Item::first_time_ns(&self.state.batch.items[self.state.at..])?;
        Some(self.our_time(time_ns).unwrap_or(0))
    }

    pub(super) fn has_ended(&self) -> bool {
        self.state.batch.head.is_last && self.state.at == self.state.batch.items.len()
    }

    /// Everything of this lane before this time has been delivered, or given up.
    pub(super) fn frontier_ns(&self) -> u64 {
        let state = &self.state;
        match self.next_time_ns() {
            Some(time_ns) if self.is_impossible(time_ns) => 0,
            Some(time_ns) => time_ns.min(u64::MAX - 1),
            None if self.has_ended() => u64::MAX,
            None => state.known_ns.max(state.gap.end).min(u64::MAX - 1),
        }
    }

    fn is_impossible(&self, time_ns: u64) -> bool {
        let ahead_ns = MAX_AHEAD_NS.saturating_add(self.state.batch.offset.error_ns);
        self.pace.is_some() && time_ns > self.state.heard_ns.saturating_add(ahead_ns)
    }

    /// Delivers one item, or waits a moment for the next batch. The merge is on its way to `wanted_ns`.
    pub(super) fn step(&mut self, wanted_ns: u64, sink: &mut dyn Sink) -> Result<ControlFlow<()>> {
        if self.state.at < self.state.batch.items.len() {
            return Ok(self.deliver(sink));
        }
        let is_overdue = self.pace.is_some_and(|pace| {
            let since_ns = if pace.is_alone { self.state.heard_ns } else { self.state.known_ns };
            let patience_ns = pace.patience_ns.saturating_add(self.state.batch.offset.error_ns);
            self.state.down_since.is_some()
                || pace.clock.now_ns().saturating_sub(since_ns) > patience_ns
        });
        if !self.receive(if is_overdue { Duration::ZERO } else { WAIT_STEP }, sink)? && is_overdue {
            self.give_up_until(wanted_ns.saturating_add(GAP_STEP_NS), sink);
        }
        Ok(ControlFlow::Continue(()))
    }

    /// A pusher may begin again after its end. The merge has come to `reached_ns` without it.
    pub(super) fn look_for_new_run(&mut self, reached_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        if self.has_ended() {
            self.state.gap = reached_ns..reached_ns;
            self.receive(Duration::ZERO, sink)?;
        }
        Ok(())
    }

    fn give_up_until(&mut self, end_ns: u64, sink: &mut dyn Sink) {
        if self.state.down_since.is_none() && !std::mem::replace(&mut self.state.is_silent, true) {
            self.tell(
                sink,
                Notice::loss("peer_silent", "it is silent or too far behind, so the run goes on without it; what it sends too late \
                 is counted as lost (see --forward-lag)"));
        }
        self.state.gap = self.state.known_ns.max(self.state.gap.end)..end_ns;
        self.lose(self.state.gap.clone(), 0, sink);
    }

    fn lose(&mut self, span: Range<u64>, count: u64, sink: &mut dyn Sink) {
        self.totals.lost = self.totals.lost.saturating_add(count);
        sink.lost(&Loss::new(span.start, span.end, Event::UNKNOWN, count));
    }

    /// Returns whether there was news.
    fn receive(&mut self, timeout: Duration, sink: &mut dyn Sink) -> Result<bool> {
        let about = format_args!("pull={}", self.totals.peer.endpoint);
        match self.news.recv_timeout(timeout) {
            Ok(News::Batch(batch)) => self.take(batch, sink),
            Ok(News::Notice(notice)) => self.tell(sink, notice),
            Ok(News::Down(why)) if !self.has_ended() && self.state.down_since.is_none() => {
                self.tell(
                    sink,
                    Notice::new("link_down", format!("the link is down ({why}); connecting again")),
                );
                self.state.down_since = Some(Instant::now());
            }
            Ok(News::Down(_) | News::Described(..)) => {}
            Ok(News::Failed(error)) => return Err(error.about(about)),
            Err(RecvTimeoutError::Disconnected) if !self.has_ended() => {
                return Err(Error::input("the stream broke off").about(about));
            }
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    fn take(&mut self, batch: Received, sink: &mut dyn Sink) {
        let Received { head, offset, missed, is_new_run, .. } = batch;
        let was_away = self.state.down_since.take().is_some() || self.has_ended();
        let had_begun = std::mem::replace(&mut self.state.has_begun, true);
        (self.state.batch, self.state.at) = (batch, 0);
        self.state.stacks.begin_batch();
        let now_ns = self.pace.map_or(u64::MAX, |pace| pace.clock.now_ns());
        self.state.heard_ns = now_ns;
        self.vm.iter_mut().for_each(Vm::refresh);
        self.totals.reconnections += u64::from(was_away);
        if is_new_run && had_begun {
            self.tell(
                sink,
                Notice::loss(
                    "peer_restarted",
                    "a new run pushes there; what happened between the two is not counted",
                ),
            );
        } else if was_away {
            self.tell(sink, Notice::progress("link_up", "the link is up again"));
        }
        if let Some(worst_ns) = &mut self.totals.clock_error_ns {
            *worst_ns = offset.error_ns.max(*worst_ns);
            self.totals.clock_offset_ns = offset.ns.wrapping_sub(self.shift_ns);
        }
        if offset.error_ns / 4 > self.state.told_error_ns {
            self.state.told_error_ns = offset.error_ns;
            self.tell(
                sink,
                Notice::new(
                    "peer_clock",
                    format!("its clock is now known only to {}", micros(offset.error_ns)),
                ),
            );
        }
        let latest_ns = now_ns.saturating_add(offset.error_ns);
        let [since_ns, until_ns] = [head.since_ns, head.until_ns]
            .map(|time_ns| self.our_time(time_ns).unwrap_or(0).min(latest_ns));
        let known_ns = self.state.known_ns;
        if missed > 0 || is_new_run && had_begun {
            self.lose(known_ns..since_ns, missed, sink);
        } else if is_new_run && since_ns.saturating_sub(offset.error_ns) > known_ns {
            self.lose(known_ns..since_ns - offset.error_ns, 0, sink);
        }
        self.state.known_ns = known_ns.max(until_ns);
        self.state.is_silent &= until_ns < self.state.gap.end;
        self.after_item(sink);
    }

    fn deliver(&mut self, sink: &mut dyn Sink) -> ControlFlow<()> {
        let items = std::mem::take(&mut self.state.batch.items);
        let mut fields = Fields(&items[self.state.at..]);
        let mut flow = ControlFlow::Continue(());
        match Item::read(&mut fields) {
            Some(Item::Event(event, name)) => {
                flow = self.deliver_event(event, name, sink);
                self.state.stacks.set_next(&[]);
            }
            Some(Item::Frame(frame)) => {
                self.state.stacks.define(self.totals.peer.number, frame, sink)
            }
            Some(Item::Stack(numbers)) => self.state.stacks.set_next(numbers),
            Some(Item::Loss(loss)) => {
                let [start_ns, end_ns] =
                    [loss.start_ns, loss.end_ns].map(|time_ns| self.our_time(time_ns).unwrap_or(0));
                let start_ns = start_ns.min(self.state.known_ns);
                if end_ns >= self.state.start_ns {
                    self.lose(start_ns..end_ns.min(self.state.heard_ns), loss.count, sink);
                }
            }
            Some(Item::Unknown) => {}
            // The thread has checked the batch.
            None => fields.0 = &[],
        }
        self.state.at = items.len() - fields.0.len();
        self.state.batch.items = items;
        self.after_item(sink);
        flow
    }

    fn after_item(&mut self, sink: &mut dyn Sink) {
        if self.state.at == self.state.batch.items.len() {
            self.count_too_late(sink);
            if self.has_ended() && self.pace.is_some() {
                self.tell(sink, Notice::progress("peer", "the stream has ended"));
            }
        } else if self.state.too_late > 0 && self.frontier_ns() >= self.state.gap.end.max(1) {
            // The run may end before the next item is due.
            self.count_too_late(sink);
        }
    }

    fn count_too_late(&mut self, sink: &mut dyn Sink) {
        if let count @ 1.. = std::mem::take(&mut self.state.too_late) {
            self.lose(self.state.gap.clone(), count, sink);
        }
    }

    fn deliver_event(
        &mut self,
        event: Event<'_>,
        name: &[u8],
        sink: &mut dyn Sink,
    ) -> ControlFlow<()> {
        let (start_ns, error_ns) = (self.state.start_ns, self.state.batch.offset.error_ns);
        let time_ns = self.our_time(event.time_ns);
        let Some(time_ns) = time_ns.filter(|time_ns| time_ns.saturating_add(error_ns) >= start_ns)
        else {
            self.totals.early += 1;
            return ControlFlow::Continue(());
        };
        let time_ns = time_ns.max(start_ns);
        if time_ns < self.state.gap.end
            || self.is_impossible(time_ns)
            || event.index >= self.events.len()
        {
            self.state.too_late += 1;
            return ControlFlow::Continue(());
        }
        self.count_too_late(sink);
        self.totals.events += 1;
        let format = self.events[event.index].format.as_deref();
        let (index, mixed_stack) = (self.first_index + event.index, self.state.stacks.next());
        let mut event = Event { index, time_ns, mixed_stack, ..event };
        if let Some(vm) = &self.vm {
            (event.pid, (event.tid, event.cpu)) = (vm.pid, vm.place(event.cpu));
            let payload = &mut self.state.payload;
            payload.clear();
            payload.extend_from_slice(event.payload);
            if let Some(format) = format
                && let Some(field) = format.find_field("common_pid")
                && let Some(bytes) =
                    payload.get_mut(field.offset()..).and_then(<[u8]>::first_chunk_mut)
            {
                let is_big_endian = format.layout().is_big_endian();
                *bytes =
                    if is_big_endian { event.tid.to_be_bytes() } else { event.tid.to_le_bytes() };
            }
            event.payload = payload;
        }
        sink.peer_event(&event, name)
    }
}

fn micros(ns: u64) -> String {
    format!("{} us", ns.div_ceil(1000))
}

#[cfg(test)]
mod tests {
    use super::super::batch::Batcher;
    use super::*;
    use crate::{Script, SideBand, Source};

    struct Lost(u64);

    impl Sink for Lost {
        fn event(&mut self, _event: &Event<'_>) -> ControlFlow<()> {
            ControlFlow::Continue(())
        }

        fn side_band(&mut self, _time_ns: u64, _record: &SideBand<'_>) {}

        fn lost(&mut self, loss: &Loss) {
            self.0 += loss.count;
        }
    }

    #[test]
    fn late_events_are_counted_though_the_run_ends_within_their_batch() {
        let mut script = Script::default();
        script.define("app:tick", &[]).unwrap();
        let mut batcher = Batcher::new(script.catalog());
        for time_ns in [10, 20, 30, 900] {
            batcher.event(&Event::new(0, time_ns, 0, 1, 1, &[0; 8]));
        }
        let (teller, news) = std::sync::mpsc::channel();
        let received =
            |head, items: &[u8]| Received { head, items: items.into(), ..Received::default() };
        teller.send(News::Batch(batcher.close(1000, false, received))).unwrap();
        let (endpoint, hostname, kernel_release, arch) = Default::default();
        let peer =
            Arc::new(Peer { number: 0, endpoint, hostname, kernel_release, arch, is_vm: false });
        let (clock_offset_ns, clock_error_ns, events, lost, early, reconnections) =
            Default::default();
        let mut lane = Lane {
            news,
            signals: Arc::default(),
            totals: PeerTotals {
                peer,
                clock_offset_ns,
                clock_error_ns,
                events,
                lost,
                early,
                reconnections,
            },
            events: script.catalog().events.clone(),
            vm: None,
            first_index: 0,
            shift_ns: 0,
            pace: None,
            state: State { gap: 0..100, ..State::default() },
        };
        let mut lost = Lost(0);
        while lane.frontier_ns() < 500 {
            let _ = lane.step(500, &mut lost).unwrap();
        }
        assert_eq!((lost.0, lane.totals.lost, lane.totals.events), (3, 3, 0));
    }
}
