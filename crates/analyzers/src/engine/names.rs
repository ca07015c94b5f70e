//! Names for tasks, addresses and system calls, kept up to date from side-band records.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use perfscope_core::forward::Peer;
use perfscope_core::{Origin, SideBand, TargetTasks};
use perfscope_symbols::{Arch, BuildId, Frames, Location, Mapping, Symbolizer, SymbolizerBuilder};
use perfscope_tracefs::Environment;

use super::StackEntry;
use super::calls::{NarrowProcesses, syscall_name};
use super::languages::LanguageFrames;
use super::tasks::{TaskName, Tasks};
use crate::report::Frame;

/// The task that fired a pulled event. Nothing else of its host has a name here.
pub(super) struct PeerTask {
    pub(super) peer: Arc<Peer>,
    pub(super) tid: u32,
    pub(super) name: TaskName,
}

/// Everything that an expression or a `print fmt` can ask about.
pub(super) struct Names {
    pub(super) tasks: Tasks,
    pub(super) target: TargetTasks,
    pub(super) symbolizer: Symbolizer,
    languages: LanguageFrames,
    /// What `printf` has written and the output has not yet taken.
    pub(super) printed: Vec<u8>,
    /// Set while a pulled event is in hand.
    pub(super) peer: Option<PeerTask>,
    pub(super) narrow: NarrowProcesses,
    /// Whether the expression in hand is about a 32-bit program.
    pub(super) is_narrow: bool,
    arch: String,
    /// Unix time minus event time, in a live run.
    live_offset_ns: Option<i64>,
    idle_name: TaskName,
    last_symbol: Option<Frames>,
}

impl Names {
    pub(super) fn new(origin: &Origin, target: TargetTasks, symbols: SymbolizerBuilder) -> Self {
        let arch =
            if origin.arch.is_empty() { Arch::host() } else { Arch::from_name(&origin.arch) };
        let mut symbolizer = symbols.live(origin.live).arch(arch).build();
        if !origin.live {
            symbolizer.expect_kernel_release(&origin.kernel_release);
            origin.kallsyms.iter().for_each(|text| symbolizer.expect_kallsyms(Arc::clone(text)));
        }
        for (path, id) in &origin.build_ids {
            BuildId::new(id).into_iter().for_each(|id| symbolizer.expect_build_id(path, id));
        }
        Self {
            tasks: Tasks::default(),
            target,
            symbolizer,
            languages: LanguageFrames::default(),
            printed: Vec::new(),
            peer: None,
            narrow: NarrowProcesses::default(),
            is_narrow: false,
            arch: origin.arch.clone(),
            // A pid namespace numbers every task outside it 0, like the idle task.
            idle_name: TaskName::new(if origin.in_pid_namespace {
                b"<outside>"
            } else {
                b"swapper"
            }),
            live_offset_ns: origin.wall_clock_offset_ns.filter(|_| origin.live),
            last_symbol: None,
        }
    }

    pub(super) fn name_of(&self, tid: u32) -> Option<&TaskName> {
        match &self.peer {
            Some(task) => (task.tid == tid).then_some(&task.name),
            None if tid == 0 => Some(&self.idle_name),
            None => self.tasks.name(tid),
        }
    }

    pub(super) fn language_frame(&self, entry: StackEntry) -> Option<(&Frame, &[u8])> {
        self.languages.get(entry.language_number()?)
    }

    /// Says of the functions at `location` which build they are in, and where in its file.
    pub(super) fn place(&mut self, location: Location, frames: &mut [Frame]) {
        let Some(module) = self.symbolizer.module(location) else { return };
        let offset = (!module.is_kernel() && !module.is_jit()).then(|| location.offset());
        let build_id = module.build_id().map(|id| id.to_string()).unwrap_or_default();
        let address = offset.and_then(|_| self.symbolizer.virtual_address(location));
        for frame in frames {
            (frame.file_offset, frame.address, frame.build_id) =
                (offset, address, build_id.clone());
        }
    }

    pub(super) fn observe(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.languages.observe(record);
        self.target.observe(record);
        self.narrow.observe(record);
        match *record {
            SideBand::Name { pid, tid, name, exec } => {
                self.tasks.set(pid, tid, TaskName::new(name));
                if exec {
                    self.symbolizer.exec(pid);
                }
            }
            SideBand::Fork { pid, tid, parent_pid, parent_tid } => {
                self.tasks.set(pid, tid, self.tasks.name(parent_tid).copied().unwrap_or_default());
                if pid == tid {
                    self.symbolizer.fork(parent_pid, pid);
                }
            }
            SideBand::Exit { tid, .. } => {
                self.tasks.exit(tid, time_ns);
                while let Some(pid) = self.tasks.take_expired(time_ns) {
                    self.symbolizer.exit(pid);
                }
            }
            SideBand::Map(map) if map.executable => {
                let mapping = Mapping::new(map.start, map.len, map.file_offset, map.path);
                let mapping = match map.inode {
                    Some((major, minor, inode)) => map
                        .inode_generation
                        .into_iter()
                        .fold(mapping.inode(major, minor, inode), Mapping::inode_generation),
                    None => mapping.build_id(map.build_id.and_then(BuildId::new)),
                };
                let live = self.live_offset_ns.filter(|_| time_ns != 0);
                let before = map.before_unix_ns.or_else(|| time_ns.checked_add_signed(live?));
                self.symbolizer.map(map.pid, &mapping.digest(map.digest).before_unix_ns(before));
            }
            SideBand::KernelSymbol { address, removed: true, .. } => {
                self.symbolizer.kernel_symbol_removed(address)
            }
            SideBand::KernelSymbol { address, len, name, .. } => {
                self.symbolizer.kernel_symbol_added(address, len, name)
            }
            _ => {}
        }
    }
}

impl Environment for Names {
    fn kernel_symbol(&mut self, address: u64) -> Option<(&str, u64)> {
        if self.peer.is_some() {
            return None;
        }
        let frames = self.symbolizer.resolve(self.symbolizer.locate_kernel(address));
        let function = self.last_symbol.insert(frames).function();
        Some((function.name()?, function.offset()))
    }

    fn task_name(&mut self, pid: i32) -> Option<&[u8]> {
        self.name_of(self.target.local_tid(pid as u32)).map(|name| &**name)
    }

    fn syscall_name(&mut self, number: i64) -> Option<&str> {
        match &self.peer {
            Some(task) => syscall_name(&task.peer.arch, false, number),
            None => syscall_name(&self.arch, self.is_narrow, number),
        }
    }

    fn print(&mut self, text: &[u8]) {
        self.printed.extend_from_slice(text);
    }

    fn run(&mut self, argv: &[Vec<u8>]) -> Option<i32> {
        let mut words = argv.iter().map(|word| OsStr::from_bytes(word));
        Command::new(words.next()?).args(words).stdin(Stdio::null()).status().ok()?.code()
    }
}
