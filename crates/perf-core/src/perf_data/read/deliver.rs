//! Decodes records whose turn has come, and keeps count of those that cannot be used.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use rustc_hash::FxHashMap;

use super::records::damage;
use crate::attr::{read, sample};
use crate::record::{Header, kind};
use crate::{Catalog, Decoder, Error, Event, Loss, Record, Result, SideBand, Sink};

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
    pub(super) fn is_new_loss(&mut self, kind: u32, time_ns: u64, count: u64) -> bool {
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

/// A counter that is read with the samples of its group's leader.
#[derive(Debug)]
struct Counter {
    index: usize,
    value: u64,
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
    /// Our own files have a note for each gap, and a `LOST` only for perf's sake.
    losses_are_notes: bool,
    /// The `read_format` of each event whose samples carry counts with ids, or else 0.
    read_formats: Vec<u64>,
    counters: FxHashMap<u64, Counter>,
}

impl Courier {
    pub(super) fn new(catalog: &Catalog, is_ours: bool) -> Result<Self> {
        let read_formats: Vec<u64> = catalog
            .events
            .iter()
            .map(|event| event.attr)
            .map(|attr| match attr.samples(sample::READ) && attr.read_format & read::ID != 0 {
                true if !is_ours => attr.read_format,
                _ => 0,
            })
            .collect();
        let mut counters = FxHashMap::default();
        if read_formats.iter().any(|&format| format != 0) {
            for (index, event) in catalog.events.iter().enumerate() {
                counters.extend(event.ids.iter().map(|&id| (id, Counter { index, value: 0 })));
            }
        }
        Ok(Self {
            decoder: Decoder::new(catalog)?,
            tally: Tally::default(),
            time_ns: 0,
            budget: 0,
            asked: false,
            losses_are_notes: is_ours,
            read_formats,
            counters,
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
        let sample =
            (header.kind == kind::SAMPLE).then(|| self.decoder.sample(record, header.misc));
        let flow = match sample.flatten() {
            Some(event) => {
                self.time_ns = self.time_ns.max(event.time_ns);
                if self.counters.is_empty() {
                    sink.event(&event)
                } else {
                    deliver_counts(&event, self.read_formats[event.index], &mut self.counters, sink)
                }
            }
            None => {
                self.deliver_other(header, record, offset, sink);
                ControlFlow::Continue(())
            }
        };
        self.budget = self.budget.saturating_sub(1);
        if flow.is_break() || self.budget == 0 {
            self.asked = flow.is_break();
            return ControlFlow::Break(Halt::Paused);
        }
        ControlFlow::Continue(())
    }

    #[inline(never)]
    fn deliver_other(&mut self, header: Header, record: &[u8], offset: u64, sink: &mut dyn Sink) {
        let time_ns = self.decoder.time_ns(record).filter(|&time_ns| time_ns != u64::MAX);
        let time_ns = time_ns.unwrap_or(self.time_ns);
        match self.decoder.decode(record) {
            Ok(Record::SideBand(SideBand::Other { kind, .. })) if kind > LAST_KNOWN_KERNEL_KIND => {
                *self.tally.unknown.entry(kind).or_default() += 1;
            }
            Ok(Record::SideBand(record)) => {
                self.time_ns = self.time_ns.max(time_ns);
                sink.side_band(time_ns, &record);
            }
            Ok(Record::Lost { count, cpu }) => {
                if !self.losses_are_notes && self.tally.is_new_loss(header.kind, 0, count) {
                    sink.lost(&Loss::new(self.time_ns, time_ns, cpu, count));
                }
            }
            other => self.tally.skip(offset, other.err()),
        }
    }
}

/// A sample that reads counters stands for one sample of each, whose period is how far it has moved.
#[cold]
fn deliver_counts(
    event: &Event<'_>,
    format: u64,
    counters: &mut FxHashMap<u64, Counter>,
    sink: &mut dyn Sink,
) -> ControlFlow<()> {
    if format == 0 {
        return sink.event(event);
    }
    let fields = |bits: u64| (format & bits).count_ones() as usize;
    let times = fields(read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING);
    let (first, id_after) = if fields(read::GROUP) == 1 { (1 + times, 1) } else { (0, 1 + times) };
    let (counts, mut flow) = (event.details().counts, ControlFlow::Continue(()));
    for at in (first..counts.len()).step_by(id_after + 1 + fields(read::LOST)) {
        if let Some((value, id)) = counts.get(at).zip(counts.get(at + id_after))
            && let Some(counter) = counters.get_mut(&id)
            && let period @ 1.. = value.saturating_sub(std::mem::replace(&mut counter.value, value))
            && sink.event(&Event { index: counter.index, period, ..*event }).is_break()
        {
            flow = ControlFlow::Break(());
        }
    }
    flow
}
