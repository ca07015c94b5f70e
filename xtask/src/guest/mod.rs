//! `cargo xtask guest`: one command on a real Debian kernel, under software emulation and with no network.

mod debian;
mod emulator;
mod initramfs;
mod kernel;

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use perfscope_testkit::{host, need};

use self::kernel::Kernel;
pub(crate) use self::kernel::Series;
use crate::packages;
use crate::process::{Checked, quote};

/// The exit status when time ran out, as timeout(1) has it.
pub(crate) const TIMED_OUT: u8 = 124;
/// The exit status when the guest failed, rather than the command.
pub(crate) const BROKEN: u8 = 125;

/// Longer than a boot.
const SILENCE: Duration = Duration::from_secs(90);
const GUEST_QUEUE: &str = "/run/build-queue";

#[derive(clap::Parser)]
#[command(
    after_help = "The guest sees the host's files, but its writes to them vanish, except in the shared folder.\n\
    Exit status: the command's; 124 when time ran out; 125 when the guest itself failed."
)]
pub(crate) struct Options {
    /// Kernel to boot; it is downloaded once
    #[arg(short, long, default_value = "6.12")]
    pub(crate) kernel: Series,
    /// Share this folder writable, at the same path, and start there
    #[arg(short = 'w', long, value_name = "DIR")]
    pub(crate) share: Option<PathBuf>,
    /// Add /dev/vda, which reads as zeros, drops writes, and takes MS for each request
    #[arg(long, value_name = "MS", num_args = 0..=1, default_missing_value = "0")]
    pub(crate) disk: Option<u32>,
    /// Give up after this long
    #[arg(short, long, value_name = "SECONDS", default_value_t = 300)]
    pub(crate) timeout: u64,
    /// Virtual CPUs
    #[arg(long, default_value_t = 2)]
    cpus: u32,
    /// Memory, as QEMU writes it
    #[arg(long, default_value = "5G")]
    memory: String,
    /// Add to the kernel's command line
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    append: String,
    /// Keep the kernel's console in this file
    #[arg(long, value_name = "FILE")]
    console: Option<PathBuf>,
    /// Set a variable; PATH, HOME and PERFSCOPE_* are passed on already
    #[arg(short, long, value_name = "NAME=VALUE")]
    pub(crate) env: Vec<String>,
    /// Pass one more argument to QEMU; the virtio-serial bus is `ports.0`
    #[arg(short, long = "qemu", value_name = "ARG", allow_hyphen_values = true)]
    pub(crate) qemu: Vec<String>,
    /// A file that the command rewrites every few seconds. If it stops, the guest counts as crashed.
    #[arg(skip)]
    pub(crate) heartbeat: Option<PathBuf>,
    /// The command, run as root
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Options {
    /// The defaults, for a bash script.
    pub(crate) fn for_script(kernel: Series, script: &str) -> Self {
        Self { kernel, ..clap::Parser::parse_from(["guest", "--", "bash", "-c", script]) }
    }
}

/// The guest went down before its command ended. It holds the end of the console.
#[derive(Debug, thiserror::Error)]
#[error("the guest stopped before its command ended\n{0}")]
pub(crate) struct Crashed(pub(crate) String);

impl Crashed {
    /// Whether a CPU ran into a breakpoint that patching had taken out of the kernel's code again. No real CPU can.
    pub(crate) fn is_emulators_fault(&self) -> bool {
        self.0.contains(" int3: 0000 [#1]")
    }
}

/// Downloads what a guest needs, unless that was done before.
pub(crate) fn fetch(series: Series) -> Result<()> {
    emulator::fetch().and_then(|_| Kernel::fetch(series)).map(drop)
}

/// Boots the guest and returns the command's exit status.
pub(crate) fn run(options: &Options) -> Result<u8> {
    for program in ["qemu-system-x86_64", "busybox"] {
        ensure!(need::program(program).is_ok(), "{program} is missing; run cargo xtask setup");
    }
    let share = options.share.as_deref().map(shared_folder).transpose()?;
    let kernel = Kernel::fetch(options.kernel)?;
    let scratch = tempfile::Builder::new().prefix("perfscope-guest-").tempdir()?;
    let (folder, queue) = (scratch.path(), scratch.path().join("queue"));
    fs::create_dir(&queue)?;
    let image = initramfs::build(
        &kernel,
        &settings(&kernel, share.as_deref()),
        &job(options, share.as_deref())?,
    )?;
    fs::write(folder.join("initramfs"), image)?;

    let console = options.console.clone().unwrap_or(folder.join("console"));
    let follow = |name| File::create(folder.join(name)).and_then(|_| File::open(folder.join(name)));
    let (mut stdout, mut stderr) = (follow("stdout")?, follow("stderr")?);
    let mut qemu =
        emulator::command(options, &kernel, folder, &console, share.as_deref())?.start()?;
    let start = Instant::now();
    let mut last_beat = (None, start, 0);
    loop {
        let ended = qemu.0.try_wait()?.is_some();
        io::copy(&mut stdout, &mut io::stdout())?;
        io::stdout().flush()?;
        io::copy(&mut stderr, &mut io::stderr())?;
        if ended {
            break;
        }
        if start.elapsed().as_secs() >= options.timeout {
            eprintln!(
                "{}xtask: the guest was stopped after {} s",
                last_lines(&console),
                options.timeout
            );
            return Ok(TIMED_OUT);
        }
        let waited_ns = emulator::waited_ns(qemu.0.id());
        if let Some(file) = &options.heartbeat {
            let beat = fs::read(file).ok();
            // A guest that a busy host does not run has not frozen.
            let starved = Duration::from_nanos(waited_ns.saturating_sub(last_beat.2));
            if beat != last_beat.0 {
                last_beat = (beat, Instant::now(), waited_ns);
            } else if last_beat.1.elapsed() > SILENCE + starved.min(4 * SILENCE) {
                return Err(Crashed(last_lines(&console) + "it froze\n").into());
            }
        }
        host::tell_stalls(&queue, waited_ns)?;
        host::serve(&queue, |name, source| {
            kernel.build_module(name, source).map_err(|error| format!("{error:#}"))
        })?;
        std::thread::sleep(Duration::from_millis(50));
    }
    match fs::read_to_string(folder.join("status")).unwrap_or_default().trim().parse() {
        Ok(status) => Ok(status),
        Err(_) => Err(Crashed(last_lines(&console)).into()),
    }
}

fn shared_folder(path: &Path) -> Result<PathBuf> {
    ensure!(path.is_dir(), "cannot share {}: it is not a folder", path.display());
    Ok(path.canonicalize()?)
}

fn settings(kernel: &Kernel, share: Option<&Path>) -> String {
    // Writable shared mappings need a page cache; the queue must never be stale.
    let shared = share.map(|path| format!("share shared {} mmap", quote(path))).unwrap_or_default();
    let (release, tree) = (quote(&kernel.release), quote(&kernel.tree));
    format!(
        "release={release}\nkernel_tree={tree}\nshare_folders() {{\nshare queue {GUEST_QUEUE} none\n{shared}\n}}\n"
    )
}

fn job(options: &Options, share: Option<&Path>) -> Result<String> {
    let inherited =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let mut variables: Vec<_> = inherited
        .filter(|(name, _)| name == "HOME" || name.starts_with("PERFSCOPE_"))
        .map(|(name, value)| format!("{name}={}", value.display()))
        .collect();
    variables.extend([
        format!("PATH=/run/guest/bin:{}", packages::search_path()?.display()),
        format!("PERFSCOPE_GUEST={}", options.kernel.name()),
        format!("{}={GUEST_QUEUE}", host::QUEUE_VARIABLE),
        format!("{}={}", host::CACHE_VARIABLE, host::cache().display()),
    ]);
    for setting in &options.env {
        ensure!(setting.contains('='), "--env takes NAME=VALUE, not {setting}");
        variables.push(setting.clone());
    }
    let folder = match share {
        Some(folder) => folder.to_owned(),
        None => std::env::current_dir().context("cannot find the current folder")?,
    };
    let mut job = String::new();
    for variable in variables {
        writeln!(job, "export {}", quote(variable))?;
    }
    let command: Vec<_> = options.command.iter().map(quote).collect();
    writeln!(job, "cd {} && exec {}", quote(folder), command.join(" "))?;
    Ok(job)
}

fn last_lines(console: &Path) -> String {
    let text = String::from_utf8_lossy(&fs::read(console).unwrap_or_default()).into_owned();
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(120)..]
        .iter()
        .map(|line| format!("console: {line}\n"))
        .collect()
}
