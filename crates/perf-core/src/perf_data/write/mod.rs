//! Writes perf.data that perf reads, and that we read back exactly.

mod encode;
mod head;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use zstd::stream::write::Encoder;

use self::encode::Stored;
use self::head::Head;
use super::fields::{Fields, Put};
use super::note::{MAX_PIECE, Note};
use super::{feature, user_kind};
use crate::attr::{flag, read};
use crate::record::{Header, kind};
use crate::{
    Catalog, CatalogEvent, Decoder, Error, Event, Loss, Mapping, Notice, Result, SideBand, Snapshot,
};

/// Records are written once there are this many bytes of them.
const BUFFER_SIZE: usize = 256 << 10;
const KERNEL_NAME: &[u8] = b"[kernel.kallsyms]";

/// Options for a [`Writer`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WriterBuilder {
    compression: Option<i32>,
    pipe_mode: bool,
    command_line: Vec<String>,
    printk_formats: Vec<u8>,
}

impl WriterBuilder {
    /// Compresses the records with zstd at this level, from 1 to 22.
    pub fn compress(self, level: impl Into<Option<i32>>) -> Self {
        Self { compression: level.into(), ..self }
    }

    /// Writes perf's pipe mode, which never seeks. Anything but a regular file gets it anyway.
    pub fn pipe_mode(self, pipe_mode: bool) -> Self {
        Self { pipe_mode, ..self }
    }

    /// The command that made the recording, for `report --header`.
    pub fn command_line(self, words: impl IntoIterator<Item = String>) -> Self {
        Self { command_line: words.into_iter().collect(), ..self }
    }

    /// The text of tracefs's `printk_formats`, for events that point to the kernel's strings.
    pub fn printk_formats(self, text: Vec<u8>) -> Self {
        Self { printk_formats: text, ..self }
    }

    /// Writes the description of the events to an empty file or a pipe. Messages call it `name`.
    pub fn create(&self, file: File, name: &str, catalog: &Catalog) -> Result<Writer> {
        if catalog.events.is_empty() {
            return Err(Error::usage("there are no events to record"));
        }
        let compressor = match self.compression {
            None => None,
            Some(level @ 1..=22) => Some(
                Encoder::new(Vec::new(), level).map_err(|cause| Error::io("compress", cause))?,
            ),
            Some(level) => {
                return Err(Error::usage(format!("zstd has levels 1 to 22, not {level}")));
            }
        };
        let pipe_mode = self.pipe_mode || !file.metadata().is_ok_and(|about| about.is_file());
        let stored = encode::plan(catalog);
        let head = Head::new(catalog, &stored, self);
        let start = match pipe_mode {
            true => head.pipe_start(catalog, &stored),
            false => head.file_start(catalog, &stored),
        };
        let is_kernel =
            |path: &[u8]| path.starts_with(b"[") || path.windows(3).any(|part| part == b".ko");
        let known = catalog.origin.build_ids.iter();
        let counts_threads = catalog.events.iter().any(|event| event.attr.has(flag::INHERIT_STAT));
        let is_alone = |event: &CatalogEvent| event.attr.read_format & read::GROUP == 0;
        let has_counts = counts_threads && catalog.events.iter().all(is_alone);
        let mut writer = Writer {
            counts: has_counts.then(|| Decoder::new(catalog).ok()).flatten(),
            out: Out { file, name: name.into(), written: 0, failed: false },
            build_ids: known
                .map(|(path, id)| (path.clone(), (id.clone(), is_kernel(path))))
                .collect(),
            pending: Vec::with_capacity(BUFFER_SIZE + (1 << 16)),
            has_started: false,
            sample_times: None,
            pipe_mode,
            compressor,
            stored,
            head,
        };
        let start = start.ok_or_else(|| writer.too_large("an event's name"))?;
        writer.out.write(&start)?;
        Ok(writer)
    }
}

#[derive(Debug)]
struct Out {
    file: File,
    name: String,
    written: u64,
    /// After a partial write, anything more would be read as part of the record that it cut.
    failed: bool,
}

impl Out {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.failed {
            return Err(self.error(io::Error::other("an earlier write failed")));
        }
        let outcome = self.file.write_all(bytes);
        self.failed = outcome.is_err();
        self.written += bytes.len() as u64;
        outcome.map_err(|cause| self.error(cause))
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::io(format!("write {}", self.name), cause)
    }
}

/// Writes a stream of events as perf.data. Give them in time order; they are read back in the order given.
///
/// Whatever has been [flushed](Self::flush) can be read even if [`finish`](Self::finish) is never called.
///
/// ```
/// use perfscope_core::{Attr, Catalog, CatalogEvent, Event, Origin, perf_data::Writer, recording};
///
/// let path = std::env::temp_dir().join(format!("ticks-{}.data", std::process::id()));
/// let catalog = Catalog::new(vec![CatalogEvent::new("tick", Attr::new(1, 0))], Origin::default());
/// let mut writer = Writer::builder().create(std::fs::File::create(&path)?, "ticks", &catalog)?;
/// writer.event(&Event::new(0, 1_000, 0, 42, 42, &[]))?;
/// writer.finish(2_000)?;
///
/// assert_eq!(recording::open(&path)?.for_each(|_| {})?.events, 1);
/// # std::fs::remove_file(path)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Writer {
    out: Out,
    pipe_mode: bool,
    head: Head,
    stored: Vec<Stored>,
    /// Tells which event a thread's count is of, if the source has any.
    counts: Option<Decoder>,
    pending: Vec<u8>,
    compressor: Option<Encoder<'static, Vec<u8>>>,
    has_started: bool,
    sample_times: Option<(u64, u64)>,
    build_ids: BTreeMap<Vec<u8>, (Vec<u8>, bool)>,
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("out", &self.out).finish_non_exhaustive()
    }
}

impl Writer {
    /// Options, to make one from.
    pub fn builder() -> WriterBuilder {
        WriterBuilder::default()
    }

    /// The bytes written so far, and those that wait if they are not to be compressed.
    pub fn size(&self) -> u64 {
        self.out.written + if self.compressor.is_some() { 0 } else { self.pending.len() as u64 }
    }

    /// The time from which the source saw everything. Give it after what existed already, and before any event.
    pub fn started(&mut self, start_ns: u64) -> Result<()> {
        self.start(Some(start_ns))
    }

    fn start(&mut self, start_ns: Option<u64>) -> Result<()> {
        match std::mem::replace(&mut self.has_started, true) {
            true => Ok(()),
            false => self.note(&Note::Start(start_ns)),
        }
    }

    /// A sample.
    #[inline]
    pub fn event(&mut self, event: &Event<'_>) -> Result<()> {
        if !self.has_started {
            self.start(None)?;
        }
        let stored = self.stored.get(event.index);
        let stored = stored.ok_or_else(|| Error::usage("the event is not in the catalog"))?;
        let mut fitted = Some(());
        if !event.mixed_stack.is_empty() {
            let words = Fields::new(event.mixed_stack.as_bytes(), false);
            fitted = Note::MixedStack(words).write(&mut self.pending);
        }
        let fitted = fitted.and_then(|()| stored.put_sample(event, &mut self.pending));
        self.sample_times.get_or_insert((event.time_ns, 0)).1 = event.time_ns;
        self.added(fitted, "an event")
    }

    /// A name, mapping, fork or the like. Most of [`SideBand::Other`] is left out, as its layout is the source's.
    pub fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) -> Result<()> {
        if time_ns != 0 {
            self.start(None)?;
        }
        match *record {
            SideBand::Membership { tid, member } => {
                return self.note(&Note::Membership { time_ns, tid, member });
            }
            SideBand::UnderWay(thread) => {
                if !thread.mixed_stack.is_empty() {
                    let words = Fields::new(thread.mixed_stack.as_bytes(), false);
                    Note::MixedStack(words).write(&mut self.pending);
                }
                return self.note(&Note::UnderWay(time_ns, thread));
            }
            SideBand::LanguageFrame(frame) => {
                return self.note(&Note::LanguageFrame(time_ns, frame));
            }
            SideBand::Other { kind: kind::READ, record } => {
                if let Some(stamp) = self.counts.as_ref().map(|decoder| decoder.stamp(record)) {
                    self.stored[stamp.index].put_count(record, &stamp, &mut self.pending);
                }
            }
            SideBand::Map(Mapping { digest: Some(digest), .. }) => {
                Note::Digest(digest).write(&mut self.pending);
            }
            SideBand::Map(map @ Mapping { build_id: Some(id), .. }) => {
                let path = if map.path.starts_with(KERNEL_NAME) { KERNEL_NAME } else { map.path };
                if !self.build_ids.contains_key(path) {
                    self.build_ids.insert(path.into(), (id.into(), map.pid == Event::UNKNOWN));
                }
            }
            _ => {}
        }
        let fitted = encode::put_side_band(time_ns, record, &mut self.pending);
        self.added(fitted, "a name")
    }

    /// A gap.
    pub fn lost(&mut self, loss: &Loss) -> Result<()> {
        self.start(None)?;
        if loss.count > 0 {
            encode::put_lost(loss.start_ns, loss.cpu, loss.count, &mut self.pending);
        }
        self.note(&Note::Lost(*loss))
    }

    /// A reading. perf does not see it.
    pub fn snapshot(&mut self, snapshot: &Snapshot<'_>) -> Result<()> {
        self.start(None)?;
        let &Snapshot { index, time_ns, key, values } = snapshot;
        let (index, key, values) = (index as u32, key.to_vec(), values.to_vec());
        self.note(&Note::Snapshot { index, time_ns, key, values })
    }

    /// Something to tell whoever reads the recording. perf does not see it.
    pub fn notice(&mut self, notice: impl Into<Notice>) -> Result<()> {
        self.note(&Note::Notice(notice.into()))
    }

    fn note(&mut self, note: &Note<'_>) -> Result<()> {
        let fitted = note.write(&mut self.pending);
        self.added(fitted, "a reading")
    }

    #[inline]
    fn added(&mut self, fitted: Option<()>, what: &str) -> Result<()> {
        match fitted {
            None => Err(self.too_large(what)),
            Some(()) if self.pending.len() < BUFFER_SIZE => Ok(()),
            Some(()) => {
                // perf holds every record in memory until a round ends.
                self.pending.record(user_kind::FINISHED_ROUND, 0, |out| out);
                self.write_pending()
            }
        }
    }

    #[cold]
    fn too_large(&self, what: &str) -> Error {
        Error::input(format!(
            "cannot write {}: {what} does not fit in a record of 64 KiB",
            self.out.name
        ))
    }

    /// Writes what waits. Everything before `until_ns` has been given.
    pub fn flush(&mut self, until_ns: u64) -> Result<()> {
        Note::Until(until_ns).write(&mut self.pending);
        self.write_pending()
    }

    fn write_pending(&mut self) -> Result<()> {
        if let Some(compressor) = &mut self.compressor {
            // One stream runs through all the records, flushed so that each batch can be read without the next.
            let compressed = compressor.write_all(&self.pending).and_then(|()| compressor.flush());
            compressed.map_err(|cause| self.out.error(cause))?;
            self.pending.clear();
            for piece in compressor.get_ref().chunks(MAX_PIECE) {
                let size = (Header::SIZE + piece.len()) as u16;
                self.pending.u32(user_kind::COMPRESSED).u16(0).u16(size).bytes(piece);
            }
            compressor.get_mut().clear();
        }
        let outcome = self.out.write(&self.pending);
        self.pending.clear();
        outcome
    }

    /// Completes a recording that covers the time up to `end_ns`, and gives its size.
    pub fn finish(mut self, end_ns: u64) -> Result<u64> {
        self.start(None)?;
        Note::End(end_ns).write(&mut self.pending);
        self.write_pending()?;
        if !self.pipe_mode {
            let table = head::build_id_table(&self.build_ids);
            let features = &mut self.head.features;
            features.extend((!table.is_empty()).then_some((feature::BUILD_ID, table)));
            if let Some((first_ns, last_ns)) = self.sample_times {
                features.entry(feature::SAMPLE_TIME).or_default().words([first_ns, last_ns]);
            }
            let data_end = self.out.written;
            self.out.write(&self.head.file_end(data_end))?;
            let header = self.head.file_header(Some(data_end - self.head.data_offset()));
            self.out.file.write_all_at(&header, 0).map_err(|cause| self.out.error(cause))?;
        }
        Ok(self.out.written)
    }
}
