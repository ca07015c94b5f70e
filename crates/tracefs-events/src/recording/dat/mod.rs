//! The trace.dat format, versions 6 and 7: see `man trace-cmd.dat.v6` and `.v7`.

pub(crate) mod header;
pub(super) mod merge;
pub(crate) mod page;
pub(super) mod storage;
pub(crate) mod write;

use crate::Error;

pub(super) const MAGIC: &[u8; 10] = b"\x17\x08\x44tracing";

/// The ids of options. In version 7 a section has the id of the option that points to it.
pub(crate) mod id {
    pub(crate) const DONE: u16 = 0;
    pub(crate) const DATE: u16 = 1;
    pub(crate) const CPU_STATS: u16 = 2;
    pub(crate) const BUFFER: u16 = 3;
    pub(crate) const TRACE_CLOCK: u16 = 4;
    pub(crate) const UNAME: u16 = 5;
    pub(crate) const OFFSET: u16 = 7;
    pub(crate) const CPU_COUNT: u16 = 8;
    pub(crate) const TIME_SHIFT: u16 = 12;
    pub(crate) const TSC_TO_NS: u16 = 14;
    pub(crate) const STRINGS: u16 = 15;
    pub(crate) const HEADER_INFO: u16 = 16;
    pub(crate) const FTRACE_EVENTS: u16 = 17;
    pub(crate) const EVENT_FORMATS: u16 = 18;
    pub(crate) const KALLSYMS: u16 = 19;
    pub(crate) const PRINTK: u16 = 20;
    pub(crate) const CMDLINES: u16 = 21;
    pub(crate) const BUFFER_TEXT: u16 = 22;
}

pub(crate) const MAX_CPUS: u32 = 8192;
pub(crate) const MAX_SECTION_SIZE: u64 = 256 << 20;
pub(crate) const PAGE_SIZES: std::ops::RangeInclusive<usize> = 64..=16 << 20;

fn malformed(offset: u64, reason: impl Into<String>) -> Error {
    Error::Malformed { kind: "trace.dat", offset, reason: reason.into() }
}

/// The choice in the text of `trace_clock`: `local [global] counter`.
pub(crate) fn chosen_clock(text: &str) -> &str {
    text.split_once('[').and_then(|(_, rest)| rest.split_once(']')).map_or("", |(clock, _)| clock)
}

/// The events that a CPU's `stats` file counts as lost.
pub(crate) fn lost_in_stats(stats: &str) -> u64 {
    let counters = stats.lines().filter_map(|line| line.split_once(": "));
    let losses = counters
        .filter(|(name, _)| matches!(*name, "overrun" | "commit overrun" | "dropped events"));
    losses.filter_map(|(_, count)| count.trim().parse().ok()).fold(0, u64::saturating_add)
}
