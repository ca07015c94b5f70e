//! What a mapped file holds. Code is also mapped from archives, and from the images of other runtimes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use goblin::elf::header::ELFMAG;

use crate::Mapping;
use crate::elf::{Elf, open_regular};

/// A member must be aligned to a page to be mapped, and no page is smaller.
const PAGE_BYTES: u64 = 4096;
/// How far into its ELF file code may begin.
const MAX_PAGES_BACK: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Content {
    /// Also a file that is not to be had.
    Elf,
    /// An archive, with the mapped ELF file at this offset.
    Member(u64),
    /// Code that only its runtime can name.
    Other,
}

impl Content {
    /// By the first of `places` that can be opened.
    pub(super) fn of(mapping: &Mapping, places: &[PathBuf]) -> Self {
        let path = mapping.path();
        let is_memory = path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:");
        let Some(file) = places.iter().find_map(|place| open_regular(place).ok()) else {
            return if is_memory { Self::Other } else { Self::Elf };
        };
        // A file that is empty now has been cut since.
        if is_elf_at(&file, 0).unwrap_or(true) {
            return Self::Elf;
        }
        let offset = mapping.file_offset();
        let starts =
            (1..=offset / PAGE_BYTES).rev().take(if is_memory { 0 } else { MAX_PAGES_BACK });
        let mut starts = starts.map(|page| page * PAGE_BYTES);
        let start = starts.find(|&start| is_elf_at(&file, start) == Some(true));
        start
            .filter(|&start| has_code(&file, path, start, offset - start))
            .map_or(Self::Other, Self::Member)
    }
}

fn is_elf_at(file: &File, offset: u64) -> Option<bool> {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, offset).ok().map(|()| magic == *ELFMAG)
}

/// Whether the member at `start` has code at its `offset`, or is mapped from its own start.
fn has_code(file: &File, path: &Path, start: u64, offset: u64) -> bool {
    Elf::from_member(file, path, start).is_ok_and(|elf| {
        elf.segments.iter().any(|it| it.is_code && offset < it.offset.saturating_add(it.file_size))
    })
}
