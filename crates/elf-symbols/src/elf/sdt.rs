//! Statically defined tracepoints: the notes that `DTRACE_PROBE` leaves.

use super::symbols::RawTable;
use super::{Elf, consts, notes, split_c_string};
use crate::Binary;

const NT_STAPSDT: u32 = 3;

/// One site of a static probe.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SdtProbe {
    /// The group, such as `libc`.
    pub provider: String,
    /// The name in that group, such as `setjmp`.
    pub name: String,
    /// Where the arguments are, in the assembler's words: `8@%rdi -4@%esi`.
    pub arguments: String,
    /// The site's virtual address.
    pub address: u64,
    /// The site's offset in the file, which a uprobe takes.
    pub file_offset: u64,
    /// The file offset of the counter that must be raised for the site to fire, if it has one.
    pub semaphore_offset: Option<u64>,
}

impl Binary {
    /// The addresses of the symbols of this name. Static variables of several source files can share one.
    pub fn symbol_addresses(&mut self, raw_name: &str) -> Vec<u64> {
        let table = self.symbols();
        let named = table.all().filter(|symbol| table.raw_name(symbol) == raw_name.as_bytes());
        let mut addresses: Vec<_> = named.map(|symbol| symbol.address).collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }

    /// Where a thread-local variable of an x86-64 program is, counted from the thread pointer. `None` unless the
    /// program's own table has one of that name, and only one.
    pub fn thread_local_offset(&self, raw_name: &str) -> Option<i64> {
        let elf = &self.elf;
        let segment = elf.segments.iter().find(|segment| segment.kind == consts::PT_TLS)?;
        let sections = elf.sections.iter().filter(|it| it.flags & u64::from(consts::SHF_TLS) != 0);
        let end = sections.map(|section| section.addresses().end).max()?;
        // The program's block ends at the thread pointer, which has the block's alignment.
        let size =
            end.checked_next_multiple_of(segment.align.max(1))?.checked_sub(segment.address)?;
        let table = RawTable::new(elf, consts::SHT_SYMTAB)
            .or_else(|| RawTable::new(elf, consts::SHT_DYNSYM))?;
        let entries = table.entries();
        let mut named = entries.iter().filter(|symbol| {
            let name = split_c_string(table.strings.get(symbol.st_name..).unwrap_or_default()).0;
            symbol.st_type() == consts::STT_TLS && name == raw_name.as_bytes()
        });
        let (only, other) = (named.next()?, named.next());
        other.is_none().then_some(only.st_value.wrapping_sub(size) as i64)
    }
}

pub(crate) fn probes(elf: &Elf) -> Vec<SdtProbe> {
    let Some(section) = elf.section(".note.stapsdt") else { return Vec::new() };
    let bytes = elf.stored(section).unwrap_or_default();
    let contents = notes::contents(&bytes, section.align, elf.layout, ("stapsdt", NT_STAPSDT));
    contents.filter_map(|note| probe(elf, note)).collect()
}

fn probe(elf: &Elf, note: &[u8]) -> Option<SdtProbe> {
    let word = |index: usize| elf.word(note.get(index * elf.word_size()..)?);
    // Prelinking moves sections and leaves notes alone. The note says where the base section was.
    let base = word(1)?;
    let moved =
        elf.section(".stapsdt.base").map_or(0, |section| section.address.wrapping_sub(base));
    let (address, semaphore) = (word(0)?.wrapping_add(moved), word(2)?);
    let (provider, rest) = split_c_string(note.get(3 * elf.word_size()..)?);
    let (name, rest) = split_c_string(rest);
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Some(SdtProbe {
        provider: text(provider),
        name: text(name),
        arguments: text(split_c_string(rest).0),
        address,
        file_offset: elf.offset_of_address(address)?,
        semaphore_offset: elf
            .offset_of_address(semaphore.wrapping_add(moved))
            .filter(|_| semaphore != 0),
    })
}
