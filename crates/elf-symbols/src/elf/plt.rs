//! Names for the stubs of the procedure linkage table, which have no symbols.
//!
//! Linkers order and size the stubs differently, but every stub jumps through a slot of the global
//! offset table, and the slot's relocation names the function.

use object::elf as consts;
use rustc_hash::FxHashMap;

use super::symbols::RawTable;
use super::{Elf, Section, split_c_string};
use crate::Arch;

pub(super) struct PltEntry {
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) target: Vec<u8>,
}

struct Relocation {
    symbol: usize,
    /// For an IFUNC of this file, which has no symbol number: the address of its resolver.
    addend: u64,
}

/// A stub's offset in its section, its size, and the address of its slot.
type Stub = (usize, usize, u64);

pub(super) fn entries(elf: &Elf, ifunc_name: impl Fn(u64) -> Option<Vec<u8>>) -> Vec<PltEntry> {
    let stubs_of = match elf.arch() {
        Arch::X86_64 => x86_stubs,
        Arch::Aarch64 => aarch64_stubs,
        Arch::Other => return Vec::new(),
    };
    let (relocations, symbols) = (slot_relocations(elf), RawTable::new(elf, consts::SHT_DYNSYM));
    let target = |slot: u64| match relocations.get(&slot)? {
        Relocation { symbol: 0, addend } => {
            Some(ifunc_name(*addend).unwrap_or_else(|| format!("*ABS*+{addend:#x}").into()))
        }
        Relocation { symbol, .. } => {
            let symbols = symbols.as_ref()?;
            Some(
                split_c_string(symbols.strings.get(symbols.get(*symbol)?.name as usize..)?)
                    .0
                    .to_vec(),
            )
        }
    };
    let mut entries = Vec::new();
    for section in
        [".plt", ".plt.sec", ".plt.got", ".iplt"].iter().filter_map(|name| elf.section(name))
    {
        let stubs = stubs_of(section, &elf.stored(section).unwrap_or_default());
        entries.extend(stubs.into_iter().filter_map(|(offset, size, slot)| {
            Some(PltEntry {
                address: section.address.wrapping_add(offset as u64),
                size: size as u64,
                target: target(slot)?,
            })
        }));
    }
    entries
}

fn slot_relocations(elf: &Elf) -> FxHashMap<u64, Relocation> {
    let kinds = match elf.arch() {
        Arch::X86_64 => {
            [consts::R_X86_64_JUMP_SLOT, consts::R_X86_64_GLOB_DAT, consts::R_X86_64_IRELATIVE]
        }
        _ => [consts::R_AARCH64_JUMP_SLOT, consts::R_AARCH64_GLOB_DAT, consts::R_AARCH64_IRELATIVE],
    };
    let mut slots = FxHashMap::default();
    for section in
        [".rela.plt", ".rela.dyn", ".rela.iplt"].iter().filter_map(|name| elf.section(name))
    {
        for entry in elf.stored(section).unwrap_or_default().chunks_exact(24) {
            let word = |index: usize| elf.word(&entry[index * 8..]).unwrap_or_default();
            if kinds.contains(&(word(1) as u32)) {
                slots.insert(
                    word(0),
                    Relocation { symbol: (word(1) >> 32) as usize, addend: word(2) },
                );
            }
        }
    }
    slots
}

/// Each stub has a `jmp *slot(%rip)`, after at most an `endbr64`, mold's `mov $index, %r11d` and `bnd`.
fn x86_stubs(section: &Section, code: &[u8]) -> Vec<Stub> {
    let slot_at = |offset: usize| {
        let mut rest = code.get(offset..)?;
        rest = rest.strip_prefix(&[0xf3, 0x0f, 0x1e, 0xfa]).unwrap_or(rest);
        rest = rest.strip_prefix(&[0x41, 0xbb]).map_or(Some(rest), |rest| rest.get(4..))?;
        rest = rest.strip_prefix(&[0xf2]).unwrap_or(rest);
        let (distance, rest) = rest.strip_prefix(&[0xff, 0x25])?.split_first_chunk()?;
        let next = section.address.wrapping_add((code.len() - rest.len()) as u64);
        Some(next.wrapping_add_signed(i32::from_le_bytes(*distance).into()))
    };
    // Stubs that bind at load time take 8 bytes, and few linkers fill in the entry size.
    let is_short = section.entry_size == 8
        || code.len() == 8
        || (slot_at(0).is_some() && slot_at(8).is_some());
    let size = if is_short { 8 } else { 16 };
    (0..code.len())
        .step_by(size)
        .filter_map(|offset| Some((offset, size, slot_at(offset)?)))
        .collect()
}

/// Each stub starts `adrp x16, page; ldr x17, [x16, offset]`, after at most a `bti c`.
fn aarch64_stubs(section: &Section, code: &[u8]) -> Vec<Stub> {
    const BTI_C: u32 = 0xd503_245f;
    let words: Vec<u32> = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    let mut stubs: Vec<Stub> = Vec::new();
    for (index, pair) in words.windows(2).enumerate() {
        if pair[0] & 0x9f00_001f != 0x9000_0010 || pair[1] & 0xffc0_03ff != 0xf940_0211 {
            continue;
        }
        let pages = ((((pair[0] >> 5 & 0x7_ffff) << 2 | pair[0] >> 29 & 3) << 11) as i32) >> 11;
        let page = (section.address.wrapping_add(index as u64 * 4) & !0xfff)
            .wrapping_add_signed(i64::from(pages) << 12);
        let start = 4 * if index > 0 && words[index - 1] == BTI_C { index - 1 } else { index };
        if let Some((previous, size, _)) = stubs.last_mut() {
            *size = start - *previous;
        }
        stubs.push((
            start,
            code.len() - start,
            page.wrapping_add(u64::from(pair[1] >> 10 & 0xfff) * 8),
        ));
    }
    stubs
}
