//! `ftrace record` and `ftrace extract`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use perfscope_base::proc;
use perfscope_core::forward::Transfer;
use perfscope_tracefs::TraceFs;
use perfscope_tracefs::ftrace::{self, Destination, FileVersion, Recorded, Recorder, Settings};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::setup::{Instances, Setup, blame, one_instance};
use crate::analyze::forwarding::{Authority, Secret};
use crate::analyze::signals::is_under_nohup;
use crate::failure::{Failure, Outcome, notice};
use crate::values::duration;

#[derive(clap::Args)]
pub(super) struct FileKind {
    /// The version of trace.dat [default: 6, or 7 with --compression]
    #[arg(long, value_parser = ["6", "7"])]
    file_version: Option<String>,
    /// Compress the file, which needs version 7
    #[arg(long, value_parser = ["none", "zstd", "any"])]
    compression: Option<String>,
}

impl FileKind {
    pub(super) fn version(&self) -> Result<FileVersion, Failure> {
        match (
            self.file_version.as_deref(),
            self.compression.as_deref().is_some_and(|name| name != "none"),
        ) {
            (Some("6"), true) => {
                Err(Failure::usage("version 6 cannot be compressed; leave out --file-version"))
            }
            (_, true) => Ok(FileVersion::V7Zstd),
            (Some("7"), false) => Ok(FileVersion::V7),
            _ => Ok(FileVersion::V6),
        }
    }
}

#[derive(clap::Args)]
struct Saving {
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "trace.dat")]
    output: PathBuf,
    #[command(flatten)]
    kind: FileKind,
    /// Send the recording to `perfscope ftrace listen`
    #[arg(short = 'N', long, value_name = "HOST:PORT", conflicts_with_all = ["output", "file_version", "compression"])]
    send: Option<String>,
    #[command(flatten)]
    secret: Secret,
    #[command(flatten)]
    authority: Authority,
}

impl Saving {
    fn destination(&self) -> Result<Destination, Failure> {
        match &self.send {
            None if self.secret != Secret::default() || self.authority != Authority::default() => {
                Err(Failure::usage("the --forward options need -N"))
            }
            None if self.output.as_os_str() == "-" => {
                Err(Failure::usage("a trace.dat cannot be streamed to stdout; name a file"))
            }
            None => Ok(Destination::file(&self.output, self.kind.version()?)),
            Some(address) => {
                let options = self.authority.apply(self.secret.options()?);
                Ok(Destination::listener(Transfer::connect(&address.parse()?, &options)?))
            }
        }
    }

    fn announce(&self, recorded: Recorded) {
        let place = self.send.clone().unwrap_or_else(|| self.output.display().to_string());
        notice(format!("saved {} KiB of events to {place}", recorded.bytes / 1024));
        if recorded.lost > 0 {
            notice(format!(
                "the kernel lost {} events; trace less, or use a larger buffer (-b)",
                recorded.lost
            ));
        }
    }
}

/// A flag that the signals which end a run set.
pub(super) fn stop_flag() -> Result<Arc<AtomicBool>, Failure> {
    let stop = Arc::new(AtomicBool::new(false));
    let hangup = (!is_under_nohup()).then_some(SIGHUP);
    for signal in [SIGINT, SIGTERM, SIGQUIT].into_iter().chain(hangup) {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    Ok(stop)
}

#[derive(clap::Args)]
pub(crate) struct Record {
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    saving: Saving,
    /// Trace only the command; with -c, its threads and children too
    #[arg(short = 'F', long, requires = "command", conflicts_with = "pids")]
    only_command: bool,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// How long to sleep when the buffers are empty
    #[arg(short, long, value_name = "MICROSECONDS", default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    sleep: u64,
    /// Record while this command runs
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A command that does not outlive the recording.
struct Launched(Child);

impl Drop for Launched {
    fn drop(&mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            // Until it is reaped, the pid is still the child's.
            if matches!(self.0.try_wait(), Ok(None))
                && kill_process(Pid::from_child(&self.0), signal).is_ok()
            {
                let start = Instant::now();
                while matches!(self.0.try_wait(), Ok(None))
                    && start.elapsed() < Duration::from_secs(2)
                {
                    std::thread::sleep(Duration::from_millis(5));
                }
            }
        }
    }
}

fn is_running(pid: u32) -> bool {
    proc::threads(pid).into_iter().any(|tid| proc::stat(tid).is_ok_and(|stat| stat.state != 'Z'))
}

/// Why the command could not be run, judged before anything is recorded over an earlier file.
fn check_command(program: &OsString) -> Result<(), Failure> {
    let found = match std::env::var_os("PATH") {
        _ if program.as_encoded_bytes().contains(&b'/') => std::path::Path::new(program).exists(),
        Some(folders) => {
            std::env::split_paths(&folders).any(|folder| folder.join(program).is_file())
        }
        None => true,
    };
    if found {
        Ok(())
    } else {
        Err(Failure::new(format!("cannot run {}: command not found", program.display()))
            .with_status(127))
    }
}

impl Record {
    pub(super) fn run(self) -> Outcome {
        if !self.setup.traces_something() {
            return Err(Failure::usage("say what to record: events with -e, or a tracer with -p"));
        }
        if self.setup.children && self.setup.pids.is_empty() && !self.only_command {
            return Err(Failure::usage(
                "-c follows the children of -P or -F, so it needs one of them",
            ));
        }
        self.command.first().map(check_command).transpose()?;
        let (settings, stop) = (self.setup.settings()?, stop_flag()?);
        let recorder =
            Recorder::new(&TraceFs::find_or_mount()?, &settings, self.saving.destination()?)
                .map_err(blame)?;
        let mut child = self.launch(&recorder)?;
        let start = Instant::now();
        let (mut status, mut recorder) = (None, Ok(recorder));
        while status.is_none()
            && !stop.load(Ordering::Relaxed)
            && self.duration.is_none_or(|limit| start.elapsed() < limit)
        {
            match recorder.as_mut().map(Recorder::pump) {
                Ok(Ok(1..)) => {}
                Ok(Ok(0)) | Err(_) => std::thread::sleep(Duration::from_micros(self.sleep)),
                Ok(Err(error)) if child.is_none() => return Err(error.into()),
                Ok(Err(error)) => {
                    let text = format!("{error}; the command runs on, unwatched");
                    recorder = Err(error);
                    notice(text);
                }
            }
            match &mut child {
                Some(Launched(child)) => status = child.try_wait()?,
                None if !self.setup.pids.is_empty()
                    && !self.setup.pids.iter().copied().any(is_running) =>
                {
                    break;
                }
                None => {}
            }
        }
        self.saving.announce(recorder?.finish()?);
        let interrupted = stop.load(Ordering::Relaxed);
        let code = status
            .filter(|_| !interrupted)
            .and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        Ok(ExitCode::from(code.unwrap_or(0) as u8))
    }

    fn launch(&self, recorder: &Recorder) -> Result<Option<Launched>, Failure> {
        if self.command.is_empty() {
            recorder.instance().set_tracing(true)?;
            notice("recording; press Ctrl-C to stop");
            return Ok(None);
        }
        let mut launcher = Command::new("/proc/self/exe");
        launcher.args(["ftrace", "launch"]).args(self.only_command.then_some("--only"));
        launcher.args(
            Some(recorder.instance().name())
                .filter(|name| !name.is_empty())
                .map(|name| format!("--instance={name}")),
        );
        Ok(Some(Launched(launcher.arg("--").args(&self.command).spawn()?)))
    }
}

/// The process that becomes `record`'s command. It turns tracing on itself, at the last moment and once its own
/// pid is in the filter.
#[derive(clap::Args)]
pub(crate) struct Launch {
    #[arg(long)]
    instance: Option<String>,
    #[arg(long)]
    only: bool,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

impl Launch {
    pub(super) fn run(self) -> Outcome {
        let instance = one_instance(self.instance.as_deref())?;
        if self.only {
            instance.apply(&Settings::new().thread(std::process::id()))?;
        }
        instance.set_tracing(true)?;
        let cause = Command::new(&self.command[0]).args(&self.command[1..]).exec();
        let status = if cause.kind() == ErrorKind::NotFound { 127 } else { 126 };
        Err(Failure::new(format!("cannot run {}: {cause}", self.command[0].display()))
            .with_status(status))
    }
}

#[derive(clap::Args)]
pub(crate) struct Extract {
    #[command(flatten)]
    instances: Instances,
    #[command(flatten)]
    saving: Saving,
}

impl Extract {
    pub(super) fn run(self) -> Outcome {
        // Once events are leaving the kernel, a signal waits until they are saved.
        stop_flag()?;
        let instances = self.instances.chosen(&TraceFs::find_or_mount()?)?;
        self.saving.announce(ftrace::extract(&instances, self.saving.destination()?)?);
        Ok(ExitCode::SUCCESS)
    }
}
