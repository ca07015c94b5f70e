//! The `stat` and `list` commands.

mod count;
mod events;
mod list;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Count events of a command, of tasks or of the machine
    Stat(Box<count::StatArgs>),
    /// Show the events that this machine offers
    List(list::ListArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Stat(args) => args.run(),
            Self::List(args) => args.run(),
        }
    }
}
