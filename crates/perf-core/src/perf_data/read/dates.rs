//! When a recording's events happened by the wall clock, at the latest.
//!
//! A binary that has no build id can be trusted only if it has not changed since. perf seldom gives the distance
//! between the two clocks, but its last sample came before its file was last written.

use std::fs::File;
use std::time::UNIX_EPOCH;

use crate::perf_data::Description;

#[derive(Clone, Copy, Debug)]
pub(super) struct Dates {
    wall_clock_offset_ns: Option<i64>,
    sample_times_ns: Option<(u64, u64)>,
    written_unix_ns: Option<u64>,
}

impl Dates {
    pub(super) fn new(file: &File, description: &Description) -> Self {
        let written = file.metadata().ok().filter(|about| about.is_file());
        let written =
            written.and_then(|about| about.modified().ok()?.duration_since(UNIX_EPOCH).ok());
        Self {
            wall_clock_offset_ns: description.catalog.origin.wall_clock_offset_ns,
            sample_times_ns: description.sample_times_ns,
            written_unix_ns: written.map(|since| since.as_nanos() as u64),
        }
    }

    /// A time of 0 stands for what was there before the first sample.
    pub(super) fn latest_unix_ns(&self, time_ns: u64) -> Option<u64> {
        let (first_ns, last_ns) = self.sample_times_ns.unzip();
        let time_ns = if time_ns == 0 { first_ns } else { Some(time_ns) };
        let exact = time_ns.zip(self.wall_clock_offset_ns);
        let exact = exact.and_then(|(time_ns, offset_ns)| time_ns.checked_add_signed(offset_ns));
        let age_ns =
            last_ns.zip(time_ns).map_or(0, |(last_ns, time_ns)| last_ns.saturating_sub(time_ns));
        exact.or(self.written_unix_ns.map(|written_ns| written_ns.saturating_sub(age_ns)))
    }
}
