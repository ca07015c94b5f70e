//! Says whether a `futex` call waits for a lock: by its operation, its address, its stack, or else its value.

use perfscope_core::SideBand;

use super::gil::Interpreters;
use super::kind::Kind;
use super::signs::{self, Sign};
use super::words::{FutexWait, Futexes};
use crate::report::FrameKind;
use crate::{Context, StackId};

/// musl's condition variables have each waiter sleep on a word this near its stack pointer.
const OWN_FRAME_BYTES: u64 = 512;

/// The arguments of a `futex` call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FutexCall {
    pub(super) pid: u32,
    pub(super) arguments: [u64; 3],
}

impl FutexCall {
    pub(super) const WAIT: u32 = 0;
    pub(super) const WAIT_BITSET: u32 = 9;
    /// What the usual three-state mutex holds when it is taken and has waiters.
    pub(super) const CONTENDED: u32 = 2;

    /// From the address, the operation and the value.
    pub(crate) fn new(pid: u32, arguments: [u64; 3]) -> Self {
        Self { pid, arguments }
    }

    pub(super) fn address(self) -> u64 {
        self.arguments[0]
    }

    pub(super) fn operation(self) -> u32 {
        self.arguments[1] as u32 & 127
    }

    pub(super) fn value(self) -> u32 {
        self.arguments[2] as u32
    }

    /// The process, or 0 for a word that others may map.
    pub(super) fn space(self) -> u32 {
        if self.arguments[1] & 128 != 0 { self.pid } else { 0 }
    }

    /// `FUTEX_LOCK_PI` and `FUTEX_LOCK_PI2`.
    pub(super) fn is_pi_wait(self) -> bool {
        matches!(self.operation(), 6 | 13)
    }

    pub(crate) fn is_wait(self) -> bool {
        matches!(self.operation(), Self::WAIT | Self::WAIT_BITSET) || self.is_pi_wait()
    }

    /// `FUTEX_WAKE`, `FUTEX_UNLOCK_PI` and `FUTEX_WAKE_BITSET`.
    pub(crate) fn is_wake(self) -> bool {
        matches!(self.operation(), 1 | 7 | 10)
    }
}

/// A wait for a lock.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Recognized {
    pub(crate) kind: Kind,
    /// Whether the word is the waiter's own, so that its address says nothing of the lock.
    pub(crate) is_parked: bool,
    /// Whether the lock is being taken back after a wait on a condition variable.
    pub(crate) is_retaken: bool,
    /// Whether only the word's value says so. A word whose waiters are then all woken at once is no mutex.
    pub(crate) is_guess: bool,
}

/// What a wait is for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Verdict {
    Lock(Recognized),
    /// Work, another thread, or the time to pass.
    Other,
    /// The frames of this language would tell, and are missing.
    Unsure(&'static str),
}

#[derive(Debug, Default)]
pub(crate) struct Recognizer {
    /// By stack.
    signs: Vec<Option<Sign>>,
    interpreters: Interpreters,
    words: Futexes,
    pub(super) has_met_go: bool,
}

impl Recognizer {
    /// It needs every side-band record.
    pub(crate) fn observe(&mut self, record: &SideBand<'_>) {
        self.interpreters.observe(record);
    }

    /// Judges a wait of the thread `tid`, with its stack and its stack pointer where those are known.
    pub(crate) fn judge(
        &mut self,
        (call, tid): (FutexCall, u32),
        stack: Option<StackId>,
        stack_pointer: Option<u64>,
        cx: &mut Context<'_>,
    ) -> Verdict {
        let plain =
            |kind| Recognized { kind, is_parked: false, is_retaken: false, is_guess: false };
        let guess = |kind| Verdict::Lock(Recognized { is_guess: true, ..plain(kind) });
        if self.interpreters.is_gil(call.pid, call.address(), cx) {
            return Verdict::Lock(plain(Kind::Gil));
        } else if call.is_pi_wait() {
            return Verdict::Lock(plain(Kind::PriorityMutex));
        }
        let is_own_word =
            stack_pointer.map(|top| call.address().wrapping_sub(top) < OWN_FRAME_BYTES);
        let sign = stack.map_or(Sign::Silent, |stack| self.sign(stack, cx));
        match (sign, call.operation(), call.value()) {
            (Sign::Lock { kind, is_parked, is_retaken }, ..) => {
                Verdict::Lock(Recognized { is_parked, is_retaken, ..plain(kind) })
            }
            (Sign::Condition, FutexCall::WAIT, FutexCall::CONTENDED)
                if is_own_word == Some(false) =>
            {
                Verdict::Lock(Recognized { is_retaken: true, ..plain(Kind::Mutex) })
            }
            (Sign::Unsure(language), ..) => Verdict::Unsure(language),
            (Sign::Condition | Sign::Idle, ..) => Verdict::Other,
            (_, FutexCall::WAIT, FutexCall::CONTENDED) if is_own_word == Some(true) => {
                Verdict::Other
            }
            // musl's locks and the robust ones hold their owner or their readers, under a bit for waiters.
            (_, FutexCall::WAIT, 0x8000_0001..=0xbfff_ffff) => Verdict::Lock(plain(Kind::Mutex)),
            // Rust's `RwLock`, held by a writer.
            (_, FutexCall::WAIT_BITSET, 0x7fff_ffff) => Verdict::Lock(plain(Kind::ReadWrite)),
            // Semaphores, and threads that are parked.
            (_, _, 0 | 0x8000_0000 | u32::MAX) => Verdict::Other,
            _ if self.words.is_lock(&FutexWait::new(call.pid, call.arguments), tid) => {
                guess(Kind::Mutex)
            }
            _ => Verdict::Other,
        }
    }

    /// Notes that another thread has ended a wait.
    pub(crate) fn woken(&mut self, call: FutexCall, time_ns: u64) {
        self.words.released(&FutexWait::new(call.pid, call.arguments), time_ns);
    }

    pub(crate) fn forget_stacks(&mut self) {
        self.signs.clear();
    }

    fn sign(&mut self, stack: StackId, cx: &mut Context<'_>) -> Sign {
        if self.signs.len() <= stack.index() {
            self.signs.resize(stack.index() + 1, None);
        }
        *self.signs[stack.index()].get_or_insert_with(|| {
            let entries = cx.stack_entries(stack);
            let user = entries.iter().filter(|entry| !entry.location.is_kernel());
            let frames: Vec<_> = user.take(signs::DEPTH).flat_map(|&it| cx.frames_at(it)).collect();
            self.has_met_go |= frames.first().is_some_and(|leaf| leaf.kind == FrameKind::Go);
            signs::read(&frames)
        })
    }
}
