//! Unpacking compressed DWARF on another core, while a recording's stacks are still being unwound.

use std::path::Path;
use std::thread::JoinHandle;

use goblin::elf::section_header::SHF_COMPRESSED;

use super::DebugInfo;
use crate::DebugSearch;
use crate::elf::Elf;
use crate::notices::Notices;

/// What is unpacked early is not yet counted against the memory limit.
const MAX_PACKED_BYTES: u64 = 16 << 20;

pub(crate) struct Early {
    file: Elf,
    thread: JoinHandle<(Option<DebugInfo>, Notices)>,
}

impl Early {
    /// Begins, if the DWARF of the binary at `path` is at hand and packed.
    pub(crate) fn start(elf: &Elf, path: &Path, search: &DebugSearch) -> Option<Self> {
        let file = match elf.has_dwarf() {
            true => elf.clone(),
            false => search.offline().debug_file(elf, path, &mut Notices::default())?,
        };
        let info = file.section(".debug_info")?;
        (info.flags & u64::from(SHF_COMPRESSED) != 0 && info.size <= MAX_PACKED_BYTES)
            .then_some(())?;
        let (theirs, path, search) = (file.clone(), path.to_owned(), search.clone());
        let load = move || {
            let mut notices = Notices::default();
            (DebugInfo::new(&theirs, &path, &search, &mut notices), notices)
        };
        let thread = std::thread::Builder::new().name("perfscope-dwarf".into()).spawn(load).ok()?;
        Some(Self { file, thread })
    }

    /// What [`DebugInfo::new`] gives for `elf`, if that is the file which was unpacked.
    pub(crate) fn finish(self, elf: &Elf, notices: &mut Notices) -> Option<Option<DebugInfo>> {
        (self.file.path == elf.path && self.file.is_intact()).then_some(())?;
        let (info, mut theirs) = self.thread.join().ok()?;
        notices.extend(theirs.take());
        Some(info)
    }
}
