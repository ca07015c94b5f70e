//! What `report`, `annotate` and `diff` read: a file of samples, or a collector.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use perfscope_analyzers::record::ThreadCounts;
use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::samples::{Annotate, Filter, Gathered, SampleFile, View};
use perfscope_analyzers::{Collected, Output, Run, row};
use perfscope_core::{Target, recording};
use perfscope_symbols::SymbolizerBuilder;

use super::fleet::{FleetArgs, Selection, needs_collector};
use super::options::SymbolArgs;
use crate::analyze::{Outputs, stop_on_signals};
use crate::failure::Failure;
use crate::record::files::{usual_input, with_progress};

pub(super) enum Input {
    File(PathBuf, SampleFile),
    Fleet(Box<Selection>),
}

impl From<Selection> for Input {
    fn from(selection: Selection) -> Self {
        Self::Fleet(Box::new(selection))
    }
}

fn run(symbols: SymbolizerBuilder) -> Result<Run, Failure> {
    let stop = Arc::default();
    stop_on_signals(&stop)?;
    Ok(Run::new(Target::machine()).symbols(symbols).stop_flag(stop))
}

impl Input {
    /// The collector if one was named, or else the file.
    pub(super) fn choose(path: Option<&Path>, fleet: &FleetArgs) -> Result<Self, Failure> {
        fleet.selection()?.map_or_else(|| Self::open(path), |selection| Ok(selection.into()))
    }

    pub(super) fn open(path: Option<&Path>) -> Result<Self, Failure> {
        let path = path.map_or_else(usual_input, Into::into);
        let file = SampleFile::open(&path)?.read_through(|it| Box::new(with_progress(it)));
        Ok(Self::File(if path == Path::new("-") { "/dev/stdin".into() } else { path }, file))
    }

    pub(super) fn path(&self) -> Option<&Path> {
        if let Self::File(path, _) = self { Some(path) } else { None }
    }

    pub(super) fn print_header(&self, outputs: &mut Outputs) -> Result<(), Failure> {
        let Self::File(_, file) = self else { return Ok(()) };
        let Some(recording) = file.recording() else {
            return Err(Failure::new(format!("{} is text, which has no header", file.name())));
        };
        let mut table = Table::new("header")
            .with_columns([Column::key("name"), Column::detail("value")])
            .hidden_in_text();
        for (name, value) in recording.header() {
            table.push(row![name, value]);
            outputs.line(format!("# {name} : {value}").as_bytes())?;
        }
        Ok(outputs.report(&Report::new().with(table))?)
    }

    /// Reads the file once more, for the table `thread_count`.
    pub(super) fn thread_counts(&self) -> Result<Option<Table>, Failure> {
        let path = self.path().filter(|path| path.is_file());
        let path = path.ok_or_else(|| Failure::usage("-T needs a file, and not a pipe"))?;
        let (mut source, mut output) = (recording::open(path)?, Collected::default());
        Run::new(Target::machine()).source(
            &mut source,
            &mut ThreadCounts::default(),
            &mut output,
        )?;
        Ok(output.table("thread_count").cloned())
    }

    pub(super) fn annotate(
        self,
        annotate: &mut Annotate,
        symbols: &SymbolArgs,
        outputs: &mut dyn Output,
    ) -> Result<(), Failure> {
        let selection = match self {
            Self::File(_, file) => {
                return Ok(file.analyze(run(symbols.builder(false))?, annotate, outputs)?);
            }
            Self::Fleet(selection) => selection,
        };
        let merged = selection.merge(annotate.filter(), &View::default(), symbols)?;
        let gathered = selection.gathered(&merged, Vec::new(), outputs);
        Ok(outputs.report(&gathered.complete(selection.client.annotate(&merged, annotate)?))?)
    }

    pub(super) fn gather(
        self,
        filter: &Filter,
        view: &View,
        symbols: &SymbolArgs,
        outputs: &mut Outputs,
    ) -> Result<Gathered, Failure> {
        match self {
            Self::Fleet(selection) => {
                let merged = selection.merge(filter, view, symbols)?;
                Ok(selection.gathered(&merged, merged.samples(filter)?, outputs))
            }
            _ if needs_collector(view) => {
                Err(Failure::usage("only with --collector do samples have a host and a container"))
            }
            Self::File(_, file) if file.recording().is_none() => match symbols.are_given() {
                true => Err(Failure::usage(format!(
                    "{} is text, whose functions have their names already",
                    file.name()
                ))),
                // Text is not read by a run, so a signal ends the command at once.
                false => Ok(file.gather(Run::new(Target::machine()), filter, view, outputs)?),
            },
            Self::File(_, file) => {
                let lines = view.sort.iter().any(|key| key.needs_lines());
                let symbols = symbols.builder(file.has_stack_copies()).source_lines(lines);
                Ok(file.gather(run(symbols)?, filter, view, outputs)?)
            }
        }
    }
}
