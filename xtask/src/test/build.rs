//! Building the tests and examples, and finding what is in them.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::Options;
use crate::artifacts::{Artifacts, Program};
use crate::process::{Checked, cargo};

/// Where a test runs, which its function's name decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Here, beside other tests.
    Plain,
    /// Here and in guests, alone.
    Live,
    /// Here, alone.
    Host,
    /// In guests, alone.
    Guest,
}

impl Kind {
    fn of(test: &str) -> Self {
        match test.rsplit("::").next().unwrap_or(test) {
            function if function.starts_with("live_") => Self::Live,
            function if function.starts_with("host_") => Self::Host,
            function if function.starts_with("guest_") => Self::Guest,
            _ => Self::Plain,
        }
    }
}

/// One test binary.
pub(super) struct Suite {
    pub(super) name: String,
    pub(super) program: PathBuf,
    /// The package's folder, where Cargo would run it.
    pub(super) folder: PathBuf,
    tests: Vec<String>,
}

impl Suite {
    pub(super) fn tests(&self, kinds: &[Kind]) -> Vec<&str> {
        self.tests
            .iter()
            .map(String::as_str)
            .filter(|test| kinds.contains(&Kind::of(test)))
            .collect()
    }
}

#[derive(Default)]
pub(super) struct Built {
    pub(super) suites: Vec<Suite>,
    pub(super) artifacts: Artifacts,
}

/// A Cargo command for the chosen packages. With none chosen, every stage uses one feature set and so one build.
pub(super) fn cargo_for(verb: &str, options: &Options) -> Command {
    let mut command = cargo();
    command.arg(verb);
    if options.package.is_empty() {
        command.args(["--workspace", "--all-features"]);
    } else if options.all_features {
        command.arg("--all-features");
    }
    command.args(options.package.iter().flat_map(|package| ["--package", package]));
    command.args(options.features.iter().flat_map(|features| ["--features", features]));
    command
}

pub(super) fn build(options: &Options) -> Result<Built> {
    let mut command = cargo_for("build", options);
    command.args(options.test.iter().flat_map(|test| ["--test", test]));
    if options.lib {
        command = cargo_for("test", options);
        command.args(["--no-run", "--lib"]);
    } else if options.test.is_empty() {
        command.args(["--all-targets", "--keep-going"]);
    }
    let mut artifacts = Artifacts::of(&mut command)?;
    let mut suites = Vec::new();
    for Program { name, file, folder } in std::mem::take(&mut artifacts.tests) {
        let name = format!("{}/{name}", folder.file_name().unwrap_or_default().display());
        let mut list = Command::new(&file);
        let listing = list.args(["--list", "--format=terse"]).args(&options.filter).read()?;
        let tests = listing.lines().filter_map(|line| line.strip_suffix(": test"));
        suites.push(Suite {
            name,
            program: file,
            folder,
            tests: tests.map(String::from).collect(),
        });
    }
    suites.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Built { suites, artifacts })
}

#[cfg(test)]
mod tests {
    use super::Kind;

    #[test]
    fn only_the_start_of_the_function_name_decides_where_a_test_runs() {
        assert_eq!(Kind::of("sched::live_wakeups"), Kind::Live);
        assert_eq!(Kind::of("host_scrape"), Kind::Host);
        assert_eq!(Kind::of("guest_stall"), Kind::Guest);
        assert_eq!(Kind::of("live_view::keeps_alive_guest_names"), Kind::Plain);
    }
}
