//! Code that processes generate, named by the files that their runtimes write as they go.

mod symbols;

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::time::{Duration, Instant, SystemTime};

pub use self::symbols::JitSymbols;
use crate::elf::open_regular;
use crate::frame::Frame;
use crate::location::ModuleId;
use crate::module::ModuleKind;
use crate::notices::Notices;
use crate::process::root::Root;
use crate::{DebugSearch, Mapping, Module};

/// How stale the name of an address that already has one may be.
const REREAD_AFTER: Duration = Duration::from_millis(200);
const MAX_FILE_BYTES: u64 = 1 << 30;
/// Covers the clock ticks in which start times and file times are counted.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

/// The generated code of one process, from its fork or exec to its next exec or exit.
struct Jit {
    module: Module,
    /// The process that it was forked from, whose earlier code it runs.
    parent: Option<ModuleId>,
    container: Weak<Root>,
    /// A map last written before this is left over from an earlier holder of the pid.
    started: Option<SystemTime>,
    dump_path: Option<PathBuf>,
    read: Option<Box<Progress>>,
    has_ended: bool,
}

#[derive(Default)]
struct Progress {
    symbols: JitSymbols,
    map_offset: u64,
    dump_offset: u64,
    at: Option<Instant>,
}

pub(crate) struct Jits {
    live: bool,
    jits: Vec<Jit>,
    memory_limit: usize,
}

/// A runtime maps its jitdump file as code only so that profilers learn the path.
pub(crate) fn is_dump(mapping: &Mapping) -> bool {
    let name = mapping.path().file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"jit-") && name.ends_with(b".dump")
}

impl Jits {
    pub(crate) fn new(live: bool, memory_limit: usize) -> Self {
        Self { live, jits: Vec::new(), memory_limit }
    }

    pub(crate) fn add(
        &mut self,
        pid: u32,
        parent: Option<ModuleId>,
        container: Weak<Root>,
    ) -> ModuleId {
        let own_pid = self.live.then(|| pid_in_own_namespace(pid)).flatten().unwrap_or(pid);
        let module = Module::new(ModuleKind::Jit, format!("/tmp/perf-{own_pid}.map"), None);
        let started = self.live.then(|| start_time(pid)).flatten();
        self.jits.push(Jit {
            module,
            parent,
            container,
            started,
            dump_path: None,
            read: None,
            has_ended: false,
        });
        ModuleId::jit(self.jits.len() - 1)
    }

    fn get(&mut self, id: ModuleId) -> Option<&mut Jit> {
        self.jits.get_mut(id.jit_index()?)
    }

    pub(crate) fn set_dump(&mut self, id: ModuleId, path: &Path) {
        self.get(id).into_iter().for_each(|jit| jit.dump_path = Some(path.to_owned()));
    }

    pub(crate) fn module(&self, id: ModuleId) -> Option<&Module> {
        Some(&self.jits.get(id.jit_index()?)?.module)
    }

    /// Reads a live process's files a last time, before another process can get its pid and write them anew.
    pub(crate) fn end(&mut self, id: ModuleId, search: &DebugSearch, notices: &mut Notices) {
        let live = self.live;
        let Some(jit) = self.get(id).filter(|_| live) else { return };
        jit.refresh(search, notices);
        jit.has_ended = true;
        if jit.read.take_if(|read| read.symbols.heap_bytes() == 0).is_some() {
            return;
        }
        let mut total = 0;
        for jit in self.jits.iter_mut().rev().filter(|jit| jit.has_ended) {
            total += jit.read.as_ref().map_or(0, |read| read.symbols.heap_bytes());
            if total > self.memory_limit && jit.read.take().is_some() {
                notices.add("the JIT names of processes that ended long ago were dropped, to stay within the memory limit");
            }
        }
    }

    pub(crate) fn find(
        &mut self,
        id: ModuleId,
        address: u64,
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> Option<Frame> {
        let mut jit = self.get(id)?;
        loop {
            let is_fresh = |read: &Progress| {
                read.at.is_some_and(|at| at.elapsed() < REREAD_AFTER)
                    && read.symbols.find(address).is_some()
            };
            if !jit.has_ended && !jit.read.as_deref().is_some_and(is_fresh) {
                jit.refresh(search, notices);
            }
            if let Some((read, frame)) =
                jit.read.as_ref().and_then(|read| Some((read, read.symbols.find(address)?)))
            {
                if read.symbols.was_reused(address) {
                    notices.add(format!("{}: some addresses held several functions in turn; their samples go to the latest", jit.module.path().display()));
                }
                return Some(frame);
            }
            let parent = jit.parent?;
            jit = self.get(parent)?;
        }
    }
}

impl Jit {
    fn refresh(&mut self, search: &DebugSearch, notices: &mut Notices) {
        let container = self.container.upgrade();
        let open = |path: &Path| {
            // In a container, our own file of that name is another process's.
            let places = container
                .as_ref()
                .map_or_else(|| search.places(path), |root| vec![root.resolve(path)]);
            // Anybody can write to /tmp, and a link there could have us show lines of a file that they may not read.
            let place = places
                .into_iter()
                .find(|place| place.symlink_metadata().is_ok_and(|metadata| metadata.is_file()))?;
            let file = open_regular(&place).ok()?;
            let (opened, named) = (file.metadata().ok()?, place.symlink_metadata().ok()?);
            let is_current = self
                .started
                .zip(opened.modified().ok())
                .is_none_or(|(started, written)| written + CLOCK_SLACK >= started);
            (is_current && (opened.dev(), opened.ino()) == (named.dev(), named.ino()))
                .then_some(file)
        };
        let read = self.read.get_or_insert_default();
        read.at = Some(Instant::now());
        let mut new_bytes = |path: &Path, offset: &mut u64| {
            let file = open(path)?;
            if file.metadata().ok()?.len() > MAX_FILE_BYTES {
                notices
                    .add(format!("{} is read only up to {MAX_FILE_BYTES} bytes", path.display()));
            }
            read_from(file, offset)
        };
        if let Some(text) = new_bytes(self.module.path(), &mut read.map_offset) {
            read.map_offset += read.symbols.read_perf_map(&text) as u64;
        }
        if let Some(path) = &self.dump_path
            && let Some(bytes) = new_bytes(path, &mut read.dump_offset)
        {
            match read.symbols.read_jitdump(&bytes) {
                Some(used) => read.dump_offset += used as u64,
                None => {
                    notices.add(format!(
                        "{} is damaged, so some generated code has no names",
                        path.display()
                    ));
                    self.dump_path = None;
                }
            }
        }
    }
}

fn read_from(mut file: File, offset: &mut u64) -> Option<Vec<u8>> {
    if file.metadata().ok()?.len() < *offset {
        // Java's agents write the whole map again.
        *offset = 0;
    }
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(*offset)).ok()?;
    file.take(MAX_FILE_BYTES.saturating_sub(*offset)).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn pid_in_own_namespace(pid: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:")?.split_whitespace().last()?.parse().ok())
}

fn start_time(pid: u32) -> Option<SystemTime> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The start time is field 22, and the name, field 2, may hold anything.
    let ticks: u64 = String::from_utf8_lossy(&stat)
        .rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(19)?
        .parse()
        .ok()?;
    let uptime =
        Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).ok()?;
    let since_boot = Duration::from_millis(
        ticks.checked_mul(1000)?.checked_div(rustix::param::clock_ticks_per_second())?,
    );
    SystemTime::now().checked_sub(uptime.saturating_sub(since_boot))
}
