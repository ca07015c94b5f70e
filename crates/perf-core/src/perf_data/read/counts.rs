//! Samples that read counters, as perf's `:S` asks. One stands for a sample of each counter in it, whose period is
//! how far that has moved.

use std::ops::ControlFlow;

use rustc_hash::FxHashMap;

use crate::attr::{flag, read, sample};
use crate::{Catalog, Event, Scope, SideBand, Sink};

#[derive(Clone, Copy, Debug)]
struct Layout {
    read_format: u64,
    /// Each thread that inherits an event has its own count, under the one id.
    is_per_thread: bool,
}

#[derive(Debug)]
pub(super) struct Counts {
    /// For each event, if its samples carry counts with ids.
    layouts: Vec<Option<Layout>>,
    index_of_id: FxHashMap<u64, usize>,
    /// By thread, or `None` for counts that all threads share, and then by id.
    last_values: FxHashMap<Option<u32>, FxHashMap<u64, u64>>,
}

impl Counts {
    pub(super) fn of(catalog: &Catalog) -> Option<Self> {
        let layouts = catalog.events.iter().map(|event| {
            let attr = &event.attr;
            // Some perfs set `inherit` on an event that watches a whole CPU, where it means nothing.
            let is_per_thread = attr.has(flag::INHERIT) && event.scope == Scope::Target;
            (attr.samples(sample::READ) && attr.read_format & read::ID != 0)
                .then_some(Layout { read_format: attr.read_format, is_per_thread })
        });
        let layouts: Vec<_> = layouts.collect();
        let events = catalog.events.iter().enumerate();
        let ids = events.flat_map(|(index, event)| event.ids.iter().map(move |&id| (id, index)));
        layouts.iter().any(Option::is_some).then(|| Self {
            index_of_id: ids.collect(),
            layouts,
            last_values: FxHashMap::default(),
        })
    }

    /// A later thread of the same number counts from zero.
    pub(super) fn observe(&mut self, record: &SideBand<'_>) {
        if let SideBand::Fork { tid, .. } | SideBand::Exit { tid, .. } = *record {
            self.last_values.remove(&Some(tid));
        }
    }

    pub(super) fn deliver(&mut self, event: &Event<'_>, sink: &mut dyn Sink) -> ControlFlow<()> {
        let Some(Layout { read_format, is_per_thread }) = self.layouts[event.index] else {
            return sink.event(event);
        };
        let last_values = self.last_values.entry(is_per_thread.then_some(event.tid)).or_default();
        let fields = |bits: u64| (read_format & bits).count_ones() as usize;
        let times = fields(read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING);
        let (first, id_after) =
            if fields(read::GROUP) == 1 { (1 + times, 1) } else { (0, 1 + times) };
        let (counts, mut flow) = (event.details().counts, ControlFlow::Continue(()));
        for at in (first..counts.len()).step_by(id_after + 1 + fields(read::LOST)) {
            if let Some((value, id)) = counts.get(at).zip(counts.get(at + id_after))
                && let Some(&index) = self.index_of_id.get(&id)
                && let period @ 1.. =
                    value.saturating_sub(last_values.insert(id, value).unwrap_or(0))
                && sink.event(&Event { index, period, ..*event }).is_break()
            {
                flow = ControlFlow::Break(());
            }
        }
        flow
    }
}
