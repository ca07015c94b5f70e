//! The `perfscope` command: arguments, terminal and exit status. The analysis is in the libraries.

mod amd_pcm;
mod analyze;
mod basic;
mod diagnose;
mod doctor;
mod failure;
mod ftrace;
mod guide;
mod hardware;
mod in_kernel;
mod install;
mod log;
mod memory_limit;
mod notices;
mod probes;
mod query;
mod record;
mod remote;
mod report;
mod requests;
mod results;
mod sched;
mod stat;
mod symbols;
mod system;
mod terminal;
mod values;

use std::process::ExitCode;

use clap::{ArgMatches, FromArgMatches, Subcommand};

use crate::failure::Outcome;

/// Each group is an enum of commands with a method `run`. `guide` says where `--help` lists them.
macro_rules! groups {
    ($($group:ident)*) => {
        /// The whole command line, or only the group that has the command `name`: building every
        /// command's options takes longer than many a run, and doubles the memory of `amd-pcm`.
        fn command_line(name: Option<&str>) -> clap::Command {
            let bare = || {
                clap::Command::new("perfscope")
                    .version(env!("CARGO_PKG_VERSION"))
                    .subcommand_required(true)
                    .arg_required_else_help(true)
                    .max_term_width(110)
            };
            $(if name.is_some_and($group::Command::has_subcommand) {
                return $group::Command::augment_subcommands(bare());
            })*
            let all = bare();
            $(let all = $group::Command::augment_subcommands(all);)*
            guide::group_commands(all.about(env!("CARGO_PKG_DESCRIPTION")).long_about(None))
        }

        fn run(matches: &ArgMatches) -> Result<Outcome, clap::Error> {
            $(if matches.subcommand_name().is_some_and($group::Command::has_subcommand) {
                return Ok($group::Command::from_arg_matches(matches)?.run());
            })*
            Err(clap::Error::new(clap::error::ErrorKind::MissingSubcommand))
        }
    };
}

groups! {
    diagnose doctor basic record report stat sched requests query system probes hardware remote
    symbols ftrace amd_pcm install
}

fn main() -> ExitCode {
    memory_limit::watch();
    let words = analyze::join_call_graph_method(std::env::args_os());
    let command = command_line(words.get(1).and_then(|word| word.to_str()));
    let outcome = command.try_get_matches_from(words).and_then(|matches| {
        // `doctor` looks before it sweeps. Without the privilege, the sweep is left to a later command.
        if matches.subcommand_name() != Some("doctor") {
            let _ = perfscope_tracefs::TraceFs::sweep_if_needed();
        }
        log::show_as_asked().map_or_else(|failure| Ok(Err(failure)), |()| run(&matches))
    });
    outcome.unwrap_or_else(answer_for_clap).unwrap_or_else(failure::Failure::report)
}

/// Prints the help, the version or a complaint. Clap itself would ignore a full disk.
fn answer_for_clap(answer: clap::Error) -> Outcome {
    if let Some(failure) = guide::for_other_tool(&answer) {
        return Err(failure);
    } else if answer.use_stderr() {
        answer.exit();
    }
    answer.print()?;
    Ok(ExitCode::SUCCESS)
}
