//! How each stage went. A stage that fails does not stop the others.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub(super) struct Ledger {
    start: Instant,
    stages: Mutex<Vec<(&'static str, Duration, Result<()>)>>,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), stages: Mutex::default() }
    }

    /// A stage that prints as it goes.
    pub(super) fn stage<T>(
        &self,
        name: &'static str,
        work: impl FnOnce() -> Result<T>,
    ) -> Option<T> {
        println!("\n=== {name}");
        self.time(name, work)
    }

    /// A stage beside others. What it has to say is printed in one piece, when it is over.
    pub(super) fn aside(&self, name: &'static str, work: impl FnOnce() -> Result<String>) -> bool {
        let text = self.time(name, work);
        println!("=== {name}, meanwhile\n{}", text.as_deref().unwrap_or("FAILED; see the end"));
        text.is_some()
    }

    fn time<T>(&self, name: &'static str, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let (start, mut value) = (Instant::now(), None);
        let result = work().map(|made| value = Some(made));
        self.stages.lock().expect("nothing panics with it").push((name, start.elapsed(), result));
        value
    }

    pub(super) fn close(self) -> Result<()> {
        let (stages, mut failed) = (self.stages.into_inner()?, Vec::new());
        for (name, _, result) in &stages {
            if let Err(error) = result {
                println!("\nFAILED in {name}:\n{error:#}");
                failed.push(*name);
            }
        }
        println!();
        for (name, time, result) in &stages {
            let outcome = if result.is_ok() { "ok" } else { "FAILED" };
            println!("{name:<14} {:>7.1} s  {outcome}", time.as_secs_f64());
        }
        println!("{:<14} {:>7.1} s", "in all", self.start.elapsed().as_secs_f64());
        ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
        Ok(())
    }
}
