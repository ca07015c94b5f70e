//! The `ftrace` command.

mod control;
mod listen;
mod record;
mod report;
mod setup;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Control ftrace; record, read and print trace.dat
    #[command(subcommand)]
    Ftrace(Box<Action>),
}

#[derive(clap::Subcommand)]
pub(crate) enum Action {
    /// List events, tracers, functions, options, clocks or instances
    List(control::List),
    /// Set up tracing and leave it running
    Start(control::Start),
    /// Stop writing to the buffer, keeping what it holds
    Stop(setup::Instances),
    /// Print the buffer as the kernel does
    Show(control::Show),
    /// Empty the buffer
    Clear(setup::Instances),
    /// Show what is being traced
    #[command(alias = "stat")]
    Status(control::Status),
    /// Turn off all tracing and empty the buffer
    Reset(control::Reset),
    /// Write a marker into the buffer
    Mark(control::Mark),
    /// Record to a trace.dat, in a private instance
    Record(record::Record),
    /// Save what the buffer holds to a trace.dat, and empty it
    Extract(record::Extract),
    /// Print a trace.dat or a text trace
    Report(report::Report),
    /// Take recordings from `record -N` on other hosts
    Listen(listen::Listen),
    #[command(hide = true)]
    Launch(record::Launch),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        let Self::Ftrace(action) = self;
        match *action {
            Action::List(list) => list.run(),
            Action::Start(start) => start.run(),
            Action::Stop(instances) => instances.each(|instance| instance.set_tracing(false)),
            Action::Show(show) => show.run(),
            Action::Clear(instances) => instances.each(|instance| instance.clear()),
            Action::Status(status) => status.run(),
            Action::Reset(reset) => reset.run(),
            Action::Mark(mark) => mark.run(),
            Action::Record(record) => record.run(),
            Action::Extract(extract) => extract.run(),
            Action::Report(report) => report.run(),
            Action::Listen(listen) => listen.run(),
            Action::Launch(launch) => launch.run(),
        }
    }
}
