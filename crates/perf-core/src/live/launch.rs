//! A command that is forked first and runs only once its events are open.

#![allow(unsafe_code)]

use std::ffi::{CString, OsString};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};
use std::{io, ptr};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, kill_process, pidfd_open, waitpid};

use crate::{Error, ErrorKind, Result};

/// How long a command has to obey SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

/// The command of a [`Target`](crate::Target). Dropping it ends the command, unless a panic does so.
#[derive(Debug)]
pub struct Launched {
    pid: Pid,
    program: String,
    /// A byte written here lets it exec. If we die first, it reads the end and exits.
    gate: Option<OwnedFd>,
    /// It writes errno here if exec fails.
    report: OwnedFd,
    reaped: bool,
    status: Option<u8>,
}

impl Launched {
    /// `std::process::Command` cannot stop between fork and exec.
    pub(crate) fn fork(command: &[OsString]) -> Result<Self> {
        let words: Result<Vec<_>, _> =
            command.iter().map(|word| CString::new(word.as_bytes())).collect();
        let words = words.ok().filter(|words| !words.is_empty());
        let words =
            words.ok_or_else(|| Error::usage("the command is empty or holds a NUL byte"))?;
        let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
        let pipe =
            || pipe_with(PipeFlags::CLOEXEC).map_err(|cause| Error::io("make a pipe", cause));
        let ((gate_out, gate), (report, report_in)) = (pipe()?, pipe()?);

        // SAFETY: the child calls only async-signal-safe functions, on memory prepared above, and never returns.
        let pid = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                libc::close(gate.as_raw_fd());
                libc::signal(libc::SIGPIPE, libc::SIG_DFL);
                if rustix::io::retry_on_intr(|| rustix::io::read(&gate_out, &mut [0u8])) == Ok(1) {
                    libc::execvp(argv[0], argv.as_ptr());
                    let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
                    let _ = rustix::io::write(&report_in, &errno.to_ne_bytes());
                }
                libc::_exit(127);
            }
            pid
        };
        let pid = Pid::from_raw(pid.max(0))
            .ok_or_else(|| Error::io("fork", io::Error::last_os_error()))?;
        let program = command[0].to_string_lossy().into_owned();
        Ok(Self { pid, program, gate: Some(gate), report, reaped: false, status: None })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get() as u32
    }

    /// A descriptor that becomes readable when it ends. Before Linux 5.3 there is none.
    pub(crate) fn end(&self) -> Option<OwnedFd> {
        pidfd_open(self.pid, PidfdFlags::empty()).ok()
    }

    /// Lets it exec, and waits to learn whether that worked.
    pub(crate) fn release(&mut self) -> Result<()> {
        let Some(gate) = self.gate.take() else { return Ok(()) };
        // The error is not passed on, as a broken pipe would be taken for a reader that has seen enough.
        rustix::io::retry_on_intr(|| rustix::io::write(&gate, &[1])).map_err(|_| {
            Error::new(ErrorKind::Io, format!("{} was killed before it could start", self.program))
        })?;
        let mut errno = [0; 4];
        if rustix::io::retry_on_intr(|| rustix::io::read(&self.report, &mut errno))
            != Ok(errno.len())
        {
            return Ok(());
        }
        let cause = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
        let program = &self.program;
        Err(match cause.kind() {
            io::ErrorKind::NotFound => {
                let fix = if program.contains('/') {
                    "check its path"
                } else {
                    "it is not in PATH; write ./NAME for one here"
                };
                Error::new(
                    ErrorKind::CommandNotFound,
                    format!("{program}: command not found: {fix}"),
                )
            }
            _ => {
                Error::new(ErrorKind::CommandNotRunnable, format!("cannot run {program}: {cause}"))
            }
        })
    }

    /// Whether it has ended. It does not block.
    pub fn has_ended(&mut self) -> bool {
        if !self.reaped {
            match waitpid(Some(self.pid), WaitOptions::NOHANG) {
                Ok(Some((_, status))) => {
                    let code = status
                        .exit_status()
                        .or(status.terminating_signal().map(|signal| 128 + signal));
                    (self.reaped, self.status) = (true, code.map(|code| code as u8));
                }
                Ok(None) | Err(rustix::io::Errno::INTR) => {}
                // With SIGCHLD ignored, the kernel reaps it and keeps no status.
                Err(_) => self.reaped = true,
            }
        }
        self.reaped
    }

    /// Takes a command that has been let go and has not ended.
    pub(crate) fn take_running(command: &mut Option<Self>) -> Option<Self> {
        command.take_if(|command| command.gate.is_none() && !command.has_ended())
    }

    /// Its status as a shell gives it, unless we ended it.
    pub(crate) fn status(&self) -> Option<u8> {
        self.status
    }

    /// Ends it if it still runs, so that no command outlives its measurement.
    pub(crate) fn terminate(&mut self) {
        if self.has_ended() {
            return;
        }
        // Until it has exec'd, it has our signal handlers.
        let polite = self.gate.take().is_none();
        let _ = kill_process(self.pid, if polite { Signal::TERM } else { Signal::KILL });
        let asked = Instant::now();
        while !self.has_ended() && asked.elapsed() < 2 * GRACE {
            if asked.elapsed() > GRACE {
                let _ = kill_process(self.pid, Signal::KILL);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        (self.reaped, self.status) = (true, None);
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        // A fault of ours is no reason to end somebody's program.
        if !std::thread::panicking() {
            self.terminate();
        }
    }
}
