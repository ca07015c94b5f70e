//! The commands for hardware counters, breakpoints and lockups.

mod clock;
mod kvmclock;

#[allow(unused_imports)]
pub(crate) use self::clock::ClockOptions;
use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {}
    }
}
