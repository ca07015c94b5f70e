//! Files as sources: perf.data, trace.dat and ftrace's text, told apart by their content.
//!
//! ```no_run
//! let mut recording = perfscope_core::recording::open("perf.data")?;
//! let totals = recording.for_each(|event| println!("{} on CPU {}", event.tid, event.cpu))?;
//! println!("{} events, {} lost", totals.events, totals.lost);
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod ftrace;

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::MemfdFlags;

use crate::perf_data::read::{Parts, Reader, is_pipe_mode};
use crate::perf_data::{Description, is_perf_data};
use crate::{Catalog, Error, Event, Loss, Progress, Result, SideBand, Sink, Source, Totals};

/// Opens a recording: a file, a folder that `perf record --threads` wrote, or `-` for standard input.
pub fn open(path: impl AsRef<Path>) -> Result<Recording> {
    let path = path.as_ref();
    if path == "-" {
        if io::stdin().is_terminal() {
            return Err(Error::usage("standard input is a terminal; pipe a recording into it"));
        }
        let stdin = io::stdin().as_fd().try_clone_to_owned();
        let stdin = stdin.map_err(|cause| Error::io("read standard input", cause))?;
        return Recording::from_file(stdin.into(), "standard input");
    }
    let name = path.display().to_string();
    let file = File::open(path).map_err(|cause| Error::io(format!("open {name}"), cause))?;
    Recording::from_file(file, &name)
}

/// The events of a file, in time order.
///
/// If the file is cut or damaged, [`Source::advance`] first delivers all that can be read, and then
/// fails with the offset.
pub struct Recording {
    name: String,
    description: Description,
    len: Option<u64>,
    ended: bool,
    reader: Format,
}

enum Format {
    Perf(Box<Reader>),
    Ftrace(Box<ftrace::Adapter>),
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Recording {
    /// Reads an open file, pipe or socket. Messages call it `name`.
    pub fn from_file(mut file: File, name: &str) -> Result<Self> {
        let mut start = Vec::new();
        let read = match file.metadata() {
            Ok(about) if about.is_dir() => {
                return Self::from_folder(&file, name).map_err(|error| error.about(name));
            }
            Ok(about) if about.is_file() => file.rewind(),
            _ => Ok(()),
        };
        read.and_then(|()| (&file).take(16).read_to_end(&mut start))
            .map_err(|cause| Error::io(format!("read {name}"), cause))?;
        Self::from_started(&start, file, name)
    }

    fn from_folder(folder: &File, name: &str) -> Result<Self> {
        let ((head, parts), mut start) = (Parts::open(folder)?, Vec::new());
        (&head)
            .take(16)
            .read_to_end(&mut start)
            .map_err(|cause| Error::io("read `data`", cause))?;
        if !is_perf_data(&start) {
            return Err(Error::input("it is a folder, and its file `data` is not perf.data"));
        }
        let mut recording = Self::read_head(&start, head, name)?;
        recording.description.notices.retain(|notice| *notice != Description::lone_head());
        recording.len = recording.len.map(|len| len.saturating_add(parts.waiting_bytes()));
        if let Format::Perf(reader) = &mut recording.reader {
            reader.add_parts(parts);
        }
        Ok(recording)
    }

    /// As `from_file`, for a caller that has looked at the content: `start` is all that it has read of `file`.
    #[doc(hidden)]
    pub fn from_started(start: &[u8], file: File, name: &str) -> Result<Self> {
        tracing::info!(name, "reading a recording");
        Self::read_head(start, file, name).map_err(|error| error.about(name))
    }

    /// Reads a recording that is in memory.
    pub fn from_bytes(bytes: &[u8], name: &str) -> Result<Self> {
        let file = rustix::fs::memfd_create("recording", MemfdFlags::CLOEXEC).map(File::from);
        let file = file
            .or_else(|_| tempfile::tempfile())
            .and_then(|mut file| file.write_all(bytes).map(|()| file));
        Self::from_file(file.map_err(|cause| Error::io(format!("hold {name}"), cause))?, name)
    }

    fn read_head(start: &[u8], mut file: File, name: &str) -> Result<Self> {
        if start.is_empty() {
            return Err(Error::input("it is empty"));
        }
        let about = file.metadata().ok().filter(|about| about.is_file() && about.len() > 0);
        let mut len = about.map(|about| about.len());
        let streams = is_perf_data(start) && is_pipe_mode(start) && start.len() == 16;
        if len.is_none() && !streams {
            refuse_unknown(start)?;
            // These formats keep what describes them at their end, or have to be read twice.
            let mut copy = || {
                let mut copy = tempfile::tempfile()?;
                let len = io::copy(&mut start.chain(&mut file), &mut copy)?;
                Ok((copy, Some(len)))
            };
            (file, len) = copy().map_err(|cause: io::Error| {
                Error::io("copy it to a temporary file (TMPDIR says where)", cause)
            })?;
        }
        let (reader, description) = if is_perf_data(start) {
            let (reader, description) = Reader::open(file, start, len)?;
            (Format::Perf(Box::new(reader)), description)
        } else {
            refuse_unknown(start)?;
            let (adapter, description) = ftrace::Adapter::open(&file)?;
            (Format::Ftrace(Box::new(adapter)), description)
        };
        Ok(Self { name: name.into(), description, len, ended: false, reader })
    }

    /// Also delivers each of perf.data's records that is no sample whole, as [`SideBand::Other`], after what it decodes
    /// to. With `in_file_order` nothing is sorted, and the ends of rounds come too. Other formats are refused.
    pub fn with_records(mut self, in_file_order: bool) -> Result<Self> {
        let Format::Perf(reader) = &mut self.reader else {
            return Err(Error::input(format!(
                "{} is not perf.data, and has only events",
                self.name
            )));
        };
        reader.give_records(in_file_order);
        Ok(self)
    }

    /// What messages call it: its path, or `standard input`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// About how much of it has been read.
    pub fn bytes_read(&self) -> u64 {
        match (&self.reader, self.len) {
            (_, Some(len)) if self.ended => len,
            (Format::Perf(reader), _) => reader.offset(),
            (Format::Ftrace(adapter), len) => {
                (adapter.share_read() * len.unwrap_or(0) as f64) as u64
            }
        }
    }

    /// Its size, unless it is a pipe.
    pub fn bytes_total(&self) -> Option<u64> {
        self.len
    }

    /// What it says of its machine and run, under the names that `perf report --header` uses.
    pub fn header(&self) -> impl Iterator<Item = (&str, &str)> {
        self.description.facts.iter().map(|(name, value)| (*name, value.as_str()))
    }

    /// The text of tracefs's `printk_formats`, which has the kernel strings that events point to.
    pub fn printk_formats(&self) -> &[u8] {
        &self.description.printk_formats
    }

    /// Calls `each` with every sample. For names, mappings and notices, use it as a [`Source`].
    pub fn for_each(&mut self, each: impl FnMut(&Event<'_>)) -> Result<Totals> {
        let mut sink = Counting { each, totals: Totals::default(), time_ns: 0 };
        self.start(&mut sink)?;
        while let Progress::Until(_) = self.advance(&mut sink, u64::MAX)? {}
        Ok(sink.totals)
    }
}

/// Refuses what is plainly neither a recording nor text, before an endless device is copied.
fn refuse_unknown(start: &[u8]) -> Result<()> {
    let is_text = !start.iter().any(|&byte| byte < b'\t' || (14..27).contains(&byte));
    if is_text || is_perf_data(start) || perfscope_tracefs::recording::Reader::is_trace_dat(start) {
        return Ok(());
    }
    Err(Error::input(match start {
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] => {
            "it is a compressed file; unpack it first"
        }
        _ => "it is not perf.data, trace.dat or ftrace's text",
    }))
}

impl Source for Recording {
    fn catalog(&self) -> &Catalog {
        &self.description.catalog
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        self.description.notices.drain(..).for_each(|notice| sink.notice(&notice));
        Ok(match &mut self.reader {
            Format::Perf(reader) => reader.start(sink),
            Format::Ftrace(_) => None,
        })
    }

    fn advance(&mut self, sink: &mut dyn Sink, _wanted_ns: u64) -> Result<Progress> {
        self.description.notices.drain(..).for_each(|notice| sink.notice(&notice));
        let progress = match &mut self.reader {
            Format::Perf(reader) => reader.advance(sink),
            Format::Ftrace(adapter) => adapter.advance(sink),
        };
        self.ended = !matches!(progress, Ok(Progress::Until(_)));
        progress.map_err(|error| error.about(&self.name))
    }

    fn stop(&mut self) {
        match &mut self.reader {
            Format::Perf(reader) => reader.stop(),
            Format::Ftrace(adapter) => adapter.stop(),
        }
    }
}

struct Counting<F> {
    each: F,
    totals: Totals,
    time_ns: u64,
}

impl<F: FnMut(&Event<'_>)> Sink for Counting<F> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.totals.events += 1;
        self.totals.late += u64::from(event.time_ns < self.time_ns);
        self.time_ns = self.time_ns.max(event.time_ns);
        (self.each)(event);
        ControlFlow::Continue(())
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>) {
        self.totals.throttled += u64::from(*record == SideBand::Throttle { started: true });
    }

    fn lost(&mut self, loss: &Loss) {
        self.totals.add_loss(loss);
    }
}
