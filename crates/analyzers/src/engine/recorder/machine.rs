//! What a live recording needs from this machine to be read later: where the kernel is, and which builds ran.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use perfscope_base::kallsyms::{self, Symbol};
use perfscope_core::{Event, Mapping, Origin, Result, SideBand};
use perfscope_symbols::{BuildId, file_digest, rewritten_unix_ns};
use rustc_hash::FxHashMap;

/// The image's end is the last thing in kallsyms, which takes the kernel tens of milliseconds to list.
/// No image is larger than this.
const MAX_IMAGE_SIZE: u64 = 128 << 20;
/// On x86-64, modules and BPF programs begin here.
const X86_MODULE_AREA: u64 = 0xffff_ffff_c000_0000;
const MAX_KNOWN_FILES: usize = 1 << 16;

/// Gives the mappings of the kernel and its modules, as perf names them.
pub(crate) fn kernel_mappings(mut each: impl FnMut(&SideBand<'_>) -> Result<()>) -> Result<()> {
    let mut give = |path: &str, start: u64, len: u64, file_offset: u64, id: Option<BuildId>| {
        let mut mapping = Mapping::default();
        (mapping.pid, mapping.executable, mapping.path) = (Event::UNKNOWN, true, path.as_bytes());
        (mapping.start, mapping.len, mapping.file_offset) = (start, len, file_offset);
        mapping.build_id = id.as_ref().map(BuildId::as_bytes);
        each(&SideBand::Map(mapping))
    };
    let mut modules = perfscope_base::proc::modules();
    modules.retain(|module| module.0 != 0);
    modules.sort_unstable();
    // With addresses hidden it is 0, and a reader then says why kernel frames have no names.
    let (symbol, start) = image_start().unwrap_or_else(|| ("_text".into(), 0));
    let starts = modules.iter().map(|module| module.0).chain([X86_MODULE_AREA]);
    let room = starts.filter(|&other| other > start).map(|other| other - start);
    let len = if start == 0 { 0 } else { room.fold(MAX_IMAGE_SIZE, u64::min) };
    give(&format!("[kernel.kallsyms]{symbol}"), start, len, start, BuildId::of_kernel())?;
    for (position, &(start, size, ref name)) in modules.iter().enumerate() {
        // Since 6.4 the size includes data that lies elsewhere.
        let len = modules.get(position + 1).map_or(size, |next| size.min(next.0 - start));
        give(&format!("[{name}]"), start, len, 0, BuildId::of_kernel_module(name))?;
    }
    Ok(())
}

fn image_start() -> Option<(String, u64)> {
    let start = |symbol: Symbol<'_>| {
        let name = ["_text", "_stext"].into_iter().find(|name| name.as_bytes() == symbol.name)?;
        Some((name.to_owned(), symbol.address))
    };
    kallsyms::find_map(start).ok()?
}

/// What tells a mapped file from another build.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Identity {
    BuildId(BuildId),
    Digest(u64),
}

impl Identity {
    /// That of a file that had changed before it could be read. No file has it.
    const LOST: Self = Self::Digest(0);

    pub(crate) fn apply<'a>(identity: &'a Option<Self>, record: &SideBand<'a>) -> SideBand<'a> {
        let SideBand::Map(mut mapping) = *record else { return *record };
        match identity {
            Some(Self::BuildId(id)) => mapping.build_id = Some(id.as_bytes()),
            Some(Self::Digest(digest)) => mapping.digest = Some(*digest),
            None => {}
        }
        SideBand::Map(mapping)
    }
}

/// The identities of mapped files, read while they can still be found.
#[derive(Debug, Default)]
pub(crate) struct Identities {
    known: FxHashMap<(u32, u32, u64), (Version, Option<Identity>)>,
    vdso: Option<Option<BuildId>>,
}

/// When a file last changed. A rebuilt program often gets the inode number of the one that it replaced.
type Version = (i64, i64);

impl Identities {
    /// That of the file which a live source's record maps, unless the record has it already.
    pub(crate) fn of(
        &mut self,
        time_ns: u64,
        record: &SideBand<'_>,
        origin: &Origin,
    ) -> Option<Identity> {
        let (SideBand::Map(mapping @ Mapping { build_id: None, digest: None, .. }), true) =
            (record, origin.live)
        else {
            return None;
        };
        // A 32-bit program has a vDSO of its own, mapped low.
        if mapping.path == b"[vdso]" && (mapping.start >> 32 != 0) == (usize::BITS == 64) {
            return self.vdso.get_or_insert_with(BuildId::of_vdso).map(Identity::BuildId);
        }
        let inode = mapping.inode.filter(|_| mapping.executable)?;
        let Some((path, about)) = find(mapping, inode.2) else {
            return self.known.get(&inode)?.1;
        };
        let identity = self.of_file(inode, &path, (about.ctime(), about.ctime_nsec()));
        let rewritten_ns =
            rewritten_unix_ns(&about, matches!(identity, Some(Identity::BuildId(_))));
        let offset_ns = origin.wall_clock_offset_ns.filter(|_| time_ns != 0);
        let mapped_ns = offset_ns.and_then(|offset_ns| time_ns.checked_add_signed(offset_ns));
        let is_newer = mapped_ns.is_some_and(|mapped_ns| rewritten_ns > mapped_ns);
        if is_newer && fs::symlink_metadata(link_of(mapping)).is_err() {
            return Some(Identity::LOST);
        }
        identity
    }

    fn of_file(
        &mut self,
        inode: (u32, u32, u64),
        path: &Path,
        version: Version,
    ) -> Option<Identity> {
        if let Some((_, identity)) = self.known.get(&inode).filter(|known| known.0 == version) {
            return *identity;
        }
        if self.known.len() == MAX_KNOWN_FILES {
            self.known.clear();
        }
        let identity = BuildId::of_file(path).and_then(|id| match id {
            Some(id) => Ok(Identity::BuildId(id)),
            None => file_digest(path).map(Identity::Digest),
        });
        self.known.entry(inode).insert_entry((version, identity.ok())).get().1
    }
}

/// It is there for as long as the mapping is.
fn link_of(&Mapping { pid, start, len, .. }: &Mapping<'_>) -> PathBuf {
    format!("/proc/{pid}/map_files/{start:x}-{:x}", start.wrapping_add(len)).into()
}

/// A way to the very file that was mapped. Its path may be another's by now, or in a container.
fn find(mapping: &Mapping<'_>, inode: u64) -> Option<(PathBuf, fs::Metadata)> {
    let (pid, path) = (mapping.pid, Path::new(OsStr::from_bytes(mapping.path)));
    let link = link_of(mapping);
    let in_root = Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").ok()?);
    [in_root, path.into(), link.clone()].into_iter().find_map(|place| {
        let about = fs::metadata(&place).ok().filter(|about| about.is_file())?;
        // overlayfs can show another inode number than the kernel's record has.
        let is_same = about.ino() == inode || place == link && fs::read_link(&link).ok()? == path;
        is_same.then_some((place, about))
    })
}
