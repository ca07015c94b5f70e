//! Keeps the stream that reaches an analyzer as perf.data.

mod kernel_code;
pub(crate) mod machine;
pub(crate) mod standing;
pub(crate) mod unmoved;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use perfscope_base::files::{self, Place, Readers, with_suffix};
use perfscope_core::perf_data::{Writer, WriterBuilder};
use perfscope_core::{Catalog, Error, Event, Loss, Notice, Result, SideBand, Snapshot};
use perfscope_tracefs::TraceFs;

use self::kernel_code::KernelCode;
use self::machine::{Identities, Identity};
use self::standing::Standing;
use self::unmoved::Unmoved;
use crate::{Context, Tap};

/// What a kill can lose is what came in this time.
const FLUSH_PERIOD: Duration = Duration::from_millis(200);
pub(crate) const MAX_NOTICES: usize = 100;

/// A file that a [`Recorder`] has completed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Written<'a> {
    /// Its path, or what stands for a stream.
    pub name: &'a str,
    /// The samples and readings in it.
    pub events: u64,
    /// Its size.
    pub bytes: u64,
}

/// A [`Tap`] that writes perf.data. A replay of it gives the same tables as the run that it recorded.
///
/// A file that is in the way becomes `.old`. With rotation the files are `FILE`, `FILE.1`, `FILE.2` and so
/// on, and each can be read without the others.
///
/// ```no_run
/// use perfscope_analyzers::{Run, record::Recorder};
///
/// let recorder = Recorder::new("perf.data").compress(1).rotate_bytes(100 << 20);
/// let run = Run::new(perfscope_core::Target::machine()).tap(Box::new(recorder));
/// ```
#[must_use]
pub struct Recorder {
    path: PathBuf,
    stream: Option<File>,
    is_stream: bool,
    options: WriterBuilder,
    rotate_size: Option<u64>,
    rotate_every_ns: Option<u64>,
    on_written: Box<dyn FnMut(Written<'_>)>,
    catalog: Catalog,
    identities: Identities,
    /// Until it has been told.
    kernel_code: Option<KernelCode>,
    standing: Option<Standing>,
    unmoved: Option<Unmoved>,
    /// The source's, which each file repeats.
    notices: Vec<Notice>,
    current: Option<Current>,
    files: u64,
    flushed_at: Instant,
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recorder").finish_non_exhaustive()
    }
}

struct Current {
    writer: Writer,
    name: String,
    events: u64,
    /// `u64::MAX` without rotation by time, and 0 until the first time is known.
    ends_ns: u64,
}

impl Recorder {
    /// Records to a file, which is created when the run begins and which only its owner can read.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            stream: None,
            is_stream: false,
            options: Writer::builder(),
            rotate_size: None,
            rotate_every_ns: None,
            on_written: Box::new(|_| {}),
            catalog: Catalog::default(),
            identities: Identities::default(),
            kernel_code: None,
            standing: None,
            unmoved: None,
            notices: Vec::new(),
            current: None,
            files: 0,
            flushed_at: Instant::now(),
        }
    }

    /// Records to something that is open already, in perf's pipe mode. Messages call it `name`.
    pub fn to_stream(stream: File, name: &str) -> Self {
        let options = Writer::builder().pipe_mode(true);
        Self { stream: Some(stream), is_stream: true, options, ..Self::new(name) }
    }

    /// Compresses with zstd at this level, from 1 to 22.
    pub fn compress(self, level: impl Into<Option<i32>>) -> Self {
        Self { options: self.options.compress(level), ..self }
    }

    /// The command that makes the recording, for `report --header`.
    pub fn command_line(self, words: impl IntoIterator<Item = String>) -> Self {
        Self { options: self.options.command_line(words), ..self }
    }

    /// Goes on in a new file once one has this many bytes.
    pub fn rotate_bytes(self, bytes: impl Into<Option<u64>>) -> Self {
        Self { rotate_size: bytes.into(), ..self }
    }

    /// Goes on in a new file once one covers this many nanoseconds of event time.
    pub fn rotate_every_ns(self, period_ns: impl Into<Option<u64>>) -> Self {
        Self { rotate_every_ns: period_ns.into().filter(|&period| period > 0), ..self }
    }

    /// Calls `on_written` with each file once it is complete.
    pub fn on_written(self, on_written: impl FnMut(Written<'_>) + 'static) -> Self {
        Self { on_written: Box::new(on_written), ..self }
    }

    fn open_next(&mut self) -> Result<()> {
        let path = numbered(&self.path, self.files);
        let name = path.display().to_string();
        let file = self.stream.take().map_or_else(|| create(&path), Ok)?;
        let writer =
            self.options.create(file, &name, &self.catalog).map_err(|e| self.failure(e))?;
        let ends_ns = if self.rotate_every_ns.is_some() { 0 } else { u64::MAX };
        self.current = Some(Current { writer, name, events: 0, ends_ns });
        self.files += 1;
        Ok(())
    }

    pub(crate) fn close(&mut self, end_ns: u64) -> Result<()> {
        if let Some(Current { writer, name, events, .. }) = self.current.take() {
            let bytes = writer.finish(end_ns).map_err(|error| self.failure(error))?;
            (self.on_written)(Written { name: &name, events, bytes });
        }
        Ok(())
    }

    /// After a failure nothing more is written, so that the file ends where it was cut.
    #[inline]
    fn write(&mut self, write: impl FnOnce(&mut Current) -> Result<()>) -> Result<()> {
        let outcome = self.current.as_mut().map_or(Ok(()), write);
        outcome.map_err(|error| {
            self.current = None;
            self.failure(error)
        })
    }

    /// A stream's reader may have seen enough. When that of a named pipe leaves, the run is cut short, and the
    /// error must not pass for such a quiet end.
    #[cold]
    fn failure(&self, error: Error) -> Error {
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
        match cause.map(io::Error::kind) {
            Some(io::ErrorKind::BrokenPipe) if !self.is_stream => Error::new(error.kind(), error),
            _ => error,
        }
    }

    /// Goes on to the next file if this one is full or its time is up.
    #[inline]
    fn reach(&mut self, time_ns: u64) -> Result<()> {
        let (Some(_), Some(current)) = (&self.standing, &mut self.current) else { return Ok(()) };
        if current.ends_ns == 0 {
            current.ends_ns = time_ns.saturating_add(self.rotate_every_ns.unwrap_or(u64::MAX));
        }
        let is_full = self.rotate_size.is_some_and(|size| current.writer.size() >= size);
        // A file without events is not left behind, however quiet the target or small the limit.
        if current.events == 0 || !is_full && time_ns < current.ends_ns {
            return Ok(());
        }
        let boundary_ns = time_ns.min(current.ends_ns);
        self.rotate(boundary_ns, time_ns)
    }

    #[cold]
    fn rotate(&mut self, boundary_ns: u64, time_ns: u64) -> Result<()> {
        self.close(boundary_ns)?;
        self.standing.iter().for_each(|standing| standing.update(&mut self.catalog.origin));
        self.open_next()?;
        let (Some(standing), Some(current)) = (&self.standing, &mut self.current) else {
            return Ok(());
        };
        if let Some(period_ns) = self.rotate_every_ns {
            current.ends_ns =
                (time_ns - (time_ns - boundary_ns) % period_ns).saturating_add(period_ns);
        }
        standing.repeat(|record| current.writer.side_band(0, record))?;
        self.notices.iter().try_for_each(|notice| current.writer.notice(notice))?;
        current.writer.started(boundary_ns)?;
        let Some(unmoved) = &self.unmoved else { return Ok(()) };
        unmoved.repeat(|record| current.writer.side_band(boundary_ns, record))
    }
}

impl Tap for Recorder {
    fn begin(&mut self, catalog: &Catalog) -> Result<()> {
        refuse_pulled(catalog)?;
        self.catalog = catalog.clone();
        if self.rotate_size.is_some() || self.rotate_every_ns.is_some() {
            if self.is_stream || fs::metadata(&self.path).is_ok_and(|about| !about.is_file()) {
                let name = self.path.display();
                return Err(Error::usage(format!(
                    "{name} is not a regular file, and cannot be rotated"
                )));
            }
            self.standing = Some(Standing::new(catalog)?);
            self.unmoved = Unmoved::new(catalog);
            // An earlier run's later files would pass for this one's.
            let earlier = (1..).map(|number| numbered(&self.path, number));
            earlier.take_while(|path| path.is_file()).try_for_each(|path| set_aside(&path))?;
        }
        let mut formats = catalog.events.iter().filter_map(|event| event.format.as_ref());
        if catalog.origin.live
            && formats.any(|format| {
                format.fields().iter().any(|field| field.type_name().contains("char *"))
            })
            && let Ok(tracefs) = TraceFs::find_or_mount()
            && let Ok(text) = fs::read(tracefs.path().join("printk_formats"))
        {
            self.options = std::mem::take(&mut self.options).printk_formats(text);
        }
        self.open_next()?;
        if !catalog.origin.live {
            return Ok(());
        }
        let mut code = KernelCode::default();
        machine::kernel_mappings(|record| {
            if let SideBand::Map(map) = record {
                code.mapped.push(map.start..map.start.saturating_add(map.len));
            }
            self.side_band(0, record)
        })?;
        self.kernel_code = Some(code).filter(|code| code.mapped.iter().any(|it| !it.is_empty()));
        Ok(())
    }

    fn started(&mut self, start_ns: u64) -> Result<()> {
        self.reach(start_ns)?;
        self.write(|current| {
            current.writer.started(start_ns).and_then(|()| current.writer.flush(start_ns))
        })
    }

    #[inline]
    fn event(&mut self, event: &Event<'_>) -> Result<()> {
        self.reach(event.time_ns)?;
        if let Some(code) = self.kernel_code.take_if(|code| code.is_needed_by(event)) {
            code.tell(|record| self.side_band(event.time_ns, record))?;
        }
        self.unmoved.iter_mut().for_each(|unmoved| unmoved.event(event));
        self.write(|current| {
            current.events += 1;
            current.writer.event(event)
        })
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) -> Result<()> {
        let identity = self.identities.of(time_ns, record, &self.catalog.origin);
        let record = Identity::apply(&identity, record);
        if let Some(standing) = &mut self.standing {
            standing.observe(&record);
        }
        self.unmoved.iter_mut().for_each(|unmoved| unmoved.side_band(&record));
        self.write(|current| current.writer.side_band(time_ns, &record))
    }

    fn lost(&mut self, loss: &Loss) -> Result<()> {
        self.unmoved.iter_mut().filter(|_| !loss.side_band).for_each(Unmoved::lost);
        self.write(|current| current.writer.lost(loss))
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) -> Result<()> {
        self.reach(snapshot.time_ns)?;
        self.write(|current| {
            current.events += 1;
            current.writer.snapshot(snapshot)
        })
    }

    fn notice(&mut self, notice: &Notice) -> Result<()> {
        if notice.is_progress() {
            return Ok(());
        }
        if self.notices.len() < MAX_NOTICES {
            self.notices.push(notice.clone());
        }
        self.write(|current| current.writer.notice(notice))
    }

    fn flush(&mut self, until_ns: u64) -> Result<()> {
        if self.flushed_at.elapsed() < FLUSH_PERIOD {
            return Ok(());
        }
        self.flushed_at = Instant::now();
        self.reach(until_ns)?;
        self.write(|current| current.writer.flush(until_ns))
    }

    fn finish(&mut self, cx: &mut Context<'_>) -> Result<()> {
        self.close(cx.span().end)
    }
}

/// perf.data describes one machine.
pub(crate) fn refuse_pulled(catalog: &Catalog) -> Result<()> {
    match catalog.events.iter().any(|event| event.peer.is_some()) {
        true => Err(Error::usage(
            "pulled events cannot be recorded; record them on their own host, with push=FILE",
        )),
        false => Ok(()),
    }
}

pub(crate) fn numbered(path: &Path, number: u64) -> PathBuf {
    if number == 0 { path.into() } else { with_suffix(path, &format!(".{number}")) }
}

fn set_aside(path: &Path) -> Result<()> {
    let moved = Place::of(path).and_then(|place| place.set_aside());
    moved.map_err(|cause| Error::io(format!("set {} aside", path.display()), cause))
}

fn create(path: &Path) -> Result<File> {
    files::create_keeping_old(path, Readers::Owner)
        .map_err(|cause| Error::io(format!("create {}", path.display()), cause))
}
