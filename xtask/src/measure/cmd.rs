//! A command that can be run many times.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Usage;

/// A program with its arguments. Running it is an error unless it exits with 0.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Cmd {
    words: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
    folder: Option<PathBuf>,
    input: Option<PathBuf>,
    cpu: Option<usize>,
}

/// One run, with its output.
#[derive(Clone, Debug)]
pub struct Finished {
    /// What the run used.
    pub usage: Usage,
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
}

impl Finished {
    /// A number in the first row of a JSON table.
    pub fn figure(&self, table: &str, column: &str) -> Result<f64> {
        let figure = self.table(table).first().and_then(|row| row[column].as_f64());
        figure.with_context(|| format!("no {column} in the table {table}"))
    }

    /// The JSON lines of standard output whose `table` is `name`.
    pub fn table(&self, name: &str) -> Vec<Value> {
        let rows = self.stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        rows.filter(|row| row["table"] == name).collect()
    }
}

impl Cmd {
    /// Runs `program`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self::default().arg(program)
    }

    /// Runs a bash pipeline, which fails if any part does. Arguments added later are `$1`, `$2` and so on.
    pub fn shell(script: &str) -> Self {
        Self::new("bash").args(["-o", "pipefail", "-c", script, "bash"])
    }

    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    /// Adds the words of `line`, split at white space.
    pub fn words(self, line: &str) -> Self {
        self.args(line.split_whitespace())
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Sets the working folder.
    pub fn current_dir(self, folder: impl AsRef<Path>) -> Self {
        Self { folder: Some(folder.as_ref().to_owned()), ..self }
    }

    /// Reads standard input from a file.
    pub fn stdin(self, file: impl AsRef<Path>) -> Self {
        Self { input: Some(file.as_ref().to_owned()), ..self }
    }

    /// Starts the program on one CPU.
    pub fn pin(self, cpu: usize) -> Self {
        Self { cpu: Some(cpu), ..self }
    }

    /// Runs once and keeps the output.
    pub fn output(&self) -> Result<Finished> {
        let stdout = tempfile::NamedTempFile::new()?;
        let (usage, stderr) = self.execute(stdout.reopen()?.into())?;
        Ok(Finished {
            usage,
            stdout: String::from_utf8_lossy(&fs::read(stdout)?).into_owned(),
            stderr,
        })
    }

    /// Runs once and discards the output.
    pub fn time_once(&self) -> Result<Usage> {
        Ok(self.execute(Stdio::null())?.0)
    }

    fn execute(&self, stdout: Stdio) -> Result<(Usage, String)> {
        let (report, stderr) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
        let mut command = Command::new("/proc/self/exe");
        command
            .arg("stopwatch")
            .arg(report.path())
            .args(self.cpu.map(|cpu| format!("--cpu={cpu}")));
        command.arg("--").args(&self.words).envs(self.variables.iter().cloned());
        command.stdin(File::open(self.input.as_deref().unwrap_or(Path::new("/dev/null")))?);
        if let Some(folder) = &self.folder {
            command.current_dir(folder);
        }
        let status = command.stdout(stdout).stderr(stderr.reopen()?).status()?;
        let stderr = String::from_utf8_lossy(&fs::read(stderr)?).into_owned();
        ensure!(status.success(), "`{self}` failed\n{stderr}");
        Ok((Usage::read(report.path())?, stderr))
    }
}

impl fmt::Display for Cmd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |word: &OsString| {
            let path = Path::new(word);
            path.file_name()
                .filter(|_| path.is_absolute())
                .unwrap_or(word)
                .to_string_lossy()
                .into_owned()
        };
        f.write_str(&self.words.iter().map(short).collect::<Vec<_>>().join(" "))
    }
}
