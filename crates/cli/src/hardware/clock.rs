//! The options that print events' times on another clock.

use perfscope_analyzers::report::{Cell, EventRow, Item, Report, Table, Unit};
use perfscope_analyzers::{Output, Wants};
use perfscope_core::counters::Timebase;
use perfscope_core::{Error, Result};

use super::kvmclock;
use crate::analyze::Shared;

const CLOCKSOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

#[derive(clap::Args, Default)]
pub(crate) struct ClockOptions {
    /// Stamp events with CLOCK_MONOTONIC (done wherever the kernel can)
    #[arg(long, group = "clock", help_heading = "Clock")]
    monotonic: bool,
    /// Print times as cycles of the time stamp counter; durations stay as they are
    #[arg(long, group = "clock", conflicts_with_all = ["input", "export"], help_heading = "Clock")]
    tsc: bool,
    /// Print times on the kvm-clock of the guest with this UUID or process id
    #[arg(long, value_name = "UUID", group = "clock", conflicts_with_all = ["input", "export"], help_heading = "Clock")]
    kvmclock: Option<String>,
    /// Add this to printed times: nanoseconds, or cycles with --tsc; 0x for hex
    #[arg(long, value_name = "N", value_parser = offset, allow_negative_numbers = true, conflicts_with = "export", help_heading = "Clock")]
    clock_offset: Option<i64>,
}

/// A hypervisor shows a negative TSC offset as an unsigned number, so the upper half wraps.
fn offset(text: &str) -> Result<i64, &'static str> {
    let signed = match text.strip_prefix('-') {
        Some(size) => crate::system::number(size).and_then(|size| 0i64.checked_sub_unsigned(size)),
        None => crate::system::number(text).map(|offset| offset as i64),
    };
    signed.ok_or("give a whole number of at most 64 bits, such as 1000, -1000 or 0xff")
}

impl ClockOptions {
    /// Calls `run` with `output`, or with a wrapper of it that puts times on the clock that was asked for.
    pub(crate) fn restamp<T>(
        &self,
        shared: &Shared,
        output: &mut dyn Output,
        run: impl FnOnce(&mut dyn Output) -> Result<T>,
    ) -> Result<T> {
        let timebase = match &self.kvmclock {
            Some(guest) => Timebase::guest(kvmclock::find(guest, &shared.stop)?)?,
            None if self.tsc => Timebase::cycles()?,
            None if self.clock_offset.is_some() => Timebase::default(),
            None => return run(output),
        };
        if shared.output.heatmap.is_some() {
            return Err(Error::usage(
                "a heat map has its own time axis, so no other clock applies",
            ));
        }
        if self.tsc {
            output.notice(
                "times are cycles of the time stamp counter, even in time_ns; durations are not",
            );
        }
        let source = std::fs::read_to_string(CLOCKSOURCE).unwrap_or_default();
        if (self.tsc || self.kvmclock.is_some()) && matches!(source.trim(), "hpet" | "acpi_pm") {
            output.notice("the kernel does not trust this machine's TSC, so each CPU's own may differ from these times");
        }
        run(&mut Restamped { output, timebase: timebase.offset(self.clock_offset.unwrap_or(0)) })
    }
}

struct Restamped<'a> {
    output: &'a mut dyn Output,
    timebase: Timebase,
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

    fn notice(&mut self, text: &str) {
        self.output.notice(text);
    }

    fn flush(&mut self) -> Result<()> {
        self.output.flush()
    }

    fn wants(&self) -> Wants {
        self.output.wants()
    }
}
