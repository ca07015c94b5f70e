//! Calendar dates for reports.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

/// A date and time. It displays as `2026-01-02 05:13:03.539772`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WallClock {
    unix_ns: u64,
    utc_offset_seconds: i32,
}

impl WallClock {
    /// The time this many nanoseconds after 1970 began, shown in UTC.
    pub fn from_unix_ns(unix_ns: u64) -> Self {
        Self { unix_ns, utc_offset_seconds: 0 }
    }

    /// Shows the time in a zone this many seconds east of UTC.
    #[must_use]
    pub fn with_utc_offset(mut self, seconds: i32) -> Self {
        self.utc_offset_seconds = seconds;
        self
    }

    /// Nanoseconds since 1970 began.
    pub fn unix_ns(self) -> u64 {
        self.unix_ns
    }

    /// To the second and with the zone, for a reader who may be elsewhere.
    pub(crate) fn with_zone(self) -> String {
        let (time, minutes) =
            (&self.to_string()[..19], self.utc_offset_seconds.unsigned_abs() / 60);
        match self.utc_offset_seconds {
            0 => format!("{time} UTC"),
            ..0 => format!("{time} UTC-{:02}:{:02}", minutes / 60, minutes % 60),
            _ => format!("{time} UTC+{:02}:{:02}", minutes / 60, minutes % 60),
        }
    }

    /// The text of `Display`, with no allocation and no formatting machinery.
    pub(crate) fn to_ascii(self) -> [u8; 26] {
        let seconds =
            (self.unix_ns / 1_000_000_000).saturating_add_signed(self.utc_offset_seconds.into());
        // Years are counted from 1 March of the year 0, so that a leap day ends its year.
        let days = seconds / 86_400 + 719_468;
        let (era, day) = (days / 146_097, days % 146_097);
        let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
        let day = day - (365 * year + year / 4 - year / 100);
        let month = (5 * day + 2) / 153;
        let mut text = *b"0000-00-00 00:00:00.000000";
        for (digits, mut value) in [
            (0..4, era * 400 + year + u64::from(month >= 10)),
            (5..7, (month + 2) % 12 + 1),
            (8..10, day - (153 * month + 2) / 5 + 1),
            (11..13, seconds / 3600 % 24),
            (14..16, seconds / 60 % 60),
            (17..19, seconds % 60),
            (20..26, self.unix_ns / 1000 % 1_000_000),
        ] {
            for digit in text[digits].iter_mut().rev() {
                *digit = b'0' + (value % 10) as u8;
                value /= 10;
            }
        }
        text
    }
}

impl From<SystemTime> for WallClock {
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self::from_unix_ns(u64::try_from(since.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl fmt::Display for WallClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_ascii()))
    }
}
