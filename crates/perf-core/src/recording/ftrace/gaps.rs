//! ftrace marks a gap at its end, and analyzers must hear of it at its start: what other CPUs show
//! meanwhile is only half of the story.

use std::iter::Peekable;

use perfscope_tracefs::recording::Entry;
use rustc_hash::FxHashMap;

use crate::{Event, Loss, Notice, Sink};

/// Finds where each gap begins, in a first pass over the entries.
#[derive(Debug, Default)]
pub(super) struct GapSurvey {
    first_ns: Option<u64>,
    /// The number and time of the latest event, by buffer and CPU.
    latest: FxHashMap<(usize, u32), (u64, u64)>,
    gaps: Vec<(u64, Loss)>,
    uncounted: u64,
}

impl GapSurvey {
    /// Takes an entry and its number, counted from 1.
    pub(super) fn observe(&mut self, number: u64, entry: &Entry<'_>) {
        match entry {
            Entry::Event(event) => {
                self.first_ns.get_or_insert(event.time_ns);
                self.latest.insert((event.buffer, event.cpu), (number, event.time_ns));
            }
            Entry::Missed(missed) => {
                // A buffer that was overwritten lacks all that came before its first event.
                let from_start = (0, *self.first_ns.get_or_insert(missed.time_ns));
                let latest = self.latest.get(&(missed.buffer, missed.cpu));
                let (after, start_ns) = latest.copied().unwrap_or(from_start);
                let count = missed.count.unwrap_or(0);
                self.uncounted += u64::from(missed.count.is_none());
                self.gaps.push((after, Loss::new(start_ns, missed.time_ns, missed.cpu, count)));
            }
            _ => {}
        }
    }

    /// `total` is the count of lost events in the file's header, if it has one.
    pub(super) fn finish(mut self, total: Option<u64>) -> Gaps {
        self.gaps.sort_by_key(|(after, _)| *after);
        let counted = self.gaps.iter().fold(0u64, |sum, (_, gap)| sum.saturating_add(gap.count));
        let mut unplaced = total.unwrap_or(0).saturating_sub(counted);
        if let Some((_, gap)) = self.gaps.iter_mut().find(|(_, gap)| gap.count == 0)
            && unplaced > 0
        {
            (gap.count, unplaced, self.uncounted) = (unplaced, 0, 0);
        }
        Gaps { coming: self.gaps.into_iter().peekable(), unplaced, uncounted: self.uncounted }
    }
}

#[derive(Debug)]
pub(super) struct Gaps {
    /// Each with the number of the entry that it follows.
    coming: Peekable<std::vec::IntoIter<(u64, Loss)>>,
    /// Lost events that no gap accounts for.
    unplaced: u64,
    uncounted: u64,
}

impl Gaps {
    /// Tells of the gaps that have begun once this many entries are read.
    #[inline]
    pub(super) fn announce(&mut self, entries_read: u64, sink: &mut dyn Sink) {
        while let Some((_, gap)) = self.coming.next_if(|(after, _)| *after <= entries_read) {
            sink.lost(&gap);
        }
    }

    pub(super) fn conclude(&self, end_ns: u64, sink: &mut dyn Sink) {
        if self.unplaced > 0 {
            sink.lost(&Loss::new(end_ns, end_ns, Event::UNKNOWN, self.unplaced));
        } else if self.uncounted > 0 {
            let gaps = self.uncounted;
            sink.notice(&Notice::loss(
                "events_lost_uncounted",
                format!("the trace has gaps whose lost events were not counted: {gaps}"),
            ));
        }
    }
}
