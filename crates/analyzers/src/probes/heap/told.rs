//! What the eBPF engine tells of a heap. It travels as [`Snapshot`]s of `malloc:call`, which recordings hold.

use perfscope_core::Snapshot;

/// No address in a program has this bit, and a site's key does.
const IS_SITE: u64 = 1 << 63;
const AWAITS_SAMPLE: u64 = 1 << 8;

/// What a [`Told`] is about.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Step {
    /// The block at `address` has `size` bytes. Blocks were sampled once in `count` bytes, unless that is 0.
    Allocated = 0,
    /// The block at `address` was freed.
    Freed = 1,
    /// A `realloc` of the block at `address` began.
    Resizing = 2,
    /// It has freed that block, unless another thread has been given the address meanwhile.
    Resized = 3,
    /// It has left that block as it was.
    Unresized = 4,
    /// The site whose key is `address` allocated `count` blocks with `size` bytes in all, and they were freed.
    Paired = 5,
    /// The process freed blocks without naming them.
    Discarded = 6,
    /// From now on the key `at` stands for the sample's stack and task name, in the address space `address`.
    Learnt = 7,
    /// The keys of the address space `address` are over.
    Forgotten = 8,
    /// The blocks of `count` more calls could not be seen.
    Unseen = 9,
    /// The run samples blocks once in `count` bytes.
    Sampling = 10,
}

/// One record of the eBPF engine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Told {
    pub(crate) step: Step,
    /// Whether the next event is its sample.
    pub(crate) awaits_sample: bool,
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    /// When it happened. A block that was kept in the kernel is told later.
    pub(crate) time_ns: u64,
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) count: u64,
    /// Where it happened: the key of a site, or the address that an allocation returns to, or that of a free.
    pub(crate) at: u64,
}

impl Told {
    pub(crate) fn has_site(&self) -> bool {
        self.at & IS_SITE != 0
    }

    pub(super) fn read(snapshot: &Snapshot<'_>) -> Option<Self> {
        use Step::*;
        let (&[pid, tid], &[what, time_ns, address, size, count, at]) =
            (snapshot.key, snapshot.values)
        else {
            return None;
        };
        let mut steps = [
            Allocated, Freed, Resizing, Resized, Unresized, Paired, Discarded, Learnt, Forgotten,
            Unseen, Sampling,
        ]
        .into_iter();
        let step = steps.find(|&step| step as u64 == what & !AWAITS_SAMPLE)?;
        let (awaits_sample, pid, tid) = (what & AWAITS_SAMPLE != 0, pid as u32, tid as u32);
        Some(Self { step, awaits_sample, pid, tid, time_ns, address, size, count, at })
    }
}

#[cfg(feature = "bpf")]
impl Told {
    /// One that is about no block.
    pub(super) fn about(step: Step, address: u64, count: u64) -> Self {
        Self {
            step,
            awaits_sample: false,
            pid: 0,
            tid: 0,
            time_ns: 0,
            address,
            size: 0,
            count,
            at: 0,
        }
    }

    pub(super) fn send(&self, index: usize, now_ns: u64, sink: &mut dyn perfscope_core::Sink) {
        let what = self.step as u64 | if self.awaits_sample { AWAITS_SAMPLE } else { 0 };
        let values = [what, self.time_ns, self.address, self.size, self.count, self.at];
        sink.snapshot(&Snapshot::new(index, now_ns, &[self.pid.into(), self.tid.into()], &values));
    }
}
