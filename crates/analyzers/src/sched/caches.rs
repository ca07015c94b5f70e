//! Which CPUs share a cache.

use std::fs;
use std::path::Path;

use perfscope_core::{CpuSet, Origin};
use rustc_hash::FxHashMap;

/// The CPUs that each CPU shares its second-level and last-level cache with.
#[derive(Clone, Debug, Default)]
pub struct Caches {
    second_level: FxHashMap<u32, CpuSet>,
    last_level: FxHashMap<u32, CpuSet>,
    /// The machine that they were read on, unless the caller vouches for them.
    machine: Option<Origin>,
}

impl Caches {
    /// This machine's. A CPU whose caches the kernel does not describe is left out.
    pub fn this_machine() -> Self {
        let machine = Some(Origin::this_machine().unwrap_or_default());
        Self { machine, ..Self::read(Path::new("/sys/devices/system/cpu")) }
    }

    /// Reads a folder laid out as `/sys/devices/system/cpu` is, such as a copy from another machine.
    pub fn read(folder: &Path) -> Self {
        let mut caches = Self::default();
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        for entry in entries(folder) {
            let name = entry.file_name();
            let cpu = name.to_str().and_then(|name| name.strip_prefix("cpu")?.parse().ok());
            let Some(cpu) = cpu else { continue };
            let mut levels: Vec<_> = entries(&entry.path().join("cache"))
                .filter_map(|index| data_cache(&index.path()))
                .collect();
            levels.sort_by_key(|&(level, _)| level);
            if let Some((_, shared)) = levels.iter().find(|&&(level, _)| level == 2) {
                caches.second_level.insert(cpu, shared.clone());
            }
            if let Some((_, shared)) = levels.pop() {
                caches.last_level.insert(cpu, shared);
            }
        }
        caches
    }

    /// Whether they hold for the machine that events come from.
    pub(super) fn describe(&self, origin: &Origin) -> bool {
        self.machine.as_ref().is_none_or(|machine| {
            let identity =
                |of: &Origin| (of.hostname.clone(), of.arch.clone(), of.online_cpus.clone());
            origin.live || identity(machine) == identity(origin)
        })
    }

    pub(super) fn share_second_level(&self, from: u32, to: u32) -> Option<bool> {
        Some(self.second_level.get(&from)?.contains(to))
    }

    pub(super) fn share_last_level(&self, from: u32, to: u32) -> Option<bool> {
        Some(self.last_level.get(&from)?.contains(to))
    }
}

/// The level of a cache and the CPUs that share it, unless it holds only instructions.
fn data_cache(index: &Path) -> Option<(u32, CpuSet)> {
    let read = |file| fs::read_to_string(index.join(file)).ok();
    if read("type")?.trim() == "Instruction" {
        return None;
    }
    Some((read("level")?.trim().parse().ok()?, read("shared_cpu_list")?.trim().parse().ok()?))
}
