//! What a counter showed, and sums of that which allow for multiplexing.

use std::fmt;

use crate::Snapshot;

/// A key word for "any CPU" or "any thread".
pub(super) const ANY: u64 = u64::MAX;

/// What one descriptor counted since it was last read.
///
/// In a [`Snapshot`] the key is `[cpu, tid]`, with `u64::MAX` for any. The values are
/// `[elapsed_ns, raw, enabled_ns, running_ns]`, or `[elapsed_ns]` alone if the event is not supported.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Reading {
    /// The CPU, if it was opened on one.
    pub cpu: Option<u32>,
    /// The thread, if it was opened on one. What that thread went on to create is included.
    pub tid: Option<u32>,
    /// Whether the machine has the event. If not, the counts below mean nothing.
    pub supported: bool,
    /// The time since the reading before.
    pub elapsed_ns: u64,
    /// The count while it ran.
    pub raw: u64,
    /// How long it should have counted.
    pub enabled_ns: u64,
    /// How long it did. This is less when more events are open than the PMU has counters.
    pub running_ns: u64,
}

impl Reading {
    /// Reads a snapshot of a [`CounterSource`](super::CounterSource).
    pub fn of(snapshot: &Snapshot<'_>) -> Self {
        let id = |at: usize| snapshot.key.get(at).and_then(|&id| u32::try_from(id).ok());
        let value = |at: usize| snapshot.values.get(at).copied().unwrap_or(0);
        Self {
            cpu: id(0),
            tid: id(1),
            supported: snapshot.values.len() > 1,
            elapsed_ns: value(0),
            raw: value(1),
            enabled_ns: value(2),
            running_ns: value(3),
        }
    }
}

/// A count, or why there is none.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Count {
    /// The count, scaled up if the event ran only part of the time.
    Value(u64),
    /// The event exists, and never got a counter.
    NotCounted,
    /// This machine does not have the event.
    NotSupported,
}

impl Count {
    /// The number, if there is one.
    pub fn value(self) -> Option<u64> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(value) => value.fmt(f),
            Self::NotCounted => f.pad("<not counted>"),
            Self::NotSupported => f.pad("<not supported>"),
        }
    }
}

/// A sum of [`Reading`]s over time, CPUs, threads or PMUs.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Tally {
    supported: bool,
    unsupported: bool,
    /// Each reading scaled by its own share of time.
    estimate: u64,
    raw: u64,
    enabled_ns: u64,
    running_ns: u64,
    /// The part of `enabled_ns` from readings that never ran.
    blind_ns: u64,
}

impl Tally {
    /// Adds a reading.
    pub fn add(&mut self, reading: &Reading) {
        let Reading { raw, enabled_ns, running_ns, supported, .. } = *reading;
        let is_whole = running_ns == 0 || running_ns >= enabled_ns;
        self.merge(&Self {
            supported,
            unsupported: !supported,
            estimate: if is_whole { raw } else { scale(raw, enabled_ns, running_ns) },
            raw,
            enabled_ns,
            running_ns,
            blind_ns: if running_ns == 0 { enabled_ns } else { 0 },
        });
    }

    /// Adds another sum.
    pub fn merge(&mut self, other: &Self) {
        self.supported |= other.supported;
        self.unsupported |= other.unsupported;
        self.estimate = self.estimate.saturating_add(other.estimate);
        self.raw = self.raw.saturating_add(other.raw);
        self.enabled_ns = self.enabled_ns.saturating_add(other.enabled_ns);
        self.running_ns = self.running_ns.saturating_add(other.running_ns);
        self.blind_ns = self.blind_ns.saturating_add(other.blind_ns);
    }

    /// The count as if the event had run all the time. A task that never ran has a true 0.
    pub fn count(&self) -> Count {
        match self.enabled_ns - self.blind_ns {
            _ if !self.supported && self.unsupported => Count::NotSupported,
            _ if !self.supported => Count::NotCounted,
            _ if self.blind_ns == 0 => Count::Value(self.estimate),
            0 => Count::NotCounted,
            seen_ns => Count::Value(scale(self.estimate, self.enabled_ns, seen_ns)),
        }
    }

    /// The count without scaling.
    pub fn raw(&self) -> u64 {
        self.raw
    }

    /// How long the event should have counted, summed over the readings.
    pub fn enabled_ns(&self) -> u64 {
        self.enabled_ns
    }

    /// How long it did.
    pub fn running_ns(&self) -> u64 {
        self.running_ns
    }

    /// The share of the time that it ran, from 0 to 1. Below 1 the count is an estimate.
    pub fn running_share(&self) -> f64 {
        if self.running_ns >= self.enabled_ns {
            return 1.0;
        }
        self.running_ns as f64 / self.enabled_ns as f64
    }
}

fn scale(count: u64, times: u64, over: u64) -> u64 {
    (u128::from(count) * u128::from(times) / u128::from(over)).try_into().unwrap_or(u64::MAX)
}
