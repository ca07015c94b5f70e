//! Times on another clock.

use perfscope_core::counters::Timebase;
use perfscope_core::{Notice, Result};

use crate::report::{Cell, EventRow, Item, Report, Table, Unit};
use crate::{Output, Wants};

pub(super) struct Restamped<'a> {
    pub(super) output: &'a mut dyn Output,
    pub(super) timebase: Timebase,
}

impl Restamped<'_> {
    fn restamp(&mut self, cells: &mut [Cell<'_>]) {
        for cell in cells {
            if let Cell::Time(time) = cell {
                *time = self.timebase.stamp(*time);
            }
        }
    }
}

impl Output for Restamped<'_> {
    fn report(&mut self, report: &Report) -> Result<()> {
        let mut report = report.clone();
        for item in &mut report.items {
            if let Item::Table(table) = item {
                table.rows_mut().iter_mut().for_each(|row| self.restamp(&mut row.cells));
            }
        }
        self.output.report(&report)
    }

    fn event(&mut self, event: &EventRow<'_>) -> Result<()> {
        self.output.event(&EventRow { time_ns: self.timebase.stamp(event.time_ns), ..*event })
    }

    fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) -> Result<()> {
        let mut cells = cells.to_vec();
        self.restamp(&mut cells);
        self.output.row(schema, &cells)
    }

    fn line(&mut self, text: &[u8]) -> Result<()> {
        self.output.line(text)
    }

    fn raw(&mut self, bytes: &[u8]) -> Result<()> {
        self.output.raw(bytes)
    }

    fn heat_point(&mut self, series: &str, unit: Unit, time_ns: u64, value: i64) -> Result<()> {
        self.output.heat_point(series, unit, time_ns, value)
    }

    fn notice(&mut self, notice: &Notice) {
        self.output.notice(notice);
    }

    fn flush(&mut self) -> Result<()> {
        self.output.flush()
    }

    fn wants(&self) -> Wants {
        self.output.wants()
    }
}
