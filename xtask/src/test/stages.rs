//! The stages that run what was built.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::Options;
use super::build::{Built, Kind, Suite, cargo_for};
use super::summary::HERE;
use crate::process::Checked;
use crate::{packages, places};

/// For one process of tests.
const SUITE_LIMIT: Duration = Duration::from_secs(600);
const EXAMPLE_LIMIT: Duration = Duration::from_secs(60);
/// It controls ftrace, which belongs in a guest.
pub(super) const GUEST_EXAMPLE: &str = "drive_ftrace";

pub(super) struct Runner<'a> {
    pub(super) options: &'a Options,
    pub(super) built: &'a Built,
    /// It has a folder for each place that tests run in, where they log their skips and retries.
    pub(super) logs: &'a Path,
}

impl Runner<'_> {
    fn prepare(&self, command: &mut Command) -> Result<()> {
        fs::create_dir_all(self.logs.join(HERE))?;
        command.env("PATH", packages::search_path()?);
        command.env("PERFSCOPE_TEST_LOG", self.logs.join(HERE).join("all.log"));
        command.env("PERFSCOPE_FULL", u8::from(self.options.full).to_string()).stdin(Stdio::null());
        Ok(())
    }

    /// Runs the tests of these kinds on this kernel.
    pub(super) fn here(&self, kinds: &[Kind]) -> Result<()> {
        // A test that measures shares of the CPUs must have them to itself.
        let is_alone = kinds != [Kind::Plain];
        let mode = if is_alone { "--test-threads=1" } else { "--format=terse" };
        let mut failures = Vec::new();
        for suite in &self.built.suites {
            // Such tests get a process for each module, so that a hang or a leak spoils no other module.
            let tests = suite.tests(kinds);
            for together in tests.chunk_by(|a, b| !is_alone || module(a) == module(b)) {
                failures.extend(self.in_one_process(suite, mode, together)?);
            }
        }
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    }

    /// Returns what has failed.
    fn in_one_process(&self, suite: &Suite, mode: &str, tests: &[&str]) -> Result<Vec<String>> {
        println!("--- {}", suite.name);
        // Not a pipe, which a process that a test has left behind would keep open.
        let log = tempfile::NamedTempFile::new()?;
        let mut command = Command::new(&suite.program);
        self.prepare(command.current_dir(&suite.folder).env("CARGO_MANIFEST_DIR", &suite.folder))?;
        command.arg(mode).args(&self.options.harness).arg("--exact").args(tests);
        let mut follower = log.reopen()?;
        let show = || drop(io::copy(&mut follower, &mut io::stdout()).and(io::stdout().flush()));
        let end = match command.stdout(log.reopen()?).start()?.watch(SUITE_LIMIT, show) {
            Ok(status) if status.success() => return Ok(Vec::new()),
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        Ok(failed(&text, &end).iter().map(|test| format!("{} {test}", suite.name)).collect())
    }

    pub(super) fn doctests(&self) -> Result<()> {
        let mut command = cargo_for("test", self.options);
        self.prepare(
            command.args(["--doc", "--quiet", "--no-fail-fast", "--"]).args(&self.options.filter),
        )?;
        command.run()
    }

    pub(super) fn examples(&self) -> Result<()> {
        let mut failures = Vec::new();
        for example in
            self.built.artifacts.examples.iter().filter(|path| !path.ends_with(GUEST_EXAMPLE))
        {
            let name = example.file_name().unwrap_or_default().display();
            let folder = tempfile::tempdir()?;
            let log = tempfile::NamedTempFile::new()?;
            let mut command = Command::new(example);
            self.prepare(
                command
                    .current_dir(&folder)
                    .stdout(log.as_file().try_clone()?)
                    .stderr(log.as_file().try_clone()?),
            )?;
            let start = Instant::now();
            match succeeds(&mut command, EXAMPLE_LIMIT) {
                Ok(()) => println!("example {name}: ok in {:.1} s", start.elapsed().as_secs_f64()),
                Err(error) => {
                    println!(
                        "example {name}: FAILED, {error}\n{}",
                        String::from_utf8_lossy(&fs::read(&log)?)
                    );
                    failures.push(name.to_string());
                }
            }
        }
        ensure!(failures.is_empty(), "{}", failures.join(", "));
        Ok(())
    }
}

fn succeeds(command: &mut Command, limit: Duration) -> Result<()> {
    let status = command.start()?.wait_at_most(limit)?;
    if status.success() { Ok(()) } else { Err(anyhow!("{status}")) }
}

fn module(test: &str) -> &str {
    test.rsplit_once("::").map_or("", |(module, _)| module)
}

/// The tests that the harness lists as failed; or, if it did not get so far, how and where it ended.
fn failed(output: &str, end: &str) -> Vec<String> {
    match output.rsplit_once("\nfailures:\n").filter(|(_, list)| list.contains("test result: ")) {
        Some((_, list)) => {
            list.lines().map_while(|line| line.strip_prefix("    ")).map(String::from).collect()
        }
        None => vec![format!("({end}) at: {}", output.lines().last().unwrap_or("its start"))],
    }
}

/// ruff and mypy, on every Python file in the tree.
pub(super) fn python() -> Result<String> {
    let mut git = Command::new("git");
    git.current_dir(places::workspace()).arg("ls-files");
    let listing = git.args(["--cached", "--others", "--exclude-standard", "*.py"]).read()?;
    let tool = |name: &str| -> Result<Command> {
        let mut command = Command::new(name);
        command.current_dir(places::workspace()).env("PATH", packages::search_path()?);
        Ok(command)
    };
    let mut results =
        vec![tool("ruff")?.args(["check", "--no-cache"]).args(listing.lines()).quietly()];
    // Separate runs, because scripts in different folders may share a module name.
    for file in listing.lines() {
        let mut mypy = tool("mypy")?;
        mypy.args(["--disallow-untyped-defs", "--ignore-missing-imports", "--cache-dir"]);
        results.push(mypy.arg(places::target().join("mypy")).arg(file).quietly());
    }
    let faults: Vec<_> =
        results.iter().filter_map(|it| Some(it.as_ref().err()?.to_string())).collect();
    ensure!(faults.is_empty(), "{}", faults.concat());
    Ok(format!("ruff and mypy accept {} files", listing.lines().count()))
}

#[cfg(test)]
mod tests {
    use super::failed;

    #[test]
    fn failed_tests_are_named_and_so_is_one_that_hangs() {
        let output = "FF\nfailures:\n\n---- a::b stdout ----\n    x\n\nfailures:\n    a::b\n    c\n\ntest result: FAILED";
        assert_eq!(failed(output, "101"), ["a::b", "c"]);
        assert_eq!(failed("test a ... ok\ntest b ... ", "killed"), ["(killed) at: test b ... "]);
    }
}
