//! The options that print events' times on another clock.

use std::sync::atomic::AtomicBool;

use perfscope_core::counters::{GuestClock, Timebase};
use perfscope_core::{Notice, Result};

use crate::failure::notice;
use crate::notices::tell;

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
        Some(size) => {
            perfscope_base::parse_number(size).and_then(|size| 0i64.checked_sub_unsigned(size))
        }
        None => perfscope_base::parse_number(text).map(|offset| offset as i64),
    };
    signed.ok_or("give a whole number of at most 64 bits, such as 1000, -1000 or 0xff")
}

impl ClockOptions {
    /// The clock that was asked for, if any.
    pub(crate) fn timebase(&self, stop: &AtomicBool) -> Result<Option<Timebase>> {
        let waiting = || {
            notice(
                "waiting until KVM updates that guest's clock, which can take minutes; pausing and resuming the guest does it at once",
            );
        };
        let timebase = match &self.kvmclock {
            Some(guest) => Timebase::guest(GuestClock::learn(guest, stop, waiting)?)?,
            None if self.tsc => Timebase::cycles()?,
            None if self.clock_offset.is_some() => Timebase::default(),
            None => return Ok(None),
        };
        if self.tsc {
            tell(Notice::new(
                "clock_in_ticks",
                "times are cycles of the time stamp counter, even in time_ns; durations are not",
            ));
        }
        let source = std::fs::read_to_string(CLOCKSOURCE).unwrap_or_default();
        if (self.tsc || self.kvmclock.is_some()) && matches!(source.trim(), "hpet" | "acpi_pm") {
            tell(Notice::new(
                "clock_untrusted",
                "the kernel does not trust this machine's TSC, so each CPU's own may differ from these times",
            ));
        }
        Ok(Some(timebase.offset(self.clock_offset.unwrap_or(0))))
    }
}
