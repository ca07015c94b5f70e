//! Code that a process has moved from its file onto other memory, as servers do to run on huge pages.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use goblin::container::Ctx;
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::{Elf, ProgramHeader};

use crate::Mapping;

/// The headers of a file lie in so many of its first bytes.
const HEADER_BYTES: usize = 4096;

/// The parts of a process's memory that stand where a file's code belongs, as mappings of that file.
///
/// Such a file is known by its data, which stays mapped above the code. `all` is in order of address.
pub(super) fn moved_code<'a>(all: &[Mapping<'a>]) -> Vec<Mapping<'a>> {
    let (mut moved, mut below) = (Vec::new(), Vec::new());
    for run in all.chunk_by(|one, next| (one.inode, one.path) == (next.inode, next.path)) {
        let last = &run[run.len() - 1];
        if !is_file(last) {
            below.extend(run.iter().filter(|mapping| mapping.executable));
        } else if !below.is_empty() {
            // A file that is only read is mapped in one piece, from its start.
            let is_loaded = run.len() > 1 || last.file_offset > 0;
            for code in is_loaded.then(|| code_of(last)).flatten().unwrap_or_default() {
                moved.extend(below.iter().filter_map(|memory| overlap(&code, memory)));
            }
            below.clear();
        }
    }
    moved
}

fn is_file(mapping: &Mapping<'_>) -> bool {
    let memory: [&[u8]; 4] = [b"/anon_hugepage", b"/dev/", b"/memfd:", b"/SYSV"];
    let is_memory = memory.iter().any(|prefix| mapping.path.starts_with(prefix));
    // A copy of code in hugetlbfs is mapped from its start, and deleted at once.
    let is_copy =
        mapping.executable && mapping.file_offset == 0 && mapping.path.ends_with(b" (deleted)");
    mapping.inode.is_some() && !is_memory && !is_copy
}

fn overlap<'a>(code: &Mapping<'a>, memory: &Mapping<'_>) -> Option<Mapping<'a>> {
    let start = code.start.max(memory.start);
    let end = code.start.checked_add(code.len)?.min(memory.start + memory.len);
    let file_offset = code.file_offset.checked_add(start - code.start)?;
    (start < end && memory.inode != code.inode).then(|| Mapping {
        start,
        len: end - start,
        file_offset,
        ..*code
    })
}

/// Where the loader put the code of the file whose last mapping this is.
fn code_of<'a>(last: &Mapping<'a>) -> Option<Vec<Mapping<'a>>> {
    let mut bytes = [0; HEADER_BYTES];
    open(last)?.read_at(&mut bytes, 0).ok()?;
    let header = Elf::parse_header(&bytes).ok()?;
    let form = Ctx::new(header.container().ok()?, header.endianness().ok()?);
    let mut segments =
        ProgramHeader::parse(&bytes, header.e_phoff.try_into().ok()?, header.e_phnum.into(), form)
            .ok()?;
    segments.retain(|segment| segment.p_type == PT_LOAD && segment.p_filesz > 0);
    let data = segments.last()?;
    let is_its_data = last.file_offset.checked_add(last.len)? > data.p_offset;
    let bias = last
        .start
        .wrapping_sub(last.file_offset)
        .wrapping_add(data.p_offset)
        .wrapping_sub(data.p_vaddr);
    let place = |segment: &ProgramHeader| Mapping {
        start: segment.p_vaddr.wrapping_add(bias),
        len: segment.p_filesz,
        file_offset: segment.p_offset,
        executable: true,
        ..*last
    };
    is_its_data
        .then(|| segments.iter().filter(|segment| segment.is_executable()).map(place).collect())
}

fn open(mapping: &Mapping<'_>) -> Option<File> {
    let Mapping { pid, start, len, inode, .. } = *mapping;
    let path = std::ffi::OsStr::from_bytes(mapping.path.strip_prefix(b"/")?);
    let places = [
        PathBuf::from(format!("/proc/{pid}/map_files/{start:x}-{:x}", start + len)),
        PathBuf::from(format!("/proc/{pid}/root")).join(path),
    ];
    let is_it = |place: &&PathBuf| {
        place.metadata().is_ok_and(|it| it.is_file() && Some(it.ino()) == inode.map(|it| it.2))
    };
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(places.iter().find(is_it)?).ok()
}
