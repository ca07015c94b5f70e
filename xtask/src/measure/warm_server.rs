//! What profiling costs a warm server, which splits its time 75:25 between `heavy` and `light`. The server prints `warm`,
//! and then its rounds and the time in seconds at each SIGUSR1.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use perfscope_testkit::{Run, Running, Signal, wait_until};

use super::{Bench, Cmd, close_answer, inputs, median};

/// How long one profile takes.
pub const SECONDS: u32 = 20;

/// A server that has warmed up, on the workload's CPU.
pub struct WarmServer(Running);

impl WarmServer {
    /// `add_command` adds the server's words.
    pub fn start(add_command: impl FnOnce(Run) -> Run) -> Self {
        let pinned = Run::new("taskset").args(["-c", &inputs::WORKLOAD_CPU.to_string()]);
        let server = add_command(pinned).timeout(Duration::from_secs(3600)).spawn();
        server.wait_for_stdout("warm\n");
        Self(server)
    }

    /// Its process.
    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Its rounds a second while `work` runs.
    fn pace<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
        let read = || {
            let before = self.0.stdout().len();
            self.0.signal(Signal::USR1);
            wait_until("the server's count", || self.0.stdout()[before..].ends_with('\n'));
            let text = self.0.stdout();
            let (rounds, time) = text[before..].trim().split_once(' ').context("no count")?;
            anyhow::Ok((rounds.parse::<f64>()?, time.parse::<f64>()?))
        };
        let (start, outcome, end) = (read()?, work()?, read()?);
        Ok(((end.0 - start.0) / (end.1 - start.1), outcome))
    }

    /// The server's loss of pace in percent, the profiler's share of a core in percent, and its memory in MB.
    pub fn cost(
        &self,
        bench: &Bench,
        profiler: &Cmd,
        check: impl Fn() -> Result<()>,
    ) -> Result<[f64; 3]> {
        let (idle, mut figures) = (Cmd::new("sleep").arg("5"), Vec::new());
        for _ in 0..bench.runs() {
            let (alone, _) = self.pace(|| idle.time_once())?;
            let (watched, usage) = self.pace(|| profiler.time_once())?;
            check()?;
            let cpu = 100.0 * usage.cpu / usage.wall;
            figures.push([100.0 * (1.0 - watched / alone), cpu, usage.peak_mb]);
        }
        Ok([0, 1, 2].map(|column| median(figures.iter().map(|run| run[column]))))
    }

    /// Records the time to attach, and our CPU and memory at 99 Hz. It gives the server's loss. `check` gets the folded stacks.
    pub fn profile(
        &self,
        bench: &mut Bench,
        name: &str,
        check: fn(&Path) -> Result<()>,
    ) -> Result<f64> {
        let folded = bench.scratch("server.folded");
        let profile = bench.perfscope()?.pin(inputs::TOOL_CPU);
        let profile = profile.words(&format!("profile -g -p {}", self.pid()));
        let attach = bench.time(&profile.clone().words("-N 1"))?;
        let work = format!("{name}: attach, take one stack and report");
        bench.at_most(&work, 1e3 * attach.wall, 200.0, "ms");
        let ours = profile.words(&format!("-F 99 --duration {SECONDS} --export")).arg(&folded);
        let [loss, cpu, memory] = self.cost(bench, &ours, || check(&folded))?;
        let once = 100.0 * attach.cpu / f64::from(SECONDS);
        bench.at_most(
            &format!("{name} at 99 Hz: CPU once attached"),
            cpu - once,
            1.0,
            "% of a core",
        );
        bench
            .note(&format!("{name} at 99 Hz: CPU with the attach"), format!("{cpu:.2}% of a core"));
        bench.at_most(&format!("{name} at 99 Hz: memory"), memory, 100.0, "MB");
        Ok(loss)
    }

    /// As [`Self::profile`], checking the split and recording the loss too.
    pub fn profile_split(&self, bench: &mut Bench, name: &str) -> Result<()> {
        let loss = self.profile(bench, name, check_split)?;
        bench.at_most(&format!("{name} at 99 Hz: the target's loss"), loss, 1.0, "%");
        Ok(())
    }
}

/// Fails unless `heavy` has three quarters of these folded stacks.
pub fn check_split(folded: &Path) -> Result<()> {
    let text = fs::read_to_string(folded)?;
    let weight = |name: &str| -> f64 {
        let lines = text.lines().filter(|line| line.contains(name));
        lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    };
    close_answer("the share of heavy", weight("heavy") / weight(""), 0.75, 0.06)
}
