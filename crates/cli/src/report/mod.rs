//! The `report`, `annotate` and `diff` commands.

mod fleet;
mod input;
mod options;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use perfscope_analyzers::render::Format;
use perfscope_analyzers::report::Report;
use perfscope_analyzers::samples::{Annotate, Direction, Filter, SortKey, TreeOptions, View};
use perfscope_analyzers::{Collected, Output, views};

use self::fleet::FleetArgs;
use self::input::Input;
use self::options::{FilterArgs, SymbolArgs, ViewArgs, open_outputs, percent, tree_options};
use crate::analyze::{OutputOptions, Outputs, stop_on_signals};
use crate::failure::{Failure, Outcome};
use crate::terminal::Screen;

/// The rows that text shows when the point is something else: an export, or the largest changes.
const SHORT_TABLE: usize = 30;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Rank the functions of a recording, of `perf script` text, of folded stacks or of a collector
    Report(Box<ReportArgs>),
    /// Show a recording's samples instruction by instruction, beside the source
    Annotate(Box<AnnotateArgs>),
    /// Compare two recordings, or two selections at a collector
    Diff(Box<DiffArgs>),
}

impl Command {
    pub(crate) fn run(self) -> Outcome {
        match self {
            Self::Report(args) => args.run(),
            Self::Annotate(args) => args.run(),
            Self::Diff(args) => args.run(),
        }
    }
}

/// What could be read is written out before a damaged input fails the command.
fn close(outputs: Outputs, outcome: Result<(), Failure>) -> Outcome {
    let closed = outputs.close().map_err(Failure::from);
    outcome.and(closed).map(|()| ExitCode::SUCCESS)
}

#[derive(clap::Args)]
#[command(mut_args = options::hide_live_outputs)]
pub(crate) struct ReportArgs {
    /// perf.data, trace.dat, `perf script` text or folded stacks; - is stdin [default: a pipe on stdin, or perf.data]
    #[arg(short, long, value_name = "FILE", conflicts_with = "collector")]
    input: Option<PathBuf>,
    /// Print, even on a terminal
    #[arg(long)]
    stdio: bool,
    /// Browse the call trees (the default on a terminal)
    #[arg(long, conflicts_with_all = ["stdio", "header", "header_only", "format", "file"])]
    tui: bool,
    /// First print what the recording says of its machine and run
    #[arg(long, conflicts_with = "collector")]
    header: bool,
    /// Print only that
    #[arg(long, conflicts_with_all = ["export", "flame_graph", "collector"])]
    header_only: bool,
    /// Add call trees. Any of: graph (absolute shares), fractal (relative) or none; a least percentage; caller or callee
    #[arg(short = 'g', long, value_name = "LIST", num_args = 0..=1, default_missing_value = "graph")]
    call_graph: Option<String>,
    /// Rank by self time, and leave out callers that have none
    #[arg(long, overrides_with = "children")]
    no_children: bool,
    /// Rank by time with callees (the default)
    #[arg(long)]
    children: bool,
    /// Also print each thread's count of the events, which `record -s` keeps
    #[arg(short = 'T', long, conflicts_with_all = ["tui", "collector", "header_only"])]
    threads: bool,
    /// Show sample counts (always done)
    #[arg(short = 'n', long = "show-nr-samples")]
    _show_samples: bool,
    #[command(flatten)]
    view: ViewArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    symbols: SymbolArgs,
    #[command(flatten)]
    fleet: FleetArgs,
    #[command(flatten)]
    output: OutputOptions,
}

impl ReportArgs {
    fn run(self) -> Outcome {
        let is_text = self.output.format == Format::Text;
        // For programs the table has one row a function, as that of `profile` has.
        let usual = &[SortKey::Comm, SortKey::Module, SortKey::Symbol][usize::from(!is_text)..];
        let mut view = self.view.view(usual, &self.output)?;
        view.children = !self.no_children;
        view.top = view.profiles.then_some(SHORT_TABLE);
        let mut tree = TreeOptions::default();
        tree.direction = if view.children { Direction::Callees } else { Direction::Callers };
        view.tree =
            self.call_graph.as_deref().map(|list| tree_options(list, tree)).transpose()?.flatten();

        let input = Input::choose(self.input.as_deref(), &self.fleet)?;
        let (stop, path) = (Arc::default(), input.path().map(Path::to_owned));
        let screen = self.screen(&view, Screen::find(&stop, false))?;
        let mut outputs = open_outputs(&self.output, &[&input])?;
        if self.header || self.header_only {
            input.print_header(&mut outputs)?;
            if self.header_only {
                return close(outputs, Ok(()));
            }
        }
        let counts = self.threads.then(|| input.thread_counts()).transpose()?.flatten();
        let mut gathered =
            input.gather(&self.filter.filter(), &view, &self.symbols, &mut outputs)?;
        let screen = screen.filter(|_| gathered.samples.iter().any(|it| it.shown().samples > 0));
        if screen.is_some() {
            outputs.mute();
        }
        if screen.is_none() || view.profiles {
            let report = counts.into_iter().fold(view.report(&gathered.samples), Report::with);
            outputs.report(&gathered.complete(report))?;
        }
        let closed =
            close(outputs, gathered.damage.take().map_or(Ok(()), |damage| Err(damage.into())));
        if let Some(screen) = screen {
            stop_on_signals(&stop)?;
            let annotate = |filter| {
                self.annotate(path.as_deref(), filter)
                    .map_err(|it| perfscope_core::Error::input(it.to_string()))
            };
            views::browse(&gathered, self.filter.filter(), view, screen, annotate)?;
        }
        // Freeing a large recording's stacks one by one takes a tenth of the run.
        std::mem::forget(gathered);
        closed
    }

    fn screen(&self, view: &View, found: Option<Screen>) -> Result<Option<Screen>, Failure> {
        if self.tui && found.is_none() {
            return Err(Failure::usage("--tui needs a terminal; --stdio prints the report"));
        }
        let prints = self.stdio
            || self.threads
            || self.header
            || view.profiles
            || self.output.file.is_some();
        Ok(found.filter(|_| self.tui || !prints && self.output.format == Format::Text))
    }

    /// Reads the input again, for the browser.
    fn annotate(&self, path: Option<&Path>, filter: Filter) -> Result<Report, Failure> {
        if path.is_some_and(|path| !path.is_file() && !path.is_dir()) {
            return Err(Failure::new("a pipe cannot be read again; keep the recording in a file"));
        }
        let (mut annotate, mut output) = (Annotate::new(filter, 0.0), Collected::default());
        Input::choose(path, &self.fleet)?.annotate(&mut annotate, &self.symbols, &mut output)?;
        let tables =
            output.reports.iter().flat_map(Report::tables).filter(|it| !it.is_hidden_in_text());
        Ok(tables.cloned().fold(Report::new(), Report::with))
    }
}

#[derive(clap::Args)]
#[command(mut_args = options::hide_live_outputs)]
pub(crate) struct AnnotateArgs {
    /// The function [default: the hottest ones]
    #[arg(value_name = "SYMBOL")]
    named: Option<String>,
    /// The same
    #[arg(short, long, value_name = "SYMBOL", conflicts_with = "named")]
    symbol: Option<String>,
    /// The recording; - is stdin [default: a pipe on stdin, or perf.data]
    #[arg(short, long, value_name = "FILE", conflicts_with = "collector")]
    input: Option<PathBuf>,
    /// Beside the hottest function, show those with this percentage of the samples
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent)]
    percent_limit: f64,
    /// Name source lines, and do not show their text
    #[arg(long)]
    no_source: bool,
    /// Print (always done)
    #[arg(long = "stdio", alias = "stdio2")]
    _stdio: bool,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    symbols: SymbolArgs,
    #[command(flatten)]
    fleet: FleetArgs,
    #[command(flatten)]
    output: OutputOptions,
}

impl AnnotateArgs {
    fn run(self) -> Outcome {
        if self.output.needs_stacks() || self.symbols.inline {
            return Err(Failure::usage(
                "annotate shows no stacks or inlined frames; `perfscope report` does",
            ));
        }
        self.output.refuse_unfillable(perfscope_analyzers::Gives::TABLES)?;
        let mut filter = self.filter.filter();
        filter.symbols.extend(self.named.or(self.symbol).map(String::into_bytes));
        let input = Input::choose(self.input.as_deref(), &self.fleet)?;
        let mut outputs = open_outputs(&self.output, &[&input])?;
        let mut annotate = Annotate::new(filter, self.percent_limit).source(!self.no_source);
        let outcome = input.annotate(&mut annotate, &self.symbols, &mut outputs);
        close(outputs, outcome)
    }
}

#[derive(clap::Args)]
#[command(mut_args = options::hide_live_outputs)]
pub(crate) struct DiffArgs {
    /// The run to compare against: anything that `report` reads, or with --collector a selection such as host=web-1,since=2h [default: perf.data.old]
    before: Option<PathBuf>,
    /// The other run [default: perf.data]
    after: Option<PathBuf>,
    /// Compare time with callees, and not self time
    #[arg(long)]
    children: bool,
    #[command(flatten)]
    view: ViewArgs,
    #[command(flatten)]
    filter: FilterArgs,
    #[command(flatten)]
    symbols: SymbolArgs,
    #[command(flatten)]
    fleet: FleetArgs,
    #[command(flatten)]
    output: OutputOptions,
}

impl DiffArgs {
    fn run(self) -> Outcome {
        let mut view = self.view.view(&[SortKey::Module, SortKey::Symbol], &self.output)?;
        (view.children, view.top) = (self.children, Some(SHORT_TABLE));
        let (before, after) = (self.before.as_deref(), self.after.as_deref());
        let open = |path: Option<&Path>, usual| Input::open(path.or(Some(Path::new(usual))));
        let [before, after] = match self.fleet.sides(before, after)? {
            Some(sides) => sides.map(Input::from),
            None => [open(before, "perf.data.old")?, open(after, "perf.data")?],
        };
        let mut outputs = open_outputs(&self.output, &[&before, &after])?;
        let filter = self.filter.filter();
        let before = before.gather(&filter, &view, &self.symbols, &mut outputs)?;
        let mut after = after.gather(&filter, &view, &self.symbols, &mut outputs)?;
        let report: Report = view.diff(&before.samples, &after.samples)?;
        after.add(before);
        outputs.report(&after.complete(report))?;
        outputs.flush()?;
        close(outputs, after.damage.map_or(Ok(()), |damage| Err(damage.into())))
    }
}
