//! Building the tests and examples, and finding what is in them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::Value;

use super::Options;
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
    pub(super) examples: Vec<PathBuf>,
}

/// `cargo test` for the chosen packages. With none chosen, every stage uses one feature set and so one build.
pub(super) fn cargo_test(options: &Options) -> Command {
    let mut command = cargo();
    command.arg("test");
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
    let mut command = cargo_test(options);
    command
        .args(options.test.iter().flat_map(|test| ["--test", test]))
        .args(options.lib.then_some("--lib"));
    let messages = command
        .args(["--no-run", "--message-format=json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .read()?;

    let mut built = Built::default();
    for message in messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        let text = |pointer| message.pointer(pointer).and_then(Value::as_str);
        let (Some(program), Some(manifest), Some(target)) =
            (text("/executable"), text("/manifest_path"), text("/target/name"))
        else {
            continue;
        };
        if message["profile"]["test"] == true {
            let folder = Path::new(manifest).with_file_name("");
            let name = format!("{}/{target}", folder.file_name().unwrap_or_default().display());
            let listing = Command::new(program)
                .args(["--list", "--format=terse"])
                .args(&options.filter)
                .read()?;
            let tests = listing
                .lines()
                .filter_map(|line| line.strip_suffix(": test"))
                .map(String::from)
                .collect();
            built.suites.push(Suite { name, program: program.into(), folder, tests });
        } else if text("/target/kind/0") == Some("example") {
            built.examples.push(program.into());
        }
    }
    built.suites.sort_by(|a, b| a.name.cmp(&b.name));
    built.examples.sort();
    Ok(built)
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
