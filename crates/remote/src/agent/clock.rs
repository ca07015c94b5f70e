//! Dates profiles by the collector's clock. By a wrong one of the host's, they would fall outside every report.

use std::sync::{Mutex, PoisonError};

use perfscope_core::Notice;

use crate::wire::Profile;

/// Clocks that are this close count as the same.
const TOLERANCE_NS: i64 = 2_000_000_000;

/// The collector's clock minus ours, once it has answered.
#[derive(Debug, Default)]
pub(super) struct Clock(Mutex<Option<i64>>);

impl Clock {
    pub(super) fn offset_ns(&self) -> Option<i64> {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The collector read its clock somewhere between our two readings. One of 0.1.0 gives 0.
    pub(super) fn observe(&self, asked_ns: u64, theirs_ns: u64, answered_ns: u64) {
        let [least, most] = [answered_ns, asked_ns].map(|ours| theirs_ns.wrapping_sub(ours) as i64);
        let mut offset = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if theirs_ns == 0 || least <= TOLERANCE_NS && most >= -TOLERANCE_NS {
            *offset = Some(0);
        } else if least <= most {
            // It moves no more than it must, so that a slow answer does not make the dates jump.
            *offset = Some(offset.unwrap_or(0).clamp(least, most));
        }
    }

    /// Moves a profile to the collector's clock, if that is known and has not been done. Gives whether it moved.
    pub(super) fn align(&self, profile: &mut Profile) -> bool {
        let Some(offset_ns) = self.offset_ns().filter(|_| !profile.on_collector_clock) else {
            return false;
        };
        profile.on_collector_clock = true;
        if offset_ns != 0 {
            for time in [&mut profile.start_unix_ns, &mut profile.end_unix_ns] {
                *time = time.saturating_add_signed(offset_ns);
            }
            let side = if offset_ns > 0 { "behind" } else { "ahead of" };
            let text = format!("the clock is {side} the collector's, which dates its profiles");
            profile.add_notice(&Notice::new("host_clock", text));
        }
        offset_ns != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offset_that_no_delay_explains_moves_a_profile_and_only_once() {
        const SECOND: u64 = 1_000_000_000;
        let (clock, mut profile) =
            (Clock::default(), Profile { end_unix_ns: 5, ..Profile::default() });
        assert!(!clock.align(&mut profile));
        clock.observe(100 * SECOND, 115 * SECOND, 116 * SECOND);
        assert_eq!(clock.offset_ns(), Some(0));
        clock.observe(100 * SECOND, 7301 * SECOND, 101 * SECOND);
        clock.observe(200 * SECOND, 7401 * SECOND, 219 * SECOND);
        assert!(clock.align(&mut profile) && !clock.align(&mut profile));
        assert_eq!(profile.end_unix_ns, 7200 * SECOND + 5);
    }
}
