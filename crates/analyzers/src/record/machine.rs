//! What a live recording needs from this machine to be read later: where the kernel is, and build ids.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use perfscope_core::{Event, Mapping, Result, SideBand};
use perfscope_symbols::BuildId;
use rustc_hash::FxHashMap;

/// The image's end is the last thing in kallsyms, which takes the kernel tens of milliseconds to list.
/// No image is larger than this.
const MAX_IMAGE_SIZE: u64 = 128 << 20;
/// On x86-64, modules and BPF programs begin here.
const X86_MODULE_AREA: u64 = 0xffff_ffff_c000_0000;
const MAX_KNOWN_FILES: usize = 1 << 16;

/// Gives the mappings of the kernel and its modules, as perf names them.
pub(super) fn kernel_mappings(mut each: impl FnMut(&SideBand<'_>) -> Result<()>) -> Result<()> {
    let mut give = |path: &str, start: u64, len: u64, file_offset: u64, id: Option<BuildId>| {
        let mut mapping = Mapping::default();
        (mapping.pid, mapping.executable, mapping.path) = (Event::UNKNOWN, true, path.as_bytes());
        (mapping.start, mapping.len, mapping.file_offset) = (start, len, file_offset);
        mapping.build_id = id.as_ref().map(BuildId::as_bytes);
        each(&SideBand::Map(mapping))
    };
    let listed = fs::read_to_string("/proc/modules").unwrap_or_default();
    let mut modules: Vec<_> = listed.lines().filter_map(parse_module).collect();
    modules.sort_unstable();
    // With addresses hidden it is 0, and a reader then says why kernel frames have no names.
    let (symbol, start) = image_start().unwrap_or_else(|| ("_text".into(), 0));
    let starts = modules.iter().map(|module| module.0).chain([X86_MODULE_AREA]);
    let room = starts.filter(|&other| other > start).map(|other| other - start);
    let len = if start == 0 { 0 } else { room.fold(MAX_IMAGE_SIZE, u64::min) };
    give(&format!("[kernel.kallsyms]{symbol}"), start, len, start, BuildId::of_kernel())?;
    for (position, &(start, size, name)) in modules.iter().enumerate() {
        // Since 6.4 the size includes data that lies elsewhere.
        let len = modules.get(position + 1).map_or(size, |next| size.min(next.0 - start));
        give(&format!("[{name}]"), start, len, 0, BuildId::of_kernel_module(name))?;
    }
    Ok(())
}

/// `name size users dependents state address`.
fn parse_module(line: &str) -> Option<(u64, u64, &str)> {
    let mut columns = line.split(' ');
    let (name, size) = (columns.next()?, columns.next()?.parse().ok()?);
    let start = u64::from_str_radix(columns.nth(3)?.strip_prefix("0x")?, 16).ok()?;
    (start != 0).then_some((start, size, name))
}

fn image_start() -> Option<(String, u64)> {
    let lines = BufReader::new(File::open("/proc/kallsyms").ok()?).lines();
    lines.map_while(|line| line.ok()).find_map(|line| {
        let mut columns = line.split(' ');
        let (address, name) = (columns.next()?, columns.nth(1)?);
        let address = u64::from_str_radix(address, 16).ok()?;
        matches!(name, "_text" | "_stext").then(|| (name.to_owned(), address))
    })
}

/// The build ids of mapped files, read while they can still be found.
#[derive(Debug, Default)]
pub(super) struct BuildIds {
    known: FxHashMap<(u32, u32, u64), (Version, Option<BuildId>)>,
    vdso: Option<Option<BuildId>>,
}

/// When a file last changed. A rebuilt program often gets the inode number of the one that it replaced.
type Version = (i64, i64);

impl BuildIds {
    pub(super) fn of(&mut self, mapping: &Mapping<'_>) -> Option<BuildId> {
        // A 32-bit program has a vDSO of its own, mapped low.
        if mapping.path == b"[vdso]" && (mapping.start >> 32 != 0) == (usize::BITS == 64) {
            return *self.vdso.get_or_insert_with(BuildId::of_vdso);
        }
        let inode = mapping.inode.filter(|_| mapping.executable)?;
        let Some((path, version)) = find(mapping, inode.2) else {
            return self.known.get(&inode)?.1;
        };
        if let Some((_, id)) = self.known.get(&inode).filter(|known| known.0 == version) {
            return *id;
        }
        if self.known.len() == MAX_KNOWN_FILES {
            self.known.clear();
        }
        let id = BuildId::of_file(path).ok().flatten();
        self.known.insert(inode, (version, id));
        id
    }
}

/// A way to the very file that was mapped. Its path may be another's by now, or in a container.
fn find(mapping: &Mapping<'_>, inode: u64) -> Option<(PathBuf, Version)> {
    let (pid, path) = (mapping.pid, Path::new(OsStr::from_bytes(mapping.path)));
    let (start, end) = (mapping.start, mapping.start.wrapping_add(mapping.len));
    let link = PathBuf::from(format!("/proc/{pid}/map_files/{start:x}-{end:x}"));
    let in_root = Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").ok()?);
    [in_root, path.into(), link.clone()].into_iter().find_map(|place| {
        let about = fs::metadata(&place).ok().filter(|about| about.is_file())?;
        // overlayfs can show another inode number than the kernel's record has.
        let is_same = about.ino() == inode || place == link && fs::read_link(&link).ok()? == path;
        is_same.then(|| (place, (about.ctime(), about.ctime_nsec())))
    })
}
