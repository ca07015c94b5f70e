//! Running a program with a time limit.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::guard::poll;
use crate::{Guard, Output, Signal, TempDir, patience};

const NOBODY: u32 = 65534;

/// A [`Run`] of the built `perfscope` binary, with any mix of strings and paths as arguments.
///
/// `perfscope!("trace", "-e", event, "--format", "json", "--", &workload).success().table("event")`
#[macro_export]
macro_rules! perfscope {
    ($($argument:expr),* $(,)?) => {
        $crate::Run::new(env!("CARGO_BIN_EXE_perfscope"))$(.arg(&$argument))*
    };
}

/// A program to run. It is killed, and the test fails, if it outlasts its time limit.
#[must_use = "nothing runs until `run`, `success`, `exits` or `spawn`"]
pub struct Run {
    command: Command,
    limit: Duration,
    input: Option<Vec<u8>>,
    pipe_stdout: bool,
    home: Option<TempDir>,
}

impl Run {
    /// A run of `program`, with empty standard input and [`patience`] as its limit.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, limit: patience(), input: None, pipe_stdout: false, home: None }
    }

    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.arg(argument))
    }

    /// Adds arguments.
    pub fn args(self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.with(|command| command.args(arguments))
    }

    /// Adds the words of `line`, split at white space.
    pub fn words(self, line: &str) -> Self {
        self.args(line.split_whitespace())
    }

    /// Sets an environment variable.
    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.with(|command| command.env(name, value))
    }

    /// Sets the working folder.
    pub fn current_dir(self, folder: impl AsRef<Path>) -> Self {
        self.with(|command| command.current_dir(folder))
    }

    /// Changes the command in any other way, such as redirecting a stream.
    pub fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.command);
        self
    }

    /// Replaces the time limit.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Feeds `bytes` to standard input, then closes it.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.input = Some(bytes.into());
        self.pipe_stdin()
    }

    /// Keeps standard input open, for [`Running::take_stdin`].
    pub fn pipe_stdin(self) -> Self {
        self.with(|command| command.stdin(Stdio::piped()))
    }

    /// Leaves standard output unread, for [`Running::take_stdout`].
    pub fn pipe_stdout(mut self) -> Self {
        self.pipe_stdout = true;
        self
    }

    /// Runs as `nobody` if the test is root, in a scratch home folder. Call it before [`Run::with`].
    pub fn unprivileged(mut self) -> Self {
        if crate::need::root().is_err() {
            return self;
        }
        let home = crate::scratch();
        let mut command =
            Command::new(reachable_copy(Path::new(self.command.get_program()), home.path()));
        command.args(self.command.get_args()).uid(NOBODY).gid(NOBODY);
        command.env("HOME", home.path()).env_remove("XDG_CACHE_HOME");
        command.envs(self.command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(self.command.get_current_dir().unwrap_or(home.path()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        self.command = command;
        self.home = Some(home);
        self
    }

    /// Runs to the end, whatever the exit status.
    #[track_caller]
    pub fn run(self) -> Output {
        self.spawn().wait()
    }

    /// Runs to the end and asserts that the exit code is 0.
    #[track_caller]
    pub fn success(self) -> Output {
        self.run().success()
    }

    /// Runs to the end and asserts the exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> Output {
        self.run().exits(code)
    }

    /// Starts the program and returns at once.
    #[track_caller]
    pub fn spawn(mut self) -> Running {
        let mut child = Guard::spawn(&mut self.command);
        if let Some(bytes) = self.input
            && let Some(mut stdin) = child.stdin.take()
        {
            // A program may rightly stop reading early.
            thread::spawn(move || drop(stdin.write_all(&bytes)));
        }
        let stdout = Capture::start(if self.pipe_stdout { None } else { child.stdout.take() });
        let stderr = Capture::start(child.stderr.take());
        Running {
            child,
            stdout,
            stderr,
            limit: self.limit,
            command: format!("{:?}", self.command),
            _home: self.home,
        }
    }
}

/// The build folder is often under a home folder that other users cannot enter.
fn reachable_copy(program: &Path, folder: &Path) -> PathBuf {
    let Some(name) = program.file_name().filter(|_| program.is_absolute()) else {
        return program.to_owned();
    };
    let copy = folder.join(name);
    if std::fs::hard_link(program, &copy).is_err() {
        // Copied by a child: a descriptor open for writing here could leak into another test's fork (ETXTBSY).
        crate::workload::run_tool(Command::new("cp").arg(program).arg(&copy))
            .expect("copy the program");
    }
    copy
}

/// A started [`Run`]. Dropping it kills the program and its process group.
pub struct Running {
    child: Guard,
    stdout: Capture,
    stderr: Capture,
    limit: Duration,
    command: String,
    _home: Option<TempDir>,
}

impl Running {
    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    /// Signals the program alone.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }

    /// Signals the program and its children, as a terminal does on Ctrl-C.
    #[track_caller]
    pub fn signal_group(&self, signal: Signal) {
        self.child.signal_group(signal);
    }

    /// Whether the program has ended.
    pub fn has_exited(&self) -> bool {
        self.child.has_exited()
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until standard output contains `text`, and returns all of it so far.
    #[track_caller]
    pub fn wait_for_stdout(&self, text: &str) -> String {
        self.wait_for(&self.stdout, text)
    }

    /// Waits until standard error contains `text`, and returns all of it so far.
    #[track_caller]
    pub fn wait_for_stderr(&self, text: &str) -> String {
        self.wait_for(&self.stderr, text)
    }

    #[track_caller]
    fn wait_for(&self, stream: &Capture, text: &str) -> String {
        poll(self.limit, || stream.is_finished() || stream.text().contains(text));
        let seen = stream.text();
        assert!(
            seen.contains(text),
            "{} never printed {text:?}\n{}\n{}",
            self.command,
            self.stdout(),
            self.stderr()
        );
        seen
    }

    /// The pipe that [`Run::pipe_stdin`] asked for.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("call pipe_stdin before spawn")
    }

    /// The pipe that [`Run::pipe_stdout`] asked for.
    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().expect("call pipe_stdout before spawn")
    }

    /// Sends SIGINT to the program and waits for it.
    #[track_caller]
    pub fn interrupt(self) -> Output {
        self.signal(Signal::INT);
        self.wait()
    }

    /// Waits for the program to end, then kills whatever is left in its process group.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        drop(self.child.stdin.take());
        let in_time = poll(self.limit, || self.child.has_exited());
        let status = self.child.end();
        // A descendant that left the group may hold the pipes open for ever.
        poll(Duration::from_secs(10), || self.stdout.is_finished() && self.stderr.is_finished());
        let (stdout, stderr, stdout_bytes) = (self.stdout(), self.stderr(), self.stdout.bytes());
        let output = Output { status, stdout, stderr, stdout_bytes, command: self.command };
        assert!(in_time, "killed after {:?}\n{output}", self.limit);
        output
    }
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    fn start(pipe: Option<impl Read + Send + 'static>) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let reader = pipe.map(|mut pipe| {
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                    shared.lock().expect("no holder panics").extend_from_slice(&buffer[..count]);
                }
            })
        });
        Self { bytes, reader }
    }

    fn is_finished(&self) -> bool {
        self.reader.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn bytes(&self) -> Vec<u8> {
        self.bytes.lock().expect("no holder panics").clone()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }
}
