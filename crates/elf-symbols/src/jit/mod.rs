//! Code that processes generate, named by the files that their runtimes write as they go.

mod growing;
mod history;
mod symbols;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;
use std::time::{Duration, Instant, SystemTime};

use self::growing::{Growing, MAX_FILE_BYTES};
pub use self::symbols::JitSymbols;
use crate::elf::open_regular;
use crate::frame::Frame;
use crate::location::ModuleId;
use crate::module::ModuleKind;
use crate::notices::Notices;
use crate::process::root::Root;
use crate::unwind::Rule;
use crate::{Arch, DebugSearch, Location, Mapping, Module, Notice};
use perfscope_base::proc;
use procfs::process::Status;

/// How stale the name of an address that already has one may be.
const REREAD_AFTER: Duration = Duration::from_millis(200);
/// The same for unwind tables, which a sample cannot wait for.
const REREAD_TABLES_AFTER: Duration = Duration::from_millis(20);
/// A live sample is older than this, so a file that was read within this time has what was written before it.
const SAMPLE_AGE: Duration = Duration::from_millis(1);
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
    /// The pid of a live process, and the users that it was when first seen.
    owner: Option<(u32, Vec<u32>)>,
    dump_path: Option<PathBuf>,
    /// What its code goes by if it has a jitdump and no map.
    dump: Option<Box<Module>>,
    /// Whether its map has ever been found.
    has_map: bool,
    read: Option<Box<Progress>>,
    has_ended: bool,
    /// Whether it only stands for a file that its `parent` has mapped and names.
    is_image: bool,
    images: Vec<ModuleId>,
}

#[derive(Default)]
struct Progress {
    symbols: JitSymbols,
    /// What follows the map's last line end. While its process runs, the rest of that line may still come.
    last_line: JitSymbols,
    map: Growing,
    dump: Growing,
    at: Option<Instant>,
    /// How many unwind tables the unwinder has been told of.
    tables_told: usize,
}

impl Progress {
    fn heap_bytes(&self) -> usize {
        self.symbols.heap_bytes() + self.last_line.heap_bytes()
    }
}

pub(crate) struct Jits {
    live: bool,
    jits: Vec<Jit>,
    pub(crate) has_dump: bool,
    memory_limit: usize,
}

/// A runtime maps its jitdump file as code only so that profilers learn the path.
pub(crate) fn is_dump(mapping: &Mapping) -> bool {
    let name = mapping.path().file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"jit-") && name.ends_with(b".dump")
}

impl Jits {
    pub(crate) fn new(live: bool, memory_limit: usize) -> Self {
        Self { live, jits: Vec::new(), has_dump: false, memory_limit }
    }

    pub(crate) fn add(
        &mut self,
        pid: u32,
        parent: Option<ModuleId>,
        container: Weak<Root>,
    ) -> ModuleId {
        let status = self.live.then(|| proc::status(pid).ok()).flatten();
        let own_pid = status.as_ref().and_then(|it| it.nspid.as_ref()?.last().copied());
        let own_pid = own_pid.map_or(pid, i32::cast_unsigned);
        let module = Module::new(ModuleKind::Jit, format!("/tmp/perf-{own_pid}.map"), None);
        let started = self.live.then(|| start_time(pid)).flatten();
        self.jits.push(Jit {
            module,
            parent,
            container,
            started,
            owner: status.as_ref().map(|status| (pid, users(status))),
            dump_path: None,
            dump: None,
            has_map: false,
            read: None,
            has_ended: false,
            is_image: false,
            images: Vec::new(),
        });
        ModuleId::jit(self.jits.len() - 1)
    }

    /// The module of a file that is not ELF, such as precompiled .NET code. It has its process's names.
    pub(crate) fn image(&mut self, process: ModuleId, path: &Path) -> ModuleId {
        let images = process.jit_index().map_or(&[][..], |index| &self.jits[index].images);
        if let Some(&known) =
            images.iter().find(|&&id| self.module(id).is_some_and(|it| it.path() == path))
        {
            return known;
        }
        let id = ModuleId::jit(self.jits.len());
        self.jits.push(Jit {
            module: Module::new(ModuleKind::Jit, path, None),
            parent: Some(process),
            container: Weak::new(),
            started: None,
            owner: None,
            dump_path: None,
            dump: None,
            has_map: false,
            read: None,
            has_ended: true,
            is_image: true,
            images: Vec::new(),
        });
        self.get(process).into_iter().for_each(|jit| jit.images.push(id));
        id
    }

    fn get(&mut self, id: ModuleId) -> Option<&mut Jit> {
        self.jits.get_mut(id.jit_index()?)
    }

    pub(crate) fn set_dump(&mut self, id: ModuleId, path: &Path) {
        self.has_dump = true;
        let Some(jit) = self.get(id) else { return };
        jit.dump_path = Some(path.to_owned());
        jit.dump = Some(Box::new(Module::new(ModuleKind::Jit, path, None)));
    }

    pub(crate) fn module(&self, id: ModuleId) -> Option<&Module> {
        Some(&self.jits.get(id.jit_index()?)?.module)
    }

    /// The file that names this code: its process's map or jitdump, or those of one that it was forked from.
    pub(crate) fn existing_module(
        &mut self,
        mut id: ModuleId,
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> Option<&Module> {
        let jit = loop {
            let jit = self.get(id)?;
            if !jit.has_ended && jit.read.is_none() {
                jit.refresh(search, notices);
            }
            if jit.has_map || jit.is_image || jit.dump.is_some() {
                break &self.jits[id.jit_index()?];
            }
            id = jit.parent?;
        };
        Some(jit.dump.as_deref().filter(|_| !jit.has_map).unwrap_or(&jit.module))
    }

    /// Reads a live process's files a last time, before another process can get its pid and write them anew.
    pub(crate) fn end(&mut self, id: ModuleId, search: &DebugSearch, notices: &mut Notices) {
        let live = self.live;
        let Some(jit) = self.get(id).filter(|_| live) else { return };
        jit.refresh(search, notices);
        jit.has_ended = true;
        if jit.read.take_if(|read| read.heap_bytes() == 0).is_some() {
            return;
        }
        let mut total = 0;
        for jit in self.jits.iter_mut().rev().filter(|jit| jit.has_ended) {
            total += jit.read.as_ref().map_or(0, |read| read.heap_bytes());
            if total > self.memory_limit && jit.read.take().is_some() {
                notices.add(Notice::new("jit_names_dropped", "the JIT names of processes that ended long ago were dropped, to stay within the memory limit"));
            }
        }
    }

    /// Reads on in a process's jitdump, if it is time to. Says whether there are new unwind tables.
    pub(crate) fn read_tables(
        &mut self,
        id: ModuleId,
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> bool {
        let live = self.live;
        let Some(jit) = self.get(id).filter(|jit| jit.dump_path.is_some()) else { return false };
        let read_at = jit.read.as_ref().and_then(|read| read.at);
        if !jit.has_ended && read_at.is_none_or(|at| live && at.elapsed() >= REREAD_TABLES_AFTER) {
            jit.refresh(search, notices);
        }
        jit.read.as_mut().is_some_and(|read| {
            let count = read.symbols.table_count();
            std::mem::replace(&mut read.tables_told, count) != count
        })
    }

    /// Fills `rule` from the unwind table of the code at `location`, if a jitdump gave one.
    pub(crate) fn unwind_rule(&self, location: Location, arch: Arch, rule: &mut Rule) -> bool {
        let get = |id: ModuleId| self.jits.get(id.jit_index()?);
        let mut family = std::iter::successors(get(location.module), |jit| get(jit.parent?));
        let found = family.find_map(|jit| jit.read.as_ref()?.symbols.unwind_table(location.offset));
        found.is_some_and(|(table, size, offset)| {
            rule.of_generated(table, arch, size, offset).is_some()
        })
    }

    /// See [`Location::version`].
    pub(crate) fn version(
        &mut self,
        location: Location,
        time_ns: u64,
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> u32 {
        let live = self.live;
        let Some(jit) = self.get(location.module).filter(|jit| jit.dump_path.is_some()) else {
            return 0;
        };
        let read_at = jit.read.as_ref().and_then(|read| read.at);
        if !jit.has_ended && read_at.is_none_or(|at| live && at.elapsed() >= SAMPLE_AGE) {
            jit.refresh(search, notices);
        }
        jit.read.as_mut().map_or(0, |read| read.symbols.version(location.offset, time_ns))
    }

    pub(crate) fn find(
        &mut self,
        id: ModuleId,
        address: (u64, u32),
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> Option<Frame> {
        let frame = self.find_in_family(id, address, search, notices);
        if let Some(image) = self.get(id).filter(|jit| jit.is_image && frame.is_none()) {
            let path = image.module.path().display();
            let text = format!("{path} is not an ELF file, and no perf map names all its code");
            notices.add(Notice::new("binary_missing", text));
        }
        frame
    }

    fn find_in_family(
        &mut self,
        id: ModuleId,
        (address, version): (u64, u32),
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> Option<Frame> {
        let live = self.live;
        let mut jit = self.get(id)?;
        loop {
            let is_fresh = |read: &Progress| {
                read.at.is_some_and(|at| at.elapsed() < REREAD_AFTER)
                    && read.symbols.find(address).is_some()
            };
            if !jit.has_ended && !jit.read.as_deref().is_some_and(is_fresh) {
                jit.refresh(search, notices);
            }
            if let Some(read) = jit.read.as_ref().filter(|_| jit.has_ended || !live)
                && let Some(frame) = read.last_line.find(address)
            {
                let path = jit.module.path().display();
                notices.add(Notice::new(
                    "jit_file_damaged",
                    format!("{path} ends inside a line, whose name may be cut short"),
                ));
                return Some(frame);
            }
            if let Some((frame, is_sure)) =
                jit.read.as_ref().and_then(|read| read.symbols.find_version(address, version))
            {
                if !is_sure {
                    notices.add(Notice::new("jit_address_reused", format!("{}: some addresses held several functions in turn, at times that are not known; their samples go to the latest", jit.module.path().display())));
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
                .then_some((file, opened))
        };
        let read = self.read.get_or_insert_default();
        read.at = Some(Instant::now());
        let too_long =
            |path: &Path| format!("{} is read only up to {MAX_FILE_BYTES} bytes", path.display());
        let path = self.module.path();
        if let Some((file, about)) = open(path) {
            self.has_map = true;
            if !may_be_written_by(self.owner.as_ref(), about.uid()) {
                notices.add(Notice::new("jit_file_foreign", format!(
                    "{} is not read: it belongs to user {}, who is neither root nor its process's",
                    path.display(),
                    about.uid()
                )));
            } else if let Some(mut text) = read.map.read(&file) {
                let used = read.symbols.read_perf_map(&text);
                read.map.advance(&text[..used]);
                read.last_line = JitSymbols::default();
                if about.len() > MAX_FILE_BYTES {
                    notices.add(Notice::new("jit_names_dropped", too_long(path)));
                } else {
                    text.push(b'\n');
                    read.last_line.read_perf_map(&text[used..]);
                }
            }
        }
        if let Some(path) = &self.dump_path
            && let Some((file, about)) = open(path)
            && let Some(bytes) = read.dump.read(&file)
        {
            if about.len() > MAX_FILE_BYTES {
                notices.add(Notice::new("jit_names_dropped", too_long(path)));
            }
            match read.symbols.read_jitdump(&bytes) {
                Some(used) => read.dump.advance(&bytes[..used]),
                None => {
                    notices.add(Notice::new(
                        "jit_file_damaged",
                        format!(
                            "{} is damaged, so some generated code has no names",
                            path.display()
                        ),
                    ));
                    self.dump_path = None;
                }
            }
        }
    }
}

/// Anybody can write a map for any pid. A process may have changed user, and one that was root to any.
fn may_be_written_by(owner: Option<&(u32, Vec<u32>)>, user: u32) -> bool {
    let Some((pid, users)) = owner else { return true };
    user == 0
        || users.contains(&user)
        || proc::status(*pid).map_or(users.contains(&0), |now| self::users(&now).contains(&user))
}

fn users(status: &Status) -> Vec<u32> {
    vec![status.ruid, status.euid, status.suid, status.fuid]
}

fn start_time(pid: u32) -> Option<SystemTime> {
    let ticks = proc::stat(pid).ok()?.starttime;
    let uptime =
        Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).ok()?;
    let since_boot = Duration::from_millis(
        ticks.checked_mul(1000)?.checked_div(rustix::param::clock_ticks_per_second())?,
    );
    SystemTime::now().checked_sub(uptime.saturating_sub(since_boot))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_is_read_up_to_its_cap_with_a_notice() {
        // No process has this pid, and no other test's map this name.
        let pid = u32::MAX - std::process::id();
        let path = format!("/tmp/perf-{pid}.map");
        let line = |number: u64| format!("{:08x} 10 function_{number:010}\n", 16 * number);
        let kept = MAX_FILE_BYTES / line(0).len() as u64;
        std::fs::write(&path, (0..kept + 10).map(line).collect::<String>()).unwrap();
        let (mut jits, mut notices) = (Jits::new(false, usize::MAX), Notices::default());
        let (id, search) = (jits.add(pid, None, Weak::new()), DebugSearch::beside_binary());
        let found = [kept - 1, kept, kept + 1]
            .map(|number| jits.find(id, (16 * number, 0), &search, &mut notices).is_some());
        std::fs::remove_file(&path).unwrap();
        assert_eq!(found, [true, false, false]);
        assert_eq!(notices.take(), [format!("{path} is read only up to {MAX_FILE_BYTES} bytes")]);
    }
}
