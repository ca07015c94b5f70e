//! Child processes that cannot outlive their test, and waiting that holds on a slow machine.

use std::ops::{Deref, DerefMut};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

/// `5.10`, `6.1`, `6.12` or `6.12-rt` inside a guest started by `cargo xtask`.
pub fn guest_kernel() -> Option<String> {
    std::env::var("PERFSCOPE_GUEST").ok().filter(|kernel| !kernel.is_empty())
}

/// How long to wait before calling something hung: a minute, or three in a guest.
pub fn patience() -> Duration {
    Duration::from_secs(if guest_kernel().is_some() { 180 } else { 60 })
}

/// Polls until `condition` holds, and panics naming `what` once [`patience`] runs out.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(poll(patience(), condition), "gave up after {:?} waiting until {what}", patience());
}

pub(crate) fn poll(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        // Longer naps as time passes, so that waiting disturbs a measurement little.
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(25)),
        );
    }
    true
}

/// A child in a process group of its own. Dropping the guard kills the group and reaps the child.
#[derive(Debug)]
pub struct Guard(Child);

impl Guard {
    /// Starts `command`.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        match command.process_group(0).spawn() {
            Ok(child) => Self(child),
            Err(error) => panic!("cannot start {command:?}: {error}"),
        }
    }

    /// The child's process id.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Signals the child alone.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).expect("signal the child");
    }

    /// Signals the child's whole group, as a terminal does on Ctrl-C.
    #[track_caller]
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.0), signal).expect("signal the child's group");
    }

    /// Whether the child has ended. It is not reaped, so its id stays ours.
    pub fn has_exited(&self) -> bool {
        !matches!(self.peek(), Ok(false))
    }

    fn peek(&self) -> rustix::io::Result<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.0)), options).map(|status| status.is_some())
    }

    /// Waits for the child to end by itself, for as long as [`patience`] lasts.
    #[track_caller]
    pub fn finish(mut self) -> ExitStatus {
        wait_until("the child exits", || self.has_exited());
        self.end()
    }

    pub(crate) fn end(&mut self) -> ExitStatus {
        // Once the child is reaped its id may be somebody else's.
        if self.peek().is_ok() {
            let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
            let _ = self.0.kill();
        }
        self.0.wait().expect("reap the child")
    }
}

impl Deref for Guard {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Guard {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.end();
    }
}
