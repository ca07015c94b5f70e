//! Where results and raw events go.

use std::io::Write;
use std::ops::Range;

use perfscope_core::{Catalog, Error, Event, Loss, Notice, Result, SideBand, Snapshot};

use super::Context;
use crate::render::Renderer;
use crate::report::{Cell, EventRow, Report, Table, Unit};

/// What an [`Output`] can draw, and so what is worth collecting.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Wants {
    /// The time and thread of each sample in a profile.
    pub sample_times: bool,
    /// A [`Timeline`](crate::report::Timeline).
    pub timeline: bool,
    /// Every measurement, through [`Output::heat_point`].
    pub heat_points: bool,
    /// The file offset and build id of each frame in a profile.
    pub addresses: bool,
}

/// Takes what an analyzer produces. A [`Renderer`] is one; so is [`Collected`].
pub trait Output {
    /// The report of an interval or of the run. The last one holds the table `summary`.
    fn report(&mut self, report: &Report) -> Result<()>;

    /// An event, as it happens.
    fn event(&mut self, _event: &EventRow<'_>) -> Result<()> {
        Ok(())
    }

    /// A row of another table, as it happens.
    fn row(&mut self, _schema: &Table, _cells: &[Cell<'_>]) -> Result<()> {
        Ok(())
    }

    /// A line that only people need.
    fn line(&mut self, _text: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Bytes that go out as they are, in every format, such as what a script prints.
    fn raw(&mut self, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    /// One measurement for a heat map.
    fn heat_point(&mut self, _series: &str, _unit: Unit, _time_ns: u64, _value: i64) -> Result<()> {
        Ok(())
    }

    /// Something that is not a result, such as a fallback that was taken or events that were lost.
    fn notice(&mut self, _notice: &Notice) {}

    /// A batch is over: what is buffered should be shown.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// What it can draw.
    fn wants(&self) -> Wants {
        Wants::default()
    }
}

fn written(outcome: std::io::Result<()>) -> Result<()> {
    outcome.map_err(|cause| Error::io("write the output", cause))
}

/// Notices become lines of text, and in JSON and CSV rows of the table `note`.
impl<W: Write> Output for Renderer<W> {
    fn report(&mut self, report: &Report) -> Result<()> {
        written(Renderer::report(self, report))
    }

    fn event(&mut self, event: &EventRow<'_>) -> Result<()> {
        written(Renderer::event(self, event))
    }

    fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) -> Result<()> {
        written(Renderer::row(self, schema, cells))
    }

    fn line(&mut self, text: &[u8]) -> Result<()> {
        written(Renderer::line(self, text))
    }

    fn raw(&mut self, bytes: &[u8]) -> Result<()> {
        written(Renderer::flush(self).and_then(|()| self.get_mut().write_all(bytes)))
    }

    fn notice(&mut self, notice: &Notice) {
        // A writer that fails here fails again at the next report.
        let _ = Renderer::notice(self, notice).and_then(|()| Renderer::flush(self));
    }

    fn flush(&mut self) -> Result<()> {
        written(Renderer::flush(self))
    }
}

/// Keeps reports and notices in memory, and drops streamed events and rows.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Collected {
    /// One for each interval, and last the summary.
    pub reports: Vec<Report>,
    /// The notices, in order.
    pub notices: Vec<Notice>,
}

impl Collected {
    /// The first table of this name in any report.
    pub fn table(&self, name: &str) -> Option<&Table> {
        self.reports.iter().find_map(|report| report.table(name))
    }
}

impl Output for Collected {
    fn report(&mut self, report: &Report) -> Result<()> {
        self.reports.push(report.clone());
        Ok(())
    }

    fn notice(&mut self, notice: &Notice) {
        self.notices.push(notice.clone());
    }
}

/// Sees the stream that reaches the analyzer, to record or forward it.
pub trait Tap {
    /// Before anything else.
    fn begin(&mut self, catalog: &Catalog) -> Result<()>;

    /// The time from which a live source sees everything. It follows the records of what exists already.
    fn started(&mut self, _start_ns: u64) -> Result<()> {
        Ok(())
    }

    /// An event that fills at least one slot.
    fn event(&mut self, event: &Event<'_>) -> Result<()>;

    /// As [`event`](Self::event), for a tap that needs names or stacks. A run calls this one.
    fn event_in(&mut self, event: &Event<'_>, _cx: &mut Context<'_>) -> Result<()> {
        self.event(event)
    }

    /// Every side-band record.
    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) -> Result<()>;

    /// Every reading.
    fn snapshot(&mut self, _snapshot: &Snapshot<'_>) -> Result<()> {
        Ok(())
    }

    /// Every gap.
    fn lost(&mut self, loss: &Loss) -> Result<()>;

    /// What the source has to say of its events, such as that it sees only user code.
    fn notice(&mut self, _notice: &Notice) -> Result<()> {
        Ok(())
    }

    /// The first span of a batch that the analyzer [marked as slow](Context::mark_slow). It precedes
    /// `flush`, or follows `finish` for what was still under way at the end.
    fn slow(&mut self, _span: Range<u64>, _cx: &mut Context<'_>) -> Result<()> {
        Ok(())
    }

    /// A batch is over, and everything before `until_ns` has been given.
    fn flush(&mut self, until_ns: u64) -> Result<()>;

    /// What the user should be told, since the last call.
    fn take_notices(&mut self) -> Vec<Notice> {
        Vec::new()
    }

    /// The end, which is that of [`Context::span`].
    fn finish(&mut self, cx: &mut Context<'_>) -> Result<()>;
}
