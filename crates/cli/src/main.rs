//! The `perfscope` command: arguments, terminal and exit status. The analysis is in the libraries.

mod amd_pcm;
mod analyze;
mod basic;
mod diagnose;
mod doctor;
mod failure;
mod ftrace;
mod hardware;
mod in_kernel;
mod probes;
mod query;
mod record;
mod remote;
mod report;
mod requests;
mod sched;
mod stat;
mod symbols;
mod system;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::Outcome;

#[derive(Parser)]
#[allow(clippy::large_enum_variant, reason = "there is one, on the stack of main")]
#[command(name = "perfscope", version, about, max_term_width = 110)]
enum Command {
    #[command(flatten)]
    Diagnose(diagnose::Command),
    #[command(flatten)]
    Doctor(doctor::Command),
    #[command(flatten)]
    Basic(basic::Command),
    #[command(flatten)]
    Record(record::Command),
    #[command(flatten)]
    Report(report::Command),
    #[command(flatten)]
    Stat(stat::Command),
    #[command(flatten)]
    Sched(sched::Command),
    #[command(flatten)]
    Requests(requests::Command),
    #[command(flatten)]
    Query(query::Command),
    #[command(flatten)]
    System(system::Command),
    #[command(flatten)]
    Probes(probes::Command),
    #[command(flatten)]
    Hardware(hardware::Command),
    #[command(flatten)]
    Remote(remote::Command),
    #[command(flatten)]
    Symbols(symbols::Command),
    #[command(flatten)]
    Ftrace(ftrace::Command),
    #[command(flatten)]
    AmdPcm(amd_pcm::Command),
}

fn run(command: Command) -> Outcome {
    match command {
        Command::Diagnose(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Basic(command) => command.run(),
        Command::Record(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Stat(command) => command.run(),
        Command::Sched(command) => command.run(),
        Command::Requests(command) => command.run(),
        Command::Query(command) => command.run(),
        Command::System(command) => command.run(),
        Command::Probes(command) => command.run(),
        Command::Hardware(command) => command.run(),
        Command::Remote(command) => command.run(),
        Command::Symbols(command) => command.run(),
        Command::Ftrace(command) => command.run(),
        Command::AmdPcm(command) => command.run(),
    }
}

// The exporter stays resident for months, and building every other command's options would double its memory.
#[derive(Parser)]
#[command(name = "perfscope", version, about, max_term_width = 110)]
enum Exporter {
    #[command(flatten)]
    AmdPcm(amd_pcm::Command),
}

fn main() -> ExitCode {
    let words = analyze::join_call_graph_method(std::env::args_os());
    let outcome = if words.get(1).is_some_and(|word| word == "amd-pcm") {
        let Exporter::AmdPcm(command) = Exporter::parse_from(words);
        command.run()
    } else {
        run(Command::parse_from(words))
    };
    outcome.unwrap_or_else(failure::Failure::report)
}
