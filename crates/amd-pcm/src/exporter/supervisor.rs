//! Keeps the tool running and its newest values at hand.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Tool;
use super::child::{Child, Stream};
use crate::{BadLine, Event, Latest, Parser};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// A run that gave samples for this long was healthy, and the backoff starts over.
const HEALTHY_RUN: Duration = Duration::from_secs(30);
/// The least time allowed for the first sample.
const STARTUP: Duration = Duration::from_secs(10);
const LONGEST_STDERR_LINE: usize = 4096;

/// Something that an operator may want logged. Text from the tool is as it came, control characters included.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// The tool was started, with this process id.
    Started(u32),
    /// No terminal could be opened, so the tool writes to a pipe and may hold its samples back.
    NoTerminal,
    /// Its standard output, unparsed.
    Output(&'a [u8]),
    /// A line of its standard error, or a remark on its standard output.
    Said(&'a str),
    /// A line of its output was skipped.
    BadLine(&'a BadLine),
    /// Its samples come at this interval, which the preamble gave.
    Interval(Duration),
    /// It gave no sample for this long, and is being killed.
    Hung(Duration),
    /// It ended.
    Exited(ExitStatus),
    /// It could not be started again.
    Failed(&'a StartError),
    /// It will be started again after this pause.
    Backoff(Duration),
}

/// The tool could not be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot start {}: {source}", program.display())]
pub struct StartError {
    program: PathBuf,
    source: io::Error,
}

impl StartError {
    /// Whether there is no such program.
    pub fn is_not_found(&self) -> bool {
        self.source.kind() == io::ErrorKind::NotFound
    }
}

/// A thread that runs the tool, and restarts it when it dies or hangs. Dropping it ends the tool.
#[derive(Debug)]
pub struct Supervisor {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Supervisor {
    /// Starts `tool`, whose values and health go to `latest`. `log` is called on the supervisor's thread.
    ///
    /// # Errors
    /// If the first start fails. Later failures are logged and tried again.
    pub fn start(
        tool: Tool,
        latest: Latest,
        log: impl FnMut(Notice<'_>) + Send + 'static,
    ) -> Result<Self, StartError> {
        let stop = Arc::new(AtomicBool::new(false));
        let (first_start, outcome) = mpsc::channel();
        let program = tool.program().to_owned();
        let mut watch = Watch { tool, latest, log: Box::new(log), stop: Arc::clone(&stop) };
        // The child's life is tied to the thread that starts it.
        let thread =
            thread::Builder::new().name("supervisor".into()).spawn(move || match watch.spawn() {
                Ok(child) => {
                    drop(first_start);
                    watch.run(child);
                }
                Err(error) => drop(first_start.send(error)),
            });
        let supervisor =
            Self { stop, thread: Some(thread.map_err(|source| StartError { program, source })?) };
        outcome.recv().map_or(Ok(supervisor), Err)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}

struct Watch {
    tool: Tool,
    latest: Latest,
    log: Box<dyn FnMut(Notice<'_>) + Send>,
    stop: Arc<AtomicBool>,
}

/// What one run has written so far.
#[derive(Default)]
struct Progress {
    parser: Parser,
    stderr: Vec<u8>,
    last_sample: Option<Instant>,
    interval: Option<Duration>,
}

impl Watch {
    fn is_stopping(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn spawn(&mut self) -> Result<Child, StartError> {
        let child = Child::spawn(&self.tool)
            .map_err(|source| StartError { program: self.tool.program().to_owned(), source })?;
        self.latest.set_running(true);
        (self.log)(Notice::Started(child.id()));
        if !child.has_terminal {
            (self.log)(Notice::NoTerminal);
        }
        Ok(child)
    }

    fn run(&mut self, first: Child) {
        let (mut child, mut backoff) = (Ok(first), FIRST_BACKOFF);
        loop {
            match child.map(|child| self.follow(child)) {
                Ok(sampled_for) if sampled_for >= HEALTHY_RUN => backoff = FIRST_BACKOFF,
                Ok(_) => {}
                Err(error) => (self.log)(Notice::Failed(&error)),
            }
            if !self.pause(backoff) {
                return;
            }
            backoff = (backoff * 2).min(LONGEST_BACKOFF);
            self.latest.count_restart();
            child = self.spawn();
        }
    }

    /// Returns false if told to stop.
    fn pause(&mut self, time: Duration) -> bool {
        if !self.is_stopping() {
            (self.log)(Notice::Backoff(time));
        }
        let start = Instant::now();
        while !self.is_stopping() && start.elapsed() < time {
            thread::park_timeout(time.saturating_sub(start.elapsed()));
        }
        !self.is_stopping()
    }

    /// Reads one run to its end, and returns for how long it gave samples.
    fn follow(&mut self, mut child: Child) -> Duration {
        let (start, mut progress) = (Instant::now(), Progress::default());
        while !self.is_stopping() && !child.has_exited() {
            child.read(|stream, bytes| self.take(&mut progress, stream, bytes));
            // Well past the staleness, so that a stall shows in the metrics before it is cured.
            let limit = self
                .latest
                .staleness()
                .saturating_mul(2)
                .max(progress.interval.unwrap_or_default().saturating_mul(3));
            let limit = if progress.last_sample.is_some() { limit } else { limit.max(STARTUP) };
            if progress.last_sample.unwrap_or(start).elapsed() > limit {
                (self.log)(Notice::Hung(limit));
                break;
            }
        }
        let status = child.end(|stream, bytes| self.take(&mut progress, stream, bytes));
        self.latest.set_running(false);
        self.take(&mut progress, Stream::Stderr, b"\n");
        if progress.parser.is_inside_line() {
            self.latest.count_parse_error();
        }
        if let (Ok(status), false) = (status, self.is_stopping()) {
            (self.log)(Notice::Exited(status));
        }
        progress.last_sample.map_or(Duration::ZERO, |last| last - start)
    }

    fn take(&mut self, progress: &mut Progress, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Stdout => self.take_stdout(progress, bytes),
            Stream::Stderr => {
                for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                    progress.stderr.extend(piece);
                    if piece.ends_with(b"\n") || progress.stderr.len() >= LONGEST_STDERR_LINE {
                        let line = std::mem::take(&mut progress.stderr);
                        if !line.trim_ascii().is_empty() {
                            (self.log)(Notice::Said(&String::from_utf8_lossy(line.trim_ascii())));
                        }
                    }
                }
            }
        }
    }

    fn take_stdout(&mut self, progress: &mut Progress, bytes: &[u8]) {
        (self.log)(Notice::Output(bytes));
        progress.parser.push(bytes, |event| match event {
            Event::Samples(samples) => {
                self.latest.update(samples);
                if samples.iter().any(|sample| sample.value.is_some()) {
                    progress.last_sample = Some(Instant::now());
                }
            }
            Event::Message(text) => (self.log)(Notice::Said(text)),
            Event::BadLine(line) => {
                self.latest.count_parse_error();
                (self.log)(Notice::BadLine(line));
            }
        });
        if let Some(interval) = progress.parser.preamble().sample_interval()
            && progress.interval.replace(interval) != Some(interval)
        {
            (self.log)(Notice::Interval(interval));
        }
    }
}
