//! The flight recorder: recent events in bounded memory, written out when something is slow.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};

use perfscope_base::files::Place;
use perfscope_core::{
    Catalog, Decoder, Error, Event, LanguageFrame, Loss, Mapping, Notice, Record, Result, SideBand,
    Words,
};

use super::Recorder;
use crate::engine::recorder::machine::{Identities, Identity};
use crate::engine::recorder::standing::Standing;
use crate::engine::recorder::unmoved::{Found, Unmoved};
use crate::engine::recorder::{MAX_NOTICES, numbered, refuse_pulled};
use crate::{Context, Tap};

/// Memory is taken and given back in this many parts.
const CHUNKS: usize = 32;

/// A [`Tap`] that writes a recording when the analyzer [marks something as slow](Context::mark_slow).
///
/// The recording has the slow span and the time before it, so a replay shows the same pair in its context.
///
/// ```no_run
/// use perfscope_analyzers::{Collected, Run, record::FlightRecorder, requests::Syscalls};
///
/// let run = Run::new(perfscope_core::Target::machine()).tap(Box::new(FlightRecorder::new("slow.data")));
/// run.live(&mut Syscalls::new().slower_than_ns(100_000_000), &mut Collected::default())?;
/// # Ok::<(), perfscope_core::Error>(())
/// ```
#[must_use]
pub struct FlightRecorder {
    path: PathBuf,
    before_ns: u64,
    size: usize,
    count: u64,
    written: u64,
    has_ended: bool,
    /// `None` once the last snapshot is written.
    memory: Option<Memory>,
}

impl std::fmt::Debug for FlightRecorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FlightRecorder").finish_non_exhaustive()
    }
}

struct Memory {
    catalog: Catalog,
    /// `None` for a source that has no perf records.
    decoder: Option<Decoder>,
    /// What held before the oldest chunk.
    past: Past,
    identities: Identities,
    full: VecDeque<Chunk>,
    filling: Chunk,
    start_ns: Option<u64>,
    /// Everything later is still held.
    forgotten_ns: Option<u64>,
    /// The gaps that began before that, and end after it.
    open_gaps: Vec<Loss>,
    /// The source's first notices, which may bear on any later time.
    notices: Vec<Notice>,
}

/// The names and mappings that hold at some time, and the threads that have been blocked since before the run.
#[derive(Clone)]
struct Past {
    standing: Standing,
    unmoved: Option<Unmoved>,
}

impl Past {
    fn take_in(&mut self, chunk: &Chunk, item: &Item, decoder: Option<&Decoder>) {
        if let Some(record) = chunk.side_band(item) {
            self.standing.observe(&record);
            self.unmoved.iter_mut().for_each(|unmoved| unmoved.side_band(&record));
        } else if let Some(unmoved) = &mut self.unmoved {
            match item {
                Item::Lost(loss) if !loss.side_band => unmoved.lost(),
                _ => chunk.event(item, decoder).iter().flatten().for_each(|it| unmoved.event(it)),
            }
        }
    }
}

#[derive(Default)]
struct Chunk {
    items: Vec<(u64, Item)>,
    bytes: Vec<u8>,
    size: usize,
}

/// Whatever has no fixed size is a range of the chunk's bytes.
enum Item {
    Record {
        index: u32,
        bytes: Range<u32>,
        /// Its mixed stack follows, up to here.
        end: u32,
    },
    /// With its payload and its callchain.
    Event(Box<(Event<'static>, [Range<u32>; 2])>),
    /// With its name or path, and its build id.
    SideBand(Box<(SideBand<'static>, [Range<u32>; 2])>),
    UnderWay(Box<Found>),
    Lost(Box<Loss>),
}

impl Chunk {
    fn keep(&mut self, bytes: &[u8]) -> Range<u32> {
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(bytes);
        self.size += bytes.len();
        start..self.bytes.len() as u32
    }

    fn get(&self, range: &Range<u32>) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }

    fn side_band<'a>(&'a self, item: &'a Item) -> Option<SideBand<'a>> {
        match item {
            Item::SideBand(kept) => {
                let (record, [text, id]) = &**kept;
                with_text(record, self.get(text), self.get(id))
            }
            Item::UnderWay(found) => Some(found.record()),
            _ => None,
        }
    }

    fn event<'a>(&'a self, item: &Item, decoder: Option<&'a Decoder>) -> Result<Option<Event<'a>>> {
        match (item, decoder) {
            (Item::Record { index, bytes, end }, Some(decoder)) => {
                let Record::Event(mut event) = decoder.decode(self.get(bytes))? else {
                    return Ok(None);
                };
                event.index = *index as usize;
                event.mixed_stack = Words::new(self.get(&(bytes.end..*end)));
                Ok(Some(event))
            }
            (Item::Event(kept), _) => {
                let (mut event, [payload, callchain]) = (**kept).clone();
                (event.payload, event.callchain) =
                    (self.get(&payload), Words::new(self.get(&callchain)));
                Ok(Some(event))
            }
            _ => Ok(None),
        }
    }
}

/// The same record with other bytes as its name or path, and as its build id. Raw records are not kept.
fn with_text<'a>(record: &SideBand<'_>, text: &'a [u8], id: &'a [u8]) -> Option<SideBand<'a>> {
    Some(match *record {
        SideBand::Name { pid, tid, exec, .. } => SideBand::Name { pid, tid, name: text, exec },
        SideBand::Map(map) => {
            let mut copy = Mapping::default();
            (copy.pid, copy.tid, copy.executable) = (map.pid, map.tid, map.executable);
            (copy.start, copy.len, copy.file_offset) = (map.start, map.len, map.file_offset);
            (copy.inode, copy.inode_generation) = (map.inode, map.inode_generation);
            copy.digest = map.digest;
            (copy.path, copy.build_id) = (text, Some(id).filter(|id| !id.is_empty()));
            SideBand::Map(copy)
        }
        SideBand::KernelSymbol { address, len, removed, .. } => {
            SideBand::KernelSymbol { address, len, name: text, removed }
        }
        SideBand::Fork { pid, tid, parent_pid, parent_tid } => {
            SideBand::Fork { pid, tid, parent_pid, parent_tid }
        }
        SideBand::LanguageFrame(LanguageFrame { number, language, line, .. }) => {
            SideBand::LanguageFrame(LanguageFrame::new(number, language, text, id, line))
        }
        SideBand::Exit { pid, tid } => SideBand::Exit { pid, tid },
        SideBand::Switch { pid, tid, cpu, out, preempted, other_tid } => {
            SideBand::Switch { pid, tid, cpu, out, preempted, other_tid }
        }
        SideBand::Throttle { started } => SideBand::Throttle { started },
        SideBand::Membership { tid, member } => SideBand::Membership { tid, member },
        _ => return None,
    })
}

impl Memory {
    fn push(&mut self, time_ns: u64, item: Item, limit: usize) {
        let boxed = match item {
            Item::Record { .. } => 0,
            _ => size_of::<(Event<'_>, SideBand<'_>)>(),
        };
        self.filling.size += size_of::<(u64, Item)>() + boxed;
        self.filling.items.push((time_ns, item));
        if self.filling.size >= limit / CHUNKS {
            let next =
                if self.full.len() + 1 < CHUNKS { Chunk::default() } else { self.forget_oldest() };
            self.full.push_back(std::mem::replace(&mut self.filling, next));
        }
    }

    /// Gives its memory to use again.
    fn forget_oldest(&mut self) -> Chunk {
        let mut chunk = self.full.pop_front().unwrap_or_default();
        for (time_ns, item) in &chunk.items {
            self.forgotten_ns = self.forgotten_ns.max(Some(*time_ns));
            self.past.take_in(&chunk, item, self.decoder.as_ref());
            if let Item::Lost(loss) = item {
                self.open_gaps.push(**loss);
            }
        }
        self.open_gaps.retain(|loss| Some(loss.end_ns) > self.forgotten_ns);
        chunk.items.clear();
        chunk.bytes.clear();
        Chunk { size: 0, ..chunk }
    }

    /// Returns the number of events.
    fn write(&self, path: &Path, span: Range<u64>) -> Result<u64> {
        let chunks = self.full.iter().chain([&self.filling]);
        let mut items =
            chunks.flat_map(|chunk| chunk.items.iter().map(move |item| (chunk, item))).peekable();
        let (mut past, mut open_gaps) = (self.past.clone(), self.open_gaps.clone());
        open_gaps.retain(|loss| loss.end_ns > span.start);
        while let Some((chunk, (_, item))) =
            items.next_if(|(_, (time_ns, _))| *time_ns < span.start.max(1))
        {
            past.take_in(chunk, item, self.decoder.as_ref());
            match item {
                Item::Lost(loss) if loss.end_ns > span.start => open_gaps.push(**loss),
                _ => {}
            }
        }
        let mut catalog = self.catalog.clone();
        past.standing.update(&mut catalog.origin);
        let mut recorder = Recorder::new(path);
        recorder.begin(&catalog)?;
        past.standing.repeat(|record| recorder.side_band(0, record))?;
        recorder.started(span.start)?;
        self.notices.iter().try_for_each(|notice| recorder.notice(notice))?;
        open_gaps.iter().try_for_each(|loss| recorder.lost(loss))?;
        if let Some(unmoved) = &past.unmoved {
            unmoved.repeat(|record| recorder.side_band(span.start, record))?;
        }
        let mut events = 0;
        for (chunk, (time_ns, item)) in items {
            if let Some(event) = chunk.event(item, self.decoder.as_ref())? {
                recorder.event(&event)?;
                events += 1;
            } else if let Some(record) = chunk.side_band(item) {
                recorder.side_band(*time_ns, &record)?;
            } else if let Item::Lost(loss) = item {
                recorder.lost(loss)?;
            }
        }
        recorder.close(span.end).map(|()| events)
    }
}

impl FlightRecorder {
    /// Keeps 64 MiB of events, and writes one file that begins two seconds before the slow span.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            before_ns: 2_000_000_000,
            size: 64 << 20,
            count: 1,
            written: 0,
            has_ended: false,
            memory: None,
        }
    }

    /// How long before the slow span the recording begins.
    pub fn before_ns(self, before_ns: u64) -> Self {
        Self { before_ns, ..self }
    }

    /// About how many bytes of events are kept, from 64 KiB to 64 GiB.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { size: bytes.clamp(64 << 10, 64 << 30).try_into().unwrap_or(usize::MAX), ..self }
    }

    /// Writes up to this many files: `FILE`, `FILE.1` and so on.
    pub fn max_files(self, count: u64) -> Self {
        Self { count: count.max(1), ..self }
    }
}

impl Tap for FlightRecorder {
    fn begin(&mut self, catalog: &Catalog) -> Result<()> {
        refuse_pulled(catalog)?;
        // A path that cannot be written must not come to light only once the rare event is here.
        let tried = match self.path.is_dir() {
            true => Err(std::io::ErrorKind::IsADirectory.into()),
            false => Place::of(&self.path).and_then(|place| place.scratch()),
        };
        tried.map_err(|cause| Error::io(format!("create {}", self.path.display()), cause))?;
        self.memory = Some(Memory {
            catalog: catalog.clone(),
            decoder: Decoder::new(catalog).ok(),
            past: Past { standing: Standing::new(catalog)?, unmoved: Unmoved::new(catalog) },
            identities: Identities::default(),
            full: VecDeque::new(),
            filling: Chunk::default(),
            start_ns: None,
            forgotten_ns: None,
            open_gaps: Vec::new(),
            notices: Vec::new(),
        });
        Ok(())
    }

    fn started(&mut self, start_ns: u64) -> Result<()> {
        self.memory.iter_mut().for_each(|memory| memory.start_ns = Some(start_ns));
        Ok(())
    }

    #[inline]
    fn event(&mut self, event: &Event<'_>) -> Result<()> {
        let Some(memory) = &mut self.memory else { return Ok(()) };
        memory.start_ns.get_or_insert(event.time_ns);
        let chunk = &mut memory.filling;
        let item = match event.record().filter(|_| memory.decoder.is_some()) {
            Some(record) => Item::Record {
                index: event.index as u32,
                bytes: chunk.keep(record),
                end: chunk.keep(event.mixed_stack.as_bytes()).end,
            },
            None => {
                let mut copy =
                    Event::new(event.index, event.time_ns, event.cpu, event.pid, event.tid, &[]);
                (copy.ip, copy.privilege) = (event.ip, event.privilege);
                (copy.address, copy.period) = (event.address, event.period);
                Item::Event(Box::new((
                    copy,
                    [chunk.keep(event.payload), chunk.keep(event.callchain.as_bytes())],
                )))
            }
        };
        memory.push(event.time_ns, item, self.size);
        Ok(())
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) -> Result<()> {
        let Some(memory) = &mut self.memory else { return Ok(()) };
        if let SideBand::UnderWay(thread) = record {
            let found = Found::new(thread);
            memory.filling.size += found.stack_bytes();
            memory.push(time_ns, Item::UnderWay(Box::new(found)), self.size);
            return Ok(());
        }
        // By the time of a snapshot the file may be another build.
        let identity = memory.identities.of(time_ns, record, &memory.catalog.origin);
        let record = &Identity::apply(&identity, record);
        let Some(bare) = with_text(record, &[], &[]) else { return Ok(()) };
        if time_ns == 0 && memory.start_ns.is_none() {
            memory.past.standing.observe(record);
            return Ok(());
        }
        let texts = match *record {
            SideBand::Name { name, .. } | SideBand::KernelSymbol { name, .. } => [name, &[]],
            SideBand::Map(map) => [map.path, map.build_id.unwrap_or_default()],
            SideBand::LanguageFrame(frame) => [frame.name, frame.file],
            _ => [&[][..]; 2],
        };
        let item = Item::SideBand(Box::new((bare, texts.map(|text| memory.filling.keep(text)))));
        memory.push(time_ns, item, self.size);
        Ok(())
    }

    fn lost(&mut self, loss: &Loss) -> Result<()> {
        if let Some(memory) = &mut self.memory {
            memory.push(loss.start_ns, Item::Lost(Box::new(*loss)), self.size);
        }
        Ok(())
    }

    fn notice(&mut self, notice: &Notice) -> Result<()> {
        if let Some(memory) =
            self.memory.as_mut().filter(|memory| memory.notices.len() < MAX_NOTICES)
        {
            memory.notices.push(notice.clone());
        }
        Ok(())
    }

    fn slow(&mut self, span: Range<u64>, cx: &mut Context<'_>) -> Result<()> {
        let Some(memory) = &self.memory else { return Ok(()) };
        let wanted_ns = span.start.saturating_sub(self.before_ns).max(memory.start_ns.unwrap_or(0));
        let from_ns = wanted_ns.max(memory.forgotten_ns.unwrap_or(0));
        let path = numbered(&self.path, self.written);
        let events = memory.write(&path, from_ns..cx.span().end.max(from_ns))?;
        let seconds = |from_ns: u64, to_ns: u64| to_ns.saturating_sub(from_ns) as f64 / 1e9;
        let reach = if from_ns > span.start {
            "its start had already left memory, so a replay will not show it; raise --snapshot-size"
                .into()
        } else if from_ns > wanted_ns {
            format!(
                "memory held only the {:.3} s before it; raise --snapshot-size",
                seconds(from_ns, span.start)
            )
        } else {
            format!("they begin {:.3} s before it", seconds(from_ns, span.start))
        };
        let (path, took) = (path.display(), seconds(span.start, span.end));
        let wrote = format!("wrote {events} events to {path} for what took {took:.6} s");
        if from_ns > wanted_ns.min(span.start) {
            // A quiet run drops the notices that tell of files, and this one bears on results.
            cx.notice(Notice::progress("wrote", wrote));
            cx.notice(Notice::new("snapshot_short", format!("{path}: {reach}")));
        } else {
            cx.notice(Notice::progress("wrote", format!("{wrote}; {reach}")));
        }
        self.written += 1;
        self.memory.take_if(|_| self.written == self.count);
        Ok(())
    }

    fn flush(&mut self, _until_ns: u64) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self, _cx: &mut Context<'_>) -> Result<()> {
        self.has_ended = true;
        Ok(())
    }

    fn take_notices(&mut self) -> Vec<Notice> {
        let is_unused = std::mem::take(&mut self.has_ended) && self.written == 0;
        let text = || format!("nothing was that slow, so {} was not written", self.path.display());
        is_unused.then(|| Notice::new("snapshot_unused", text())).into_iter().collect()
    }
}
