//! The programs that follow a heap's blocks. `programs/heap.c` has the same numbers and words.

mod lessons;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::lessons::FrameStep;
use self::lessons::{Lessons, mix};
use super::loader::{Settings, too_much_for_kernel};
use super::maps::RawMap;
use super::uprobes::{Table, Uprobes};
use crate::live::wiring::CgroupHook;
use crate::{
    Error, ErrorKind, EventRequest, LiveBuilder, LiveSource, Result, Target, Unwind, UprobeTrial,
    Words,
};

const MAX_BLOCKS: u32 = 1 << 17;
const MAX_SUMS: u32 = 1 << 16;
const LEAST_THREADS: u32 = 1 << 14;
const MAX_CGROUPS: u32 = 1 << 15;
const RING_BYTES: u32 = 16 << 20;

const CGROUP: u64 = 1 << 63;
const AWAITS_SAMPLE: u64 = 1 << 8;
const IS_ON: u64 = 0;
const TELLS_MISSES: u64 = 1;
/// A thread is three words and then its calls, each of which begins with its shape.
const CALL_WORDS: usize = 16;
const THREAD_WORDS: usize = 3 + 6 * CALL_WORDS;
const HAS_LEFT: u64 = 0x40;

/// What a [`HeapRecord`] tells.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum HeapStep {
    /// The block at `address` has `size` bytes.
    Allocated,
    /// The block at `address` was freed. It may be one that was never told.
    Freed,
    /// A `realloc` of the block at `address` began.
    Resizing,
    /// It has freed that block.
    Resized,
    /// It has left that block as it was.
    Unresized,
    /// The site whose key is `address` allocated `objects` blocks with `size` bytes in all, and they were freed.
    Paired,
    /// The process freed blocks without naming them.
    Discarded,
}

/// A change to a heap.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HeapRecord {
    /// What happened.
    pub step: HeapStep,
    /// When, or 0 for a sum.
    pub time_ns: u64,
    /// The process.
    pub pid: u32,
    /// The thread, or 0 for what was kept in the kernel.
    pub tid: u32,
    /// It differs between address spaces.
    pub space: u64,
    /// See [`HeapStep`].
    pub address: u64,
    /// See [`HeapStep`].
    pub size: u64,
    /// See [`HeapStep`].
    pub objects: u64,
    /// Where it happened: a key that [`HeapPrograms::teach`] gave, which has its top bit set, or else an address.
    pub at: u64,
    /// Whether the thread's next sample has its stack.
    pub awaits_sample: bool,
    lesson: u64,
}

impl HeapRecord {
    /// Whether [`HeapPrograms::teach`] may spare the next such call its sample.
    pub fn is_teachable(&self) -> bool {
        self.lesson != 0
    }

    fn new(step: HeapStep, [time_ns, ids, space, address, size, at]: [u64; 6]) -> Self {
        let (pid, tid) = (ids as u32, (ids >> 32) as u32);
        let (objects, awaits_sample, lesson) = (1, false, 0);
        Self { step, time_ns, pid, tid, space, address, size, objects, at, awaits_sample, lesson }
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        use HeapStep::{Allocated, Discarded, Freed, Paired, Resized, Resizing, Unresized};
        let mut words = Words::new(bytes).iter();
        let [time_ns, ids, what, address, size, at, space, lesson] =
            [(); 8].map(|()| words.next().unwrap_or(0));
        let steps = [Allocated, Freed, Resizing, Resized, Unresized, Paired, Discarded];
        let step = *steps.get((what & !AWAITS_SAMPLE) as usize)?;
        let record = Self::new(step, [time_ns, ids, space, address, size, at]);
        Some(Self { awaits_sample: what & AWAITS_SAMPLE != 0, lesson, ..record })
    }
}

/// What the programs could not do since they were last drained.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HeapShortfall {
    /// Records that had no room in the ring.
    pub lost: u64,
    /// Calls whose blocks could not be seen.
    pub unseen: u64,
    /// Whether blocks had no room in the table, and were told.
    pub was_full: bool,
}

/// The programs for the events of returns, frees and calls.
#[derive(Clone, Debug)]
pub struct HeapHooks(Arc<[OwnedFd; 3]>);

impl HeapHooks {
    /// Runs them on those three events, in that order, for as long as the trials are kept.
    pub fn attach<'a>(&self, trials: impl IntoIterator<Item = &'a UprobeTrial>) -> Result<()> {
        trials.into_iter().zip(&*self.0).try_for_each(|(trial, program)| trial.run(program))
    }
}

/// Matches an allocator's calls in the kernel, and keeps there the blocks whose stacks it has been taught.
///
/// This is the kernel's half of `--malloc`. To follow a heap, use `perfscope_analyzers::memory`.
pub struct HeapPrograms {
    uprobes: Uprobes,
    hooks: HeapHooks,
    switches: RawMap,
    named: Arc<RawMap>,
    threads: Table<THREAD_WORDS>,
    blocks: RawMap,
    sums: RawMap,
    /// The space, bytes and objects of each sum, as it was last read.
    summed: FxHashMap<u64, [u64; 3]>,
    lessons: Lessons,
}

impl std::fmt::Debug for HeapPrograms {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HeapPrograms").finish_non_exhaustive()
    }
}

impl HeapPrograms {
    /// Loads them, switched off. With `sample_bytes` or without `unwind`, every block that is followed is told.
    pub fn load(
        target: &Target,
        unwind: Option<Unwind>,
        sample_bytes: Option<u32>,
        free_stacks: bool,
    ) -> Result<Self> {
        let mut settings = Settings::new()?;
        if !cfg!(target_arch = "x86_64") {
            let text = "the eBPF programs for heaps are for x86-64";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let unwind = unwind.filter(|_| sample_bytes.is_none());
        let lessons = Lessons::configure(&mut settings, unwind);
        settings.set("sample_bytes", sample_bytes.unwrap_or(0));
        settings.set("free_stacks", free_stacks);
        settings.set("target", if target.cgroups.is_empty() { 0u8 } else { 2 });
        settings.set("ignored_pid", std::process::id());
        let threads = 2 * u32::from(rustix::system::sysinfo().procs);
        settings.size("threads", threads.max(LEAST_THREADS));
        settings.size("named", if target.cgroups.is_empty() { 1 } else { MAX_CGROUPS });
        settings.size("blocks", if lessons || sample_bytes.is_some() { MAX_BLOCKS } else { 1 });
        settings.size("sums", if lessons { MAX_SUMS } else { 1 });
        settings.size("ring", RING_BYTES);
        let programs = Self::open(&settings, unwind)
            .map_err(|error| too_much_for_kernel(error, "the programs for heaps", "5.10"))?;
        programs.switches.put(TELLS_MISSES, &[sample_bytes.is_none().into()])?;
        Ok(programs)
    }

    fn open(settings: &Settings, unwind: Option<Unwind>) -> Result<Self> {
        let mut uprobes = Uprobes::open(include_bytes!("../objects/heap.o"), settings)?;
        let programs =
            [uprobes.load("on_return")?, uprobes.load("on_free")?, uprobes.load("on_call")?];
        Ok(Self {
            hooks: HeapHooks(Arc::new(programs)),
            switches: uprobes.take_map("switches")?,
            named: Arc::new(uprobes.take_map("named")?),
            threads: uprobes.take_table("threads")?,
            blocks: uprobes.take_map("blocks")?,
            sums: uprobes.take_map("sums")?,
            summed: FxHashMap::default(),
            lessons: Lessons::new(uprobes.take_map("rules")?, uprobes.take_map("sites")?, unwind),
            uprobes,
        })
    }

    /// What has to be attached to the probes.
    pub fn hooks(&self) -> HeapHooks {
        self.hooks.clone()
    }

    /// Opens the source of the samples, and keeps the programs up with its cgroups.
    pub fn open_source(
        &self,
        mut builder: LiveBuilder,
        requests: &[EventRequest],
    ) -> Result<LiveSource> {
        let named = Arc::clone(&self.named);
        builder.on_cgroup = Some(CgroupHook(Arc::new(move |inode, is_there| match is_there {
            true => named.put(CGROUP | inode, &[1]),
            false => named.remove(CGROUP | inode),
        })));
        let source = builder.open(requests)?;
        for cgroup in &source.watched.cgroups {
            self.named.put(CGROUP | cgroup.inode, &[1])?;
        }
        Ok(source)
    }

    /// Starts or stops all three at once.
    pub fn switch(&self, is_on: bool) -> Result<()> {
        self.switches.put(IS_ON, &[is_on.into()])
    }

    /// Hands over the records that have been sent, nearly in the order of their times.
    pub fn drain(&mut self, mut each: impl FnMut(HeapRecord)) -> HeapShortfall {
        let tally =
            self.uprobes.drain(|bytes| HeapRecord::read(bytes).into_iter().for_each(&mut each));
        HeapShortfall { lost: tally.lost, unseen: tally.own[0], was_full: tally.own[1] > 0 }
    }

    /// Takes the blocks out of the kernel, so that their frees will be told, and gives what was summed since the last call.
    pub fn collect(&mut self, mut each: impl FnMut(HeapRecord)) -> Result<()> {
        if !self.lessons.has_begun() {
            return Ok(());
        }
        self.blocks.read(true, |words| {
            if let Ok(block) = words.try_into() {
                each(HeapRecord::new(HeapStep::Allocated, block));
            }
        })?;
        self.sums.read(false, |words| {
            let &[pid, space, site, at, bytes, objects] = words else { return };
            let before = self.summed.entry(mix(site, at)).or_insert([space, 0, 0]);
            // A program adds the bytes first.
            if objects > before[2] {
                let size = bytes.wrapping_sub(before[1]);
                let sum = HeapRecord::new(HeapStep::Paired, [0, pid, space, site, size, at]);
                each(HeapRecord { objects: objects - before[2], ..sum });
                *before = [space, bytes, objects];
            }
        })
    }

    /// Has the programs know the stack of `record`'s sample from now on, and gives its key unless they cannot or
    /// already do. Where they follow frame pointers, only the frames' addresses matter.
    pub fn teach(&mut self, record: &HeapRecord, frames: &[(u64, FrameStep)]) -> Option<u64> {
        self.lessons.teach(record.space, record.lesson, frames)
    }

    /// Whether a stack that was taught runs through these addresses.
    pub fn was_taught(&self, space: u64, addresses: Range<u64>) -> bool {
        self.lessons.has_addresses(space, addresses)
    }

    /// Takes back what was taught of an address space, and says whether there was anything.
    pub fn withdraw(&mut self, space: u64) -> bool {
        self.lessons.withdraw(space)
    }

    /// Drops the sums of a space that has been withdrawn, and collected since.
    pub fn drop_sums(&mut self, space: u64) {
        for (key, _) in self.summed.extract_if(|_, sum| sum[0] == space) {
            // It fails only for what is gone already.
            let _ = self.sums.remove(key);
        }
    }

    /// Forgets a thread, and gives the number of its calls that jumped out of sight.
    pub fn end_thread(&mut self, tid: u32) -> u64 {
        let key = u64::from(tid);
        let Ok(thread) = self.threads.get(&key, 0) else { return 0 };
        let _ = self.threads.remove(&key);
        let calls = thread[3..].chunks(CALL_WORDS).take(thread[2] as usize);
        calls.filter(|call| call[0] & HAS_LEFT != 0).count() as u64
    }
}
