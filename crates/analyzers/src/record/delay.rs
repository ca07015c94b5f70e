//! A recording that leaves out the start of its run.

use super::Recorder;
use crate::{Context, Tap};
use perfscope_core::{Catalog, Event, Loss, Notice, Result, SideBand};

/// Keeps the first samples of a run from a recorder. Names and mappings pass, as later samples need them.
pub struct Delayed {
    recorder: Recorder,
    delay_ns: u64,
    from_ns: u64,
}

impl Delayed {
    /// The delay counts from the start of the run.
    pub fn new(recorder: Recorder, delay_ns: u64) -> Self {
        Self { recorder, delay_ns, from_ns: u64::MAX }
    }
}

impl Tap for Delayed {
    fn begin(&mut self, catalog: &Catalog) -> Result<()> {
        self.recorder.begin(catalog)
    }

    fn started(&mut self, start_ns: u64) -> Result<()> {
        self.from_ns = start_ns.saturating_add(self.delay_ns);
        self.recorder.started(self.from_ns)
    }

    fn event(&mut self, event: &Event<'_>) -> Result<()> {
        if event.time_ns < self.from_ns { Ok(()) } else { self.recorder.event(event) }
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) -> Result<()> {
        match record {
            // The events that would show it to be out of date are not kept.
            SideBand::UnderWay(_) if time_ns < self.from_ns => Ok(()),
            _ => self.recorder.side_band(time_ns, record),
        }
    }

    fn lost(&mut self, loss: &Loss) -> Result<()> {
        if loss.end_ns < self.from_ns && !loss.side_band {
            Ok(())
        } else {
            self.recorder.lost(loss)
        }
    }

    fn notice(&mut self, notice: &Notice) -> Result<()> {
        self.recorder.notice(notice)
    }

    fn flush(&mut self, until_ns: u64) -> Result<()> {
        self.recorder.flush(until_ns)
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if cx.span().end < self.from_ns {
            cx.notice(Notice::new(
                "run_too_short",
                "the run ended before --delay did, so no sample was kept",
            ));
        }
        self.recorder.finish(cx)
    }
}
