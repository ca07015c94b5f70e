//! A file of samples, whatever its format.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use perfscope_core::attr::sample;
use perfscope_core::perf_data::is_perf_data;
use perfscope_core::recording::Recording;
use perfscope_core::{Error, ErrorKind, Notice, Result, Source};
use perfscope_tracefs::recording::Reader;

use super::{Filter, SampleReport, Samples, StackText, View};
use crate::report::{Cell, Item, Report, Summary, Table};
use crate::{Analyzer, Output, Run, Wants};

/// A recording, `perf script` text or folded stacks, told apart by their content.
pub struct SampleFile {
    name: String,
    content: Content,
    wrap: fn(Recording) -> Box<dyn Source>,
}

enum Content {
    Recording(Box<Recording>),
    /// What has been read of the file, and the rest.
    Text(Vec<u8>, File),
}

impl SampleFile {
    /// Opens a file, or standard input for `-`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, name) = match path.to_str() {
            Some("-") if io::stdin().is_terminal() => {
                return Err(Error::usage("standard input is a terminal; pipe a recording into it"));
            }
            Some("-") => {
                (io::stdin().as_fd().try_clone_to_owned().map(File::from), "standard input".into())
            }
            _ => (File::open(path), path.display().to_string()),
        };
        let file = file.map_err(|cause| Error::io(format!("open {name}"), cause))?;
        let content = Self::recognize(file, &name)?;
        Ok(Self { name, content, wrap: |recording| Box::new(recording) })
    }

    fn recognize(mut file: File, name: &str) -> Result<Content> {
        if file.metadata().is_ok_and(|about| about.is_dir()) {
            return Ok(Content::Recording(Box::new(Recording::from_file(file, name)?)));
        }
        let mut head = Vec::new();
        let mut read = |head: &mut Vec<u8>, bytes| {
            let outcome = file.by_ref().take(bytes).read_to_end(head);
            outcome.map_err(|cause| Error::io(format!("read {name}"), cause))
        };
        read(&mut head, 16)?;
        if !is_perf_data(&head) {
            read(&mut head, StackText::HEAD_BYTES)?;
            if !Reader::is_trace_dat(&head) && StackText::recognizes(&head) {
                return Ok(Content::Text(head, file));
            }
        }
        let is_known = is_perf_data(&head) || head.is_empty() || Reader::is_trace_dat(&head);
        match Recording::from_started(&head, file, name) {
            Ok(recording) => Ok(Content::Recording(Box::new(recording))),
            Err(error) if is_known => Err(error),
            Err(error) => Err(Error::input(format!(
                "{error}; nor is it folded stacks, or `perf script` text with the fields ip and sym"
            ))),
        }
    }

    /// Reads a recording through the source that `wrap` makes of it, such as one that shows progress.
    #[must_use]
    pub fn read_through(self, wrap: fn(Recording) -> Box<dyn Source>) -> Self {
        Self { wrap, ..self }
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `None` for text.
    pub fn recording(&self) -> Option<&Recording> {
        match &self.content {
            Content::Recording(recording) => Some(recording),
            Content::Text(..) => None,
        }
    }

    /// Whether its stacks are to be unwound by DWARF, with which perf shows inlined frames by default.
    pub fn has_stack_copies(&self) -> bool {
        let mut events = self.recording().into_iter().flat_map(|it| &it.catalog().events);
        events.any(|event| event.attr.samples(sample::STACK_USER))
    }

    /// Runs an analyzer on the recording. Text has no events, and a run that is stopped is an error.
    pub fn analyze(
        self,
        run: Run,
        analyzer: &mut dyn Analyzer,
        output: &mut dyn Output,
    ) -> Result<()> {
        let (name, stop) = (self.name, Arc::clone(&run.stop));
        let Content::Recording(recording) = self.content else {
            return Err(Error::input(format!("{name} is text; this needs the recording itself")));
        };
        run.source(&mut *(self.wrap)(*recording), analyzer, output)?;
        if stop.load(Ordering::Relaxed) {
            let text = format!("interrupted: the results cover only the start of {name}");
            return Err(Error::new(ErrorKind::Io, text));
        }
        Ok(())
    }

    /// Reads the samples that pass `filter`, in the detail that `view` needs. `output` gets only notices.
    pub fn gather(
        self,
        run: Run,
        filter: &Filter,
        view: &View,
        output: &mut dyn Output,
    ) -> Result<Gathered> {
        let name = self.name.clone();
        let mut held = Held { output, remarks: Report::new(), summary: None };
        let (samples, damage) = if let Content::Text(head, file) = self.content {
            let text = StackText::read(head.chain(file), filter).map_err(|e| e.about(&name))?;
            text.notices.iter().for_each(|notice| held.notice(notice));
            held.summary = Some(Summary::new(text.read, 0, 0, 0).table());
            (text.samples, text.damage.map(|error| error.about(&name)))
        } else {
            let mut report = SampleReport::new(filter.clone(), view.clone()).silent();
            match self.analyze(run, &mut report, &mut held) {
                // A run that has no summary never began.
                Err(error) if held.summary.is_none() => return Err(error),
                outcome => (report.into_samples(), outcome.err()),
            }
        };
        Ok(Gathered { name, samples, damage, remarks: held.remarks, summary: held.summary })
    }
}

/// Passes notices on, and keeps what has to follow the tables.
struct Held<'a> {
    output: &'a mut dyn Output,
    remarks: Report,
    summary: Option<Table>,
}

impl Output for Held<'_> {
    fn report(&mut self, report: &Report) -> Result<()> {
        match report.table("summary") {
            Some(summary) => self.summary = Some(summary.clone()),
            None => self.remarks.span = report.span.clone(),
        }
        Ok(())
    }

    fn notice(&mut self, notice: &Notice) {
        if notice.is_loss() {
            self.remarks.note(notice);
        }
        self.output.notice(notice);
    }

    fn wants(&self) -> Wants {
        self.output.wants()
    }
}

/// The samples of an input, and what qualifies them.
#[non_exhaustive]
pub struct Gathered {
    /// What messages call the input.
    pub name: String,
    /// Those of each event.
    pub samples: Vec<Samples>,
    /// Why the input could not be read to its end.
    pub damage: Option<Error>,
    /// The time covered, and notes on what was lost.
    pub remarks: Report,
    summary: Option<Table>,
}

impl Gathered {
    /// For samples that come from no file, such as a collector's.
    pub fn new(name: String, samples: Vec<Samples>, remarks: Report, summary: Table) -> Self {
        Self { name, samples, damage: None, remarks, summary: Some(summary) }
    }

    /// `report`, then what qualifies it, and last the summary.
    pub fn complete(&self, mut report: Report) -> Report {
        report.span = self.remarks.span.clone();
        report.items.extend(self.remarks.items.iter().cloned());
        report.items.extend(self.summary.clone().map(Item::Table));
        report
    }

    /// Takes on the losses, damage and totals of another input.
    pub fn add(&mut self, other: Self) {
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
