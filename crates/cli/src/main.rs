//! The `perfscope` command: arguments, terminal and exit status. The analysis is in the libraries.

mod amd_pcm;
mod failure;
mod ftrace;
mod symbols;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::Outcome;

#[derive(Parser)]
#[command(name = "perfscope", version, about, max_term_width = 110)]
enum Command {
    #[command(flatten)]
    Symbols(symbols::Command),
    #[command(flatten)]
    Ftrace(ftrace::Command),
    #[command(flatten)]
    AmdPcm(amd_pcm::Command),
}

fn run(command: Command) -> Outcome {
    match command {
        Command::Symbols(command) => command.run(),
        Command::Ftrace(command) => command.run(),
        Command::AmdPcm(command) => command.run(),
    }
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(failure::Failure::report)
}
