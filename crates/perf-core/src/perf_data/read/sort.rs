//! Time order for a file that holds one ring's records after another's.
//!
//! Records are never sorted one by one. The file is cut into runs that are in order already, and the runs
//! are merged. Runs that do not fit in memory are read again when their turn comes.

use std::fs::File;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::FallocateFlags;

use super::deliver::{Courier, Halt};
use super::records::{damage, kernel_record};
use super::window::{Block, Window};
use crate::attr::sample;
use crate::record::{Header, kind};
use crate::{Catalog, Error, Event, Lane, Loss, Merger, Record, Result, Sink};

/// Past either of these, what waits is delivered, though earlier records may follow.
const MAX_RUNS: usize = 1 << 17;
const MAX_SPILLED_BYTES: u64 = 4 << 30;
/// The memory that runs on disk share for the pieces that they are at.
const PIECES_SIZE: usize = 8 << 20;
const CPU_SLOTS: usize = 1 << 13;

#[derive(Debug, Default)]
struct Run {
    next_ns: Option<u64>,
    block: Option<Block>,
    held: Range<usize>,
    /// What follows `held`, in the recording or in the spill file.
    stored: Range<u64>,
    spilled: bool,
    /// Which file of a folder it is in.
    part: usize,
    /// Where in the recording its next record is, or came from.
    offset: u64,
    /// A gap is a run of its own, so that it is delivered at its start.
    loss: Option<Box<Loss>>,
}

impl Lane for Run {
    #[inline(always)]
    fn next_time(&mut self) -> Option<u64> {
        self.next_ns
    }
}

/// Records from a pipe or a compressed file that wait on disk.
#[derive(Debug, Default)]
struct Spill {
    file: Option<File>,
    end: u64,
    waiting: u64,
}

#[derive(Debug)]
pub(super) struct Sorter {
    runs: Vec<Run>,
    merger: Merger,
    spill: Spill,
    newest_ns: u64,
    /// The newest time when the last round ended. No round after the next has anything earlier.
    round_ns: u64,
    /// Records up to this time are due.
    pub(super) due_ns: Option<u64>,
    /// Where every event's samples have their CPU, if in the same place.
    cpu_at: Option<usize>,
    last_on_cpu: Box<[u64; CPU_SLOTS]>,
    previous_ns: u64,
    /// Which file of a folder is being read.
    pub(super) part: usize,
}

impl Sorter {
    pub(super) fn new(catalog: &Catalog) -> Self {
        const BEFORE_CPU: u64 = sample::IDENTIFIER
            | sample::IP
            | sample::TID
            | sample::TIME
            | sample::ADDR
            | sample::ID
            | sample::STREAM_ID;
        let mut places = catalog.events.iter().map(|event| {
            let before = (event.attr.sample_type & BEFORE_CPU).count_ones() as usize;
            event.attr.samples(sample::CPU).then_some(Header::SIZE + 8 * before)
        });
        Self {
            runs: Vec::new(),
            merger: Merger::default(),
            spill: Spill::default(),
            newest_ns: 0,
            round_ns: 0,
            due_ns: None,
            cpu_at: places.next().flatten().filter(|&at| places.all(|other| other == Some(at))),
            last_on_cpu: Box::new([0; CPU_SLOTS]),
            previous_ns: 0,
            part: 0,
        }
    }

    pub(super) fn end_round(&mut self) {
        self.due_ns = Some(std::mem::replace(&mut self.round_ns, self.newest_ns));
    }

    pub(super) fn is_full(&self) -> bool {
        self.runs.len() >= MAX_RUNS || self.spill.waiting > MAX_SPILLED_BYTES
    }

    /// Takes one run, or one loss, from the front of the window.
    pub(super) fn take(
        &mut self,
        window: &mut Window,
        offset: u64,
        verbatim: bool,
        courier: &mut Courier,
    ) -> Result<()> {
        let (bytes, mut len) = (window.unread(), 0);
        let (mut first_ns, mut last_ns) = (None, 0);
        while let Some((header, record)) = kernel_record(&bytes[len..]) {
            let time_ns = courier.time_ns(record);
            if header.kind == kind::SAMPLE {
                if time_ns < last_ns {
                    break;
                }
                if let Some(cpu) = self.cpu_at.and_then(|at| record.get(at..)?.first_chunk()) {
                    self.last_on_cpu[u32::from_ne_bytes(*cpu) as usize % CPU_SLOTS] = time_ns;
                }
            } else if matches!(header.kind, kind::LOST | kind::LOST_SAMPLES) && len == 0 {
                self.take_loss(header, record, offset, courier);
                if !courier.gives_records {
                    window.at += header.size;
                    return Ok(());
                }
            } else if matches!(header.kind, kind::LOST | kind::LOST_SAMPLES) || time_ns < last_ns {
                break;
            }
            (first_ns, last_ns) = (first_ns.or(Some(time_ns)), time_ns);
            len += header.size;
        }
        let is_in_order = first_ns >= Some(self.previous_ns);
        (self.previous_ns, self.newest_ns) = (last_ns, self.newest_ns.max(last_ns));
        let end = offset + len as u64;
        if let Some(run) =
            self.runs.last_mut().filter(|_| verbatim && is_in_order && !window.may_be_held)
            && run.next_ns.is_some()
            && !run.spilled
            && run.part == self.part
            && run.stored.end == offset
        {
            (run.stored.end, window.at) = (end, window.at + len);
            return Ok(());
        }
        let mut run = Run { next_ns: first_ns, offset, spilled: !verbatim, ..Run::default() };
        run.part = self.part;
        if window.may_be_held {
            (run.block, run.held) = (Some(Arc::clone(&window.block)), window.at..window.at + len);
        } else if verbatim {
            run.stored = offset..end;
        } else {
            run.stored = self.spill.write(&bytes[..len]).map_err(|cause| {
                Error::io("keep records in a temporary file (TMPDIR says where)", cause)
            })?;
        }
        window.at += len;
        self.runs.push(run);
        Ok(())
    }

    fn take_loss(&mut self, header: Header, record: &[u8], offset: u64, courier: &mut Courier) {
        let end_ns = courier.time_ns(record);
        let (count, cpu) = match courier.decoder.decode(record) {
            Ok(Record::Lost { count, cpu }) => (count, cpu),
            other => return courier.tally.skip(offset, other.err()),
        };
        if !courier.tally.is_new_loss(header, end_ns, count) {
            return;
        }
        // The record says when its ring had room again. The gap began after that ring's last sample.
        let start_ns = match cpu {
            Event::UNKNOWN => self.previous_ns,
            cpu => self.last_on_cpu[cpu as usize % CPU_SLOTS],
        };
        let start_ns = if start_ns == 0 { end_ns } else { start_ns.min(end_ns) };
        let loss = Some(Box::new(Loss::new(start_ns, end_ns, cpu, count)));
        self.runs.push(Run { next_ns: Some(start_ns), loss, ..Run::default() });
    }

    /// Delivers what is due. `earlier` are the files of a folder that came before the `current` one.
    pub(super) fn drain(
        &mut self,
        (earlier, current): (&[File], &File),
        courier: &mut Courier,
        sink: &mut dyn Sink,
    ) -> ControlFlow<Halt> {
        let Some(due_ns) = self.due_ns else { return ControlFlow::Continue(()) };
        let piece_size = (PIECES_SIZE / self.runs.len().max(1)).min(128 << 10);
        let spill = &mut self.spill;
        self.merger.drain_bursts(&mut self.runs, due_ns, |run, last_ns| {
            let file = earlier.get(run.part).unwrap_or(current);
            if let Some(loss) = run.loss.take() {
                courier.deliver_loss(*loss, sink);
                run.next_ns = None;
                return ControlFlow::Continue(());
            } else if run.front().is_none() {
                run.read_on(file, spill, piece_size)?;
                run.next_ns = run.front().map(|(_, next)| courier.time_ns(next));
                return ControlFlow::Continue(());
            }
            let flow = run.deliver_held(last_ns, courier, sink);
            match run.front() {
                Some((_, next)) => run.next_ns = Some(courier.time_ns(next)),
                None if run.stored.is_empty() && run.held.is_empty() => *run = Run::default(),
                None => {
                    run.read_on(file, spill, piece_size)?;
                    run.next_ns = run.front().map(|(_, next)| courier.time_ns(next));
                }
            }
            flow
        })?;
        self.runs.retain(|run| run.next_ns.is_some());
        self.due_ns = None;
        ControlFlow::Continue(())
    }
}

impl Run {
    #[inline(always)]
    fn front(&self) -> Option<(Header, &[u8])> {
        kernel_record(self.block.as_ref()?.get(self.held.clone())?)
    }

    /// Delivers the next record, and those after it that it holds up to `last_ns`.
    #[inline(always)]
    fn deliver_held(
        &mut self,
        last_ns: u64,
        courier: &mut Courier,
        sink: &mut dyn Sink,
    ) -> ControlFlow<Halt> {
        let held =
            self.block.as_ref().and_then(|block| block.get(self.held.clone())).unwrap_or_default();
        let (mut rest, mut flow) = (held, ControlFlow::Continue(()));
        // Records that were unpacked have no offsets of their own.
        let offset_of = |used: usize| self.offset + if self.spilled { 0 } else { used as u64 };
        while let Some((header, record)) = kernel_record(rest) {
            let used = held.len() - rest.len();
            if used > 0 && courier.time_ns(record) > last_ns {
                break;
            }
            rest = &rest[header.size..];
            if let halt @ ControlFlow::Break(_) =
                courier.deliver(header, record, offset_of(used), sink)
            {
                flow = halt;
                break;
            }
        }
        let used = held.len() - rest.len();
        (self.offset, self.held.start) = (offset_of(used), self.held.start + used);
        flow
    }

    /// Reads its next piece.
    #[cold]
    fn read_on(&mut self, file: &File, spill: &mut Spill, piece_size: usize) -> ControlFlow<Halt> {
        let file = spill.file.as_ref().filter(|_| self.spilled).unwrap_or(file);
        let start = self.stored.start;
        if self.load(file, piece_size).is_none() {
            self.next_ns = None;
            let error = damage(self.offset, "the file changed while it was read");
            return ControlFlow::Break(Halt::Failed(error));
        }
        if self.spilled {
            spill.release(start..self.stored.start);
        }
        ControlFlow::Continue(())
    }

    /// Reads on, behind the part of a record that it holds, until it has a whole one at least.
    fn load(&mut self, file: &File, piece_size: usize) -> Option<()> {
        let piece = Arc::make_mut(self.block.get_or_insert_default());
        piece.copy_within(self.held.clone(), 0);
        let mut len = self.held.len();
        while kernel_record(&piece[..len]).is_none() {
            let wanted = Header::read(&piece[..len]).map_or(Header::SIZE, |header| header.size);
            let more = wanted.max(piece_size).checked_sub(len)? as u64;
            let more =
                Some(more.min(self.stored.end - self.stored.start)).filter(|&more| more > 0)?;
            piece.resize(len + more as usize, 0);
            file.read_exact_at(&mut piece[len..], self.stored.start).ok()?;
            (self.stored.start, len) = (self.stored.start + more, piece.len());
        }
        self.held = 0..len;
        Some(())
    }
}

impl Spill {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<Range<u64>> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        let start = if self.waiting == 0 { 0 } else { self.end };
        file.write_all_at(bytes, start)?;
        self.end = start + bytes.len() as u64;
        self.waiting += bytes.len() as u64;
        Ok(start..self.end)
    }

    fn release(&mut self, range: Range<u64>) {
        let len = range.end - range.start;
        self.waiting -= len;
        if let Some(file) = &self.file {
            // Where holes cannot be made, the space comes back when the file is closed.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(file, hole, range.start, len);
        }
    }
}
