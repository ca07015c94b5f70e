//! The analyzers that aggregate and script: `top`, `num-dist`, `expr`, `sql` and `python`.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use perfscope_analyzers::query::{Expr, NumDist, Python, Sql, Top};
use perfscope_analyzers::render::Format;
use perfscope_analyzers::session::python_template;
use perfscope_analyzers::views::LiveTop;
use perfscope_analyzers::{CpuProfile, TypedEvent};
use perfscope_core::counters::Pmus;
use perfscope_tracefs::TraceFs;

use crate::analyze::Shared;
use crate::failure::{Failure, Outcome};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Watch the hottest functions live; with tracepoints in -e, count and sum them by any key
    Top(TopArgs),
    /// Show the distribution of a number in events
    NumDist(NumDistArgs),
    /// Try out an expression on events
    Expr(ExprArgs),
    /// Query events in SQL
    Sql(SqlArgs),
    /// Hand events to a Python script
    #[command(
        override_usage = "perfscope python -e LIST [OPTIONS] SCRIPT [ARGUMENT]... [-- COMMAND]\n       \
                                perfscope python -e LIST help > SCRIPT"
    )]
    Python(PythonArgs),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Top(args) => args.run(),
            Self::NumDist(args) => args.run(),
            Self::Expr(args) => args.run(),
            Self::Sql(args) => args.run(),
            Self::Python(args) => args.run(),
        }
    }
}

#[derive(clap::Args)]
struct EventLists {
    /// Events, as system:name/FILTER/ATTRIBUTE/,...; repeatable
    #[arg(short, long = "event", value_name = "LIST")]
    events: Vec<String>,
}

impl EventLists {
    fn read(
        &self,
        shared: &Shared,
        analyzer: &str,
        own: &[&str],
    ) -> Result<Vec<TypedEvent>, Failure> {
        if self.events.is_empty() && !shared.wants_help() {
            return Err(Failure::usage(format!(
                "name the events first, as in `perfscope {analyzer} -e sched:sched_switch`; `perfscope list` shows them"
            )));
        }
        shared.events(&self.events, analyzer, own)
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Attributes: key=EXPR, printkey=EXPR, top-by=EXPR, top-add=EXPR, comm=EXPR, alias=NAME\n\
                        Example: perfscope top -e sched:sched_stat_runtime//key=pid/comm=comm/top-by=runtime/"
)]
pub(crate) struct TopArgs {
    #[command(flatten)]
    events: EventLists,
    /// The key of events that have no key= [default: the thread]
    #[arg(short, long, value_name = "EXPR")]
    key: Option<String>,
    /// Have a row for each name, not for each key
    #[arg(long)]
    only_comm: bool,
    /// Samples a second, where functions are ranked [default: 997]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u64).range(1..))]
    freq: Option<u64>,
    /// Print plain tables, even on a terminal
    #[arg(long)]
    stdio: bool,
    #[command(flatten)]
    shared: Shared,
}

impl TopArgs {
    fn run(self) -> Outcome {
        let shared = &self.shared;
        if let Some(profile) = self.profile() {
            if self.key.is_some() || self.only_comm {
                return Err(Failure::usage("-k and --only-comm need tracepoints or probes in -e"));
            }
            return crate::basic::run_profile(profile?.stacks(true), shared, self.stdio);
        } else if self.freq.is_some() {
            return Err(Failure::usage(
                "every occurrence of these events is counted, so -F does not apply",
            ));
        }
        let events = self.events.read(shared, "top", Top::ATTRIBUTES)?;
        let top = Top::new(events).key(self.key).only_comm(self.only_comm);
        match shared.screen(self.stdio) {
            Some(screen) => {
                shared.run(LiveTop::new(top, screen).has_interval(shared.interval.is_some()))
            }
            None => shared.run(top),
        }
    }

    /// As perf's `top`, it ranks functions by CPU time, or by one counter such as `cache-misses:u`.
    fn profile(&self) -> Option<perfscope_core::Result<CpuProfile>> {
        let new = || CpuProfile::new(self.freq.unwrap_or(CpuProfile::DEFAULT_HZ));
        let [event] = &self.events.events[..] else {
            return self.events.events.is_empty().then(|| Ok(new()));
        };
        let name = event.trim_end_matches(['u', 'k', 'p', 'P']).strip_suffix(':').unwrap_or(event);
        // `page-faults` is an analyzer's name too, and as that it is counted by a key.
        let is_keyed =
            name == event && TypedEvent::parse_list(name, "top", Top::ATTRIBUTES).is_ok();
        // Only vendors' names have a dot, so a misspelt one gets the error for those.
        let is_known = || name.contains('.') || Pmus::this_machine().parse(name).is_ok();
        let is_counter = !is_keyed && !name.contains(':') && is_known();
        is_counter.then(|| new().of_event(event))
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Example: perfscope num-dist -e syscalls:sys_exit_read//num=ret/ --histogram"
)]
pub(crate) struct NumDistArgs {
    #[command(flatten)]
    events: EventLists,
    /// Have a row for each CPU, or for each thread of a process or command
    #[arg(long)]
    perins: bool,
    /// Print and count the events whose number is greater than this
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = number_or_time)]
    than: Option<i128>,
    #[command(flatten)]
    shared: Shared,
}

/// Many fields are nanoseconds, so a time stands for its number of them.
fn number_or_time(text: &str) -> Result<i128, &'static str> {
    let hex = || u64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    let time = || crate::values::nanoseconds(text).ok().filter(|_| text.ends_with('s'));
    let number = text.parse().ok().or_else(|| hex().or_else(time).map(i128::from));
    number.ok_or("give a whole number, or a time such as 5ms if the field is in nanoseconds")
}

impl NumDistArgs {
    fn run(self) -> Outcome {
        let events = self.events.read(&self.shared, "num-dist", NumDist::ATTRIBUTES)?;
        self.shared.run(NumDist::new(events).per_instance(self.perins).larger_than(self.than))
    }
}

#[derive(clap::Args)]
pub(crate) struct ExprArgs {
    #[command(flatten)]
    events: EventLists,
    /// A C expression over the events' fields
    #[arg(value_name = "EXPR", allow_hyphen_values = true)]
    expression: String,
    #[command(flatten)]
    shared: Shared,
}

impl ExprArgs {
    fn run(mut self) -> Outcome {
        if self.expression == "help" && self.shared.words.is_empty() {
            self.shared.words.push("help".into());
        }
        let events = self.events.read(&self.shared, "expr", &[])?;
        self.shared.run(Expr::new(events, self.expression))
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Example: perfscope sql -e sched:sched_wakeup --query 'SELECT comm, count(*) FROM sched_wakeup GROUP BY 1'"
)]
pub(crate) struct SqlArgs {
    #[command(flatten)]
    events: EventLists,
    /// SQLite statements, run at each interval and at the end; repeatable
    #[arg(long, value_name = "SQL")]
    query: Vec<String>,
    /// Keep every event in this SQLite database
    #[arg(long, value_name = "FILE")]
    output2: Option<PathBuf>,
    /// Also answer without filters and indexes, and fail if the answers differ
    #[arg(long, requires = "query")]
    verify: bool,
    #[command(flatten)]
    shared: Shared,
}

impl SqlArgs {
    fn run(self) -> Outcome {
        let shared = &self.shared;
        let events = self.events.read(shared, "sql", Sql::ATTRIBUTES)?;
        if self.output2.is_some() && self.output2 == shared.output.file {
            return Err(Failure::usage("-o and --output2 need different files"));
        }
        let mut sql = Sql::new(events).file(self.output2).verify(self.verify);
        sql = self.query.iter().fold(sql, |sql, query| sql.query(query));
        // The run itself will say what is wrong with tracefs.
        if shared.max_events.is_none()
            && shared.files.input.is_none()
            && shared.files.record.is_none()
            && let Ok(tracefs) = TraceFs::find_or_mount()
        {
            sql = sql.filter_in_kernel(|system, name| tracefs.format(system, name).ok());
        }
        shared.run(sql)
    }
}

#[derive(clap::Args)]
#[command(mut_arg("words", |words| words.value_name("SCRIPT").help(
    "A file or module, its arguments, and after `--` a command to watch; or the word `help`, for a template"
)))]
pub(crate) struct PythonArgs {
    #[command(flatten)]
    events: EventLists,
    /// The interpreter
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: OsString,
    #[command(flatten)]
    shared: Shared,
}

impl PythonArgs {
    fn run(mut self) -> Outcome {
        let events = self.events.read(&self.shared, "python", &[])?;
        if self.shared.wants_help() {
            let recording = self.shared.files.input()?;
            let template = python_template(&events, recording.as_deref())?;
            let mut out = crate::results::open_output(self.shared.output.file.as_deref())?;
            out.write_all(template.as_bytes())?;
            return Ok(ExitCode::SUCCESS);
        }
        let output = &self.shared.output;
        if output.flame_graph.is_some() || !output.export.is_empty() || output.format == Format::Csv
        {
            return Err(Failure::usage(
                "a script writes its own results, so there are none to export or to put in CSV",
            ));
        }
        let mut words = std::mem::take(&mut self.shared.words).into_iter();
        let script = words.next().ok_or_else(|| {
            Failure::usage(
                "name a script after the options; the word `help` there prints one to start from",
            )
        })?;
        let path = Path::new(&script);
        if path.extension().is_some_and(|end| end == "py") && !path.is_file() {
            return Err(Failure::usage(format!("there is no script {}", path.display())));
        }
        let arguments = words.by_ref().take_while(|word| word != "--").collect();
        self.shared.words = words.collect();
        let python = Python::new(events, script, arguments).interpreter(self.python);
        self.shared.run(python.has_interval(self.shared.interval.is_some()))
    }
}
