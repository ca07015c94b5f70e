//! The exporter's log on stderr.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use perfscope_amd_pcm::exporter::Notice;
use perfscope_analyzers::render::printable;

use crate::failure::notice;

/// Bad lines of one run that are warnings. The rest are counted, and logged for debugging only.
const BAD_LINES_SHOWN: u64 = 10;

/// The levels of Python's logging, which the old exporter's flag takes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(super) enum Level {
    Debug,
    Info,
    #[value(alias = "warn")]
    Warning,
    Error,
    Critical,
}

impl Level {
    /// Logs a message of `level`, if this threshold lets it through.
    pub(super) fn log(self, level: Self, message: impl Display) {
        if level >= self {
            notice(printable(message.to_string().as_bytes()));
        }
    }

    /// The level for the `count`th bad line.
    pub(super) fn of_bad_line(count: u64) -> Self {
        if count <= BAD_LINES_SHOWN { Self::Warning } else { Self::Debug }
    }
}

/// Puts what the supervisor notices into words.
pub(super) struct ToolLog {
    pub(super) threshold: Level,
    pub(super) command: String,
    pub(super) staleness: Duration,
    pub(super) dump: Option<Box<dyn Write + Send>>,
    pub(super) bad_lines: u64,
}

impl ToolLog {
    pub(super) fn record(&mut self, notice: Notice<'_>) {
        let (level, message) = match notice {
            Notice::Output(bytes) => {
                let written = self
                    .dump
                    .as_mut()
                    .map(|dump| dump.write_all(bytes).and_then(|()| dump.flush()));
                let Some(Err(error)) = written else { return };
                self.dump = None;
                (Level::Error, format!("--dump-raw stops here: {error}"))
            }
            Notice::Started(pid) => {
                self.bad_lines = 0;
                (Level::Info, format!("started process {pid}: {}", self.command))
            }
            Notice::NoTerminal => (
                Level::Warning,
                "cannot open /dev/ptmx, so the tool may hold its samples back".to_owned(),
            ),
            Notice::Said(text) => {
                let is_error = text.to_ascii_lowercase().starts_with("error");
                (if is_error { Level::Error } else { Level::Info }, format!("AMDuProfPcm: {text}"))
            }
            Notice::BadLine(line) => {
                self.bad_lines += 1;
                (Level::of_bad_line(self.bad_lines), format!("skipped {line}"))
            }
            Notice::Interval(interval) if interval >= self.staleness => (
                Level::Warning,
                format!(
                    "samples come every {interval:?}, so values will vanish between them; raise --staleness"
                ),
            ),
            Notice::Interval(interval) => (Level::Info, format!("samples come every {interval:?}")),
            Notice::Hung(time) => {
                (Level::Warning, format!("no sample for {time:?}; stopping the tool"))
            }
            Notice::Exited(status) => (Level::Warning, format!("the tool ended with {status}")),
            Notice::Failed(error) => (Level::Error, error.to_string()),
            Notice::Backoff(time) => (Level::Info, format!("restarting it in {time:?}")),
            other => (Level::Debug, format!("{other:?}")),
        };
        self.threshold.log(level, message);
    }
}
