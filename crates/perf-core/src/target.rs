//! Whose activity is reported.

use std::ffi::OsString;

use crate::CpuSet;

/// The machine, some CPUs, or some tasks with all that they go on to create.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// Only what happens on these CPUs. It combines with any of the rest.
    pub cpus: Option<CpuSet>,
    /// Processes, with all their threads.
    pub pids: Vec<u32>,
    /// Single threads.
    pub tids: Vec<u32>,
    /// Cgroups, by path below the hierarchy's root or by a regular expression for it.
    pub cgroups: Vec<String>,
    /// A program to launch, with its arguments. The run ends when it does.
    pub command: Vec<OsString>,
    /// Watch the whole machine although there is a `command`, which then only times the run.
    pub all_tasks: bool,
}

impl Target {
    /// Everything on every CPU.
    pub fn machine() -> Self {
        Self::default()
    }

    /// A running process.
    pub fn process(pid: u32) -> Self {
        Self { pids: vec![pid], ..Self::default() }
    }

    /// A program to launch.
    pub fn command<S: Into<OsString>>(words: impl IntoIterator<Item = S>) -> Self {
        Self { command: words.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Whether it is some tasks and not all.
    pub fn is_tasks(&self) -> bool {
        self.follows_command()
            || !(self.pids.is_empty() && self.tids.is_empty() && self.cgroups.is_empty())
    }

    /// Whether the command is the thing to watch. Beside other tasks it only times the run, as in perf.
    pub fn follows_command(&self) -> bool {
        !self.command.is_empty()
            && !self.all_tasks
            && self.pids.is_empty()
            && self.tids.is_empty()
            && self.cgroups.is_empty()
    }
}
