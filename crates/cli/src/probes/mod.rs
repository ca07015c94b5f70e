//! The `probe` and `usdt` commands.

mod lasting;
mod listing;
mod output;
mod probe;
mod usdt;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Add, delete and list lasting probes, and see what can be probed
    Probe(Box<probe::Args>),
    /// List, add and delete a program's static probes
    Usdt(usdt::Args),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Probe(args) => args.run(),
            Self::Usdt(args) => args.run(),
        }
    }
}
