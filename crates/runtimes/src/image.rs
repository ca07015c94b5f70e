//! A file that may hold a runtime.

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::section_header::{SHN_UNDEF, SHT_DYNAMIC, SHT_DYNSYM};
use goblin::elf::{Elf, SectionHeader, Symtab};
use perfscope_symbols::{Arch, Binary};

use crate::memory::Memory;

const FORM: Ctx = Ctx { container: Container::Big, le: Endian::Little };

/// An ELF file for this machine's 64-bit programs. As [`Memory`], it gives the initial data at the file's addresses.
pub(crate) struct Image<'a> {
    pub(crate) binary: &'a mut Binary,
    sections: Vec<SectionHeader>,
}

impl<'a> Image<'a> {
    pub(crate) fn new(binary: &'a mut Binary) -> Option<Self> {
        let is_ours = binary.arch() == Arch::host() && binary.arch() != Arch::Other;
        let header =
            Elf::parse_header(binary.bytes()).ok().filter(|_| is_ours && binary.is_64_bit())?;
        let (offset, count) = (header.e_shoff as usize, header.e_shnum.into());
        let sections = SectionHeader::parse(binary.bytes(), offset, count, FORM).ok()?;
        Some(Self { binary, sections })
    }

    /// The address of an exported symbol. Unlike `Binary::symbol_address`, it builds no table.
    pub(crate) fn export(&self, name: &str) -> Option<u64> {
        const SYMBOL_SIZE: usize = 24;
        let (symbols, strings) = self.with_strings(SHT_DYNSYM)?;
        let symbols = Symtab::parse(symbols, 0, symbols.len() / SYMBOL_SIZE, FORM).ok()?;
        let has_name = |at: usize| {
            let rest = strings.get(at..).and_then(|text| text.strip_prefix(name.as_bytes()));
            rest.is_some_and(|rest| rest.first() == Some(&0))
        };
        let mut defined = symbols.iter().filter(|it| it.st_shndx != SHN_UNDEF as usize);
        defined.find(|it| has_name(it.st_name)).map(|it| it.st_value)
    }

    /// The symbols of `SHT_DYNSYM` or `SHT_SYMTAB` whose names begin in one of these ways, found in one pass.
    pub(crate) fn symbols(
        &self,
        table: u32,
        starts: &[&str],
    ) -> impl Iterator<Item = (&[u8], u64)> {
        let (symbols, strings) = self.with_strings(table).unwrap_or_default();
        symbols.as_chunks::<24>().0.iter().filter_map(move |symbol| {
            let rest = strings.get(symbol.u32(0)? as usize..).filter(|_| symbol[6..8] != [0, 0])?;
            starts.iter().find(|start| rest.starts_with(start.as_bytes()))?;
            Some((rest.split(|&byte| byte == 0).next()?, symbol.u64(8)?))
        })
    }

    /// The strings of its dynamic section that have this `DT_*` tag.
    pub(crate) fn dynamic_strings(&self, tag: u64) -> Vec<&[u8]> {
        let (entries, strings) = self.with_strings(SHT_DYNAMIC).unwrap_or_default();
        let tagged = entries.chunks(16).filter(|entry| entry.u64(0) == Some(tag));
        let text =
            |entry: &[u8]| strings.get(entry.u64(8)? as usize..)?.split(|&it| it == 0).next();
        tagged.filter_map(text).collect()
    }

    /// The section of a type, and the strings that it links to.
    fn with_strings(&self, kind: u32) -> Option<(&[u8], &[u8])> {
        let section = self.sections.iter().find(|section| section.sh_type == kind)?;
        let bytes = |section: &SectionHeader| self.binary.bytes().get(section.file_range()?);
        Some((bytes(section)?, bytes(self.sections.get(section.sh_link as usize)?)?))
    }
}

impl Memory for Image<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> Option<()> {
        Memory::read(self.binary.bytes(), self.binary.offset_of_address(address)?, out)
    }
}
