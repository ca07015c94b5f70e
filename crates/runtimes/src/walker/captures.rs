//! Joins each sample to what was captured with it.
//!
//! A capture and its sample are made in one entry to the kernel, during which the thread's user state stands still.
//! Both are stamped by one clock, in a known order. So the sample's capture is its thread's nearest on that side,
//! unless that one was lost.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use perfscope_core::Words;
use rustc_hash::FxHashMap;

use crate::sample::Captured;

/// The most by which a capture follows its sample. A hypervisor can take the CPU away between the two.
pub(super) const MAX_DELAY_NS: u64 = 8_000_000;
/// A thread can be preempted between a uprobe's program and its sample.
const KEPT_NS: u64 = 1_000_000_000;

// As in `walk.h`.
const IS_CUT: u64 = 1;
const IS_INHERITED: u64 = 2;
const FOLLOWS_SAMPLE: u64 = 4;
const HEAD_WORDS: usize = 6;

/// When an event's captures are taken.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Order {
    /// Before its samples, or with their very time.
    Before,
    After,
}

#[derive(Debug, Default)]
pub(crate) struct Capture {
    pub(crate) tag: u32,
    pub(crate) program_counter: u64,
    pub(crate) stack_pointer: u64,
    time_ns: u64,
    flags: u64,
    words: Vec<u64>,
}

impl Capture {
    /// One that was sent as a description: a word of its flags and tag, and then its own.
    pub(crate) fn described(bytes: &[u8]) -> Option<Self> {
        let mut words = Words::new(bytes).iter();
        let first = words.next()?;
        Some(Self {
            tag: first as u32,
            flags: first >> 32,
            words: words.collect(),
            ..Self::default()
        })
    }

    pub(crate) fn captured(&self) -> Captured<'_> {
        Captured { words: &self.words, is_cut: self.flags & IS_CUT != 0 }
    }

    /// Whether it was made by the settings of the process's parent or program.
    pub(crate) fn is_inherited(&self) -> bool {
        self.flags & IS_INHERITED != 0
    }
}

#[derive(Default)]
pub(crate) struct Captures {
    /// By thread, and by whether they follow their samples. Each is in time order.
    threads: FxHashMap<(u32, bool), VecDeque<Capture>>,
    /// Buffers to use again.
    spare: Vec<Vec<u64>>,
    gaps: Vec<RangeInclusive<u64>>,
}

impl Captures {
    pub(super) fn add(&mut self, record: &[u8]) {
        let mut words = Words::new(record).iter();
        let [first, ids, time_ns, program_counter, stack_pointer, _count] =
            [(); HEAD_WORDS].map(|()| words.next().unwrap_or(0));
        let (flags, tag, mut kept) =
            (first >> 32, (ids >> 32) as u32, self.spare.pop().unwrap_or_default());
        kept.clear();
        kept.extend(words);
        let queue = self.threads.entry((ids as u32, flags & FOLLOWS_SAMPLE != 0)).or_default();
        // A capture in an interrupt overtakes the one that it interrupted.
        let place = queue.iter().rposition(|it| it.time_ns <= time_ns).map_or(0, |last| last + 1);
        let capture = Capture { tag, program_counter, stack_pointer, time_ns, flags, words: kept };
        queue.insert(place, capture);
    }

    /// Captures of this time may have been lost.
    pub(super) fn add_gap(&mut self, gap: RangeInclusive<u64>) {
        self.gaps.push(gap);
    }

    pub(crate) fn find(&self, tid: u32, time_ns: u64, order: Order) -> Option<&Capture> {
        let queue = self.threads.get(&(tid, order == Order::After))?;
        let capture = match order {
            Order::Before => {
                queue.get(queue.partition_point(|it| it.time_ns <= time_ns).checked_sub(1)?)?
            }
            Order::After => queue
                .get(queue.partition_point(|it| it.time_ns < time_ns))
                .filter(|it| it.time_ns - time_ns <= MAX_DELAY_NS)?,
        };
        let (first_ns, last_ns) = (capture.time_ns.min(time_ns), capture.time_ns.max(time_ns));
        let is_between = |gap: &RangeInclusive<u64>| {
            first_ns < last_ns && *gap.start() <= last_ns && *gap.end() >= first_ns
        };
        (!self.gaps.iter().any(is_between)).then_some(capture)
    }

    /// Drops what no sample from `time_ns` on can need.
    pub(crate) fn release(&mut self, time_ns: u64) {
        const MAX_SPARE: usize = 4096;
        let (stale_ns, spare) = (time_ns.saturating_sub(KEPT_NS), &mut self.spare);
        // Some samples come late.
        let passed_ns = time_ns.saturating_sub(MAX_DELAY_NS);
        self.threads.retain(|_, queue| {
            let passed = queue.partition_point(|it| it.time_ns < passed_ns).saturating_sub(1);
            spare.extend(queue.drain(..passed).map(|capture| capture.words));
            queue.back().is_some_and(|last| last.time_ns >= stale_ns)
        });
        spare.truncate(MAX_SPARE);
        self.gaps.retain(|gap| *gap.end() >= stale_ns);
    }
}
