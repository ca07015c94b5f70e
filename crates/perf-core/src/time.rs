//! Durations as people type them, and the clock that stamps events.

use std::sync::LazyLock;

use rustix::time::{ClockId, clock_gettime};

use crate::{Error, Result};

/// What a number with no suffix means.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum TimeUnit {
    /// As in `--than`.
    Nanoseconds,
    /// As in `--interval`.
    Milliseconds,
    /// As in `--duration`.
    Seconds,
}

/// Reads a time such as `4ms`, `1.5s` or `30m`.
///
/// ```
/// use perfscope_core::{TimeUnit, parse_duration_ns};
///
/// assert_eq!(parse_duration_ns("1.5s", TimeUnit::Nanoseconds)?, 1_500_000_000);
/// assert_eq!(parse_duration_ns("250", TimeUnit::Milliseconds)?, 250_000_000);
/// # Ok::<(), perfscope_core::Error>(())
/// ```
pub fn parse_duration_ns(text: &str, bare: TimeUnit) -> Result<u64> {
    let refuse = |why: &str| Error::usage(format!("'{text}' is not a time: {why}"));
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err(refuse("write a number and a unit, such as 4ms or 1.5s"));
    }
    let unit: u128 = match (suffix, bare) {
        ("ns", _) | ("", TimeUnit::Nanoseconds) => 1,
        ("us" | "µs", _) => 1_000,
        ("ms", _) | ("", TimeUnit::Milliseconds) => 1_000_000,
        ("s", _) | ("", TimeUnit::Seconds) => 1_000_000_000,
        ("m", _) => 60_000_000_000,
        ("h", _) => 3_600_000_000_000,
        _ => return Err(refuse("the units are ns, us, ms, s, m and h")),
    };
    let fraction = &fraction[..fraction.len().min(15)];
    let digits: Option<u128> = format!("{whole}{fraction}").parse().ok();
    let scaled = digits
        .and_then(|digits| digits.checked_mul(unit))
        .ok_or_else(|| refuse("it is too large"))?;
    let nanos = scaled / 10u128.pow(fraction.len() as u32);
    if nanos == 0 && scaled != 0 {
        return Err(refuse("it is less than a nanosecond"));
    }
    i64::try_from(nanos).map(|nanos| nanos as u64).map_err(|_| refuse("it is too large"))
}

/// The machine's `CLOCK_MONOTONIC`, which live events are stamped with from Linux 4.1 on. In a time namespace it
/// differs from what the process itself reads.
pub fn monotonic_ns() -> u64 {
    static AHEAD_NS: LazyLock<i64> = LazyLock::new(|| namespace_offset_ns().unwrap_or(0));
    read_ns(ClockId::Monotonic).wrapping_sub(*AHEAD_NS as u64)
}

fn namespace_offset_ns() -> Option<i64> {
    // The file describes the namespace of our children, which an `unshare` without a fork makes another.
    let namespace = |name| std::fs::read_link(format!("/proc/self/ns/{name}")).ok();
    (namespace("time")? == namespace("time_for_children")?).then_some(())?;
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let offset = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut parts = offset.split_whitespace().map(|part| part.parse::<i64>().ok());
    parts.next()??.checked_mul(1_000_000_000)?.checked_add(parts.next()??)
}

pub(crate) fn realtime_ns() -> u64 {
    read_ns(ClockId::Realtime)
}

fn read_ns(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fractions_and_long_units_are_exact() {
        let parse = |text| parse_duration_ns(text, TimeUnit::Nanoseconds).unwrap();
        assert_eq!(parse("30m"), 1_800_000_000_000);
        assert_eq!(parse(".1ms"), 100_000);
        assert_eq!(parse("0.000000001s"), 1);
        assert_eq!(parse("7"), 7);
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "ms", "1..2s", "4 ms", "-1s", "1d", "0.5", "999999999h", "1e3"] {
            assert!(parse_duration_ns(text, TimeUnit::Nanoseconds).is_err(), "{text}");
        }
    }
}
