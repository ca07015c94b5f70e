//! Teaches the eBPF programs the stacks of the samples that they send, so that they need send no more of those.

use std::hash::BuildHasher;

use perfscope_core::attr::sample;
use perfscope_core::bpf::{FrameStep, HeapPrograms, HeapRecord};
use perfscope_core::{Attr, Event, Mapping, Privilege};
use perfscope_symbols::{FrameRule, Registers, Symbolizer};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

/// A process that sends fewer samples is not worth reading the mappings of.
const FIRST_SAMPLES: u32 = 16;
const MAX_PROCESSES: usize = 1 << 16;

#[derive(Debug, Default)]
struct Process {
    space: u64,
    samples: u32,
    is_scanned: bool,
    /// One native stack then stands for many of the language's.
    has_runtime: bool,
}

#[derive(Debug)]
pub(super) struct Teacher {
    symbolizer: Symbolizer,
    processes: FxHashMap<u32, Process>,
    /// The address spaces whose keys have been withdrawn, until the analyzer has been told to forget them.
    pub(super) closed: FxHashSet<u64>,
    /// Those of them whose blocks are yet to be collected.
    pub(super) leaving: Vec<u64>,
    addresses: Vec<u64>,
    frames: Vec<(u64, FrameStep)>,
    /// The stacks of this batch that have been tried. Many samples are on their way before a lesson takes effect.
    tried: FxHashSet<u64>,
}

impl Teacher {
    pub(super) fn new(symbolizer: Symbolizer) -> Self {
        Self {
            symbolizer,
            processes: FxHashMap::default(),
            closed: FxHashSet::default(),
            leaving: Vec::new(),
            addresses: Vec::new(),
            frames: Vec::new(),
            tried: FxHashSet::default(),
        }
    }

    pub(super) fn end_batch(&mut self) {
        self.tried.clear();
        // The analyzer's own symbolizer says the same.
        self.symbolizer.take_notices();
    }

    /// Gives the key that stands for this sample's stack from now on, if it is a new one.
    pub(super) fn teach(
        &mut self,
        programs: &mut HeapPrograms,
        record: &HeapRecord,
        event: &Event<'_>,
        attr: &Attr,
    ) -> Option<u64> {
        let (pid, space) = (record.pid, record.space);
        if self.processes.get(&pid).is_none_or(|process| process.space != space) {
            self.leave(programs, pid);
            (self.processes.len() < MAX_PROCESSES).then_some(())?;
            self.processes.insert(pid, Process { space, ..Process::default() });
        }
        let process = self.processes.get_mut(&pid)?;
        process.samples = process.samples.saturating_add(1);
        if event.has_runtime && !std::mem::replace(&mut process.has_runtime, true) {
            self.withdraw(programs, space);
            return None;
        }
        let is_ready = process.samples > FIRST_SAMPLES && !process.has_runtime;
        (is_ready && !self.closed.contains(&space)).then_some(())?;
        self.frames.clear();
        if !attr.samples(sample::STACK_USER) {
            let is_address = |&word: &u64| Privilege::from_callchain_marker(word).is_none();
            let addresses = event.callchain.iter().filter(is_address).chain([record.at]);
            self.frames.extend(addresses.map(|address| (address, FrameStep::Outermost)));
            return programs.teach(record, &self.frames);
        }
        if !std::mem::replace(&mut process.is_scanned, true) {
            self.symbolizer.scan_process(pid).ok()?;
        }
        let details = event.details();
        let values = details.user_registers.iter();
        let registers = Registers::from_perf(self.symbolizer.arch(), attr.sample_regs_user, values);
        self.addresses.clear();
        self.symbolizer.unwind(pid, &registers, details.user_stack, &mut self.addresses);
        let stack = FxBuildHasher.hash_one((event.tid, &self.addresses));
        self.tried.insert(stack).then_some(())?;
        for (depth, &address) in self.addresses.iter().enumerate() {
            let step = match self.symbolizer.frame_rule(pid, address, depth > 0)? {
                FrameRule::Outermost => FrameStep::Outermost,
                FrameRule::Call { from_frame_pointer, offset, saved_frame_pointer } => {
                    FrameStep::Call { from_frame_pointer, offset, saved_frame_pointer }
                }
            };
            self.frames.push((address, step));
        }
        programs.teach(record, &self.frames)
    }

    /// Other code in the place of what was taught gives the same addresses other names.
    pub(super) fn map(&mut self, programs: &mut HeapPrograms, mapping: &Mapping<'_>) {
        let Some(process) = self.processes.get_mut(&mapping.pid) else { return };
        if mapping.inode.is_some_and(|(_, _, inode)| inode != 0) {
            process.is_scanned = false;
            let (space, end) = (process.space, mapping.start.saturating_add(mapping.len));
            if programs.was_taught(space, mapping.start..end) {
                self.withdraw(programs, space);
            }
        }
    }

    /// Forgets a process, and says whether the kernel may have blocks of it.
    pub(super) fn leave(&mut self, programs: &mut HeapPrograms, pid: u32) -> bool {
        let Some(Process { space, .. }) = self.processes.remove(&pid) else { return false };
        self.symbolizer.exec(pid);
        self.withdraw(programs, space);
        self.leaving.contains(&space)
    }

    fn withdraw(&mut self, programs: &mut HeapPrograms, space: u64) {
        if programs.withdraw(space) && self.closed.insert(space) {
            self.leaving.push(space);
        }
    }
}
