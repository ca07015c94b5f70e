//! Sets of CPU ids. An id is never a dense index: online CPUs can be `0-11,16-27`.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// Twice the largest `NR_CPUS` that Linux offers.
const MAX_CPUS: u32 = 16_384;

/// CPUs, written as the kernel writes them: `0-3,7`.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct CpuSet(Vec<u32>);

impl CpuSet {
    pub(crate) const ONLINE_PATH: &str = "/sys/devices/system/cpu/online";

    /// The CPUs of this machine that are online now.
    pub fn online() -> Result<Self> {
        let text = std::fs::read_to_string(Self::ONLINE_PATH);
        text.map_err(|cause| {
            Error::io(format!("read {} (is /sys mounted?)", Self::ONLINE_PATH), cause)
        })?
        .parse()
    }

    /// Another of the kernel's lists, such as `present`.
    pub(crate) fn listed(list: &str) -> Option<Self> {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/{list}")).ok()?.parse().ok()
    }

    /// Whether `cpu` is a member.
    #[inline]
    pub fn contains(&self, cpu: u32) -> bool {
        self.0.binary_search(&cpu).is_ok()
    }

    /// The ids, ascending.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = u32> + '_ {
        self.0.iter().copied()
    }

    /// How many CPUs there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The CPUs in both sets.
    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        self.iter().filter(|&cpu| other.contains(cpu)).collect()
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut cpus: Vec<u32> = cpus.into_iter().collect();
        cpus.sort_unstable();
        cpus.dedup();
        Self(cpus)
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = || {
            Error::usage(format!(
                "'{text}' is not a CPU list such as 0-3,7 with ids below {MAX_CPUS}"
            ))
        };
        let id = |digits: &str| {
            digits.trim().parse::<u32>().ok().filter(|&id| id < MAX_CPUS).ok_or_else(refuse)
        };
        let mut members = vec![false; MAX_CPUS as usize];
        for range in text.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (id(first)?, id(last)?);
            if first > last {
                return Err(refuse());
            }
            members[first as usize..=last as usize].fill(true);
        }
        Ok(Self((0..MAX_CPUS).filter(|&cpu| members[cpu as usize]).collect()))
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, run) in self.0.chunk_by(|&a, &b| b - a == 1).enumerate() {
            write!(f, "{}{}", if position == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_with_holes_round_trips() {
        let cpus: CpuSet = "16-27,0-11,40,5\n".parse().unwrap();
        assert_eq!((cpus.len(), cpus.contains(12), cpus.contains(16)), (25, false, true));
        assert_eq!(cpus.to_string(), "0-11,16-27,40");
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "3-1", "a", "1,,2", "0-4000000000", "-1"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }
}
