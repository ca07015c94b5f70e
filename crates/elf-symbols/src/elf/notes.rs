//! ELF notes.

use object::Endianness;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;

use crate::BuildId;

/// The contents of the notes of one owner and type. Notes look alike in 32-bit and 64-bit files.
pub(crate) fn contents<'a>(
    notes: &'a [u8],
    align: u64,
    endian: Endianness,
    (owner, kind): (&'a [u8], u32),
) -> impl Iterator<Item = &'a [u8]> {
    let mut notes = NoteIterator::<FileHeader64<Endianness>>::new(endian, align, notes).ok();
    std::iter::from_fn(move || notes.as_mut()?.next().ok()?)
        .filter(move |note| note.name() == owner && note.n_type(endian) == kind)
        .map(|note| note.desc())
}

pub(crate) fn build_id(notes: &[u8], align: u64, endian: Endianness) -> Option<BuildId> {
    contents(notes, align, endian, (ELF_NOTE_GNU, NT_GNU_BUILD_ID)).find_map(BuildId::new)
}
