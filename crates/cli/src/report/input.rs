//! What `report`, `annotate` and `diff` read: a recording, a text of stacks, or a collector.

use std::fs::{File, Metadata};
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use perfscope_analyzers::report::{Cell, Column, Item, Report, Table};
use perfscope_analyzers::samples::{Annotate, Filter, SampleReport, Samples, StackText, View};
use perfscope_analyzers::{Analyzer, Output, Run, Wants, row};
use perfscope_core::attr::sample;
use perfscope_core::perf_data::is_perf_data;
use perfscope_core::recording::Recording;
use perfscope_core::{Error, Source, Target};
use perfscope_remote::Merged;
use perfscope_symbols::SymbolizerBuilder;
use perfscope_tracefs::recording::Reader;

use super::fleet::{FleetArgs, Selection, needs_collector};
use super::options::SymbolArgs;
use crate::analyze::{Outputs, stop_on_signals};
use crate::failure::Failure;
use crate::record::files::{usual_input, with_progress};

const STDIN: &str = "standard input";

pub(super) struct Input {
    name: String,
    about: Option<Metadata>,
    content: Content,
}

enum Content {
    Recording(Box<Recording>),
    /// What has been read of the file, and the rest.
    Text(Vec<u8>, File),
    Fleet(Box<Selection>),
}

/// The samples of an input, and what qualifies them.
pub(super) struct Gathered {
    pub(super) name: String,
    pub(super) samples: Vec<Samples>,
    pub(super) damage: Option<Failure>,
    /// The time covered, and notes on what was lost.
    pub(super) remarks: Report,
    summary: Option<Table>,
}

impl From<Selection> for Input {
    fn from(selection: Selection) -> Self {
        Self {
            name: selection.client.url().into(),
            about: None,
            content: Content::Fleet(Box::new(selection)),
        }
    }
}

impl Input {
    /// The collector if one was named, or else the file.
    pub(super) fn choose(path: Option<&Path>, fleet: &FleetArgs) -> Result<Self, Failure> {
        fleet.selection()?.map_or_else(|| Self::open(path), |selection| Ok(selection.into()))
    }

    pub(super) fn open(path: Option<&Path>) -> Result<Self, Failure> {
        let path = path.map_or_else(usual_input, Into::into);
        let (file, name) = match path.to_str() {
            Some("-") if io::stdin().is_terminal() => {
                return Err(Failure::usage(
                    "standard input is a terminal; pipe a recording into it",
                ));
            }
            Some("-") => (io::stdin().as_fd().try_clone_to_owned().map(File::from), STDIN.into()),
            _ => (File::open(&path), path.display().to_string()),
        };
        let mut file = file.map_err(|cause| Error::io(format!("open {name}"), cause))?;
        let about = file.metadata()?;
        if about.is_dir() {
            let content = Content::Recording(Box::new(Recording::from_file(file, &name)?));
            return Ok(Self { name, about: Some(about), content });
        }
        let mut head = Vec::new();
        let mut read = |head: &mut Vec<u8>, bytes| {
            let outcome = file.by_ref().take(bytes).read_to_end(head);
            outcome.map_err(|cause| Error::io(format!("read {name}"), cause))
        };
        read(&mut head, 16)?;
        if !is_perf_data(&head) {
            read(&mut head, StackText::HEAD_BYTES)?;
        }
        let content = if !is_perf_data(&head) && StackText::recognizes(&head) {
            Content::Text(head, file)
        } else {
            let is_known = is_perf_data(&head) || head.is_empty() || Reader::is_trace_dat(&head);
            let opened = Recording::from_started(&head, file, &name);
            Content::Recording(Box::new(opened.map_err(|error| match is_known {
                true => error.into(),
                false => {
                    Failure::new(format!("{error}; nor is it `perf script` text or folded stacks"))
                }
            })?))
        };
        Ok(Self { name, about: Some(about), content })
    }

    pub(super) fn is(&self, path: &Path) -> bool {
        let identity = |about: &Metadata| (about.dev(), about.ino());
        self.about.as_ref().is_some_and(|about| {
            about.is_file()
                && path.metadata().is_ok_and(|other| identity(&other) == identity(about))
        })
    }

    pub(super) fn print_header(&self, outputs: &mut Outputs) -> Result<(), Failure> {
        let Content::Recording(recording) = &self.content else {
            return Err(Failure::new(format!("{} is text, which has no header", self.name)));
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

    pub(super) fn annotate(
        self,
        annotate: &mut Annotate,
        symbols: &SymbolArgs,
        outputs: &mut Outputs,
    ) -> Result<(), Failure> {
        let Content::Fleet(selection) = &self.content else {
            return self.analyze(annotate, symbols.builder(false), outputs);
        };
        let merged = selection.merge(annotate.filter(), &View::default(), symbols)?;
        let mut gathered = Gathered::of_fleet(self.name, &merged, Vec::new());
        let report = selection.client.annotate(&merged, annotate);
        let report =
            report.inspect_err(|_| merged.notes().iter().for_each(|note| outputs.notice(note)))?;
        gathered.print(report, outputs)
    }

    fn analyze(
        self,
        analyzer: &mut dyn Analyzer,
        symbols: SymbolizerBuilder,
        output: &mut dyn Output,
    ) -> Result<(), Failure> {
        let Content::Recording(recording) = self.content else {
            return Err(Failure::new(format!(
                "{} is text; this needs the recording itself",
                self.name
            )));
        };
        let stop = Arc::default();
        stop_on_signals(&stop)?;
        let run = Run::new(Target::machine()).symbols(symbols).stop_flag(Arc::clone(&stop));
        run.source(&mut with_progress(*recording), analyzer, output)?;
        if stop.load(Ordering::Relaxed) {
            return Err(Failure::new(format!(
                "interrupted: the results cover only the start of {}",
                self.name
            )));
        }
        Ok(())
    }

    pub(super) fn gather(
        self,
        filter: &Filter,
        view: &View,
        symbols: &SymbolArgs,
        outputs: &mut Outputs,
    ) -> Result<Gathered, Failure> {
        let name = self.name.clone();
        let mut held = Held { outputs, remarks: Report::new(), summary: None };
        let (samples, damage) = match self.content {
            Content::Fleet(selection) => {
                let merged = selection.merge(filter, view, symbols)?;
                return Ok(Gathered::of_fleet(name, &merged, merged.samples(filter)?));
            }
            _ if needs_collector(view) => {
                return Err(Failure::usage(
                    "only with --collector do samples have a host and a container",
                ));
            }
            Content::Text(..) if symbols.are_given() => {
                return Err(Failure::usage(format!(
                    "{name} is text, whose functions have their names already"
                )));
            }
            Content::Text(head, file) => {
                let text = StackText::read(head.chain(file), filter).map_err(|e| e.about(&name))?;
                text.notices.iter().for_each(|text| held.notice(text));
                let columns = ["events", "lost", "late", "throttled"].map(Column::counter);
                let summary = held
                    .summary
                    .insert(Table::new("summary").with_columns(columns).hidden_in_text());
                summary.push(row![text.read, 0u64, 0u64, 0u64]);
                (text.samples, text.damage.map(|error| error.about(&name).into()))
            }
            Content::Recording(ref recording) => {
                let events = &recording.catalog().events;
                let is_dwarf = events.iter().any(|event| event.attr.samples(sample::STACK_USER));
                let lines = view.sort.iter().any(|key| key.needs_lines());
                let symbols = symbols.builder(is_dwarf).source_lines(lines);
                let mut report = SampleReport::new(filter.clone(), view.clone()).silent();
                match self.analyze(&mut report, symbols, &mut held) {
                    // A run that has no summary never began.
                    Err(failure) if held.summary.is_none() => return Err(failure),
                    outcome => (report.into_samples(), outcome.err()),
                }
            }
        };
        Ok(Gathered { name, samples, damage, remarks: held.remarks, summary: held.summary })
    }
}

/// Passes notices on, and keeps what has to follow the tables.
struct Held<'a> {
    outputs: &'a mut Outputs,
    remarks: Report,
    summary: Option<Table>,
}

impl Output for Held<'_> {
    fn report(&mut self, report: &Report) -> perfscope_core::Result<()> {
        match report.table("summary") {
            Some(summary) => self.summary = Some(summary.clone()),
            None => self.remarks.span = report.span.clone(),
        }
        Ok(())
    }

    fn notice(&mut self, text: &str) {
        if text.starts_with("lost ") || text.contains("throttled") {
            self.remarks.note(text);
        }
        self.outputs.notice(text);
    }

    fn wants(&self) -> Wants {
        self.outputs.wants()
    }
}

impl Gathered {
    fn of_fleet(name: String, merged: &Merged, samples: Vec<Samples>) -> Self {
        let mut remarks = Report::new();
        [merged.describe()].into_iter().chain(merged.notes()).for_each(|note| remarks.note(note));
        Self { name, samples, damage: None, remarks, summary: Some(merged.summary()) }
    }

    /// Prints `report`, then what qualifies it, and last the summary.
    pub(super) fn print(
        &mut self,
        mut report: Report,
        outputs: &mut Outputs,
    ) -> Result<(), Failure> {
        report.span = self.remarks.span.clone();
        report.items.extend(self.remarks.items.iter().cloned());
        report.items.extend(self.summary.take().map(Item::Table));
        Ok(outputs.report(&report)?)
    }

    /// Takes on the losses, damage and totals of another input.
    pub(super) fn add(&mut self, other: Self) {
        self.remarks.items.extend(other.remarks.items);
        self.damage = other.damage.or(self.damage.take());
        let (Some(ours), Some(theirs)) = (&mut self.summary, other.summary) else { return };
        for at in 0..ours.columns().len() {
            let more = theirs.get(0, ours.columns()[at].name()).and_then(Cell::as_u64).unwrap_or(0);
            if let Cell::UInt(sum) | Cell::Nanos(sum) = &mut ours.rows_mut()[0].cells[at] {
                *sum = sum.saturating_add(more);
            }
        }
    }
}
