//! What this kernel's `perf_event_open` accepts. It is probed, never deduced from a version number.

use super::descriptor::{Descriptor, Place, Subject};
use crate::attr::{flag, pmu, read, sample, software};
use crate::{Attr, CpuSet};

/// The flags that we can do without, and the Linux version that brought each.
const OPTIONAL_FLAGS: [u64; 4] = [
    flag::KSYMBOL,     // 5.1
    flag::USE_CLOCKID, // 4.1
    flag::COMM_EXEC,   // 3.16
    flag::MMAP2,       // 3.16
];

/// All events of a run begin their records alike, so the id is found without `PERF_SAMPLE_IDENTIFIER` (3.12).
pub(super) const SAMPLE_PREFIX: u64 =
    sample::IP | sample::TID | sample::TIME | sample::ID | sample::CPU | sample::PERIOD;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Features {
    missing_flags: u64,
    /// `PERF_FORMAT_LOST`, from 6.0.
    pub(super) counts_lost: bool,
    /// `sample_max_stack`, from 4.8.
    max_stack: bool,
    /// `PERF_COUNT_SW_DUMMY`, from 3.12.
    dummy: bool,
}

impl Features {
    const ALL: Self = Self { missing_flags: 0, counts_lost: true, max_stack: true, dummy: true };
    const NONE: Self =
        Self { missing_flags: u64::MAX, counts_lost: false, max_stack: false, dummy: false };

    pub(crate) fn probe() -> Self {
        // If nothing opens at all, the real events will say why.
        if Self::ALL.accepted() || !Self::NONE.accepted() {
            return Self::ALL;
        }
        let refused = |&bit: &u64| !Self { missing_flags: !bit, ..Self::NONE }.accepted();
        Self {
            missing_flags: OPTIONAL_FLAGS.into_iter().filter(refused).sum(),
            counts_lost: Self { counts_lost: true, ..Self::NONE }.accepted(),
            max_stack: Self { max_stack: true, ..Self::NONE }.accepted(),
            dummy: Self { dummy: true, ..Self::NONE }.accepted(),
        }
    }

    fn accepted(self) -> bool {
        let mut attr = self.silent(OPTIONAL_FLAGS.into_iter().sum());
        attr.sample_max_stack = self.max_stack.into();
        Descriptor::open(&attr, Place::THIS_THREAD, None).is_ok()
    }

    /// Whether we may open events on all tasks of a CPU.
    pub(super) fn may_watch_cpus(self, online: &CpuSet) -> bool {
        let place = Place { subject: Subject::AllTasks, cpu: online.iter().next() };
        Descriptor::open(&self.silent(0), place, None).is_ok()
    }

    pub(super) fn has(self, flag: u64) -> bool {
        self.missing_flags & flag == 0
    }

    /// A disabled event that takes no samples: it owns a ring, or asks for side-band records with `flags`.
    pub(super) fn silent(self, flags: u64) -> Attr {
        // With no period, `cpu-clock` only counts.
        let mut attr = Attr::new(
            pmu::SOFTWARE,
            if self.dummy { software::DUMMY } else { software::CPU_CLOCK },
        );
        attr.flags = flags | flag::EXCLUDE_KERNEL | flag::EXCLUDE_HV;
        self.complete(&mut attr);
        attr
    }

    /// Adds what all events of a run share, and takes out what this kernel would refuse.
    pub(super) fn complete(self, attr: &mut Attr) {
        attr.sample_type |= SAMPLE_PREFIX;
        // With PERIOD, the kernel samples every occurrence of a software event or tracepoint, whatever its period.
        if !attr.has(flag::FREQ) && attr.sample_period > 1 {
            attr.sample_type &= !sample::PERIOD;
        }
        attr.read_format |= read::ID | if self.counts_lost { read::LOST } else { 0 };
        attr.flags |= flag::DISABLED | flag::SAMPLE_ID_ALL | flag::USE_CLOCKID;
        attr.flags &= !(self.missing_flags & OPTIONAL_FLAGS.into_iter().sum::<u64>());
        attr.clockid = if attr.has(flag::USE_CLOCKID) { libc::CLOCK_MONOTONIC } else { 0 };
        if !self.max_stack {
            attr.sample_max_stack = 0;
        }
    }
}
