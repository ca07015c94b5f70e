//! Decodes records whose turn has come, and keeps count of those that cannot be used.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::counts::Counts;
use super::dates::Dates;
use super::deferred::{Deferred, Due};
use super::off_cpu::OffCpu;
use super::records::{damage, kernel_record};
use crate::attr::flag;
use crate::record::{Header, kind};
use crate::{Catalog, Decoder, Error, Event, Loss, Record, Result, SideBand, Sink, Words};

/// A `LOST_SAMPLES` record with this bit counts those that a BPF filter dropped, as it was asked to.
const MISC_DROPPED_BY_FILTER: u16 = 1 << 15;
/// `PERF_RECORD_AUX_OUTPUT_HW_ID`.
const LAST_KNOWN_KERNEL_KIND: u32 = 21;

/// Why delivery stopped early.
pub(super) enum Halt {
    /// The sink asked, or the batch is over.
    Paused,
    Failed(Error),
}

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) unknown: BTreeMap<u32, u64>,
    skipped: u64,
    first_skipped: Option<(u64, Option<Error>)>,
    lost_in_rings: u64,
    lost_in_totals: u64,
}

impl Tally {
    #[cold]
    pub(super) fn skip(&mut self, offset: u64, reason: Option<Error>) {
        self.skipped += 1;
        self.first_skipped.get_or_insert((offset, reason));
    }

    /// At its end perf adds each event's total of lost samples, with no time. Those repeat the rings' `LOST`.
    pub(super) fn is_new_loss(&mut self, header: Header, time_ns: u64, count: u64) -> bool {
        let Header { kind, misc, .. } = header;
        if kind == kind::LOST_SAMPLES && misc & MISC_DROPPED_BY_FILTER != 0 {
            return false;
        }
        let is_total = kind == kind::LOST_SAMPLES && time_ns == 0;
        if is_total {
            self.lost_in_totals = self.lost_in_totals.saturating_add(count);
        } else if kind == kind::LOST {
            self.lost_in_rings = self.lost_in_rings.saturating_add(count);
        }
        !is_total
    }

    /// What was lost after the last record of a ring.
    pub(super) fn lost_at_end(&self) -> u64 {
        self.lost_in_totals.saturating_sub(self.lost_in_rings)
    }

    pub(super) fn fault(&mut self) -> Option<Error> {
        let (offset, reason) = self.first_skipped.take()?;
        let reason = reason.map_or("a record is malformed".into(), |reason| reason.to_string());
        Some(damage(offset, format!("{reason}; records left out: {}", self.skipped)))
    }
}

#[derive(Debug)]
pub(super) struct Courier {
    pub(super) decoder: Decoder,
    pub(super) tally: Tally,
    /// The latest time delivered.
    pub(super) time_ns: u64,
    /// How many more records this batch may have.
    pub(super) budget: usize,
    /// The batch ends now, whatever time is left.
    pub(super) asked: bool,
    /// That of the next sample.
    pub(super) mixed_stack: Vec<u8>,
    /// Our own files have a note for each gap, and a `LOST` only for perf's sake.
    losses_are_notes: bool,
    /// Whether each record that is decoded, and no sample, is delivered whole too.
    pub(super) gives_records: bool,
    /// Whether a sorter has made a gap of each loss before its record comes here.
    pub(super) losses_are_sorted: bool,
    /// From a note of ours, for the mapping that follows it.
    pub(super) next_digest: Option<u64>,
    dates: Dates,
    counts: Option<Counts>,
    off_cpu: Option<OffCpu>,
    deferred: Option<Box<Deferred>>,
    /// Room for a record that has waited.
    released: Vec<u8>,
}

impl Courier {
    /// Where samples are delivered in another form than they are stored in, it changes `catalog` to say so.
    pub(super) fn new(
        catalog: &mut Catalog,
        is_ours: bool,
        foreign: bool,
        dates: Dates,
    ) -> Result<Self> {
        let defers = catalog.events.iter().any(|event| event.attr.has(flag::DEFER_CALLCHAIN));
        let decoder = Decoder::new(catalog)?;
        for event in &mut catalog.events {
            event.attr.flags &= !(flag::DEFER_CALLCHAIN | flag::DEFER_OUTPUT);
        }
        Ok(Self {
            decoder,
            tally: Tally::default(),
            time_ns: 0,
            budget: 0,
            asked: false,
            mixed_stack: Vec::new(),
            losses_are_notes: is_ours,
            gives_records: false,
            losses_are_sorted: false,
            next_digest: None,
            dates,
            counts: Counts::of(catalog).filter(|_| !is_ours),
            off_cpu: OffCpu::of(catalog, foreign),
            deferred: defers.then(Box::default),
            released: Vec::new(),
        })
    }

    /// 0 for what perf made up about tasks that were there already.
    #[inline(always)]
    pub(super) fn time_ns(&self, record: &[u8]) -> u64 {
        self.decoder.time_ns(record).filter(|&time_ns| time_ns != u64::MAX).unwrap_or(0)
    }

    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        header: Header,
        record: &[u8],
        offset: u64,
        sink: &mut dyn Sink,
    ) -> ControlFlow<Halt> {
        match &mut self.deferred {
            None => self.deliver_now(header, record, offset, sink),
            Some(deferred) => {
                deferred.push(header, record, offset, &self.decoder);
                self.release(false, sink)
            }
        }
    }

    /// Delivers a gap in its turn.
    pub(super) fn deliver_loss(&mut self, loss: Loss, sink: &mut dyn Sink) {
        match &mut self.deferred {
            None => sink.lost(&loss),
            Some(deferred) => deferred.push_loss(loss),
        }
    }

    /// Delivers what no longer waits for a deferred stack; at the end of the file, everything.
    #[inline(never)]
    pub(super) fn release(&mut self, is_at_end: bool, sink: &mut dyn Sink) -> ControlFlow<Halt> {
        let (mut record, mut flow) = (std::mem::take(&mut self.released), self.spend(false));
        while flow.is_continue()
            && let Some(due) = self.deferred.as_mut().and_then(|it| it.pop(is_at_end, &mut record))
        {
            match (due, kernel_record(&record)) {
                (Due::Loss(loss), _) => sink.lost(&loss),
                (Due::Record { offset }, Some((header, record))) => {
                    flow = self.deliver_now(header, record, offset, sink);
                }
                (Due::Record { offset }, None) => self.tally.skip(offset, None),
            }
        }
        self.released = record;
        flow
    }

    /// How many samples have gone on without the user frames that were deferred.
    pub(super) fn cut_stacks(&self) -> u64 {
        self.deferred.as_ref().map_or(0, |deferred| deferred.cut)
    }

    #[inline(always)]
    fn deliver_now(
        &mut self,
        header: Header,
        record: &[u8],
        offset: u64,
        sink: &mut dyn Sink,
    ) -> ControlFlow<Halt> {
        let is_plain =
            header.kind == kind::SAMPLE && self.counts.is_none() && self.off_cpu.is_none();
        let flow = match is_plain.then(|| self.decoder.sample(record, header.misc)).flatten() {
            Some(event) => {
                self.time_ns = self.time_ns.max(event.time_ns);
                if !self.mixed_stack.is_empty() {
                    let flow =
                        sink.event(&Event { mixed_stack: Words::new(&self.mixed_stack), ..event });
                    self.mixed_stack.clear();
                    flow
                } else {
                    sink.event(&event)
                }
            }
            None => {
                self.mixed_stack.clear();
                self.deliver_other(header, record, offset, sink)
            }
        };
        self.spend(flow.is_break())
    }

    /// Counts a record against the batch.
    #[inline(always)]
    fn spend(&mut self, asked: bool) -> ControlFlow<Halt> {
        self.budget = self.budget.saturating_sub(1);
        if asked || self.budget == 0 {
            self.asked = asked;
            return ControlFlow::Break(Halt::Paused);
        }
        ControlFlow::Continue(())
    }

    #[inline(never)]
    fn deliver_other(
        &mut self,
        header: Header,
        record: &[u8],
        offset: u64,
        sink: &mut dyn Sink,
    ) -> ControlFlow<()> {
        let own_time_ns = self.decoder.time_ns(record).filter(|&time_ns| time_ns != u64::MAX);
        let time_ns = own_time_ns.unwrap_or(self.time_ns);
        let whole = self.gives_records.then_some(SideBand::Other { kind: header.kind, record });
        match self.decoder.decode(record) {
            Ok(Record::Event(event)) => {
                let mended = self.off_cpu.as_mut().map(|off_cpu| off_cpu.mend(event, self.time_ns));
                let Some(event) = mended.unwrap_or(Some(event)) else {
                    self.tally.skip(offset, None);
                    return ControlFlow::Continue(());
                };
                self.time_ns = self.time_ns.max(event.time_ns);
                return match &mut self.counts {
                    Some(counts) => counts.deliver(&event, sink),
                    None => sink.event(&event),
                };
            }
            Ok(Record::SideBand(SideBand::Other { kind, .. })) if kind > LAST_KNOWN_KERNEL_KIND => {
                *self.tally.unknown.entry(kind).or_default() += 1;
            }
            Ok(Record::SideBand(mut record)) => {
                if let SideBand::Map(mapping) = &mut record {
                    mapping.digest = self.next_digest.take();
                    // Without a time of its own, it is dated by the end of the recording.
                    mapping.before_unix_ns =
                        self.dates.latest_unix_ns(own_time_ns.unwrap_or(u64::MAX));
                }
                self.counts.iter_mut().for_each(|counts| counts.observe(&record));
                self.off_cpu.iter_mut().for_each(|off_cpu| off_cpu.observe(&record));
                self.time_ns = self.time_ns.max(time_ns);
                sink.side_band(time_ns, &record);
                if let Some(whole) = whole.filter(|whole| *whole != record) {
                    sink.side_band(time_ns, &whole);
                }
            }
            Ok(Record::Lost { count, cpu }) => {
                let is_told = self.losses_are_notes || self.losses_are_sorted;
                if !is_told && self.tally.is_new_loss(header, 0, count) {
                    sink.lost(&Loss::new(self.time_ns, time_ns, cpu, count));
                }
                whole.iter().for_each(|whole| sink.side_band(time_ns, whole));
            }
            Err(error) => self.tally.skip(offset, Some(error)),
        }
        ControlFlow::Continue(())
    }
}
