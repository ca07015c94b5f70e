//! A kernel module is not linked. This gives its sections addresses, and applies them to its DWARF.

use object::Endian;
use object::elf::{self as consts};

use crate::Error;
use crate::bytes::Bytes;
use crate::elf::{Elf, split_c_string};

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
        let table = elf.section_of_kind(consts::SHT_SYMTAB);
        let names = table.and_then(|table| elf.stored(elf.sections.get(table.link as usize)?));
        let (table, names) = (
            table.and_then(|table| elf.stored(table)).unwrap_or_default(),
            names.unwrap_or_default(),
        );
        // The size of a symbol, and the offsets of its kind, section, value and size.
        let (length, info, section, value, size) =
            if elf.is_64 { (24, 4, 6, 8, 16) } else { (16, 12, 14, 4, 8) };
        let symbol = |bytes: &[u8]| {
            let name = elf.endian.read_u32_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
            let name = split_c_string(names.get(name as usize..).unwrap_or_default()).0;
            let section = elf.endian.read_u16_bytes([bytes[section], bytes[section + 1]]);
            let start = starts.get(usize::from(section)).copied().unwrap_or(0);
            Symbol {
                name: String::from_utf8_lossy(&name[..name.len().min(512)]).into_owned(),
                address: start.wrapping_add(elf.word(&bytes[value..]).unwrap_or(0)),
                size: elf.word(&bytes[size..]).unwrap_or(0),
                is_function: bytes[info] & 0xf == consts::STT_FUNC,
            }
        };
        let symbols = table.chunks_exact(length).map(symbol).collect();
        Self { symbols, addresses: gimli::Range { begin: GAP, end } }
    }

    pub(super) fn apply(&self, elf: &Elf, name: &str, content: Bytes) -> Result<Bytes, Error> {
        let with_addends = elf.section(&format!(".rela{name}"));
        let Some(table) = with_addends.or_else(|| elf.section(&format!(".rel{name}"))) else {
            return Ok(content);
        };
        let (table, mut content) = (elf.stored(table).unwrap_or_default(), content.to_vec());
        let words = if with_addends.is_some() { 3 } else { 2 };
        for relocation in table.chunks_exact(words * elf.word_size()) {
            self.apply_one(elf, relocation, &mut content).ok_or_else(|| {
                Error::malformed(
                    &elf.path,
                    format!("{name} has a relocation that is not understood"),
                )
            })?;
        }
        Ok(content.into())
    }

    fn apply_one(&self, elf: &Elf, relocation: &[u8], content: &mut [u8]) -> Option<()> {
        let word = |index: usize| elf.word(relocation.get(index * elf.word_size()..)?);
        let (info, shift) = (word(1)?, if elf.is_64 { 32 } else { 8 });
        let bytes = match (elf.machine, (info & ((1 << shift) - 1)) as u32) {
            (_, 0) => return Some(()),
            (consts::EM_X86_64, consts::R_X86_64_64)
            | (consts::EM_AARCH64, consts::R_AARCH64_ABS64) => 8,
            (consts::EM_X86_64, consts::R_X86_64_32 | consts::R_X86_64_32S)
            | (consts::EM_AARCH64, consts::R_AARCH64_ABS32)
            | (consts::EM_386, consts::R_386_32)
            | (consts::EM_ARM, consts::R_ARM_ABS32) => 4,
            _ => return None,
        };
        let target = content.get_mut(usize::try_from(word(0)?).ok()?..)?.get_mut(..bytes)?;
        let addend = word(2).or_else(|| elf.word(target))?;
        let symbol = self.symbols.get(usize::try_from(info >> shift).ok()?)?;
        let value = symbol.address.wrapping_add(addend);
        if bytes == 8 {
            target.copy_from_slice(&elf.endian.write_u64_bytes(value));
        } else {
            target.copy_from_slice(&elf.endian.write_u32_bytes(value as u32));
        }
        Some(())
    }
}
