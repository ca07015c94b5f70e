//! The time now, on the clock that stamps records.

use super::descriptor::Place;
use super::features::Features;
use super::ring::Ring;
use crate::attr::flag;
use crate::{Decoder, Error, Result, monotonic_ns};

/// Makes the kernel write a `COMM` record for the calling thread, by giving it the name that it has.
pub(super) fn emit_own_name() -> rustix::io::Result<()> {
    rustix::thread::set_name(&rustix::thread::name()?)
}

/// Before Linux 4.1 records carry the scheduler's clock, which no program can read. Its distance from
/// `CLOCK_MONOTONIC` is measured with a record of our own, so that an idle ring can still be "quiet until now".
#[derive(Debug)]
pub(super) struct Clock {
    calibration: Option<Ring>,
    offset: ClockOffset,
}

/// Record time minus monotonic time.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ClockOffset(pub(super) i64);

impl ClockOffset {
    pub(super) fn now_ns(self) -> u64 {
        monotonic_ns().wrapping_add_signed(self.0)
    }
}

impl Clock {
    pub(super) fn new(features: Features, decoder: &Decoder) -> Result<Self> {
        let mut clock = Self { calibration: None, offset: ClockOffset::default() };
        if !features.has(flag::USE_CLOCKID) {
            let ring = Ring::open(&features.silent(flag::COMM), Place::THIS_THREAD, 1)
                .and_then(|mapped| mapped);
            let enabled = ring.and_then(|ring| ring.owner.enable().map(|()| ring));
            clock.calibration =
                Some(enabled.map_err(|cause| Error::io("read the kernel's event clock", cause))?);
            clock.calibrate(decoder);
        }
        Ok(clock)
    }

    /// The clocks drift apart, so this is called every second.
    pub(super) fn calibrate(&mut self, decoder: &Decoder) {
        let Some(ring) = &mut self.calibration else { return };
        let mut best = None;
        for _ in 0..3 {
            let _ = emit_own_name();
            let after_ns = monotonic_ns();
            ring.exchange();
            while let Some((header, record)) = ring.peek() {
                // Each try errs low, by the time between the record and `after_ns`.
                best = best.max(
                    decoder.time_ns(record).map(|time_ns| time_ns.wrapping_sub(after_ns) as i64),
                );
                ring.consume(header.size);
            }
        }
        self.offset = best.map_or(self.offset, ClockOffset);
    }

    pub(super) fn offset(&self) -> ClockOffset {
        self.offset
    }

    pub(super) fn now_ns(&self) -> u64 {
        self.offset.now_ns()
    }
}
