//! Finding Go's table in a file, and what the runtime's record of the module adds to it.

use rustc_hash::FxHashMap;

use super::GoTable;
use crate::bytes::Bytes;
use crate::elf::{Elf, plt};

/// Words of the runtime's `moduledata`. It begins with the addresses of the table and of the names in that.
const TEXT: u64 = 22;
const DATA_1_18: u64 = 38;
const DATA_1_20: u64 = 40;
/// From Go 1.26 the end of the table follows the address of the data, which later versions may move.
const MOST_ADDED: u64 = 8;

#[derive(Clone)]
pub(crate) struct GoSection {
    pub(crate) bytes: Bytes,
    text: u64,
    data: Bytes,
}

impl GoSection {
    pub(crate) fn find(elf: &Elf) -> Option<Self> {
        let named = [".gopclntab", ".data.rel.ro.gopclntab"].iter().find_map(|n| elf.section(n));
        // A C linker merges a position-independent program's table with its other relocated data.
        let section =
            named.or_else(|| elf.section(".go.buildinfo").and(elf.section(".data.rel.ro")))?;
        let stored = elf.stored(section)?;
        let is_table = |&offset: &usize| {
            GoTable::parse(&stored[offset..]).is_some_and(|table| table.function(0).is_some())
        };
        let places = if named.is_some() { 0..1 } else { 0..stored.len() };
        let offset = places.step_by(4).find(is_table)? as u64;
        let bytes = stored.slice(offset, section.size - offset)?;
        let table = GoTable::parse(&bytes)?;
        let module = Module::find(elf, section.address.wrapping_add(offset), table.names_offset);
        let text = module.as_ref().and_then(|module| module.word(TEXT));
        let text = text.or(Some(table.text).filter(|&text| text != 0))?;
        let data = module.and_then(|module| {
            let usual = if table.is_since_1_20 { DATA_1_20 } else { DATA_1_18 };
            let is_before_end =
                |index: &u64| module.word(index + 1) == Some(section.addresses().end);
            let index = (usual..usual + MOST_ADDED).find(is_before_end).unwrap_or(usual);
            elf.bytes_from(module.word(index)?)
        });
        Some(Self { bytes, text, data: data.unwrap_or_default() })
    }

    pub(crate) fn table(&self) -> Option<GoTable<'_>> {
        Some(GoTable { text: self.text, data: &self.data, ..GoTable::parse(&self.bytes)? })
    }
}

struct Module<'a> {
    elf: &'a Elf,
    /// The pointers that the loader fills in.
    relocated: FxHashMap<u64, u64>,
    address: u64,
}

impl<'a> Module<'a> {
    fn find(elf: &'a Elf, table: u64, names_offset: usize) -> Option<Self> {
        let mut module = Self { elf, relocated: plt::pointers(elf), address: 0 };
        let section = elf.section(".go.module").or(elf.section(".noptrdata"))?;
        let stored = elf.stored(section)?;
        let words =
            stored.chunks_exact(elf.word_size()).zip(section.addresses().step_by(elf.word_size()));
        let written =
            words.filter(|(word, _)| elf.word(word) == Some(table)).map(|(_, address)| address);
        let relocated =
            module.relocated.iter().filter(|(_, to)| **to == table).map(|(&address, _)| address);
        for address in relocated.chain(written).collect::<Vec<_>>() {
            module.address = address;
            if module.word(1) == table.checked_add(names_offset as u64) {
                return Some(module);
            }
        }
        None
    }

    fn word(&self, index: u64) -> Option<u64> {
        let address = self.address.checked_add(index * self.elf.word_size() as u64)?;
        self.relocated
            .get(&address)
            .copied()
            .or_else(|| self.elf.word(&self.elf.bytes_from(address)?))
    }
}
