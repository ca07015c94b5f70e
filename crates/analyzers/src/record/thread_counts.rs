//! The counts that `record -s` keeps for each thread.

use std::collections::BTreeMap;

use perfscope_core::attr::{flag, read};
use perfscope_core::{
    Decoder, Error, Event, EventKind, EventRequest, Result, SideBand, Slot, Target, Words,
};

use crate::report::{Column, Report, Table};
use crate::{Analyzer, Context, Gives, Needs, TaskName, row};

/// `PERF_RECORD_READ`.
const READ: u32 = 8;
const MAX_ROWS: usize = 1 << 20;

/// Gives the table `thread_count`: how often each event of a recording occurred in each thread that the target created,
/// as the kernel told when that thread ended.
#[derive(Debug, Default)]
pub struct ThreadCounts {
    decoder: Option<Decoder>,
    /// By process, thread and event.
    counts: BTreeMap<(u32, u32, usize), (TaskName, u64)>,
}

impl Analyzer for ThreadCounts {
    fn needs(&self, _target: &Target) -> Needs {
        Needs::events([EventRequest::new(EventKind::Recorded).machine_wide()])
    }

    fn gives(&self) -> Gives {
        Gives::TABLES
    }

    fn bind(&mut self, slots: &[Slot], cx: &mut Context<'_>) -> Result<()> {
        if !slots.iter().any(|slot| slot.attr.has(flag::INHERIT_STAT)) {
            return Err(Error::input("the recording has no counts of threads; record with -s"));
        }
        self.decoder = Some(Decoder::new(cx.catalog())?);
        Ok(())
    }

    fn event(&mut self, _slot: &Slot, _event: &Event<'_>, _cx: &mut Context<'_>) {}

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        let (&SideBand::Other { kind: READ, record }, Some(decoder)) = (record, &self.decoder)
        else {
            return;
        };
        let (index, words) = (decoder.stamp(record).index, Words::new(record));
        let is_alone = cx.catalog().events[index].attr.read_format & read::GROUP == 0;
        if let (Some(ids), Some(count), true) = (words.get(1), words.get(2), is_alone) {
            let mut key = (ids as u32, (ids >> 32) as u32, index);
            if self.counts.len() >= MAX_ROWS && !self.counts.contains_key(&key) {
                key = (Event::UNKNOWN, Event::UNKNOWN, index);
            }
            let (_, sum) = self.counts.entry(key).or_insert((cx.task_name(key.1), 0));
            *sum = sum.saturating_add(count);
        }
    }

    fn tick(&mut self, cx: &mut Context<'_>) -> Report {
        let mut table = Table::new("thread_count")
            .title("Counts of the threads that began and ended in the recording")
            .with_columns(["pid", "tid", "comm", "event"].map(Column::key))
            .column(Column::counter("count"));
        for ((pid, tid, index), (name, count)) in std::mem::take(&mut self.counts) {
            let [pid, tid] = [pid, tid].map(|id| Some(id).filter(|&id| id != Event::UNKNOWN));
            table.push(row![pid, tid, name, cx.catalog().events[index].name.clone(), count]);
        }
        Report::new().with(table)
    }
}
