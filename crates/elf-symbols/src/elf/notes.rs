//! ELF notes.

use goblin::container::Ctx;
use goblin::elf::note::{NT_GNU_BUILD_ID, NoteDataIterator};

use crate::BuildId;

/// The contents of the notes of one owner and type. Notes look alike in 32-bit and 64-bit files.
pub(crate) fn contents<'a>(
    notes: &'a [u8],
    align: u64,
    layout: Ctx,
    (owner, kind): (&'a str, u32),
) -> impl Iterator<Item = &'a [u8]> {
    let ctx = (align.try_into().unwrap_or(usize::MAX), layout);
    NoteDataIterator { data: notes, size: notes.len(), offset: 0, ctx }
        .map_while(Result::ok)
        .filter(move |note| note.name.trim_end_matches('\0') == owner && note.n_type == kind)
        .map(|note| note.desc)
}

pub(crate) fn build_id(notes: &[u8], align: u64, layout: Ctx) -> Option<BuildId> {
    contents(notes, align, layout, ("GNU", NT_GNU_BUILD_ID)).find_map(BuildId::new)
}
