//! The Python process, the queue in front of it and the pipe behind it.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use perfscope_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};

use crate::Context;

/// `-c` puts the working folder on the path, where a stray `json.py` would be run in place of the real one.
/// The shim comes in the environment, to keep it out of process listings.
pub(super) const BOOTSTRAP: &str =
    "import os, sys; sys.path[:] = filter(None, sys.path); exec(os.environ.pop('PERFSCOPE_SHIM'))";
/// How long a script may take over its backlog once a live run is over.
const GRACE: Duration = Duration::from_secs(5);
/// A recording waits for the script at this backlog.
const RECORDING_BACKLOG_BYTES: usize = 2 << 20;
/// What the script may print between two batches without waiting.
const PIPE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Interpreter {
    child: Child,
    socket: UnixStream,
    /// A thread does the waiting for the script. It ends when this is dropped.
    queue: mpsc::Sender<Vec<u8>>,
    backlog: Arc<AtomicUsize>,
    printed: Vec<u8>,
}

impl Interpreter {
    pub(super) fn spawn(mut command: Command) -> Result<Self> {
        let cannot_connect = |cause| Error::io("connect to Python", cause);
        let (socket, theirs) = UnixStream::pair().map_err(cannot_connect)?;
        let mut writer = socket.try_clone().map_err(cannot_connect)?;
        command.env("PERFSCOPE_SHIM", include_str!("shim.py"));
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).spawn();
        let child = child.map_err(|cause| {
            let program = command.get_program().display();
            Error::io(format!("run {program} (install Python 3, or name it with --python)"), cause)
        })?;
        let (queue, messages) = mpsc::channel::<Vec<u8>>();
        let backlog = Arc::<AtomicUsize>::default();
        let interpreter =
            Self { child, socket, queue, backlog: Arc::clone(&backlog), printed: Vec::new() };
        if let Some(pipe) = &interpreter.child.stdout {
            rustix::io::ioctl_fionbio(pipe, true).map_err(|cause| cannot_connect(cause.into()))?;
            // A smaller pipe only slows a script that prints much.
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, PIPE_BYTES);
        }
        let feed = move || {
            // If the script has gone, its exit status will say why.
            for message in messages.iter().take_while(|message| writer.write_all(message).is_ok()) {
                backlog.fetch_sub(message.capacity(), Ordering::Relaxed);
            }
        };
        std::thread::Builder::new()
            .name("perfscope-py".into())
            .spawn(feed)
            .map_err(cannot_connect)?;
        Ok(interpreter)
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends and empties `messages`.
    pub(super) fn send(&mut self, messages: &mut Vec<u8>) {
        if !messages.is_empty() {
            self.backlog.fetch_add(messages.capacity(), Ordering::Relaxed);
            let _ = self.queue.send(std::mem::take(messages));
        }
    }

    /// The bytes that wait for the script.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }

    pub(super) fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Passes on what the script has printed, and returns whether there was any.
    fn pass_output(&mut self, cx: &mut Context<'_>) -> bool {
        self.printed.clear();
        if let Some(pipe) = &mut self.child.stdout {
            // An empty pipe is an error, and what came before it has been kept.
            let _ = pipe.take(PIPE_BYTES as u64).read_to_end(&mut self.printed);
        }
        if !self.printed.is_empty() {
            cx.print_raw(&self.printed);
        }
        !self.printed.is_empty()
    }

    /// Passes output on until `is_done`, or the script ends. It cannot go on while its pipe is full.
    fn serve(&mut self, cx: &mut Context<'_>, mut is_done: impl FnMut(&Self) -> bool) {
        loop {
            let has_printed = self.pass_output(cx);
            if is_done(self) || self.has_exited() {
                return;
            } else if !has_printed {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }

    /// Passes output on, and holds a recording back to the script's speed.
    pub(super) fn keep_pace(&mut self, cx: &mut Context<'_>) {
        let is_live = cx.origin().live;
        self.serve(cx, |this| is_live || this.backlog() < RECORDING_BACKLOG_BYTES);
    }

    /// What the shim has said, without waiting: a child of the script may hold the socket open.
    fn hear<'a>(&self, buffer: &'a mut [u8]) -> &'a [u8] {
        let ready =
            poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::default()));
        let length = if ready == Ok(1) { (&self.socket).read(buffer).unwrap_or(0) } else { 0 };
        &buffer[..length]
    }

    /// Waits until the script is loaded, and returns `false` if it ended instead.
    pub(super) fn wait_until_ready(&mut self, cx: &mut Context<'_>) -> bool {
        let mut is_ready = false;
        self.serve(cx, |this| {
            is_ready = !this.hear(&mut [0]).is_empty();
            is_ready
        });
        is_ready
    }

    /// Waits for the end, and gives the number of events that the script had no time for.
    pub(super) fn wait(mut self, cx: &mut Context<'_>) -> Result<(ExitStatus, u64)> {
        let (is_live, deadline) = (cx.origin().live, Instant::now() + GRACE);
        self.serve(cx, |_| is_live && Instant::now() > deadline);
        if !self.has_exited() {
            // The shim takes this to mean "only count the rest".
            let _ = kill_process(Pid::from_child(&self.child), Signal::URG);
            self.serve(cx, |_| false);
        }
        self.pass_output(cx);
        let status = self.child.wait().map_err(|cause| Error::io("wait for Python", cause))?;
        let skipped = String::from_utf8_lossy(self.hear(&mut [0; 32])).trim().parse();
        Ok((status, skipped.unwrap_or(0)))
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
