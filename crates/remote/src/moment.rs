//! Dates and long spans, as people type them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use perfscope_analyzers::report::WallClock;
use perfscope_core::{Error, Result, TimeUnit, parse_duration_ns};

/// Reads a span such as `90s`, `12h` or `14d`. A bare number is seconds.
pub fn parse_span(text: &str) -> Result<Duration> {
    let Some(days) = text.strip_suffix('d') else {
        return parse_duration_ns(text, TimeUnit::Seconds).map(Duration::from_nanos);
    };
    let hours = parse_duration_ns(&format!("{days}h"), TimeUnit::Seconds).ok();
    let nanos = hours.and_then(|nanos| nanos.checked_mul(24));
    nanos
        .map(Duration::from_nanos)
        .ok_or_else(|| Error::usage(format!("'{text}' is not a number of days")))
}

/// Reads a moment: a span before `now` such as `15m`, a date with its zone such as
/// `2026-01-02T05:13:00Z` or `2026-01-02T06:13+01:00`, or `@` and Unix seconds.
///
/// ```
/// use perfscope_remote::parse_moment;
///
/// let now = std::time::SystemTime::now();
/// assert_eq!(parse_moment("2024-02-29T01:00+01:00", now)?, parse_moment("@1709164800", now)?);
/// assert!(parse_moment("2023-02-29T00:00Z", now).is_err());
/// # Ok::<(), perfscope_core::Error>(())
/// ```
pub fn parse_moment(text: &str, now: SystemTime) -> Result<SystemTime> {
    let moment = match text.strip_prefix('@') {
        Some(seconds) => parse_span(&format!("{seconds}s")).ok().map(|span| UNIX_EPOCH + span),
        None if text == "now" => Some(now),
        None if text.contains('-') => parse_date(text),
        // A bare number could be meant either way.
        None if text.ends_with(|last: char| last.is_ascii_digit()) => None,
        None => parse_span(text).ok().and_then(|span| now.checked_sub(span)),
    };
    moment.ok_or_else(|| {
        Error::usage(format!(
            "'{text}' is not a moment: write how long ago (15m, 2d), a date with its zone \
             (2026-01-02T05:13Z, 2026-01-02T06:13:30+01:00) or @UNIX-SECONDS"
        ))
    })
}

fn parse_date(text: &str) -> Option<SystemTime> {
    let numbers = |text: &str, between| -> Option<Vec<u64>> {
        text.split(between).map(|part| part.parse::<u16>().ok().map(Into::into)).collect()
    };
    let seconds = |clock: &str| match numbers(clock, ':')?[..] {
        [hours @ ..24, minutes @ ..60] => Some(hours * 3600 + minutes * 60),
        [hours @ ..24, minutes @ ..60, seconds @ ..60] => {
            Some(hours * 3600 + minutes * 60 + seconds)
        }
        _ => None,
    };
    let (date, time) = text.split_once(['T', ' '])?;
    let (clock, zone) = time.split_at(time.find(['Z', '+', '-'])?);
    let [year @ 1970..2500, month @ 1..=12, day @ 1..=31] = numbers(date, '-')?[..] else {
        return None;
    };
    // Years are counted from 1 March, so that a leap day ends its year.
    let (years, months) = (year - u64::from(month < 3), (month + 9) % 12);
    let days = years * 365 + years / 4 - years / 100 + years / 400 + (153 * months + 2) / 5 + day
        - 719_469;
    if !show(days * 86_400_000_000_000).starts_with(date) {
        return None;
    }
    let local = days * 86_400 + seconds(clock)?;
    let utc = match zone.split_at(1) {
        ("Z", "") => local,
        ("+", offset) => local.checked_sub(seconds(offset)?)?,
        ("-", offset) => local + seconds(offset)?,
        _ => return None,
    };
    Some(UNIX_EPOCH + Duration::from_secs(utc))
}

pub(crate) fn unix_ns(time: SystemTime) -> u64 {
    WallClock::from(time).unix_ns()
}

pub(crate) fn now_ns() -> u64 {
    unix_ns(SystemTime::now())
}

pub(crate) fn nanos(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// In the form that [`parse_moment`] reads.
pub(crate) fn show(unix_ns: u64) -> String {
    format!("{}Z", WallClock::from_unix_ns(unix_ns).to_string()[..19].replace(' ', "T"))
}
