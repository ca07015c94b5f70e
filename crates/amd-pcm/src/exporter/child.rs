//! One run of the tool, on a terminal of its own.
//!
//! The C library holds back 4 KiB of output to a pipe, which is minutes of samples, but flushes each line to a terminal.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use super::{TICK, Tool};

/// Time for the tool to give its counters back before it is killed.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

pub(super) struct Child {
    process: process::Child,
    /// Each with whether it may still give bytes. Closing a terminal hangs up on its user, so both stay open.
    streams: [(Stream, File, bool); 2],
    pub(super) has_terminal: bool,
}

impl Child {
    /// The child is killed when the calling thread ends, however that happens.
    pub(super) fn spawn(tool: &Tool) -> io::Result<Self> {
        let terminal = terminal().ok();
        let has_terminal = terminal.is_some();
        let (stdout, childs_stdout) = match terminal {
            Some(ends) => ends,
            None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        let (stderr, childs_stderr) = io::pipe()?;
        tracing::info!(program = ?tool.program(), "starting the tool");
        let mut command = Command::new(tool.program());
        command
            .args(tool.arguments())
            .stdin(Stdio::null())
            .stdout(childs_stdout)
            .stderr(childs_stderr);
        let parent = rustix::process::getpid();
        let tie_to_parent = move || {
            rustix::process::setsid()?;
            // The death signal misses a wrapper script's children and programs with file capabilities.
            // Those get SIGHUP when their controlling terminal closes with us.
            if has_terminal {
                // SAFETY: the default action needs no handler. Under nohup the child would inherit "ignore".
                unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
                rustix::process::ioctl_tiocsctty(rustix::stdio::stdout())?;
            }
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if rustix::process::getppid() == Some(parent) {
                Ok(())
            } else {
                Err(rustix::io::Errno::SRCH.into())
            }
        };
        // SAFETY: the closure only makes system calls; it neither allocates nor takes locks.
        let process = unsafe { command.pre_exec(tie_to_parent) }.spawn()?;
        let streams = [
            (Stream::Stdout, stdout.into(), true),
            (Stream::Stderr, OwnedFd::from(stderr).into(), true),
        ];
        Ok(Self { process, streams, has_terminal })
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id()
    }

    /// Waits a moment for output and passes it on. Returns whether there was any.
    pub(super) fn read(&mut self, mut output: impl FnMut(Stream, &[u8])) -> bool {
        let open = self.streams.iter().filter(|(.., is_open)| *is_open);
        let mut polled: Vec<_> =
            open.map(|(_, file, _)| PollFd::new(file, PollFlags::IN)).collect();
        // If it fails or is interrupted, nothing is ready, and the caller comes back.
        let _ = poll(&mut polled, Some(&TICK));
        let ready: Vec<_> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
        let (mut buffer, mut any) = ([0; 16 << 10], false);
        let open = self.streams.iter_mut().filter(|(.., is_open)| *is_open);
        for ((stream, file, is_open), _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
            match file.read(&mut buffer) {
                Ok(count @ 1..) => {
                    output(*stream, &buffer[..count]);
                    any = true;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // A terminal ends with EIO.
                _ => *is_open = false,
            }
        }
        any
    }

    /// This does not reap it, so the id of its group cannot pass to another process.
    pub(super) fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        !matches!(waitid(WaitId::Pid(Pid::from_child(&self.process)), options), Ok(None))
    }

    /// Ends the child and all of its group, passing on their last output.
    pub(super) fn end(mut self, mut output: impl FnMut(Stream, &[u8])) -> io::Result<ExitStatus> {
        let (group, start) = (Pid::from_child(&self.process), Instant::now());
        // These fail only if nobody is left to signal.
        let _ = kill_process_group(group, Signal::TERM);
        while start.elapsed() < GRACE {
            let had_exited = self.has_exited();
            if !self.read(&mut output) && had_exited {
                break;
            }
        }
        let _ = kill_process_group(group, Signal::KILL);
        self.process.wait()
    }
}

/// Our end and the child's, with no translation of line ends.
fn terminal() -> rustix::io::Result<(OwnedFd, OwnedFd)> {
    let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    grantpt(&ours)?;
    unlockpt(&ours)?;
    let theirs = rustix::fs::open(
        ptsname(&ours, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mut settings = tcgetattr(&theirs)?;
    settings.make_raw();
    tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    Ok((ours, theirs))
}
