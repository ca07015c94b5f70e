//! A ring as a lane of the merge, with its losses placed and counted exactly.
//!
//! The kernel reports a loss only with its next write, which may be seconds later or never. By then
//! other CPUs' events from inside the gap would have been paired. So a ring that was found full
//! announces its gap as soon as its last record is taken, and settles the count afterwards.

use std::ops::{ControlFlow, RangeInclusive};
use std::sync::Arc;

use super::clock::{ClockOffset, emit_own_name};
use super::descriptor::{Descriptor, Place, Subject};
use super::features::Features;
use super::ring::Ring;
use super::sieve::Sieve;
use super::urgency;
use super::wiring::{RingKey, Role};
use crate::attr::flag;
use crate::record::kind;
use crate::{Decoder, Error, Event, Lane, Loss, Notice, Record, Sink};

/// After a loss, a record fits only together with a `LOST` record of this size.
const LOST_RECORD_SIZE: usize = 56;

/// Why a drain stopped early.
pub(super) enum Halt {
    Asked,
    Failed(Error),
}

/// An event that writes to a ring.
#[derive(Debug)]
pub(super) struct Writer {
    pub(super) descriptor: Descriptor,
    /// The kernel enables it when the launched command starts.
    pub(super) starts_on_exec: bool,
    /// The id in its samples, and the event that those are of.
    pub(super) id: u64,
    pub(super) index: Option<usize>,
    /// The keeper's number for it; 0 if it was opened at the start.
    pub(super) serial: u64,
    pub(super) tracepoint: Option<u64>,
    /// Its thread's [mooring](super::mooring), which is closed with it.
    pub(super) mooring: Option<Descriptor>,
}

/// The ring was seen without room, and had been filled up to `position`.
#[derive(Clone, Copy, Debug)]
struct Overflow {
    position: u64,
    relieved_ns: u64,
    announced: bool,
}

#[derive(Debug)]
pub(super) struct RingLane {
    pub(super) ring: Ring,
    pub(super) writers: Vec<Writer>,
    pub(super) key: RingKey,
    pub(super) cpu: Option<u32>,
    pub(super) side_band: bool,
    pub(super) clock: ClockOffset,
    /// Set by a loss, for the source to take.
    pub(super) had_loss: bool,
    decoder: Option<Arc<Decoder>>,
    last_ns: u64,
    largest_record: usize,
    fullest: usize,
    overflow: Option<Overflow>,
    lost_by_records: u64,
    lost_announced: u64,
    /// What the writers that have been closed had lost.
    lost_by_retired: u64,
}

impl RingLane {
    pub(super) fn new(ring: Ring, key: RingKey) -> Self {
        Self {
            ring,
            writers: Vec::new(),
            key,
            cpu: key.0.cpu,
            side_band: key.1 != Role::Samples,
            clock: ClockOffset::default(),
            had_loss: false,
            decoder: None,
            last_ns: 0,
            largest_record: 0,
            fullest: 0,
            overflow: None,
            lost_by_records: 0,
            lost_announced: 0,
            lost_by_retired: 0,
        }
    }

    /// The decoder needs the writers' ids, so it comes after them.
    pub(super) fn set_decoder(&mut self, decoder: Arc<Decoder>) {
        self.decoder = Some(decoder);
    }

    /// Closes the writers that have this serial, and gives their ids.
    pub(super) fn retire(&mut self, serial: u64) -> Vec<u64> {
        let close = |writer: Writer| {
            self.lost_by_retired += writer.descriptor.lost().unwrap_or(0);
            writer.id
        };
        self.writers.extract_if(.., |writer| writer.serial == serial).map(close).collect()
    }

    /// Gives back space, looks for new records, and notes whether the ring ran full meanwhile.
    #[inline(never)]
    pub(super) fn exchange(&mut self) {
        let held = self.ring.exchange();
        self.fullest = self.fullest.max(held);
        if held + self.largest_record + LOST_RECORD_SIZE >= self.ring.size() {
            let position = self.ring.position() + self.ring.unread() as u64;
            if held > 0
                && self.overflow.is_none_or(|known| !known.announced || known.position != position)
            {
                self.overflow =
                    Some(Overflow { position, relieved_ns: self.clock.now_ns(), announced: false });
            }
        }
    }

    fn overflow_here(&self) -> Option<Overflow> {
        self.overflow.filter(|overflow| overflow.position == self.ring.position())
    }

    /// Hands over the record whose time `next_time` gave. Samples outside `window` are dropped.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        decoder: &Decoder,
        window: &RangeInclusive<u64>,
        sieve: &mut Sieve,
        sink: &mut dyn Sink,
    ) -> ControlFlow<Halt> {
        let Some((header, record)) =
            self.ring.peek().filter(|(header, _)| header.kind == kind::SAMPLE)
        else {
            return self.deliver_other(decoder, sieve, sink);
        };
        let Some(event) = decoder.sample(record, header.misc) else {
            return self.deliver_other(decoder, sieve, sink);
        };
        self.last_ns = event.time_ns;
        let flow = if sieve.admits(&event, sink) && window.contains(&event.time_ns) {
            sink.event(&event)
        } else {
            ControlFlow::Continue(())
        };
        self.step_over(header.size);
        flow.map_break(|()| Halt::Asked)
    }

    #[inline(always)]
    fn step_over(&mut self, size: usize) {
        self.largest_record = self.largest_record.max(size);
        self.ring.consume(size);
        // Space goes back as we read, so that a slow sink does not hold the whole ring.
        if self.ring.unreleased() >= self.ring.size() / 16 || self.ring.unread() == 0 {
            self.exchange();
        }
    }

    #[inline(never)]
    fn deliver_other(
        &mut self,
        decoder: &Decoder,
        sieve: &mut Sieve,
        sink: &mut dyn Sink,
    ) -> ControlFlow<Halt> {
        let Some((header, record)) = self.ring.peek() else {
            self.announce_overflow(sink);
            return ControlFlow::Continue(());
        };
        let time_ns = decoder.time_ns(record).unwrap_or(self.last_ns);
        match decoder.decode(record) {
            Ok(Record::Lost { count, .. }) if header.kind == kind::LOST => {
                if self.side_band {
                    sieve.lineage.doubt();
                }
                let announced = self.overflow_here().filter(|overflow| overflow.announced);
                self.lost_by_records += count;
                let fresh = self.lost_by_records.saturating_sub(self.lost_announced);
                self.step_over(header.size);
                // The record that made the kernel write this one was stamped just before it.
                let resumed_ns =
                    self.ring.peek().and_then(|(_, next)| decoder.time_ns(next)).unwrap_or(time_ns);
                if fresh > 0 || announced.is_none() {
                    self.announce(
                        announced.map_or(resumed_ns.min(time_ns), |known| known.relieved_ns),
                        fresh,
                        sink,
                    );
                }
                return ControlFlow::Continue(());
            }
            // The hardware dropped samples; the ring had room.
            Ok(Record::Lost { count, cpu }) => {
                sink.lost(&Loss::new(self.last_ns, time_ns, cpu, count))
            }
            // Only `flush_lost_record` writes names among the samples.
            Ok(_) if header.kind == kind::COMM && !self.side_band => {}
            Ok(Record::SideBand(record)) if self.side_band => {
                sieve.side_band(time_ns, &record, sink)
            }
            Ok(Record::SideBand(record)) => sink.side_band(time_ns, &record),
            Ok(Record::Event(_)) => {}
            Err(error) if header.kind == kind::SAMPLE => {
                let text = format!(
                    "reading the kernel's ring: {error}. Some kernels mix up the samples of two tracers of one \
                     software event, such as page faults or context switches; end the other tracer"
                );
                return ControlFlow::Break(Halt::Failed(Error::new(error.kind(), text)));
            }
            Err(error) => {
                return ControlFlow::Break(Halt::Failed(error.about("reading the kernel's ring")));
            }
        }
        self.last_ns = time_ns;
        self.step_over(header.size);
        ControlFlow::Continue(())
    }

    fn announce_overflow(&mut self, sink: &mut dyn Sink) {
        let Some(overflow) = self.overflow_here() else { return };
        let count = self.lost_by_count().map(|total| total.saturating_sub(self.lost_announced));
        self.overflow = Some(Overflow { announced: true, ..overflow });
        if count != Some(0) {
            self.announce(overflow.relieved_ns, count.unwrap_or(0), sink);
        }
    }

    fn announce(&mut self, end_ns: u64, count: u64, sink: &mut dyn Sink) {
        self.lost_announced += count;
        self.had_loss = true;
        let loss = Loss::new(self.last_ns, end_ns, self.cpu.unwrap_or(Event::UNKNOWN), count);
        sink.lost(&Loss { side_band: self.side_band, ..loss });
    }

    /// The kernel's own total, from Linux 6.0 on.
    fn lost_by_count(&self) -> Option<u64> {
        let lost = self.writers.iter().map(|writer| writer.descriptor.lost().ok());
        lost.chain([Some(self.lost_by_retired)]).sum()
    }

    /// Reports what was lost after the last record. The writers must be disabled and the ring drained.
    pub(super) fn settle(
        &mut self,
        features: Features,
        decoder: &Decoder,
        sieve: &mut Sieve,
        sink: &mut dyn Sink,
    ) {
        if let Some(total) = self.lost_by_count() {
            if let fresh @ 1.. = total.saturating_sub(self.lost_announced) {
                self.announce(self.clock.now_ns(), fresh, sink);
            }
            return;
        }
        // No record is larger than 64 KiB, so a ring that always had that much room lost none.
        if self.fullest + (1 << 16) + LOST_RECORD_SIZE < self.ring.size() {
            return;
        }
        if self.flush_lost_record(features).is_none() && self.overflow_here().is_some() {
            sink.notice(&Notice::loss("events_lost_uncounted", "a ring was full at the end, and this kernel cannot say how many more events it dropped"));
        }
        self.exchange();
        while self.ring.unread() > 0
            && self.deliver_other(decoder, sieve, sink).is_continue()
            && self.ring.peek().is_some()
        {}
    }

    /// Writes a record of our own to the ring, which the kernel precedes with any `LOST` that it owes.
    fn flush_lost_record(&self, features: Features) -> Option<()> {
        let cpu = self.cpu?;
        let write = || {
            urgency::move_to(cpu)?;
            let place = Place { subject: Subject::ThisThread, cpu: Some(cpu) };
            let writer = Descriptor::open(&features.silent(flag::COMM), place, None).ok()?;
            writer.set_output(&self.ring.owner).and_then(|()| writer.enable()).ok()?;
            emit_own_name().ok()
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, write).ok()?.join().ok()?
        })
    }
}

impl Lane for RingLane {
    #[inline(always)]
    fn next_time(&mut self) -> Option<u64> {
        match self.ring.peek() {
            // A gap begins where the last record left off.
            Some((header, _)) if header.kind == kind::LOST => Some(self.last_ns),
            Some((_, record)) => {
                Some(self.decoder.as_ref()?.time_ns(record).unwrap_or(self.last_ns))
            }
            None => {
                self.overflow_here().filter(|overflow| !overflow.announced).map(|_| self.last_ns)
            }
        }
    }
}
