//! Names for the stubs of the procedure linkage table, which have no symbols.
//!
//! Linkers order and size the stubs differently, but every stub jumps through a slot of the global
//! offset table, and the slot's relocation names the function.

use rustc_hash::FxHashMap;

use super::symbols::RawTable;
use super::{Elf, Section, consts, split_c_string};
use crate::Arch;

const LONGEST_NAME: usize = 4096;

pub(super) struct PltEntry {
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) target: Vec<u8>,
}

/// What the loader puts in a slot.
pub(crate) enum Target {
    Named {
        name: Vec<u8>,
        #[cfg_attr(not(feature = "disassemble"), allow(dead_code))]
        is_weak: bool,
    },
    /// What an IFUNC of this file chooses, by the address of its resolver.
    Chosen(u64),
}

/// A stub's offset in its section, its size, and the address of its slot.
type Stub = (usize, usize, u64);

pub(crate) const SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];

pub(super) fn entries(elf: &Elf, ifunc_name: impl Fn(u64) -> Option<Vec<u8>>) -> Vec<PltEntry> {
    let targets = targets(elf);
    let entry = |(address, size, slot)| {
        let target = match targets.get(&slot)? {
            Target::Named { name, .. } => name.clone(),
            Target::Chosen(resolver) => {
                ifunc_name(*resolver).unwrap_or_else(|| format!("*ABS*+{resolver:#x}").into())
            }
        };
        Some(PltEntry { address, size, target })
    };
    stubs(elf).into_iter().filter_map(entry).collect()
}

/// Each stub's address, its size, and the address of its slot.
pub(crate) fn stubs(elf: &Elf) -> Vec<(u64, u64, u64)> {
    let stubs_of = match elf.arch() {
        Arch::X86_64 => x86_stubs,
        Arch::Aarch64 => aarch64_stubs,
        Arch::Other => return Vec::new(),
    };
    let placed = |section: &Section| {
        let (start, stubs) =
            (section.address, stubs_of(section, &elf.stored(section).unwrap_or_default()));
        let place = move |(offset, size, slot): Stub| {
            (start.wrapping_add(offset as u64), size as u64, slot)
        };
        stubs.into_iter().map(place)
    };
    SECTIONS.iter().filter_map(|name| elf.section(name)).flat_map(placed).collect()
}

/// The slots that the loader fills with a function's address.
pub(crate) fn targets(elf: &Elf) -> FxHashMap<u64, Target> {
    let kinds = match elf.arch() {
        Arch::X86_64 => {
            [consts::R_X86_64_JUMP_SLOT, consts::R_X86_64_GLOB_DAT, consts::R_X86_64_IRELATIVE]
        }
        _ => [consts::R_AARCH64_JUMP_SLOT, consts::R_AARCH64_GLOB_DAT, consts::R_AARCH64_IRELATIVE],
    };
    let symbols = RawTable::new(elf, consts::SHT_DYNSYM);
    relocations(elf, &kinds, |symbol, addend| {
        if symbol == 0 {
            return Some(Target::Chosen(addend));
        }
        let symbols = symbols.as_ref()?;
        let symbol = symbols.entries().get(symbol)?;
        let name = symbols.strings.get(symbol.st_name..)?;
        // A hostile file can give every slot one huge name.
        let name = split_c_string(&name[..name.len().min(LONGEST_NAME)]).0.to_vec();
        Some(Target::Named { name, is_weak: symbol.st_bind() == consts::STB_WEAK })
    })
}

/// The places that the loader fills with an address in this same file. Some linkers leave 0 there.
pub(crate) fn pointers(elf: &Elf) -> FxHashMap<u64, u64> {
    let kind = match elf.arch() {
        Arch::X86_64 => consts::R_X86_64_RELATIVE,
        _ => consts::R_AARCH64_RELATIVE,
    };
    relocations(elf, &[kind], |_, addend| Some(addend))
}

/// What `value` makes of the symbol number and addend of each relocation of those kinds, by its address.
fn relocations<T>(
    elf: &Elf,
    kinds: &[u32],
    value: impl Fn(usize, u64) -> Option<T>,
) -> FxHashMap<u64, T> {
    let names = [".rela.plt", ".rela.dyn", ".rela.iplt", ".rela"];
    let sections = names.iter().filter_map(|name| elf.section(name));
    sections
        .filter(|_| elf.arch() != Arch::Other)
        .flat_map(|section| elf.relocations(section))
        .filter(|entry| kinds.contains(&entry.r_type))
        .filter_map(|entry| Some((entry.r_offset, value(entry.r_sym, entry.r_addend? as u64)?)))
        .collect()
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
