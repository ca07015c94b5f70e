//! The `record` and `script` commands, and the recordings of every analyzer.

mod capture;
mod event_lists;
pub(crate) mod files;
pub(crate) mod progress;
mod script;

pub(crate) use self::capture::RecordArgs;
pub(crate) use self::script::ScriptArgs;
use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Record samples and events to perf.data
    Record(RecordArgs),
    /// Print a recording's events, as `perf script` does
    Script(ScriptArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Record(arguments) => arguments.run(),
            Self::Script(arguments) => arguments.run(),
        }
    }
}
