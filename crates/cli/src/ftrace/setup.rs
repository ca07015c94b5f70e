//! The options that say what to trace, and where.

use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, error::ErrorKind};
use perfscope_tracefs::ftrace::{EventChoice, Instance, Settings};
use perfscope_tracefs::{Error, TraceFs};

use crate::failure::{Failure, Outcome};

#[derive(clap::Args)]
pub(crate) struct Instances {
    /// Act on this instance instead of the top level; repeatable
    #[arg(short = 'B', long = "instance", value_name = "NAME")]
    pub(super) names: Vec<String>,
    /// Act on the top level and every instance, but for those of running recorders
    #[arg(short, long, conflicts_with = "names")]
    pub(super) all: bool,
    /// Act on the top level as well
    #[arg(short, long)]
    top: bool,
}

impl Instances {
    pub(super) fn chosen(&self, tracefs: &TraceFs) -> Result<Vec<Instance>, Error> {
        let mut chosen =
            Vec::from_iter((self.top || self.names.is_empty()).then(|| tracefs.top_instance()));
        if self.all {
            chosen
                .extend(tracefs.instances()?.into_iter().filter(|instance| !instance.is_private()));
        }
        for name in &self.names {
            chosen.push(tracefs.instance(name)?);
        }
        Ok(chosen)
    }

    pub(super) fn each(&self, act: impl Fn(&Instance) -> Result<(), Error>) -> Outcome {
        self.chosen(&TraceFs::find_or_mount()?)?.iter().try_for_each(act)?;
        Ok(ExitCode::SUCCESS)
    }
}

pub(super) fn one_instance(name: Option<&str>) -> Result<Instance, Error> {
    let tracefs = TraceFs::find_or_mount()?;
    name.map_or_else(|| Ok(tracefs.top_instance()), |name| tracefs.instance(name))
}

/// A slip in an event's name or filter is a bad command line, though only the kernel can show it.
pub(super) fn blame(error: Error) -> Failure {
    match error {
        Error::UnknownEvent { .. } | Error::Expression { .. } => Failure::usage(error),
        other => other.into(),
    }
}

/// `-e`, `-f`, `-R` and `-v`, whose order matters.
struct Events(Vec<EventChoice>);

impl clap::Args for Events {
    fn augment_args(command: clap::Command) -> clap::Command {
        let list = |id: &'static str, short, value| {
            Arg::new(id).short(short).long(id).value_name(value).action(ArgAction::Append)
        };
        command
            .arg(
                list("event", 'e', "EVENT")
                    .value_delimiter(',')
                    .help("Enable SYSTEM:NAME, SYSTEM, NAME or all; globs work"),
            )
            .arg(list("filter", 'f', "FILTER").help("Filter the events of the last -e"))
            .arg(list("trigger", 'R', "TRIGGER").help("Add a trigger to the events of the last -e"))
            .arg(
                Arg::new("exclude")
                    .short('v')
                    .action(ArgAction::SetTrue)
                    .help("Leave out the events of every later -e"),
            )
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Events {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |id| {
            matches
                .indices_of(id)
                .into_iter()
                .flatten()
                .zip(matches.get_many::<String>(id).into_iter().flatten())
        };
        let excluded_from = matches.index_of("exclude").filter(|_| matches.get_flag("exclude"));
        let mut words: Vec<_> = ["event", "filter", "trigger"]
            .into_iter()
            .flat_map(|id| given(id).map(move |(at, text)| (at, id, text)))
            .collect();
        words.sort();
        let mut choices: Vec<EventChoice> = Vec::new();
        // Where the events of the last -e begin. The values of one list have consecutive indices.
        let (mut group, mut last_event) = (0, None);
        for (at, id, text) in words {
            if id == "event" {
                if last_event.replace(at) != Some(at - 1) {
                    group = choices.len();
                }
                let choice = EventChoice::new(text);
                choices.push(if excluded_from.is_some_and(|from| at > from) {
                    choice.excluded()
                } else {
                    choice
                });
            } else if choices.is_empty() {
                return Err(clap::Error::raw(
                    ErrorKind::MissingRequiredArgument,
                    format!("a {id} must follow the -e that it is for\n"),
                ));
            } else {
                for choice in &mut choices[group..] {
                    *choice = if id == "filter" {
                        choice.clone().filter(text)
                    } else {
                        choice.clone().trigger(text)
                    };
                }
            }
        }
        Ok(Self(choices))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|events| *self = events)
    }
}

#[derive(Clone)]
pub(super) struct Cpus(pub(super) Vec<u32>);

pub(super) fn cpu_list(text: &str) -> perfscope_core::Result<Cpus> {
    // trace-cmd separates with colons too.
    Ok(Cpus(text.replace(':', ",").parse::<perfscope_core::CpuSet>()?.iter().collect()))
}

fn cpu_mask(text: &str) -> Result<Cpus, &'static str> {
    let digits = text
        .trim_start_matches("0x")
        .chars()
        .rev()
        .filter(|&digit| digit != ',')
        .map(|digit| digit.to_digit(16));
    let digits: Vec<u32> = digits.collect::<Option<_>>().ok_or("write the mask in hexadecimal")?;
    Ok(Cpus(
        (0..4 * digits.len() as u32)
            .filter(|cpu| digits[*cpu as usize / 4] >> (cpu % 4) & 1 != 0)
            .collect(),
    ))
}

#[derive(clap::Args)]
pub(super) struct Setup {
    #[command(flatten)]
    events: Events,
    /// Run a tracer, such as function or function_graph
    #[arg(short = 'p', long)]
    tracer: Option<String>,
    /// Trace only these functions; repeatable
    #[arg(short = 'l', long = "function", value_name = "GLOB")]
    functions: Vec<String>,
    /// Do not trace these functions; repeatable
    #[arg(short = 'n', long = "skip-function", value_name = "GLOB")]
    skipped_functions: Vec<String>,
    /// Graph only the calls under these functions; repeatable
    #[arg(short = 'g', long = "graph-function", value_name = "GLOB")]
    graph_functions: Vec<String>,
    /// Graph no deeper than this
    #[arg(long, value_name = "N")]
    max_graph_depth: Option<u32>,
    /// Trace only the threads of these processes
    #[arg(short = 'P', long = "pid", value_name = "PID", value_delimiter = ',')]
    pub(super) pids: Vec<u32>,
    /// Also trace the threads and children that they start
    #[arg(short = 'c', long)]
    pub(super) children: bool,
    /// Use this trace clock, such as mono
    #[arg(short = 'C', long)]
    clock: Option<String>,
    /// The size of each CPU's buffer
    #[arg(short, long, value_name = "KIB", value_parser = clap::value_parser!(u32).range(1..))]
    buffer_size: Option<u32>,
    /// Trace only the CPUs of this mask
    #[arg(short = 'M', long, value_name = "HEX", value_parser = cpu_mask)]
    cpumask: Option<Cpus>,
    /// Turn a trace option on, or off with `no` before it; repeatable
    #[arg(short = 'O', long = "option", value_name = "OPTION")]
    options: Vec<String>,
    /// Take the kernel stack after each event
    #[arg(short = 'T', long)]
    stack: bool,
    /// Take the kernel stack at each function of -l
    #[arg(long, requires = "functions")]
    func_stack: bool,
}

impl Setup {
    pub(super) fn traces_something(&self) -> bool {
        !self.events.0.is_empty() || self.tracer.is_some()
    }

    pub(super) fn settings(&self) -> Result<Settings, Failure> {
        let limits_functions =
            [&self.functions, &self.skipped_functions].iter().any(|list| !list.is_empty());
        let limits_graph = !self.graph_functions.is_empty() || self.max_graph_depth.is_some();
        if (limits_functions && self.tracer.is_none())
            || (limits_graph && self.tracer.as_deref() != Some("function_graph"))
        {
            return Err(Failure::usage(
                "-l and -n need a tracer (-p function); -g and --max-graph-depth need -p function_graph",
            ));
        }
        let mut settings = self.events.0.iter().cloned().fold(Settings::new(), Settings::event);
        settings = self.tracer.iter().fold(settings, Settings::tracer);
        settings = self.functions.iter().fold(settings, Settings::function);
        settings = self.skipped_functions.iter().fold(settings, Settings::skip_function);
        settings = self.graph_functions.iter().fold(settings, Settings::graph_function);
        settings = self.max_graph_depth.into_iter().fold(settings, Settings::max_graph_depth);
        settings = self.clock.iter().fold(settings, Settings::clock);
        settings = self.buffer_size.map(u64::from).into_iter().fold(settings, Settings::buffer_kb);
        settings =
            self.cpumask.iter().fold(settings, |settings, mask| settings.cpus(mask.0.clone()));
        settings = self.options.iter().fold(settings, Settings::option);
        let stacks =
            [self.stack.then_some("stacktrace"), self.func_stack.then_some("func_stack_trace")];
        settings = stacks.into_iter().flatten().fold(settings, Settings::option);
        for pid in &self.pids {
            let threads = perfscope_base::proc::threads(*pid);
            if threads.is_empty() {
                return Err(Failure::new(format!("there is no process {pid}")));
            }
            settings = threads.into_iter().fold(settings, Settings::thread);
        }
        Ok(settings.follow_children(self.children))
    }
}
