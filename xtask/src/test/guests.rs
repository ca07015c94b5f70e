//! The `live_` and `guest_` tests in guests. Each runs in a process of its own and leaves its outcome on the host,
//! so a guest that goes down loses no failure, and goes on where it was.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};

use super::build::Kind;
use super::stages::{GUEST_EXAMPLE, Runner};
use super::summary;
use crate::guest::{self, Crashed, Series};
use crate::places;
use crate::process::quote;

const LIMIT_SECONDS: u64 = 1800;
const DISK_MS: u32 = 20;
/// The guests of a full run.
pub(super) const KERNELS: [Series; 3] = [Series::V5_10, Series::V6_1, Series::V6_12];

/// One test.
struct Job {
    /// It names the job's files.
    number: usize,
    kind: Kind,
    name: String,
    /// The folder to run in, and the command, quoted.
    words: String,
}

pub(super) fn run(runner: &Runner) -> Result<()> {
    let jobs = jobs(runner);
    ensure!(!jobs.is_empty(), "no `live_` or `guest_` test was chosen");
    let is_chosen = !runner.options.guest.is_empty();
    let kernels = if is_chosen { &runner.options.guest[..] } else { &KERNELS };
    let journal = |kernel: Series| Journal(runner.logs.join(kernel.name()));
    let has_run = |job: &Job| kernels.iter().any(|&kernel| journal(kernel).has_run(job));
    let failures = Mutex::new(Vec::new());
    let fail = |failure| failures.lock().expect("nothing panics with it").push(failure);
    let visit = |kernel: Series, is_wanted: &dyn Fn(&Job) -> bool| {
        let (journal, wanted) =
            (journal(kernel), Vec::from_iter(jobs.iter().filter(|job| is_wanted(job))));
        if let Err(error) = journal.complete(&wanted, |rest| boot(runner, kernel, &journal, rest)) {
            fail(format!("the {} guest: {error:#}", kernel.name()));
        }
    };
    if is_chosen {
        kernels.iter().for_each(|&kernel| visit(kernel, &|_| true));
    } else {
        // Each test runs on an old kernel and on a new one, which for a `live_` test is the host's. The kernel
        // between gets only what the others have left out.
        let [oldest, middle, newest] = KERNELS;
        let is_left_out =
            |job: &Job| [oldest, newest].iter().any(|&at| journal(at).is_left_out(job));
        thread::scope(|scope| {
            scope.spawn(|| visit(oldest, &|_| true));
            visit(newest, &|job| job.kind == Kind::Guest);
            for kernel in [middle, newest] {
                visit(kernel, &|job| is_left_out(job) && !has_run(job));
            }
        });
        for kernel in [middle, newest] {
            visit(kernel, &|job| !has_run(job));
        }
    }
    for job in &jobs {
        for &kernel in kernels {
            if journal(kernel).status(job).is_some_and(|status| status != "0") {
                fail(format!("{} in {}", job.name, kernel.name()));
            }
        }
        if !is_chosen && !has_run(job) {
            fail(format!("{} (no guest has run it)", job.name));
        }
    }
    let failures = failures.into_inner()?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// The `live_` tests come first, so that it is soon known which of them the oldest guest leaves out.
fn jobs(runner: &Runner) -> Vec<Job> {
    let mut jobs = Vec::new();
    let mut add = |kind, name, words: Vec<String>| {
        jobs.push(Job { number: jobs.len(), kind, name, words: words.join(" ") });
    };
    for kind in [Kind::Live, Kind::Guest] {
        for suite in &runner.built.suites {
            for test in suite.tests(&[kind]) {
                let harness = runner.options.harness.iter().map(String::as_str);
                let mut words = vec![quote(&suite.folder), quote(&suite.program)];
                words.extend(harness.chain(["--exact", test]).map(quote));
                add(kind, format!("{} {test}", suite.name), words);
            }
        }
    }
    let example = runner.built.artifacts.examples.iter().find(|path| path.ends_with(GUEST_EXAMPLE));
    if let Some(example) = example.filter(|_| runner.options.filter.is_empty()) {
        add(Kind::Guest, format!("example {GUEST_EXAMPLE}"), vec![quote("/tmp"), quote(example)]);
    }
    jobs
}

fn boot(runner: &Runner, kernel: Series, journal: &Journal, jobs: &[&Job]) -> Result<u8> {
    let mut script = include_str!("guest_jobs.sh").to_owned();
    let built = places::target().join("debug/perfscope");
    if let Ok(tested) = runner.options.binary.as_ref().unwrap_or(&built).canonicalize() {
        writeln!(script, "install_in_memory {} {}", quote(tested), quote(&built))?;
    } else {
        ensure!(runner.options.binary.is_none(), "--binary names no file");
    }
    for job in jobs {
        writeln!(script, "run {} {} {}", job.number, quote(&job.name), job.words)?;
    }
    fs::create_dir_all(&journal.0)?;
    // It is too long for a command line.
    fs::write(journal.0.join("script"), script)?;
    let mut boot = guest::Options::for_script(kernel, ". ./script");
    boot.heartbeat = Some(journal.0.join("alive"));
    boot.share = Some(journal.0.clone());
    boot.disk = Some(DISK_MS);
    boot.timeout = LIMIT_SECONDS;
    boot.env = vec![format!("PERFSCOPE_FULL={}", u8::from(runner.options.full))];
    guest::run(&boot)
}

/// The folder that one guest's jobs write to. `NUMBER.status` is empty while a job runs, and then its exit status.
struct Journal(PathBuf);

impl Journal {
    fn file(&self, job: &Job, extension: &str) -> PathBuf {
        self.0.join(format!("{}.{extension}", job.number))
    }

    fn status(&self, job: &Job) -> Option<String> {
        Some(fs::read_to_string(self.file(job, "status")).ok()?.trim().to_owned())
    }

    fn is_left_out(&self, job: &Job) -> bool {
        summary::entries(&self.file(job, "log")).iter().any(|[what, ..]| what == "elsewhere")
    }

    fn has_run(&self, job: &Job) -> bool {
        self.status(job).is_some_and(|status| !status.is_empty()) && !self.is_left_out(job)
    }

    /// Boots until every job has a status. A job that takes the guest down has failed, unless QEMU is to blame.
    fn complete(&self, jobs: &[&Job], mut boot: impl FnMut(&[&Job]) -> Result<u8>) -> Result<()> {
        loop {
            let rest: Vec<_> =
                jobs.iter().copied().filter(|job| self.status(job).is_none()).collect();
            if rest.is_empty() {
                return Ok(());
            }
            let crash = match boot(&rest) {
                Ok(status) => {
                    let is_further = self.status(rest[0]).is_some();
                    ensure!(status == 0 && is_further, "it ended early, with status {status}");
                    continue;
                }
                Err(error) => error.downcast::<Crashed>()?,
            };
            let Some(job) = rest.iter().find(|job| self.status(job).is_some_and(|s| s.is_empty()))
            else {
                return Err(crash.into());
            };
            println!("\n{crash}it was running {}", job.name);
            let log = self.file(job, "crash.log");
            if crash.is_emulators_fault() && summary::entries(&log).len() < 2 {
                append(&log, &format!("retried\t{}\tQEMU ran stale kernel code\n", job.name))?;
                fs::remove_file(self.file(job, "status"))?;
            } else {
                fs::write(self.file(job, "status"), "crashed")?;
            }
        }
    }
}

fn append(path: &Path, line: &str) -> Result<()> {
    Ok(File::options().create(true).append(true).open(path)?.write_all(line.as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_outlasts_a_reboot_and_only_the_emulators_crash_is_run_again() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let journal = Journal(folder.path().into());
        let jobs = [0, 1, 2, 3].map(|number| Job {
            number,
            kind: Kind::Live,
            name: "t".into(),
            words: "".into(),
        });
        // For each boot: the statuses that it leaves, and the console if it goes down.
        let mut boots = [
            (&["101"][..], None),
            (&[""], Some("[ 9.2] Oops: int3: 0000 [#1] PREEMPT SMP")),
            (&["0", ""], Some("[ 9.2] Oops: 0002 [#1] PREEMPT SMP")),
            (&["0"], None),
        ]
        .into_iter();
        let mut firsts = Vec::new();
        journal.complete(&jobs.each_ref(), |rest| {
            let (statuses, console) = boots.next().expect("four boots do it");
            firsts.push(rest[0].number);
            for (job, status) in rest.iter().zip(statuses) {
                fs::write(journal.file(job, "status"), status)?;
            }
            console.map_or(Ok(0), |console| Err(Crashed(console.into()).into()))
        })?;
        assert_eq!(firsts, [0, 1, 1, 3]);
        let statuses = jobs.each_ref().map(|job| journal.status(job).unwrap_or_default());
        assert_eq!(statuses, ["101", "0", "crashed", "0"]);
        let retries =
            jobs.each_ref().map(|job| summary::entries(&journal.file(job, "crash.log")).len());
        assert_eq!(retries, [0, 1, 0, 0]);
        Ok(())
    }
}
