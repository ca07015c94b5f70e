//! What a benchmark row is given. A row is one file in `xtask/src/bench`, whose first line describes it:
//!
//! ```text
//! //! Print sched.data, beside perf script.
//!
//! use anyhow::Result;
//!
//! use crate::measure::{Bench, Cmd, inputs, same_answer};
//!
//! pub(super) fn run(bench: &mut Bench) -> Result<()> {
//!     let data = inputs::sched_data()?;
//!     let ours = bench.perfscope()?.words("script -i").arg(&data);
//!     let peer = Cmd::new("perf").words("script -i").arg(&data);
//!     same_answer("lines", ours.output()?.stdout.lines().count(), peer.output()?.stdout.lines().count())?;
//!     let [ours, peer] = bench.race([&ours, &peer])?;
//!     bench.faster("print sched.data", &ours, "perf script", &peer, 8.0);
//!     Ok(())
//! }
//! ```

mod cmd;
pub mod inputs;
pub(crate) mod repeated;
pub(crate) mod stopwatch;
pub mod warm_server;

use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::cmd::{Cmd, Finished};
pub use self::stopwatch::Usage;
use crate::places;
use crate::process::{Checked, cargo};

/// One run of the benchmarks: the binary under test, and the results so far.
pub struct Bench {
    binary: Option<PathBuf>,
    runs: usize,
    scratch: tempfile::TempDir,
    results: Vec<[String; 4]>,
    missed: usize,
}

impl Bench {
    pub(crate) fn new(binary: Option<&Path>, runs: usize) -> Result<Self> {
        let find = |binary: &Path| {
            binary.canonicalize().with_context(|| format!("cannot find {}", binary.display()))
        };
        let binary = binary.map(find).transpose()?;
        Ok(Self { binary, runs, scratch: tempfile::tempdir()?, results: Vec::new(), missed: 0 })
    }

    /// The path of the release binary, which is built at first use.
    pub fn binary(&mut self) -> Result<PathBuf> {
        if self.binary.is_none() {
            cargo().args(["build", "--release", "--package", "perfscope"]).run()?;
        }
        Ok(self.binary.get_or_insert_with(|| places::target().join("release/perfscope")).clone())
    }

    /// A command that runs the release binary.
    pub fn perfscope(&mut self) -> Result<Cmd> {
        Ok(Cmd::new(self.binary()?))
    }

    /// A path in a folder that is removed when the benchmarks end.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// How many runs a median is taken over.
    pub fn runs(&self) -> usize {
        self.runs
    }

    /// The median use of `command`, with its output discarded. Check its answer first: that warms the page cache.
    pub fn time(&self, command: &Cmd) -> Result<Usage> {
        self.race([command]).map(|[usage]| usage)
    }

    /// As [`Self::time`] for each. They take turns, so that a drift in the machine's speed falls on all alike.
    pub fn race<const N: usize>(&self, commands: [&Cmd; N]) -> Result<[Usage; N]> {
        let mut all = [const { Vec::new() }; N];
        for _ in 0..self.runs {
            for (runs, command) in all.iter_mut().zip(commands) {
                runs.push(command.time_once()?);
            }
        }
        let usages = all.map(|runs| Usage::median(&runs));
        usages.iter().zip(commands).for_each(|(usage, command)| println!("{usage}  {command}"));
        Ok(usages)
    }

    /// Every run of `command` with its output, for rows that take figures from the workload's own report.
    pub fn repeat(&self, command: &Cmd) -> Result<Vec<Finished>> {
        let run = |_| command.output().inspect(|run| println!("{}  {command}", run.usage));
        (0..self.runs).map(run).collect()
    }

    /// Records that we should be `target` times as fast as a peer, by wall time.
    pub fn faster(&mut self, work: &str, ours: &Usage, peer_name: &str, peer: &Usage, target: f64) {
        let ratio = peer.wall / ours.wall;
        let figure =
            format!("{ratio:.1}x: {:.3} s against {:.3} s for {peer_name}", ours.wall, peer.wall);
        self.record(work, figure, format!("{target}x"), Some(ratio >= target));
    }

    /// Records a figure that should not pass `limit`.
    pub fn at_most(&mut self, work: &str, value: f64, limit: f64, unit: &str) {
        self.record(
            work,
            format!("{value:.2} {unit}"),
            format!("at most {limit} {unit}"),
            Some(value <= limit),
        );
    }

    /// Records a figure that should reach `floor`.
    pub fn at_least(&mut self, work: &str, value: f64, floor: f64, unit: &str) {
        self.record(
            work,
            format!("{value:.2} {unit}"),
            format!("at least {floor} {unit}"),
            Some(value >= floor),
        );
    }

    /// Records a figure that has no target, or why a peer could not be run.
    pub fn note(&mut self, work: &str, figure: impl Display) {
        self.record(work, figure.to_string(), String::new(), None);
    }

    fn record(&mut self, work: &str, figure: String, target: String, met: Option<bool>) {
        self.missed += usize::from(met == Some(false));
        let verdict = met.map_or("", |met| if met { "met" } else { "MISSED" });
        self.results.push([work.to_owned(), figure, target, verdict.to_owned()]);
    }

    /// Prints a Markdown table, and returns the number of targets missed.
    pub(crate) fn print_results(&self) -> usize {
        println!("\n| Work | Measured | Target | |\n|---|---|---|---|");
        self.results.iter().for_each(|cells| println!("| {} |", cells.join(" | ")));
        self.missed
    }
}

/// The middle value, or the higher of the middle two. Not a number if there are none.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Fails the row unless both tools gave the same answer: a race over different work means nothing.
pub fn same_answer<T: PartialEq + Debug>(what: &str, ours: T, peers: T) -> Result<()> {
    ensure!(ours == peers, "the answers differ in {what}: ours {ours:?}, the peer's {peers:?}");
    println!("same answer: {what}");
    Ok(())
}

/// As [`same_answer`], for figures that may differ by `tolerance`, a fraction of the peer's.
pub fn close_answer(what: &str, ours: f64, peers: f64, tolerance: f64) -> Result<()> {
    ensure!(
        (ours - peers).abs() <= tolerance * peers.abs(),
        "the answers differ in {what}: ours {ours}, the peer's {peers}"
    );
    println!("same answer: {what} ({ours} and {peers})");
    Ok(())
}
