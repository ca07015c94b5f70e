//! Running other programs.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::places;

/// Cargo, at the top of the clone.
pub(crate) fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(places::workspace());
    // `cargo run` describes xtask's own package in these. Build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_")
            || text.starts_with("CARGO_MANIFEST_")
            || text == "OUT_DIR"
        {
            cargo.env_remove(&name);
        }
    }
    cargo
}

/// One word for a POSIX shell.
pub(crate) fn quote(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

/// Ways to run a command that treat failure as an error.
pub(crate) trait Checked {
    /// Runs it with our own output streams.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output. Standard error is shown only on failure.
    fn read(&mut self) -> Result<String>;
    /// Runs it, and shows both of its streams only on failure.
    fn quietly(&mut self) -> Result<()>;
    /// Starts it so that it cannot outlive us.
    fn start(&mut self) -> Result<Started>;
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        ensure!(status.success(), "`{}` ended with {status}", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output().with_context(|| cannot_start(self))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{}` ended with {}\n{complaint}",
            describe(self),
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn quietly(&mut self) -> Result<()> {
        let output = self.stdin(Stdio::null()).output().with_context(|| cannot_start(self))?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let (program, status) = (self.get_program().display(), output.status);
        ensure!(status.success(), "{program} ended with {status}\n{text}");
        Ok(())
    }

    fn start(&mut self) -> Result<Started> {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { self.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Ok(Started(self.spawn().with_context(|| cannot_start(self))?))
    }
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// A child that is killed when dropped.
pub(crate) struct Started(pub(crate) Child);

impl Started {
    pub(crate) fn wait_at_most(self, limit: Duration) -> Result<ExitStatus> {
        self.watch(limit, || {})
    }

    /// Calls `look` now and then, and once more after the end.
    pub(crate) fn watch(mut self, limit: Duration, mut look: impl FnMut()) -> Result<ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < limit {
            let status = self.0.try_wait()?;
            look();
            if let Some(status) = status {
                return Ok(status);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        bail!("killed after {} s", limit.as_secs())
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Does `work` on each item, each on a thread of its own.
pub(crate) fn at_once<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        let join = |thread: std::thread::ScopedJoinHandle<'_, R>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_reaches_the_shell_unchanged() {
        let word = "it's $HOME `x` \\ \"y\"\n*";
        let echoed =
            Command::new("sh").arg("-c").arg(format!("printf %s {}", quote(word))).read().unwrap();
        assert_eq!(echoed, word);
    }

    #[test]
    fn a_child_past_its_limit_is_an_error() {
        let child = Command::new("sleep").arg("600").start().unwrap();
        assert!(child.wait_at_most(Duration::from_millis(30)).is_err());
    }
}
