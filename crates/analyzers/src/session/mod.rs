//! A whole run, as the command line makes it: target, source, analyzer, recording, results, exports and stop.
//!
//! ```no_run
//! use perfscope_analyzers::render::Format;
//! use perfscope_analyzers::session::Session;
//! use perfscope_analyzers::{CpuProfile, Run};
//! use perfscope_core::Target;
//!
//! Session::new(Run::new(Target::process(1234)).duration_ns(10_000_000_000))
//!     .record("perf.data")
//!     .results("profile.json", Format::Json)
//!     .export("profile.svg")
//!     .run(&mut CpuProfile::new(99).stacks(true))?;
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod background;
mod calls;
mod console;
mod destinations;
mod formats;
mod live;
mod outputs;
mod restamp;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use perfscope_base::files::is_same;
use perfscope_core::counters::Timebase;
use perfscope_core::{Error, Notice, Result, Source, recording};

pub use self::console::Console;
pub use self::destinations::Destinations;
pub use self::formats::{event_formats, python_template};
pub use self::outputs::Outputs;
use self::restamp::Restamped;
use crate::engine::Recorder;
use crate::render::Format;
use crate::{Analyzer, Finished, Output, Run};

/// A [`Run`], with where its events come from and where its results go.
///
/// Whatever can be refused is refused before the run, which may not be repeatable: a file that cannot be written,
/// an export that would stay empty, an output that would replace the input.
#[must_use]
pub struct Session {
    run: Run,
    input: Option<PathBuf>,
    source: Option<Box<dyn Source>>,
    recording: Option<PathBuf>,
    destinations: Destinations,
    timebase: Option<Timebase>,
    console: Box<dyn Console>,
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("destinations", &self.destinations).finish_non_exhaustive()
    }
}

impl Session {
    /// On this machine's kernel, and with nowhere for the results to go yet.
    pub fn new(run: Run) -> Self {
        Self {
            run,
            input: None,
            source: None,
            recording: None,
            destinations: Destinations::default(),
            timebase: None,
            console: Box::new(|_: &Notice| {}),
        }
    }

    /// Reads a perf.data, trace.dat or ftrace text file in place of the kernel. `-` is standard input.
    pub fn input(self, path: impl Into<PathBuf>) -> Self {
        Self { input: Some(path.into()), ..self }
    }

    /// Reads any source in place of the kernel.
    pub fn source(self, source: Box<dyn Source>) -> Self {
        Self { source: Some(source), ..self }
    }

    /// Also keeps the events as perf.data. For rotation or compression, give [`Run::tap`] a recorder instead.
    pub fn record(self, path: impl Into<PathBuf>) -> Self {
        Self { recording: Some(path.into()), ..self }
    }

    /// Writes the tables to a file. `-` is standard output.
    pub fn results(mut self, path: impl Into<PathBuf>, format: Format) -> Self {
        (self.destinations.results, self.destinations.format) = (Some(path.into()), format);
        self
    }

    /// Also writes a file whose extension names its [format](crate::export::ExportFormat).
    pub fn export(mut self, path: impl Into<PathBuf>) -> Self {
        self.destinations.exports.push(path.into());
        self
    }

    /// Sets all the places for results at once.
    pub fn destinations(self, destinations: Destinations) -> Self {
        Self { destinations, ..self }
    }

    /// Gives the times of events on another clock. Durations and recordings stay as they are.
    pub fn clock(self, timebase: impl Into<Option<Timebase>>) -> Self {
        Self { timebase: timebase.into(), ..self }
    }

    /// Who is told the notices as they come. JSON, CSV and exports get them in any case.
    pub fn console(self, console: impl Console + 'static) -> Self {
        Self { console: Box::new(console), ..self }
    }

    /// Ends the run, with its last report, once another thread or a signal sets it.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.run.stop)
    }

    /// Runs the analyzer and finishes every file. What was read before a failure is still written.
    pub fn run(self, analyzer: &mut dyn Analyzer) -> Result<Finished> {
        self.run_by(analyzer, Run::live)
    }

    /// As [`run`](Self::run), and `live` makes the run if it is on this machine's kernel, as `InKernel::live` can.
    pub fn run_by(
        self,
        analyzer: &mut dyn Analyzer,
        live: impl FnOnce(Run, &mut dyn Analyzer, &mut dyn Output) -> Result<Finished>,
    ) -> Result<Finished> {
        self.refuse_clashes()?;
        let Self { mut run, input, mut source, recording, mut destinations, timebase, console } =
            self;
        destinations.refuse_unfillable(run.gives(analyzer))?;
        if let Some(path) = input.filter(|_| source.is_none()) {
            source = Some(Box::new(recording::open(path)?));
        }
        if let Some(path) = recording {
            run = run.tap(Box::new(Recorder::new(path)));
        }
        destinations.is_live = source.is_none();
        let mut outputs = Outputs::open(&destinations, console)?;
        let make = |output: &mut dyn Output| match source {
            Some(mut source) => run.source(&mut *source, analyzer, output),
            None => live(run, analyzer, output),
        };
        let finished = match timebase {
            Some(timebase) => make(&mut Restamped { output: &mut outputs, timebase }),
            None => make(&mut outputs),
        };
        let closed = outputs.close();
        finished.and_then(|finished| closed.map(|()| finished))
    }

    fn refuse_clashes(&self) -> Result<()> {
        for path in self.input.iter().chain(&self.recording) {
            self.destinations.spare(path)?;
        }
        Err(Error::usage(match (&self.input, &self.recording) {
            (Some(input), Some(recording)) if is_same(input, recording) => {
                "the recording would replace the input"
            }
            _ if self.timebase.is_some() && self.destinations.heat_map.is_some() => {
                "a heat map has its own time axis, so no other clock applies"
            }
            _ => return Ok(()),
        }))
    }
}
