//! The stacks of threads that were found blocked. Each is made into a sample, so a runtime needs no code for them.

use perfscope_core::attr::{pmu, sample};
use perfscope_core::{
    Attr, Catalog, CatalogEvent, Decoder, Notice, Origin, Record, Sink, UnderWay, Words,
};
use perfscope_symbols::{Arch, Registers};
use rustc_hash::FxHashMap;

use crate::frames::Frames;
use crate::processes::{Processes, State};
use crate::walker::{Capture, Mirror, Order, Thread};

/// A record has room for no more.
const STACK_BYTES: u64 = 63 << 10;
const MAX_KEPT_BYTES: usize = 16 << 20;

/// Where `struct pt_regs` has the registers of [`Registers::perf_mask`] on x86-64. On arm64 they are in order.
const X86_PLACES: [usize; 17] = [10, 5, 11, 12, 13, 14, 4, 19, 16, 9, 8, 7, 6, 3, 2, 1, 0];

#[derive(Default)]
pub(crate) struct Blocked {
    /// Loaded when the first process needs it. Inside, `None` if that failed.
    reader: Option<Option<Reader>>,
    /// By thread: its count of switches and its stack pointer, and its stack. After a gap all threads are told again.
    kept: FxHashMap<u32, ([u64; 2], Box<[u8]>)>,
    kept_bytes: usize,
}

struct Reader {
    mirror: Mirror,
    attr: Attr,
    decoder: Decoder,
}

impl Blocked {
    /// Gets ready for a process's threads. That takes long enough to overflow a ring, so it is best done before the start.
    pub(crate) fn prepare(&mut self, pid: u32, processes: &mut Processes) {
        let Some(process) = processes.tracked.get(&pid).filter(|it| it.state.is_read()) else {
            return;
        };
        let language = process.build.language;
        self.reader.get_or_insert_with(|| {
            let tell = |cause: perfscope_core::Error| {
                let text =
                    format!("threads that are blocked already have no {language} frames: {cause}");
                processes.notices.push(Notice::new("language_frames_unavailable", text));
            };
            Reader::load().map_err(tell).ok()
        });
    }

    /// The mixed stack of a thread, if it is in a runtime and has stood still until that was read.
    pub(crate) fn stack(
        &mut self,
        (time_ns, found): (u64, &UnderWay<'_>),
        processes: &mut Processes,
        frames: &mut Frames,
        sink: &mut dyn Sink,
    ) -> Option<Words<'_>> {
        if found.switches == 0 || !processes.target.has_thread(found.tid) {
            return None;
        }
        let place = [found.switches, found.stack_pointer];
        if self.kept.get(&found.tid).is_none_or(|(then, _)| *then != place) {
            processes.enlist(found.pid);
            self.prepare(found.pid, processes);
            self.reader.as_mut()?.as_mut()?.read((time_ns, found), processes, frames, sink)?;
            if self.kept_bytes > MAX_KEPT_BYTES {
                (self.kept, self.kept_bytes) = (FxHashMap::default(), 0);
            }
            let stack = frames.stack().as_bytes();
            self.kept_bytes += stack.len() + 64;
            self.kept.insert(found.tid, (place, stack.into()));
        }
        self.kept.get(&found.tid).map(|(_, stack)| Words::new(stack))
    }

    /// Ends a batch.
    pub(crate) fn keep_up(&mut self) {
        if let Some(Some(reader)) = &mut self.reader {
            reader.mirror.drop_copies();
        }
    }
}

impl Reader {
    fn load() -> perfscope_core::Result<Self> {
        let mut attr = Attr::new(pmu::SOFTWARE, 0);
        attr.sample_type = sample::REGS_USER | sample::STACK_USER;
        attr.sample_regs_user = Registers::perf_mask(Arch::host());
        attr.sample_stack_user = STACK_BYTES as u32;
        let catalog = Catalog::new(vec![CatalogEvent::new("blocked", attr)], Origin::default());
        Ok(Self { mirror: Mirror::load()?, attr, decoder: Decoder::new(&catalog)? })
    }

    /// Leaves the stack in `frames`.
    fn read(
        &mut self,
        (time_ns, found): (u64, &UnderWay<'_>),
        processes: &mut Processes,
        frames: &mut Frames,
        sink: &mut dyn Sink,
    ) -> Option<()> {
        let Processes { tracked, symbolizer, walker, .. } = processes;
        tracked.get(&found.pid).filter(|process| process.state.is_read())?;
        let pids = tracked.iter().filter(|(_, it)| it.state.is_read()).map(|(&pid, _)| pid);
        let thread = self.mirror.thread(found, time_ns, pids)?;
        let process = tracked.get_mut(&found.pid)?;
        let captures = match (process.state, walker) {
            (State::Walked { .. }, Some(Ok(walker))) => {
                let settings = walker.settings(found.pid)?;
                Some(self.mirror.walk((found.pid, time_ns), &thread, &settings, &process.memory)?)
            }
            _ => None,
        };
        let capture = captures.as_ref().and_then(|it| it.find(found.tid, u64::MAX, Order::Before));
        // A thread's own data lies just above its stack.
        let to_end = thread.thread_pointer().checked_sub(found.stack_pointer);
        let stack = process
            .memory
            .copy(found.stack_pointer, to_end.unwrap_or(STACK_BYTES).min(STACK_BYTES));
        found.is_unmoved().then_some(())?;

        let record = sample_record(&thread, &stack);
        let Ok(Record::Event(mut event)) = self.decoder.decode(&record) else { return None };
        (event.time_ns, event.cpu, event.pid, event.tid) =
            (time_ns, found.cpu, found.pid, found.tid);
        let walked = (capture.map(Capture::captured), &self.mirror.descriptions);
        process.stack((&event, &self.attr), walked, symbolizer, &mut frames.begin(time_ns, sink))
    }
}

/// A `PERF_RECORD_SAMPLE` from the kernel, with the user registers and stack.
fn sample_record(thread: &Thread, stack: &[u8]) -> Vec<u8> {
    const SAMPLE: u64 = 9;
    const IN_KERNEL: u64 = 1;
    const ABI_64: u64 = 2;
    let (saved, stack) = (thread.registers(), &stack[..stack.len() & !7]);
    let registers = match Arch::host() {
        Arch::X86_64 => X86_PLACES.map(|place| saved[place]).to_vec(),
        _ => saved[..33].to_vec(),
    };
    let len = stack.len() as u64;
    let header = SAMPLE | IN_KERNEL << 32 | (8 * (registers.len() as u64 + 4) + len) << 48;
    let head = [header, ABI_64].into_iter().chain(registers).chain([len]);
    let mut record: Vec<u8> = head.flat_map(u64::to_ne_bytes).collect();
    record.extend_from_slice(stack);
    record.extend(len.to_ne_bytes());
    record
}
