//! The options that `report`, `annotate` and `diff` share.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use perfscope_analyzers::samples::{Direction, Filter, Label, SortKey, TreeOptions, View, Weigh};
use perfscope_core::CpuSet;
use perfscope_symbols::{Symbolizer, SymbolizerBuilder};

use super::input::Input;
use crate::analyze::{OutputOptions, Outputs};
use crate::failure::Failure;
use crate::values::time_range;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub(super) struct FilterArgs {
    /// Only this event; repeatable
    #[arg(short, long, value_name = "NAME")]
    event: Vec<String>,
    /// Only these processes
    #[arg(long, alias = "pids", value_name = "LIST", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only these threads
    #[arg(long, alias = "tids", value_name = "LIST", value_delimiter = ',')]
    tid: Vec<u32>,
    /// Only tasks of these names
    #[arg(short, long, alias = "comm", value_name = "LIST", value_delimiter = ',')]
    comms: Vec<OsString>,
    /// Only samples taken in these binaries
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    dsos: Vec<OsString>,
    /// Only samples taken in these functions
    #[arg(short = 'S', long, value_name = "LIST", value_delimiter = ',')]
    symbols: Vec<OsString>,
    /// Only these CPUs, as 0-3,7
    #[arg(short = 'C', long, alias = "cpus", value_name = "LIST")]
    cpu: Option<CpuSet>,
    /// Only this time, in the seconds that `script` prints; either end can be left out
    #[arg(long, value_name = "START,STOP", value_parser = time_range)]
    time: Option<RangeInclusive<u64>>,
}

impl FilterArgs {
    pub(super) fn filter(&self) -> Filter {
        let bytes = |names: &[OsString]| names.iter().cloned().map(OsString::into_vec).collect();
        let mut filter = Filter::default();
        (filter.events, filter.pids, filter.tids) =
            (self.event.clone(), self.pid.clone(), self.tid.clone());
        (filter.comms, filter.modules) = (bytes(&self.comms), bytes(&self.dsos));
        (filter.symbols, filter.cpus) = (bytes(&self.symbols), self.cpu.clone());
        filter.time_ns = self.time.clone();
        filter
    }
}

/// A percentage, as a fraction.
pub(super) fn percent(text: &str) -> Result<f64, String> {
    let value =
        text.trim_end_matches('%').parse().ok().filter(|value| (0.0..=100.0).contains(value));
    value.map(|value: f64| value / 100.0).ok_or_else(|| "give a number from 0 to 100".into())
}

#[derive(clap::Args)]
pub(super) struct ViewArgs {
    /// Sum by these: comm, pid, tid, cpu, dso, symbol, srcfile, srcline; with --collector, host and container
    #[arg(short, long, value_name = "KEYS", value_delimiter = ',')]
    sort: Vec<SortKey>,
    /// Leave out rows below this percentage; in diff, those that changed by less
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    percent_limit: Option<f64>,
    /// Whether shares are of all tasks and functions (the default), or of those that the filters show
    #[arg(long, value_name = "OF", value_parser = ["absolute", "relative"])]
    percentage: Option<String>,
    /// What exported stacks weigh [default: samples for a recording with one period, or else period]
    #[arg(long, value_name = "BY", value_parser = PossibleValuesParser::new(["samples", "period"]).map(weigh))]
    weight: Option<Weigh>,
    /// Add these to the names in exported stacks
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = PossibleValuesParser::new(["pid", "tid", "kernel", "jit", "inline", "host", "container"]).map(label))]
    label: Vec<Label>,
}

fn weigh(word: String) -> Weigh {
    if word == "samples" { Weigh::Samples } else { Weigh::Period }
}

fn label(word: String) -> Label {
    match word.as_str() {
        "pid" => Label::Pid,
        "tid" => Label::Tid,
        "kernel" => Label::Kernel,
        "jit" => Label::Jit,
        "host" => Label::Host,
        "container" => Label::Container,
        _ => Label::Inline,
    }
}

impl ViewArgs {
    pub(super) fn view(&self, usual: &[SortKey], output: &OutputOptions) -> Result<View, Failure> {
        let mut view = View::default();
        view.profiles = !output.export.is_empty() || output.flame_graph.is_some();
        if !view.profiles && (self.weight.is_some() || !self.label.is_empty()) {
            return Err(Failure::usage(
                "--weight and --label apply to an --export or a --flame-graph",
            ));
        }
        view.sort = if self.sort.is_empty() { usual.into() } else { self.sort.clone() };
        view.least_share = self.percent_limit.unwrap_or(0.0);
        view.relative = self.percentage.as_deref() == Some("relative");
        (view.weigh, view.labels) = (self.weight, self.label.clone());
        Ok(view)
    }
}

/// Applies the list of `-g` to `tree`. `none` gives no tree.
pub(super) fn tree_options(
    list: &str,
    mut tree: TreeOptions,
) -> Result<Option<TreeOptions>, Failure> {
    for word in list.split(',') {
        match word {
            "none" => return Ok(None),
            "graph" => tree.relative = false,
            "fractal" => tree.relative = true,
            // perf names a tree by what stands at its top.
            "caller" => tree.direction = Direction::Callees,
            "callee" => tree.direction = Direction::Callers,
            "function" | "percent" => {}
            _ => {
                tree.least_share = percent(word).map_err(|_| {
                    Failure::usage(format!(
                        "-g has no '{word}': it takes graph, fractal, none, a percentage, caller and callee; \
                         --export FILE.folded writes folded stacks"
                    ))
                })?;
            }
        }
    }
    Ok(Some(tree))
}

#[derive(clap::Args)]
#[command(next_help_heading = "Symbols")]
pub(super) struct SymbolArgs {
    /// Show inlined functions as frames (the default for stacks that were recorded for DWARF)
    #[arg(long, overrides_with = "no_inline")]
    pub(super) inline: bool,
    /// Count inlined code with the function that holds it
    #[arg(long)]
    pub(super) no_inline: bool,
    /// Look for binaries and debug files under this folder
    #[arg(long, value_name = "DIR", value_parser = crate::analyze::StackArgs::folder)]
    symfs: Option<PathBuf>,
    /// Take kernel names from this copy of /proc/kallsyms
    #[arg(long, value_name = "FILE", value_parser = crate::analyze::StackArgs::file)]
    kallsyms: Option<PathBuf>,
}

impl SymbolArgs {
    pub(super) fn are_given(&self) -> bool {
        self.inline || self.no_inline || self.names_files()
    }

    pub(super) fn names_files(&self) -> bool {
        self.symfs.is_some() || self.kallsyms.is_some()
    }

    pub(super) fn builder(&self, inlines_by_default: bool) -> SymbolizerBuilder {
        let builder =
            Symbolizer::builder().inlines(self.inline || inlines_by_default && !self.no_inline);
        let builder = self.symfs.iter().fold(builder, SymbolizerBuilder::symfs);
        self.kallsyms.iter().fold(builder, SymbolizerBuilder::kallsyms)
    }
}

/// Keeps out of the help the output options that [`open_outputs`] refuses.
pub(super) fn hide_live_outputs(arg: clap::Arg) -> clap::Arg {
    let is_live =
        ["heatmap", "histogram", "prometheus", "verbose"].contains(&arg.get_id().as_str());
    if is_live { arg.hide(true) } else { arg }
}

pub(super) fn open_outputs(options: &OutputOptions, inputs: &[&Input]) -> Result<Outputs, Failure> {
    if options.heatmap.is_some()
        || options.histogram
        || options.prometheus.is_some()
        || options.verbose > 0
    {
        return Err(Failure::usage(
            "--heatmap, --histogram, --prometheus and -v do not apply to this command",
        ));
    }
    let destinations = options.destinations()?;
    inputs.iter().filter_map(|input| input.path()).try_for_each(|path| destinations.spare(path))?;
    options.open(false, false)
}
