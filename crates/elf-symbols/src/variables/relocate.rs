//! A kernel module is not linked. This gives its sections addresses, and applies them to its DWARF.

use gimli::Endianity;
use goblin::elf::{Reloc, Sym};

use crate::Error;
use crate::bytes::Bytes;
use crate::elf::symbols::RawTable;
use crate::elf::{Elf, consts, split_c_string};

/// Keeps address 0, which marks discarded code, and the end of one section from the next.
const GAP: u64 = 0x1000;

pub(super) struct Symbol {
    pub(super) name: String,
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) is_function: bool,
}

pub(super) struct Layout {
    pub(super) symbols: Vec<Symbol>,
    pub(super) addresses: gimli::Range,
}

impl Layout {
    pub(super) fn new(elf: &Elf) -> Self {
        let mut end = GAP;
        let place = |section: &crate::elf::Section| {
            if section.flags & u64::from(consts::SHF_ALLOC) == 0 {
                return 0;
            }
            let next = end.saturating_add(section.size).saturating_add(2 * GAP) & !(GAP - 1);
            std::mem::replace(&mut end, next)
        };
        let starts: Vec<u64> = elf.sections.iter().map(place).collect();
        let symbols = RawTable::new(elf, consts::SHT_SYMTAB).map_or_else(Vec::new, |table| {
            let symbol = |entry: Sym| {
                let name = table.strings.get(entry.st_name..).unwrap_or_default();
                let name = split_c_string(&name[..name.len().min(512)]).0;
                let start = starts.get(entry.st_shndx).copied().unwrap_or(0);
                Symbol {
                    name: String::from_utf8_lossy(name).into_owned(),
                    address: start.wrapping_add(entry.st_value),
                    size: entry.st_size,
                    is_function: entry.is_function(),
                }
            };
            table.entries().iter().map(symbol).collect()
        });
        Self { symbols, addresses: gimli::Range { begin: GAP, end } }
    }

    pub(super) fn apply(&self, elf: &Elf, name: &str, content: Bytes) -> Result<Bytes, Error> {
        let with_addends = elf.section(&format!(".rela{name}"));
        let Some(table) = with_addends.or_else(|| elf.section(&format!(".rel{name}"))) else {
            return Ok(content);
        };
        let mut content = content.to_vec();
        for relocation in elf.relocations(table) {
            self.apply_one(elf, relocation, &mut content).ok_or_else(|| {
                Error::malformed(
                    &elf.path,
                    format!("{name} has a relocation that is not understood"),
                )
            })?;
        }
        Ok(content.into())
    }

    fn apply_one(&self, elf: &Elf, relocation: Reloc, content: &mut [u8]) -> Option<()> {
        let bytes = match (elf.machine, relocation.r_type) {
            (_, 0) => return Some(()),
            (consts::EM_X86_64, consts::R_X86_64_64)
            | (consts::EM_AARCH64, consts::R_AARCH64_ABS64) => 8,
            (consts::EM_X86_64, consts::R_X86_64_32 | consts::R_X86_64_32S)
            | (consts::EM_AARCH64, consts::R_AARCH64_ABS32)
            | (consts::EM_386, consts::R_386_32)
            | (consts::EM_ARM, consts::R_ARM_ABS32) => 4,
            _ => return None,
        };
        let target =
            content.get_mut(usize::try_from(relocation.r_offset).ok()?..)?.get_mut(..bytes)?;
        let addend =
            relocation.r_addend.map(|addend| addend as u64).or_else(|| elf.word(target))?;
        let symbol = self.symbols.get(relocation.r_sym)?;
        let value = symbol.address.wrapping_add(addend);
        if bytes == 8 {
            elf.endian.write_u64(target, value);
        } else {
            elf.endian.write_u32(target, value as u32);
        }
        Some(())
    }
}
