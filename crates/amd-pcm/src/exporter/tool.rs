//! The command line of AMDuProfPcm.

use std::path::{Path, PathBuf};

/// How to run AMDuProfPcm. The default is `-m memory -a -t 1000 --msr --verbose`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tool {
    program: PathBuf,
    groups: String,
    interval_ms: u32,
    msr: bool,
    verbose: bool,
    extra: Vec<String>,
}

/// Extra arguments that cannot be split into words.
#[derive(Debug, thiserror::Error)]
#[error("the extra arguments {0:?} end inside a quote or after a backslash")]
pub struct UnclosedQuote(String);

impl Tool {
    /// The tool at `program`, which is looked up on `PATH` if it is a bare name.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            groups: "memory".into(),
            interval_ms: 1000,
            msr: true,
            verbose: true,
            extra: Vec::new(),
        }
    }

    /// The metric groups, with commas between them (`-m`).
    pub fn groups(self, groups: impl Into<String>) -> Self {
        Self { groups: groups.into(), ..self }
    }

    /// The multiplex interval (`-t`). A sample can take several of these.
    pub fn interval_ms(self, interval_ms: u32) -> Self {
        Self { interval_ms, ..self }
    }

    /// Whether to pass `--msr`.
    pub fn msr(self, msr: bool) -> Self {
        Self { msr, ..self }
    }

    /// Whether to pass `--verbose`.
    pub fn verbose(self, verbose: bool) -> Self {
        Self { verbose, ..self }
    }

    /// Adds arguments. Quotes group words as in a shell, but no shell runs and nothing is expanded.
    ///
    /// # Errors
    /// If a quote is left open.
    pub fn extra_args(mut self, line: &str) -> Result<Self, UnclosedQuote> {
        self.extra.extend(shlex::split(line).ok_or_else(|| UnclosedQuote(line.to_owned()))?);
        Ok(self)
    }

    /// The program.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// The arguments. `-a` is left out when the extra ones have it, or `-c`, or `package` after `-A`.
    pub fn arguments(&self) -> Vec<String> {
        let by_package = self
            .extra
            .windows(2)
            .any(|pair| pair[0] == "-A" && pair[1].split(',').any(|level| level == "package"));
        let has_target = by_package || self.extra.iter().any(|word| word == "-a" || word == "-c");
        let interval = self.interval_ms.to_string();
        let words = ["-m", &self.groups]
            .into_iter()
            .chain((!has_target).then_some("-a"))
            .chain(["-t", &interval]);
        let words =
            words.chain(self.msr.then_some("--msr")).chain(self.verbose.then_some("--verbose"));
        words.map(String::from).chain(self.extra.iter().cloned()).collect()
    }
}
