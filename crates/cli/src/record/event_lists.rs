//! `-e` and `--filter`, where a filter belongs to the events just before it.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};

/// Each `-e` list, with the filters that follow it.
#[derive(Debug, Default)]
pub(super) struct EventLists(pub(super) Vec<(String, Vec<String>)>);

impl clap::Args for EventLists {
    fn augment_args(command: Command) -> Command {
        let option = |name: &'static str, value: &'static str| {
            Arg::new(name)
                .long(name)
                .value_name(value)
                .action(ArgAction::Append)
                .help_heading("Events")
        };
        let event = "Events in perf's syntax; repeatable [default: cycles, or else cpu-clock]";
        let filter = "Keep only what passes, of the tracepoints in the -e before it";
        command.args([
            option("event", "EVENTS").short('e').help(event),
            option("filter", "FILTER").help(filter),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for EventLists {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let placed = |name| {
            let values = matches.get_many::<String>(name).into_iter().flatten().cloned();
            matches.indices_of(name).into_iter().flatten().zip(values)
        };
        let (places, mut lists): (Vec<_>, Vec<_>) =
            placed("event").map(|(place, list)| (place, (list, Vec::new()))).unzip();
        for (place, filter) in placed("filter") {
            let Some(owner) = places.iter().rposition(|&event| event < place) else {
                let message = "--filter goes after the -e whose tracepoints it tests";
                return Err(clap::Error::raw(ErrorKind::ArgumentConflict, message));
            };
            lists[owner].1.push(filter);
        }
        Ok(Self(lists))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|lists| *self = lists)
    }
}
