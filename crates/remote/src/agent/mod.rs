//! The agent. Sampling never waits for the network: each has its own threads.
//!
//! ```text
//! samplers -> packer -> spool -> courier -> collector
//!               `-> uploader -> collector, or spool
//! heartbeat <-> collector, and starts samplers for tasks
//! ```

mod clock;
mod courier;
mod heartbeat;
mod labels;
mod log;
mod offers;
mod packer;
mod retry;
mod sampler;
mod simulate;
mod spool;
mod uploader;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{channel, sync_channel};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use perfscope_analyzers::{Output, StackOptions};
use perfscope_base::peer::stranger_behind;
use perfscope_core::{Error, ErrorKind, Notice, Rate, Result, Target};
use perfscope_symbols::{Binary, DebugSearch};
use tonic::{Code, Status};

use self::clock::Clock;
use self::courier::{Courier, Desk, MAX_IN_HAND};
pub(crate) use self::labels::is_container_id;
use self::log::{Log, News, Teller};
use self::offers::{DenyList, Offer};
use self::sampler::{Plan, sample};
use self::spool::Spool;
use self::uploader::Uploader;
use crate::Client;
use crate::moment::now_ns;
use crate::token::{random_id, sha256_hex};
use crate::wire::{self, Host, TaskList};

/// Profiles a host for a collector. By default it samples the whole machine at 99 Hz, and sends every 10 s.
#[must_use]
pub struct Agent {
    client: Client,
    clock: Clock,
    host: String,
    target: Option<Target>,
    rate: Rate,
    max_depth: Option<u16>,
    stacks: StackOptions,
    ring_pages: Option<usize>,
    interval: Duration,
    duration: Option<Duration>,
    is_once: bool,
    takes_tasks: bool,
    deny: DenyList,
    spool: Option<PathBuf>,
    spool_bytes: u64,
    stop: Arc<AtomicBool>,
}

impl std::fmt::Debug for Agent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Agent").finish_non_exhaustive()
    }
}

impl Agent {
    /// An agent of the collector that `client` leads to. On loopback that must be root's or this user's, unless
    /// the client has a token or checks a certificate.
    pub fn new(client: Client) -> Self {
        Self {
            client: client.wary(),
            clock: Clock::default(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            target: Some(Target::machine()),
            rate: Rate::Frequency(99),
            max_depth: None,
            stacks: StackOptions::default(),
            ring_pages: None,
            interval: Duration::from_secs(10),
            duration: None,
            is_once: false,
            takes_tasks: false,
            deny: DenyList::default(),
            spool: None,
            spool_bytes: 256 << 20,
            stop: Arc::default(),
        }
    }

    /// The name to go by, in place of the host's own.
    pub fn host_name(self, name: impl Into<String>) -> Self {
        Self { host: name.into(), ..self }
    }

    /// What it samples by itself. The run ends when that does. With `None` it samples only for tasks.
    pub fn target(self, target: impl Into<Option<Target>>) -> Self {
        Self { target: target.into(), ..self }
    }

    /// How often it samples its own target.
    pub fn rate(self, rate: Rate) -> Self {
        Self { rate, ..self }
    }

    /// The most frames in the stacks of its own target.
    pub fn max_depth(self, frames: impl Into<Option<u16>>) -> Self {
        Self { max_depth: frames.into(), ..self }
    }

    /// How stacks are taken, for tasks too.
    pub fn stacks(self, stacks: StackOptions) -> Self {
        Self { stacks, ..self }
    }

    /// See [`LiveBuilder::ring_pages`](perfscope_core::LiveBuilder::ring_pages).
    pub fn ring_pages(self, pages: impl Into<Option<usize>>) -> Self {
        Self { ring_pages: pages.into(), ..self }
    }

    /// How long each profile is; 100 ms at least.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Ends after this long.
    pub fn duration(self, duration: impl Into<Option<Duration>>) -> Self {
        Self { duration: duration.into(), ..self }
    }

    /// Makes it a single run, which fails if anything is left unsent.
    pub fn once(self, is_once: bool) -> Self {
        Self { is_once, ..self }
    }

    /// Lets the collector's tasks sample anything on this host, whatever the agent's own target.
    pub fn takes_tasks(self, takes_tasks: bool) -> Self {
        Self { takes_tasks, ..self }
    }

    /// Keeps binaries on the host: a build id, or a glob for a file's name, its path or a folder above it.
    pub fn deny(mut self, pattern: &str) -> Self {
        self.deny.add(pattern);
        self
    }

    /// Where things wait until the collector has them. By default a folder for its URL in the user's cache.
    pub fn spool(self, folder: impl Into<Option<PathBuf>>) -> Self {
        Self { spool: folder.into(), ..self }
    }

    /// The spool's cap; by default 256 MiB. Past it the oldest profiles are dropped, and counted.
    pub fn spool_bytes(self, spool_bytes: u64) -> Self {
        Self { spool_bytes, ..self }
    }

    /// Ends the run, with its last profile, once another thread or a signal sets this.
    pub fn stop_flag(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// Runs to the end, and gives a launched command's status.
    ///
    /// `output` gets a row of the table `upload` for each file sent, notices, and last a `summary`.
    pub fn run(&self, output: &mut dyn Output) -> Result<Option<u8>> {
        let _span = tracing::info_span!("agent").entered();
        let (host, spool, id) = (self.introduction()?, self.open_spool()?, random_id()?);
        let mut log = Log::new(output);
        match self.heartbeat(host.clone()) {
            Ok(_) => log.notice(&Notice::progress(
                "registered",
                format!("registered {} at {}", self.host, self.client.url()),
            )),
            Err(status)
                if matches!(status.code(), Code::Unauthenticated | Code::InvalidArgument)
                    || stranger_behind(&status).is_some() =>
            {
                return Err(self.client.error(&status));
            }
            Err(status) => log.notice(&Notice::new(
                "collector_unreachable",
                self.client.error(&status).to_string(),
            )),
        }
        for newer in spool.newer_parts() {
            log.notice(&Notice::new(
                "spool_newer",
                format!("{} is left alone: it takes a newer perfscope", newer.display()),
            ));
        }
        spool.take_over_runs();
        let spool = &spool;
        let (status, files) = log.during(|teller| {
            let ((batches, to_pack), (offers, to_upload), (alive, beating)) =
                (channel(), channel(), channel());
            let (parcels, in_hand) = sync_channel(MAX_IN_HAND);
            let desk = &Desk::new(self, spool, teller.clone());
            let courier = Courier::new(desk, host.clone());
            let uploader = Uploader::new(self, spool, id, teller.clone());
            std::thread::scope(|scope| {
                let (of_tasks, teller) = (batches.clone(), &teller);
                scope.spawn(move || heartbeat::beat(self, host, &beating, &of_tasks, teller));
                scope.spawn(move || packer::pack(desk, &to_pack, &offers, &parcels));
                scope.spawn(move || courier.run(&in_hand));
                let uploader = scope.spawn(move || uploader.run(&to_upload));
                let status = match self.plan() {
                    Some(plan) => sample(self, &plan, &self.stop, &batches, teller),
                    None => self.stand_by(),
                };
                // Each of the other threads ends when those that feed it have.
                drop((alive, batches));
                (status, join(uploader))
            })
        });
        let (status, profiles) = (status?, spool.count_waiting());
        // A closed pipe is a quiet end, and must not hide what is unsent.
        let printed = log.summarize(profiles as u64);
        let mut faults = Vec::new();
        if profiles + files > 0 {
            let folder = spool.folder.display();
            faults.push(format!("{profiles} profiles and {files} files are unsent; the next run sends what is in {folder}"));
        }
        faults.extend((log.dropped > 0).then(|| format!("{} profiles were dropped", log.dropped)));
        faults.extend((log.refused > 0).then(|| format!("{} files were refused", log.refused)));
        match faults.join("; ") {
            text if text.is_empty() => {}
            text if self.is_once => return Err(Error::new(ErrorKind::Io, text)),
            text => log.notice(&Notice::new("unsent", text)),
        }
        printed.map(|()| status)
    }

    /// Sends those of some ELF files that the collector lacks, such as a build's debug files, and samples nothing.
    pub fn upload(&self, files: &[impl AsRef<Path>], output: &mut dyn Output) -> Result<()> {
        let (mut offers, mut deny) = (Vec::new(), self.deny.clone());
        for path in files.iter().map(AsRef::as_ref) {
            let whole = std::path::absolute(path).unwrap_or_else(|_| path.into());
            let found = Offer::all_of(
                Binary::open_with(whole, DebugSearch::beside_binary()).map_err(Error::input)?,
            );
            match found.first() {
                None => {
                    return Err(Error::input(format!(
                        "{} has no code, symbols or DWARF",
                        path.display()
                    )));
                }
                Some(offer) if deny.denies(offer) => output.notice(&Notice::progress(
                    "file_denied",
                    format!("{} is denied", path.display()),
                )),
                Some(_) => offers.extend(found),
            }
        }
        let mut log = Log::new(output);
        self.send_files(offers, &mut log)?;
        log.summarize(0)
    }

    fn send_files(&self, offers: Vec<Offer>, log: &mut Log<'_>) -> Result<()> {
        let (spool, id, (sender, receiver)) = (self.open_spool()?, random_id()?, channel());
        let _ = sender.send(offers);
        drop(sender);
        let spool = &spool;
        let unsent =
            log.during(move |teller| Uploader::new(self, spool, id, teller).run(&receiver));
        match unsent as u64 + log.refused {
            0 => Ok(()),
            unsent => Err(Error::new(ErrorKind::Io, format!("{unsent} files were not sent"))),
        }
    }

    /// The answer also tells the collector's clock.
    fn heartbeat(&self, host: Host) -> Result<TaskList, Status> {
        let asked_ns = now_ns();
        let answer = self.client.wait(self.client.link.heartbeat(host))?;
        self.clock.observe(asked_ns, answer.now_unix_ns, now_ns());
        Ok(answer)
    }

    fn plan(&self) -> Option<Plan> {
        let Self { rate, max_depth, duration, interval, .. } = *self;
        let target = self.target.clone()?;
        Some(Plan {
            target,
            rate,
            max_depth,
            duration,
            interval: Some(interval),
            task: String::new(),
        })
    }

    fn stand_by(&self) -> Result<Option<u8>> {
        let started = Instant::now();
        while !self.stop.load(Ordering::Relaxed)
            && self.duration.is_none_or(|duration| started.elapsed() < duration)
        {
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(None)
    }

    fn introduction(&self) -> Result<Host> {
        wire::check_name("a host's name", &self.host).map_err(Error::usage)?;
        if self.target.is_none() && !self.takes_tasks {
            return Err(Error::usage("an agent with no target and no tasks has nothing to do"));
        }
        let system = rustix::system::uname();
        let standing = if self.target.is_some() { "continuous" } else { "on-demand" };
        Ok(Host {
            name: self.host.clone(),
            arch: system.machine().to_string_lossy().into(),
            kernel_release: system.release().to_string_lossy().into(),
            agent_version: env!("CARGO_PKG_VERSION").into(),
            mode: if self.is_once { "once" } else { standing }.into(),
            takes_tasks: self.takes_tasks,
            ..Host::default()
        })
    }

    fn open_spool(&self) -> Result<Spool> {
        if self.interval < Duration::from_millis(100) {
            return Err(Error::usage("the interval must be 100ms or more"));
        }
        let usual = || {
            let variable =
                |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
            let cache =
                variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?;
            // What was meant for one collector must not go to another.
            Some(
                cache.join("perfscope/spool").join(&sha256_hex(self.client.url().as_bytes())[..16]),
            )
        };
        let folder = self.spool.clone().or_else(usual);
        Spool::open(
            &folder.ok_or_else(|| Error::usage("HOME is not set, so give --spool"))?,
            self.spool_bytes,
        )
    }
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
