//! The frame of an ELF file of any class and byte order: headers, sections and segments.

pub(crate) mod compressed;
pub(crate) mod dependencies;
pub(crate) mod digest;
pub(crate) mod notes;
pub(crate) mod plt;
pub(crate) mod sdt;
pub(crate) mod symbols;

use std::fs::File;
use std::hash::Hasher;
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gimli::{Endianity, RunTimeEndian};
use goblin::container::Ctx;
use goblin::elf::{ProgramHeader, Reloc, RelocSection, SectionHeader};
use rustc_hash::FxHasher;

use self::digest::Watch;
use crate::bytes::Bytes;
use crate::{Arch, BuildId, Error};

/// The format's numbers, which goblin keeps beside the structures that hold them.
pub(crate) mod consts {
    pub(crate) use goblin::elf::dynamic::*;
    pub(crate) use goblin::elf::header::*;
    pub(crate) use goblin::elf::program_header::*;
    pub(crate) use goblin::elf::reloc::*;
    pub(crate) use goblin::elf::section_header::*;
    pub(crate) use goblin::elf::sym::*;
}

#[derive(Clone)]
pub(crate) struct Elf {
    pub(crate) path: PathBuf,
    pub(crate) bytes: Bytes,
    pub(crate) endian: RunTimeEndian,
    /// Class and byte order, as goblin takes them.
    pub(crate) layout: Ctx,
    pub(crate) is_64: bool,
    pub(crate) machine: u16,
    pub(crate) is_relocatable: bool,
    pub(crate) entry: u64,
    pub(crate) sections: Vec<Section>,
    pub(crate) segments: Vec<Segment>,
    pub(crate) build_id: Option<BuildId>,
    /// What is wrong with a file that is still of some use.
    pub(crate) damage: Option<&'static str>,
    /// The last change of a file that a process has mapped, as of its opening.
    pub(crate) changed_unix_ns: u64,
    /// On such a file, if it has no build id.
    pub(crate) watch: Option<Arc<Watch>>,
    pub(crate) fingerprint: u64,
}

#[derive(Clone)]
pub(crate) struct Section {
    pub(crate) name: Box<[u8]>,
    pub(crate) kind: u32,
    pub(crate) flags: u64,
    pub(crate) address: u64,
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) link: u32,
    pub(crate) align: u64,
    pub(crate) entry_size: u64,
}

impl Section {
    pub(crate) fn is_code(&self) -> bool {
        self.flags & u64::from(consts::SHF_EXECINSTR) != 0
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    /// A debug file keeps the headers of the sections that it leaves out.
    fn has_content(&self) -> bool {
        self.kind != consts::SHT_NOBITS && self.size != 0
    }
}

#[derive(Clone)]
pub(crate) struct Segment {
    pub(crate) kind: u32,
    pub(crate) is_code: bool,
    pub(crate) address: u64,
    pub(crate) offset: u64,
    pub(crate) file_size: u64,

    align: u64,
}

/// Opens a path that a traced program or a recording chose. A FIFO there must not hang us, and a
/// device must not be opened at all.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let not_regular = || io::Error::other("not a regular file");
    if !path.metadata()?.is_file() {
        return Err(not_regular());
    }
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(not_regular()) }
}

impl Elf {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        Self::from_file(&open_regular(path).map_err(|cause| Error::read(path, cause))?, path)
    }

    pub(crate) fn from_file(file: &File, path: &Path) -> Result<Self, Error> {
        Self::from_member(file, path, 0)
    }

    /// One that lies in an archive, from `offset` on.
    pub(crate) fn from_member(file: &File, path: &Path, offset: u64) -> Result<Self, Error> {
        tracing::debug!(?path, "opening an ELF file");
        let bytes = Bytes::map(file).map_err(|cause| Error::read(path, cause))?;
        let len = (bytes.len() as u64).saturating_sub(offset);
        Self::parse(bytes.slice(offset, len).unwrap_or_default(), path)
    }

    pub(crate) fn parse(bytes: Bytes, path: &Path) -> Result<Self, Error> {
        if !bytes.starts_with(consts::ELFMAG) {
            return Err(Error::malformed(path, "not an ELF file"));
        }
        Self::parse_tables(&bytes, path)
            .map_err(|_| Error::malformed(path, "its ELF header is damaged or cut short"))
    }

    /// goblin's own `Elf::parse` reads every table, and refuses a file with one that is damaged.
    fn parse_tables(bytes: &Bytes, path: &Path) -> goblin::error::Result<Self> {
        let header = goblin::elf::Elf::parse_header(bytes)?;
        let layout = Ctx::new(header.container()?, header.endianness()?);
        let place = |offset: u64| usize::try_from(offset).unwrap_or(usize::MAX);
        let segments =
            ProgramHeader::parse(bytes, place(header.e_phoff), header.e_phnum.into(), layout);
        let sections =
            SectionHeader::parse(bytes, place(header.e_shoff), header.e_shnum.into(), layout);
        let names = sections.as_ref().ok().and_then(|sections| {
            let index = match header.e_shstrndx.into() {
                consts::SHN_XINDEX => sections.first()?.sh_link,
                index => index,
            };
            let names = sections.get(index as usize).filter(|_| index != 0)?;
            bytes.slice(names.sh_offset, names.sh_size)
        });
        let is_unnamed = names.is_none() && sections.as_ref().is_ok_and(|all| !all.is_empty());
        let mut elf = Self {
            path: path.to_owned(),
            bytes: bytes.clone(),
            endian: if layout.is_little_endian() {
                RunTimeEndian::Little
            } else {
                RunTimeEndian::Big
            },
            layout,
            is_64: layout.is_big(),
            machine: header.e_machine,
            is_relocatable: header.e_type == consts::ET_REL,
            entry: header.e_entry,
            sections: Vec::new(),
            segments: Vec::new(),
            build_id: None,
            damage: (segments.is_err() || sections.is_err() || is_unnamed)
                .then_some("its headers are damaged or cut off"),
            changed_unix_ns: 0,
            watch: None,
            fingerprint: 0,
        };
        elf.segments.extend(segments.unwrap_or_default().iter().map(|segment| Segment {
            kind: segment.p_type,
            is_code: segment.p_flags & consts::PF_X != 0,
            address: segment.p_vaddr,
            offset: segment.p_offset,
            file_size: segment.p_filesz,

            align: segment.p_align,
        }));
        if let (Ok(table), Some(names)) = (sections, names) {
            let name = |offset: usize| {
                // No name that we look for is longer, and a hostile file can share one huge name.
                let rest = names.get(offset..)?;
                Some(&rest[..memchr::memchr(0, &rest[..rest.len().min(64)])?])
            };
            elf.sections.extend(table.iter().map(|section| Section {
                name: name(section.sh_name).unwrap_or_default().into(),
                kind: section.sh_type,
                flags: section.sh_flags,
                address: section.sh_addr,
                offset: section.sh_offset,
                size: section.sh_size,
                link: section.sh_link,
                align: section.sh_addralign,
                entry_size: section.sh_entsize,
            }));
        }
        if elf.sections.iter().any(|section| section.has_content() && elf.stored(section).is_none())
        {
            elf.damage = Some("a section lies past the end of the file");
        }
        elf.build_id = elf.find_build_id();
        elf.fingerprint = elf.take_fingerprint();
        Ok(elf)
    }

    fn find_build_id(&self) -> Option<BuildId> {
        let sections = self.sections.iter().filter(|section| section.kind == consts::SHT_NOTE);
        let segments = self.segments.iter().filter(|segment| segment.kind == consts::PT_NOTE);
        sections
            .map(|section| (section.offset, section.size, section.align))
            .chain(segments.map(|segment| (segment.offset, segment.file_size, segment.align)))
            .find_map(|(offset, size, align)| {
                notes::build_id(&self.bytes.slice(offset, size)?, align, self.layout)
            })
    }

    /// The start of a file holds its headers and build id, and the end its section sizes.
    fn take_fingerprint(&self) -> u64 {
        let mut hasher = FxHasher::default();
        hasher.write(&self.bytes[..self.bytes.len().min(1024)]);
        hasher.write(&self.bytes[self.bytes.len().saturating_sub(512)..]);
        hasher.finish()
    }

    /// False once the file has been cut or rewritten in place, as `cp` does.
    pub(crate) fn is_intact(&self) -> bool {
        self.take_fingerprint() == self.fingerprint
            && self.watch.as_ref().is_none_or(|watch| watch.is_unchanged(&self.bytes))
            && !self.bytes.is_torn()
    }

    /// That of a mapped file without a build id.
    pub(crate) fn digest(&self) -> Option<u64> {
        self.watch.as_ref().map(|watch| watch.digest)
    }

    pub(crate) fn has_build_id(&self, id: &BuildId) -> bool {
        self.build_id.is_some_and(|own| own.matches(id))
    }

    pub(crate) fn arch(&self) -> Arch {
        match self.machine {
            consts::EM_X86_64 if self.is_64 => Arch::X86_64,
            consts::EM_AARCH64 if self.is_64 => Arch::Aarch64,
            _ => Arch::Other,
        }
    }

    /// The section of that name, if its content is in this file.
    pub(crate) fn section(&self, name: &str) -> Option<&Section> {
        self.sections
            .iter()
            .find(|section| *section.name == *name.as_bytes() && section.has_content())
    }

    pub(crate) fn section_of_kind(&self, kind: u32) -> Option<&Section> {
        self.sections.iter().find(|section| section.kind == kind && section.has_content())
    }

    /// A section's bytes as the file holds them, compressed or not.
    pub(crate) fn stored(&self, section: &Section) -> Option<Bytes> {
        self.bytes.slice(section.offset, section.size).filter(|_| section.has_content())
    }

    pub(crate) fn has_dwarf(&self) -> bool {
        [".debug_info", ".zdebug_info", ".debug_info.dwo"]
            .iter()
            .any(|name| self.section(name).is_some())
    }

    pub(crate) fn has_symtab(&self) -> bool {
        self.section_of_kind(consts::SHT_SYMTAB).is_some()
    }

    /// False for a debug file.
    pub(crate) fn has_code(&self) -> bool {
        let no_sections = self.sections.is_empty() && self.loaded().any(|segment| segment.is_code);
        no_sections
            || self.sections.iter().any(|section| section.is_code() && section.has_content())
    }

    fn loaded(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == consts::PT_LOAD)
    }

    /// Each segment has its own distance between offset and address: lld and mold pack them.
    pub(crate) fn address_of_offset(&self, offset: u64) -> Option<u64> {
        self.loaded().find_map(|segment| {
            let inside =
                offset.checked_sub(segment.offset).filter(|&inside| inside < segment.file_size)?;
            segment.address.checked_add(inside)
        })
    }

    pub(crate) fn offset_of_address(&self, address: u64) -> Option<u64> {
        self.loaded().find_map(|segment| {
            let inside = address
                .checked_sub(segment.address)
                .filter(|&inside| inside < segment.file_size)?;
            segment.offset.checked_add(inside)
        })
    }

    /// The file's bytes from a virtual address to the end of its segment, or of a file cut short.
    pub(crate) fn bytes_from(&self, address: u64) -> Option<Bytes> {
        self.loaded().find_map(|segment| {
            let inside = address
                .checked_sub(segment.address)
                .filter(|&inside| inside < segment.file_size)?;
            let offset = segment.offset.checked_add(inside)?;
            let left = (self.bytes.len() as u64).checked_sub(offset)?;
            self.bytes.slice(offset, left.min(segment.file_size - inside))
        })
    }

    /// An address-sized number at the start of `bytes`.
    pub(crate) fn word(&self, bytes: &[u8]) -> Option<u64> {
        if self.is_64 {
            bytes.get(..8).map(|word| self.endian.read_u64(word))
        } else {
            bytes.get(..4).map(|word| self.endian.read_u32(word).into())
        }
    }

    /// A relocation section's entries. Those of `.rel*` have no addend.
    pub(crate) fn relocations(&self, section: &Section) -> impl Iterator<Item = Reloc> {
        let (bytes, layout) = (self.stored(section).unwrap_or_default(), self.layout);
        let has_addends = section.kind == consts::SHT_RELA;
        let count = bytes.len() / Reloc::size(has_addends, layout);
        (0..count).map_while(move |index| {
            RelocSection::parse(&bytes, 0, bytes.len(), has_addends, layout).ok()?.get(index)
        })
    }

    pub(crate) fn word_size(&self) -> usize {
        if self.is_64 { 8 } else { 4 }
    }
}

/// The text up to the first NUL, and what follows that.
pub(crate) fn split_c_string(bytes: &[u8]) -> (&[u8], &[u8]) {
    memchr::memchr(0, bytes).map_or((bytes, &[]), |end| (&bytes[..end], &bytes[end + 1..]))
}
