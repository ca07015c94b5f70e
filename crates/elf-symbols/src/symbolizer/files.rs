//! The ELF files of all processes: which are held open, and which have tables in memory.

use std::path::{Path, PathBuf};
use std::sync::Weak;

use rustc_hash::{FxHashMap, FxHashSet};

use super::content::Content;
use crate::elf::Elf;
use crate::location::ModuleId;
use crate::module::ModuleKind;
use crate::notices::Notices;
use crate::process::mapping::FileIdentity;
use crate::process::root::{Root, Roots};
use crate::process::vdso;
use crate::search::under;
use crate::{Binary, BuildId, DebugSearch, Error, Mapping, Module, Notice};

/// Files held beyond those that processes have mapped. Each is a mapping of ours.
const MAX_IDLE_FILES: usize = 2048;

const UNDATED: &str = "the recording has neither a date nor the build ids of all binaries, as in a pipe; \
                       if one has been overwritten since, its names are wrong";
const NO_ID: &str = ", and the recording has no build id to check it by (if it is the same build, give `--symfs /`)";

struct Entry {
    module: Module,
    identity: FileIdentity,
    /// The time of its first mapping.
    before_unix_ns: Option<u64>,
    container: Weak<Root>,
    state: State,
    heap_bytes: usize,
    last_used: u64,
}

enum State {
    Closed,
    Open(Box<Binary>),
    Missing,
}

pub(super) struct Files {
    pub(super) live: bool,
    pub(super) search: DebugSearch,
    pub(super) expected: FxHashMap<PathBuf, BuildId>,
    roots: Roots,
    /// Whether a recording is known to come from the running kernel, and so to have its vDSO.
    pub(super) same_release: bool,
    entries: Vec<Entry>,
    by_identity: FxHashMap<FileIdentity, ModuleId>,
    /// By the file and the offset that is mapped.
    contents: FxHashMap<(FileIdentity, u64), Content>,
    clock: u64,
    open: usize,
    close_at: usize,
    heap_bytes: usize,
    memory_limit: usize,
    release_at: usize,
}

impl Files {
    pub(super) fn new(live: bool, search: DebugSearch, memory_limit: usize) -> Self {
        Self {
            live,
            search,
            expected: FxHashMap::default(),
            roots: Roots::default(),
            same_release: live,
            entries: Vec::new(),
            by_identity: FxHashMap::default(),
            contents: FxHashMap::default(),
            clock: 0,
            open: 0,
            close_at: MAX_IDLE_FILES,
            heap_bytes: 0,
            memory_limit,
            release_at: memory_limit,
        }
    }

    /// The module for a mapping, and whether a file that was missing has now been found.
    pub(super) fn add(&mut self, pid: u32, mapping: &Mapping) -> (ModuleId, bool) {
        let mut identity = mapping.file.clone();
        if identity.path == Path::new(vdso::NAME) && mapping.start() <= u64::from(u32::MAX) {
            identity.path = "[vdso32]".into();
        }
        let is_pinnable = self.live && identity.path.is_absolute();
        let mut opened = None;
        if is_pinnable && !identity.is_checkable() {
            // Old kernels give only a path, which means different files to different processes.
            opened = self.open_mapped(pid, mapping);
            identity.build_id = opened.as_ref().and_then(|elf| elf.build_id);
            identity.digest = opened.as_ref().and_then(Elf::digest);
        }
        // A file rewritten in place keeps its inode, but is another module.
        let is_current = |id: &ModuleId| {
            !is_pinnable || identity.build_id.is_some() || self.is_unchanged(*id, pid, mapping)
        };
        let id = self.by_identity.get(&identity).copied().filter(is_current).unwrap_or_else(|| {
            let id = ModuleId(self.entries.len() as u32);
            let module = Module::new(ModuleKind::User, &identity.path, identity.build_id);
            self.entries.push(Entry {
                module,
                identity: identity.clone(),
                before_unix_ns: mapping.before_unix_ns,
                container: Weak::new(),
                state: State::Closed,
                heap_bytes: 0,
                last_used: 0,
            });
            self.by_identity.insert(identity, id);
            id
        });
        self.clock += 1;
        let entry = &mut self.entries[id.0 as usize];
        entry.last_used = self.clock;
        let was_missing = matches!(entry.state, State::Missing);
        if !is_pinnable || matches!(&entry.state, State::Open(binary) if binary.elf.is_intact()) {
            return (id, false);
        }
        self.entries[id.0 as usize].container = self.roots.of_process(pid);
        let elf = opened.or_else(|| self.open_mapped(pid, mapping));
        (id, elf.map(|elf| self.hold(id, elf)).is_some() && was_missing)
    }

    pub(super) fn content(&mut self, pid: u32, mapping: &Mapping) -> Content {
        let path = mapping.path();
        if mapping.file_build_id().is_some()
            || !path.is_absolute()
            || self.expected.contains_key(path)
        {
            return Content::Elf;
        }
        if self.contents.len() >= MAX_IDLE_FILES * 8 {
            self.contents.clear();
        }
        *self.contents.entry((mapping.file.clone(), mapping.file_offset())).or_insert_with(|| {
            let range = format!("/proc/{pid}/map_files/{:x}-{:x}", mapping.start(), mapping.end());
            let own = [range.into(), under(Path::new(&format!("/proc/{pid}/root")), path)];
            let places = own.into_iter().filter(|_| self.live).chain(self.search.places(path));
            Content::of(mapping, &places.collect::<Vec<_>>())
        })
    }

    pub(super) fn container_of(&mut self, pid: u32) -> Weak<Root> {
        if self.live { self.roots.of_process(pid) } else { Weak::new() }
    }

    fn is_unchanged(&self, id: ModuleId, pid: u32, mapping: &Mapping) -> bool {
        let entry = &self.entries[id.0 as usize];
        match (&entry.state, entry.module.build_id) {
            (State::Open(binary), _) => binary.elf.is_intact(),
            (_, Some(known)) => {
                self.open_mapped(pid, mapping).is_none_or(|elf| elf.has_build_id(&known))
            }
            (_, None) => {
                self.open_mapped(pid, mapping).is_none_or(|elf| match entry.identity.digest {
                    Some(known) => elf.digest() == Some(known),
                    None => entry
                        .before_unix_ns
                        .is_none_or(|mapped_ns| elf.changed_unix_ns <= mapped_ns),
                })
            }
        }
    }

    fn open_mapped(&self, pid: u32, mapping: &Mapping) -> Option<Elf> {
        mapping.open(pid, self.roots.held().map(|root| root.path())).ok()
    }

    fn hold(&mut self, id: ModuleId, elf: Elf) {
        let entry = &mut self.entries[id.0 as usize];
        entry.module.build_id = elf.build_id.or(entry.module.build_id);
        entry.identity.digest = elf.digest();
        let binary = Binary::new(
            elf,
            &entry.identity.path,
            self.search.in_container(entry.container.clone()),
        );
        self.open += usize::from(!matches!(entry.state, State::Open(_)));
        self.heap_bytes -= std::mem::take(&mut entry.heap_bytes);
        entry.state = State::Open(Box::new(binary));
    }

    pub(super) fn module(&mut self, id: ModuleId) -> Option<&Module> {
        let module = &mut self.entries.get_mut(id.0 as usize)?.module;
        module.build_id = module.build_id.or_else(|| self.expected.get(module.path()).copied());
        Some(module)
    }

    /// The module's file, opened if need be. Call [`account`](Self::account) after using it.
    pub(super) fn binary(&mut self, id: ModuleId, notices: &mut Notices) -> Option<&mut Binary> {
        let entry = self.entries.get_mut(id.0 as usize)?;
        if matches!(&entry.state, State::Open(binary) if !binary.elf.is_intact()) {
            // The same build may have been copied over it, or be in a store.
            self.close(id);
        }
        if matches!(self.entries[id.0 as usize].state, State::Closed) {
            match self.find(id, notices) {
                Ok(elf) => self.hold(id, elf),
                Err(error) => {
                    let entry = &mut self.entries[id.0 as usize];
                    entry.state = State::Missing;
                    if entry.identity.path.is_absolute() {
                        let text = format!("{error}; its frames have no names");
                        notices.add(match error {
                            Error::Changed { .. } => Notice::new("binary_changed", text),
                            _ => Notice::new("binary_missing", text),
                        });
                    }
                }
            }
        }
        self.clock += 1;
        let entry = &mut self.entries[id.0 as usize];
        entry.last_used = self.clock;
        if let State::Open(binary) = &mut entry.state { Some(binary) } else { None }
    }

    fn find(&mut self, id: ModuleId, notices: &mut Notices) -> Result<Elf, Error> {
        let build_id = self.module(id).and_then(Module::build_id);
        let entry = &self.entries[id.0 as usize];
        let search = self.search.in_container(entry.container.clone());
        // Whoever gives a copy of another machine's files vouches for those that cannot be checked.
        let is_copy = search.has_symfs() && !self.live;
        let mut identity =
            if is_copy { entry.identity.without_inode() } else { entry.identity.clone() };
        identity.build_id = build_id;
        let path = &identity.path;
        if path == Path::new(vdso::NAME)
            && let Some(own) = vdso::own()
                .filter(|own| build_id.map_or(self.same_release, |id| own.has_build_id(&id)))
        {
            return Ok(own.clone());
        }
        let mut places = if path.is_absolute() { search.places(path) } else { Vec::new() };
        if search.has_symfs() && !identity.is_checkable() {
            // Our own file of that name is surely another, and nothing would show it.
            places.truncate(1);
        }
        let found =
            identity.open_first(places.into_iter(), entry.before_unix_ns.filter(|_| !is_copy));
        let Some(build_id) = build_id else {
            if self.live || is_copy || identity.digest.is_some() {
                return found;
            } else if found.is_ok() && entry.before_unix_ns.is_none() {
                notices.add(Notice::new("binary_unchecked", UNDATED));
            }
            return found.map_err(|error| match error {
                Error::Changed { path, reason } => Error::Changed { path, reason: reason + NO_ID },
                other => other,
            });
        };
        found.or_else(|error| {
            search
                .executable(build_id, notices)
                .or_else(|| search.debug_file_by_id(build_id, notices))
                .ok_or(error)
        })
    }

    /// Collects a binary's notices, and frees the tables used longest ago if memory is past its limit.
    pub(super) fn account(&mut self, id: ModuleId, notices: &mut Notices) {
        let Some(Entry { state: State::Open(binary), heap_bytes, .. }) =
            self.entries.get_mut(id.0 as usize)
        else {
            return;
        };
        notices.extend(binary.take_notices());
        self.heap_bytes -= std::mem::replace(heap_bytes, binary.heap_bytes());
        self.heap_bytes += *heap_bytes;
        if self.heap_bytes <= self.release_at {
            return;
        }
        // The largest is left out, or one giant and its libraries would push each other out for each stack.
        let mut loaded = self.oldest_first(|_, entry| entry.heap_bytes > 0);
        let largest = loaded.iter().copied().max_by_key(|other| {
            (self.entries[other.0 as usize].heap_bytes, self.entries[other.0 as usize].last_used)
        });
        let spared = largest.map_or(0, |largest| self.entries[largest.0 as usize].heap_bytes);
        loaded.retain(|&other| other != id && Some(other) != largest);
        for other in loaded {
            let entry = &mut self.entries[other.0 as usize];
            if let (State::Open(binary), true) =
                (&mut entry.state, self.heap_bytes - spared > self.memory_limit / 4 * 3)
            {
                binary.release();
                self.heap_bytes -= std::mem::take(&mut entry.heap_bytes);
            }
        }
        self.release_at = self.memory_limit.saturating_add(spared);
    }

    pub(super) fn holds_too_many(&self) -> bool {
        self.open > self.close_at
    }

    /// Lets go of the files used longest ago, but for those that are `mapped`.
    pub(super) fn close_idle(&mut self, mapped: &FxHashSet<ModuleId>) {
        let idle = self.oldest_first(|id, entry| {
            matches!(entry.state, State::Open(_)) && !mapped.contains(&id)
        });
        idle[..idle.len().saturating_sub(MAX_IDLE_FILES / 2)].iter().for_each(|&id| self.close(id));
        self.close_at = self.open + MAX_IDLE_FILES / 2;
    }

    fn close(&mut self, id: ModuleId) {
        let entry = &mut self.entries[id.0 as usize];
        entry.state = State::Closed;
        self.open -= 1;
        self.heap_bytes -= std::mem::take(&mut entry.heap_bytes);
    }

    fn oldest_first(&self, wanted: impl Fn(ModuleId, &Entry) -> bool) -> Vec<ModuleId> {
        let mut ids: Vec<ModuleId> = (0..)
            .map(ModuleId)
            .zip(&self.entries)
            .filter(|(id, entry)| wanted(*id, entry))
            .map(|(id, _)| id)
            .collect();
        ids.sort_unstable_by_key(|id| self.entries[id.0 as usize].last_used);
        ids
    }
}
