//! Who has held one lock lately, as its releases show.
//!
//! A thread far back in a queue is woken by the one just before it, which may have held the lock for no time at all.
//! So a wait is put down to whoever held the lock for the largest part of it.

use super::waits::Holder;

const KEPT: usize = 8;

/// From the release before to the holder's own.
#[derive(Clone, Copy, Debug, Default)]
struct Stretch {
    start_ns: u64,
    end_ns: u64,
    holder: Holder,
}

/// The stretches that are longer than every later one, oldest first. No other can be the longest in a wait.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Handovers {
    stretches: [Stretch; KEPT],
    len: usize,
}

impl Handovers {
    pub(super) fn push(&mut self, time_ns: u64, holder: Holder) {
        let kept = &self.stretches[..self.len];
        let start_ns = kept.last().map_or(0, |last| last.end_ns).min(time_ns);
        self.len = kept.partition_point(|it| it.end_ns - it.start_ns > time_ns - start_ns);
        if self.len == KEPT {
            self.stretches.rotate_left(1);
            self.len -= 1;
        }
        self.stretches[self.len] = Stretch { start_ns, end_ns: time_ns, holder };
        self.len += 1;
    }

    /// Who has held the lock for longest at a time since then, and for how long.
    pub(super) fn longest_since(&self, time_ns: u64) -> Option<(u64, Holder)> {
        let later = self.stretches[..self.len].iter().filter(|it| it.end_ns >= time_ns);
        later.map(|it| (it.end_ns - it.start_ns.max(time_ns), it.holder)).max_by_key(|it| it.0)
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = &Holder> {
        self.stretches[..self.len].iter().map(|it| &it.holder)
    }
}
