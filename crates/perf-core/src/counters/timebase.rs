//! Other clocks than the one that stamps events.

#![allow(unsafe_code)]

use crate::{Error, ErrorKind, Result, monotonic_ns};

/// The kernel steers `CLOCK_MONOTONIC`, so the counter's rate is measured anew this often.
const RATE_PERIOD_NS: u64 = 1_000_000_000;

/// Turns the times of events into those of another clock.
///
/// ```
/// use perfscope_core::counters::Timebase;
///
/// assert_eq!(Timebase::default().offset(-5).stamp(1000), 995);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Timebase {
    /// An earlier and the latest reading of the time stamp counter.
    anchors: Option<[Anchor; 2]>,
    guest: Option<GuestClock>,
    offset: i64,
}

/// What KVM publishes to a virtual CPU as `pvclock_vcpu_time_info`, and how that CPU's counter stands to the host's.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct GuestClock {
    /// The guest's counter minus the host's.
    pub tsc_offset: i64,
    /// The guest's counter at `system_time`.
    pub tsc_timestamp: u64,
    /// The guest's kvm-clock, in nanoseconds.
    pub system_time: u64,
    /// Nanoseconds a shifted cycle, times 2^32.
    pub tsc_to_system_mul: u32,
    /// The power of two that cycles are multiplied by first.
    pub tsc_shift: i8,
}

impl GuestClock {
    /// The guest's kvm-clock when the host's counter reads `host_cycles`.
    pub fn time_ns(&self, host_cycles: u64) -> u64 {
        let cycles = host_cycles.wrapping_add_signed(self.tsc_offset);
        let cycles = i128::from(cycles.wrapping_sub(self.tsc_timestamp) as i64);
        let shift = self.tsc_shift.unsigned_abs().min(31);
        let shifted = if self.tsc_shift < 0 { cycles >> shift } else { cycles << shift };
        let passed_ns = (shifted * i128::from(self.tsc_to_system_mul)) >> 32;
        self.system_time.wrapping_add_signed(passed_ns as i64)
    }
}

#[derive(Clone, Copy, Debug)]
struct Anchor {
    time_ns: u64,
    cycles: u64,
}

impl Anchor {
    /// Of a few tries, the one that was disturbed least.
    fn now() -> Option<Self> {
        let read = |_| {
            let (before_ns, cycles, after_ns) = (monotonic_ns(), cycles()?, monotonic_ns());
            Some((after_ns - before_ns, Self { time_ns: before_ns.midpoint(after_ns), cycles }))
        };
        (0..5).filter_map(read).min_by_key(|&(took_ns, _)| took_ns).map(|(_, anchor)| anchor)
    }
}

impl Timebase {
    /// The cycles of this machine's time stamp counter: the TSC on x86, and `CNTVCT_EL0` on arm64.
    /// It is for events that happen from now on, stamped with `CLOCK_MONOTONIC`.
    pub fn cycles() -> Result<Self> {
        let anchor = Anchor::now().ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "only x86-64 and arm64 have a time stamp counter")
        })?;
        Ok(Self { anchors: Some([anchor; 2]), ..Self::default() })
    }

    /// The kvm-clock of a guest of this machine.
    pub fn guest(clock: GuestClock) -> Result<Self> {
        Ok(Self { guest: Some(clock), ..Self::cycles()? })
    }

    /// Adds a constant, in the clock's own unit. The sum wraps, as a TSC offset does.
    #[must_use]
    pub fn offset(self, offset: i64) -> Self {
        Self { offset, ..self }
    }

    /// What the clock read at an event's time.
    pub fn stamp(&mut self, time_ns: u64) -> u64 {
        let Some([earlier, latest]) = &mut self.anchors else {
            return time_ns.wrapping_add_signed(self.offset);
        };
        if time_ns >= latest.time_ns || latest.time_ns == earlier.time_ns {
            if latest.time_ns - earlier.time_ns > RATE_PERIOD_NS {
                *earlier = *latest;
            }
            *latest = Anchor::now().unwrap_or(*latest);
        }
        let between = |from: u64, to: u64| i128::from(to.wrapping_sub(from) as i64);
        let passed = between(latest.time_ns, time_ns) * between(earlier.cycles, latest.cycles)
            / between(earlier.time_ns, latest.time_ns).max(1);
        let cycles = latest.cycles.wrapping_add_signed(passed as i64);
        self.guest.map_or(cycles, |guest| guest.time_ns(cycles)).wrapping_add_signed(self.offset)
    }
}

#[cfg(target_arch = "x86_64")]
fn cycles() -> Option<u64> {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    Some(unsafe { std::arch::x86_64::_rdtsc() })
}

#[cfg(target_arch = "aarch64")]
fn cycles() -> Option<u64> {
    let cycles: u64;
    // SAFETY: Linux lets programs read this register, and reading it changes nothing.
    unsafe { std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) cycles, options(nostack)) };
    Some(cycles)
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn cycles() -> Option<u64> {
    None
}
