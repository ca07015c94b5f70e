//! Text relocations: the places in code that the loader rewrites.
//!
//! A probe runs the file's copy of its instruction, which lacks what the loader wrote.

use std::ops::Range;

use crate::elf::{Elf, consts};

const SHT_RELR: u32 = 19;

/// The addresses of all relocations, in order, if the file has any in its code.
pub(super) struct Patches(Vec<u64>);

impl Patches {
    pub(super) fn read(elf: &Elf) -> Self {
        let says_so = |&(tag, value): &(u64, u64)| {
            tag == consts::DT_TEXTREL || tag == consts::DT_FLAGS && value & consts::DF_TEXTREL != 0
        };
        let mut places = Vec::new();
        if !elf.dynamic_tags().iter().any(says_so) {
            return Self(places);
        }
        // A damaged file can list one table many times.
        let mut room = elf.bytes.len() as u64;
        for section in &elf.sections {
            let is_table = matches!(section.kind, consts::SHT_REL | consts::SHT_RELA | SHT_RELR);
            if !is_table || section.flags & u64::from(consts::SHF_ALLOC) == 0 || section.size > room
            {
                continue;
            }
            room -= section.size;
            if section.kind == SHT_RELR {
                unpack(elf, &elf.stored(section).unwrap_or_default(), &mut places);
            } else {
                places.extend(elf.relocations(section).map(|entry| entry.r_offset));
            }
        }
        places.sort_unstable();
        Self(places)
    }

    pub(super) fn touch(&self, code: Range<u64>) -> bool {
        let first = self.0.partition_point(|&place| place < code.start);
        self.0.get(first).is_some_and(|&place| place < code.end)
    }
}

/// An even word is an address. An odd one has a bit for each of the words that follow.
fn unpack(elf: &Elf, table: &[u8], places: &mut Vec<u64>) {
    let size = elf.word_size() as u64;
    let mut next = 0u64;
    for word in table.chunks_exact(elf.word_size()).filter_map(|word| elf.word(word)) {
        if word & 1 == 0 {
            places.push(word);
            next = word.wrapping_add(size);
            continue;
        }
        for bit in 1..8 * size {
            if (word >> bit) & 1 == 1 {
                places.push(next);
            }
            next = next.wrapping_add(size);
        }
    }
}
