//! Tells a lock from the other things that threads wait for on a futex, by how the word is used.

use rustc_hash::FxHashMap;

const MAX_WORDS: usize = 1 << 16;
/// `FUTEX_PRIVATE_FLAG` and `FUTEX_CLOCK_REALTIME`.
const OPERATION_FLAGS: u32 = 128 | 256;
const WAIT: u32 = 0;
const LOCK_PI: [u32; 2] = [6, 13];
/// What the usual three-state mutex holds when it is taken and has waiters.
const CONTENDED: u32 = 2;

/// The arguments of a `futex` call that blocked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FutexWait {
    word: (u32, u64),
    operation: u32,
    value: u32,
}

impl FutexWait {
    pub(crate) fn new(pid: u32, [address, operation, value]: [u64; 3]) -> Self {
        let operation = operation as u32 & !OPERATION_FLAGS;
        Self { word: (pid, address), operation, value: value as u32 }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Word {
    value: u32,
    waiter: u32,
    several_waiters: bool,
    released_ns: Option<u64>,
}

#[derive(Debug, Default)]
pub(crate) struct Futexes(FxHashMap<(u32, u64), Word>);

impl Futexes {
    /// Notes a wait, and says whether it is for a lock.
    ///
    /// A lock's word comes back to the value that was waited on before. A condition variable's or a
    /// barrier's counts on, a semaphore's is 0, and a parked thread has a word to itself.
    pub(crate) fn is_lock(&mut self, wait: &FutexWait, tid: u32) -> bool {
        if self.0.len() >= MAX_WORDS {
            self.0.clear();
        }
        let fresh = Word { value: wait.value, waiter: tid, ..Word::default() };
        let word = self.0.entry(wait.word).or_insert(fresh);
        if word.value != wait.value {
            *word = fresh;
        }
        word.several_waiters |= word.waiter != tid;
        let came_back = word.released_ns.is_some();
        match wait.value {
            _ if LOCK_PI.contains(&wait.operation) => true,
            0 => false,
            CONTENDED => wait.operation == WAIT || came_back,
            _ => came_back && word.several_waiters,
        }
    }

    /// Notes that a task ended the wait, and gives the time of the release before.
    pub(crate) fn released(&mut self, wait: &FutexWait, time_ns: u64) -> Option<u64> {
        let word = self.0.get_mut(&wait.word).filter(|word| word.value == wait.value)?;
        word.released_ns.replace(time_ns)
    }
}
