//! The names and mappings that hold now, to be repeated at the head of each rotated file.

use std::collections::BTreeMap;
use std::sync::Arc;

use perfscope_core::{
    Catalog, LanguageFrame, Mapping, Origin, Result, SideBand, Target, TargetTasks,
};

/// A frame, with its name and file.
type NamedFrame = (LanguageFrame<'static>, [Arc<[u8]>; 2]);

#[derive(Clone, Debug)]
struct Region {
    /// A later mapping covers an earlier one, so they are repeated in order.
    order: u64,
    mapping: Mapping<'static>,
    path: Arc<[u8]>,
    build_id: Option<Arc<[u8]>>,
}

#[derive(Clone, Debug, Default)]
struct Process {
    threads: BTreeMap<u32, Vec<u8>>,
    /// By start. A child shares its parent's until it maps something.
    regions: Arc<BTreeMap<u64, Region>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Standing {
    processes: BTreeMap<u32, Process>,
    kernel_symbols: BTreeMap<u64, (u32, Vec<u8>)>,
    language_frames: BTreeMap<u32, NamedFrame>,
    target: TargetTasks,
    mapped: u64,
}

impl Standing {
    pub(crate) fn new(catalog: &Catalog) -> Result<Self> {
        let target = TargetTasks::new(catalog, &Target::machine())?;
        let (processes, kernel_symbols, language_frames) = Default::default();
        Ok(Self { processes, kernel_symbols, language_frames, target, mapped: 0 })
    }

    pub(crate) fn observe(&mut self, record: &SideBand<'_>) {
        self.target.observe(record);
        match *record {
            SideBand::Name { pid, tid, name, exec } => {
                let process = self.processes.entry(pid).or_default();
                if exec {
                    *process = Process::default();
                }
                process.threads.insert(tid, name.to_vec());
            }
            SideBand::Fork { pid, tid, parent_pid, parent_tid } => {
                let parent = self.processes.get(&parent_pid);
                let name = parent.and_then(|parent| parent.threads.get(&parent_tid).cloned());
                if pid != parent_pid {
                    let regions =
                        parent.map(|parent| Arc::clone(&parent.regions)).unwrap_or_default();
                    self.processes.insert(pid, Process { regions, ..Process::default() });
                }
                self.processes
                    .entry(pid)
                    .or_default()
                    .threads
                    .insert(tid, name.unwrap_or_default());
            }
            SideBand::Exit { pid, tid } => {
                if let Some(process) = self.processes.get_mut(&pid)
                    && process.threads.remove(&tid).is_some()
                    && process.threads.is_empty()
                {
                    self.processes.remove(&pid);
                }
            }
            SideBand::Map(map) => {
                let mut mapping = Mapping::default();
                (mapping.start, mapping.len, mapping.file_offset) =
                    (map.start, map.len, map.file_offset);
                (mapping.inode, mapping.executable) = (map.inode, map.executable);
                (mapping.inode_generation, mapping.digest) = (map.inode_generation, map.digest);
                self.mapped += 1;
                let (path, build_id) = (map.path.into(), map.build_id.map(Into::into));
                let regions =
                    Arc::make_mut(&mut self.processes.entry(map.pid).or_default().regions);
                regions.insert(map.start, Region { order: self.mapped, mapping, path, build_id });
            }
            SideBand::KernelSymbol { address, removed: true, .. } => {
                self.kernel_symbols.remove(&address);
            }
            SideBand::KernelSymbol { address, len, name, .. } => {
                self.kernel_symbols.insert(address, (len, name.to_vec()));
            }
            SideBand::LanguageFrame(LanguageFrame {
                number, language, name, file, line, ..
            }) => {
                let bare = LanguageFrame::new(number, language, &[], &[], line);
                self.language_frames.insert(number, (bare, [name.into(), file.into()]));
            }
            _ => {}
        }
    }

    /// Names the target's living threads, if it is some tasks and not all.
    pub(crate) fn update(&self, origin: &mut Origin) {
        let tids = self.processes.values().flat_map(|process| process.threads.keys().copied());
        origin.awaited_exec = self.target.awaited_exec();
        let members = tids.filter(|&tid| self.target.has_thread(tid)).chain(origin.awaited_exec);
        origin.target_tids = self.target.is_tasks().then(|| members.collect());
    }

    pub(crate) fn repeat(&self, mut each: impl FnMut(&SideBand<'_>) -> Result<()>) -> Result<()> {
        // The kernel has the highest pid, and perf wants it first.
        for (&pid, process) in self.processes.iter().rev() {
            for (&tid, name) in process.threads.iter().filter(|(_, name)| !name.is_empty()) {
                each(&SideBand::Name { pid, tid, name, exec: false })?;
            }
            let mut regions: Vec<_> = process.regions.values().collect();
            regions.sort_unstable_by_key(|region| region.order);
            for region in regions {
                let mut mapping = region.mapping;
                (mapping.pid, mapping.tid) = (pid, pid);
                (mapping.path, mapping.build_id) = (&region.path, region.build_id.as_deref());
                each(&SideBand::Map(mapping))?;
            }
        }
        for (bare, [name, file]) in self.language_frames.values() {
            each(&SideBand::LanguageFrame(LanguageFrame::new(
                bare.number,
                bare.language,
                name,
                file,
                bare.line,
            )))?;
        }
        self.kernel_symbols.iter().try_for_each(|(&address, (len, name))| {
            each(&SideBand::KernelSymbol { address, len: *len, name, removed: false })
        })
    }
}
