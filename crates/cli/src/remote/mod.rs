//! The commands `agent`, `collector` and `task`.

mod agent;
mod collector;
mod connection;
mod task;

use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::Format;

pub(crate) use self::connection::ConnectionArgs;
use crate::analyze::{OutputOptions, Outputs};
use crate::failure::{Failure, Outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Profile this host for a collector, sending each binary only once
    Agent(Box<agent::AgentArgs>),
    /// Keep the profiles and binaries of many hosts, and serve reports and debuginfod from them
    Collector(Box<collector::CollectorArgs>),
    /// Have a collector's agents sample, and list its tasks and hosts
    #[command(subcommand)]
    Task(task::Command),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Agent(args) => args.run(),
            Self::Collector(args) => args.run(),
            Self::Task(command) => command.run(),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub(crate) struct PrintArgs {
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write results to this file
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    file: Option<PathBuf>,
}

impl PrintArgs {
    fn with_outputs(
        &self,
        work: impl FnOnce(&mut Outputs) -> Result<Option<u8>, Failure>,
    ) -> Outcome {
        let options = OutputOptions {
            format: self.format,
            file: self.file.clone(),
            ..OutputOptions::default()
        };
        let mut outputs = options.open(false, true)?;
        let (status, closed) = (work(&mut outputs), outputs.close().map_err(Failure::from));
        status.and_then(|status| closed.map(|()| ExitCode::from(status.unwrap_or(0))))
    }
}
