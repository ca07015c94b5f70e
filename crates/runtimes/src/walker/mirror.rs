//! The reader's side of `blocked.c`: the registers of blocked threads, and the copies of pages that its walks read.

use perfscope_core::bpf::Companion;
use perfscope_core::{Result, UnderWay, Words, monotonic_ns};
use rustc_hash::FxHashMap;

use super::{CAPTURE, Captures, DESCRIPTION, Descriptions, Settings};
use crate::memory::Memory;

// `blocked.c` has the same numbers.
const WANTED: u8 = 3;
const PAGE: u64 = 4096;
const MAX_COPIES: usize = 1 << 12;
const THREAD_WORDS: usize = 38;
const JOB_WORDS: usize = size_of::<Settings>() / 8 + THREAD_WORDS;

/// It holds the descriptions of the deepest stack. Any that do not fit are sent by the next run.
const RING_BYTES: u32 = 4 << 20;
/// A walk that wants more pages than this is lost in hostile memory.
const MAX_COPIED_BYTES: usize = 32 << 20;

/// `struct thread`.
#[derive(Clone, Copy)]
pub(crate) struct Thread([u64; THREAD_WORDS]);

impl Thread {
    pub(crate) fn thread_pointer(&self) -> u64 {
        self.0[2]
    }

    /// All of `struct pt_regs`.
    pub(crate) fn registers(&self) -> &[u64] {
        &self.0[4..]
    }
}

pub(crate) struct Mirror {
    companion: Companion,
    threads: FxHashMap<u32, Thread>,
    /// When they were listed, and of which processes.
    listed: (u64, Vec<u32>),
    copies: FxHashMap<u64, Vec<u8>>,
    copied_bytes: usize,
    /// Whose pages those are, and a time before the first was read.
    copied: (u32, u64),
    pub(crate) descriptions: Descriptions,
}

impl Mirror {
    pub(crate) fn load() -> Result<Self> {
        let constants = [("is_arm64", cfg!(target_arch = "aarch64").into())];
        let mut companion = Companion::load(include_bytes!("blocked.o"), &constants, RING_BYTES)?;
        // With nothing to do yet, this only has the kernel check them, which is the slow part.
        companion.visit_tasks("list_threads")?;
        companion.run("walk_thread")?;
        companion.drain(RING_BYTES as usize, |_| {});
        let (threads, listed, copies, copied, descriptions) = Default::default();
        Ok(Self { companion, threads, listed, copies, copied_bytes: 0, copied, descriptions })
    }

    /// A thread that was found blocked at `time_ns`, unless it has run since. The threads of all of `pids` are listed
    /// in one pass.
    pub(crate) fn thread(
        &mut self,
        found: &UnderWay<'_>,
        time_ns: u64,
        pids: impl Iterator<Item = u32>,
    ) -> Option<Thread> {
        if self.listed.0 < time_ns || self.listed.1.binary_search(&found.pid).is_err() {
            self.list(pids);
        }
        self.threads.get(&found.tid).copied().filter(|thread| thread.0[1] == found.switches)
    }

    fn list(&mut self, pids: impl Iterator<Item = u32>) {
        for pid in self.listed.1.drain(..) {
            self.companion.remove::<1>("listed", pid.into());
        }
        self.listed = (monotonic_ns(), pids.collect());
        self.listed.1.sort_unstable();
        for &pid in &self.listed.1 {
            let _ = self.companion.put("listed", pid.into(), [1]);
        }
        let written = self.companion.visit_tasks("list_threads").unwrap_or_default();
        let threads = written.as_chunks::<{ 8 * THREAD_WORDS }>().0.iter().map(|record| {
            let mut words = Words::new(record).iter();
            let thread = Thread(std::array::from_fn(|_| words.next().unwrap_or(0)));
            (thread.0[0] as u32, thread)
        });
        self.threads = threads.collect();
    }

    /// Walks a thread of the process `pid`, by pages that are read after `time_ns`. It gives that one capture.
    pub(crate) fn walk(
        &mut self,
        (pid, time_ns): (u32, u64),
        thread: &Thread,
        settings: &Settings,
        memory: &dyn Memory,
    ) -> Option<Captures> {
        let is_half_full =
            self.copies.len() > MAX_COPIES / 2 || self.copied_bytes > MAX_COPIED_BYTES / 2;
        if self.copied.0 != pid || self.copied.1 < time_ns || is_half_full {
            self.drop_copies();
            self.copied = (pid, monotonic_ns());
        }
        let job: [u64; JOB_WORDS] = [&settings[..], &thread.0[..]].concat().try_into().ok()?;
        self.companion.put("job", 0, job).ok()?;
        let (mut captures, mut wanted) = (Captures::default(), Vec::new());
        loop {
            self.companion.run("walk_thread").ok()?;
            let (epoch, descriptions) = (self.descriptions.epoch(), &mut self.descriptions);
            self.companion.drain(RING_BYTES as usize, |record| match record.first() {
                Some(&CAPTURE) => captures.add(record),
                Some(&DESCRIPTION) => descriptions.add(record),
                Some(&WANTED) => wanted.extend(Words::new(record).get(1)),
                _ => {}
            });
            if descriptions.epoch() != epoch {
                self.companion.put("epoch", 0, [descriptions.epoch()]).ok()?;
            }
            if wanted.is_empty() {
                return Some(captures);
            }
            let before = self.copies.len();
            wanted.drain(..).try_for_each(|key| self.copy(key, memory))?;
            (self.copies.len() > before).then_some(())?;
        }
    }

    /// `None` if there is no room.
    fn copy(&mut self, key: u64, memory: &dyn Memory) -> Option<()> {
        if self.copies.contains_key(&key) {
            return Some(());
        }
        let mut bytes = vec![0; (key % PAGE * PAGE) as usize];
        self.copied_bytes += bytes.len();
        (self.copies.len() < MAX_COPIES && self.copied_bytes <= MAX_COPIED_BYTES).then_some(())?;
        let read = memory.read(key - key % PAGE, &mut bytes);
        let address = read.map_or(0, |()| bytes.as_ptr().expose_provenance() as u64);
        self.companion.put("copies", key, [address]).ok()?;
        self.copies.insert(key, bytes);
        Some(())
    }

    /// The target's pages are not kept for longer than they are needed.
    pub(crate) fn drop_copies(&mut self) {
        for (key, _) in self.copies.drain() {
            self.companion.remove::<1>("copies", key);
        }
        self.copied_bytes = 0;
    }
}
