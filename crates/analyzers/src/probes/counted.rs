//! Keeps probes that are only counted out of files that change.
//!
//! Counters report no mappings, so such a probe cannot move on to the new code as one that is sampled does.

use perfscope_core::counters::CounterSource;
use perfscope_core::{Error, Notice, Progress, Result, Sink, Source, Stage, Staged, WriteLease};

use super::InstalledProbes;
use super::file::{CodeFile, add_distinct};

impl InstalledProbes {
    /// Whether a probed file has been replaced or rewritten since, so that a new run needs the probes installed afresh.
    pub fn are_outdated(&self) -> bool {
        self.files().iter().any(has_changed)
    }

    /// `source`, which counts these probes. If one of their files is opened for writing, the counters are closed
    /// before the writer goes on, and the stream ends with an error.
    pub fn guarding<'a>(&'a mut self, source: &'a mut CounterSource) -> impl Source + 'a {
        let lease = |file: CodeFile| Some((WriteLease::take(&file.path)?, file));
        let leases = self.files().into_iter().filter_map(lease).collect();
        Staged::new(source, Guard { probes: self, leases, failure: None })
    }

    fn files(&self) -> Vec<CodeFile> {
        let mut files = Vec::new();
        for file in self.placed.iter().flat_map(|placed| &placed.parts[0].files) {
            add_distinct(&mut files, file);
        }
        files
    }
}

fn has_changed(file: &CodeFile) -> bool {
    CodeFile::at(&file.path).is_some_and(|now| !now.is(file) || !now.has_content_of(file))
}

struct Guard<'a> {
    probes: &'a mut InstalledProbes,
    leases: Vec<(WriteLease, CodeFile)>,
    failure: Option<Error>,
}

const REMEDY: &str =
    "count only probes and tracepoints, in one run, to follow it into its new code";

impl Stage<CounterSource> for Guard<'_> {
    fn is_idle(&self) -> bool {
        true
    }

    fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    fn advanced(&mut self, source: &mut CounterSource, progress: Progress, sink: &mut dyn Sink) {
        if let Progress::Ended(_) = progress {
            let awaited = self.probes.files().into_iter().filter(|_| self.probes.awaits_files());
            for file in awaited.filter(has_changed) {
                let name = file.name.display();
                let text =
                    format!("{name} was replaced, and the new file was not probed; {REMEDY}");
                sink.notice(&Notice::loss("probe_file_left_out", text));
            }
        } else if let Some((_, file)) = self.leases.iter().find(|(lease, _)| lease.is_broken()) {
            let name = file.name.display();
            self.failure = Some(Error::input(format!(
                "counting has ended, as {name} was opened for writing and a probe would corrupt it; {REMEDY}"
            )));
            source.close();
            let parts = self.probes.placed.iter_mut().flat_map(|placed| &mut placed.parts);
            parts.flat_map(|part| &mut part.events).for_each(|event| event.trial = None);
            self.leases.clear();
        }
    }
}
