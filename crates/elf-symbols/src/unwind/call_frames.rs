//! Call frame information: `.eh_frame` and `.debug_frame`.

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, LittleEndian,
    RegisterRule,
};
use gimli::{UnwindContext, UnwindExpression, UnwindSection, Vendor};

use super::registers::{COUNT, Roles};
use super::rule::{FrameAddress, FrameKind, Rule, Saved};
use crate::Arch;
use crate::bytes::Bytes;
use crate::elf::Elf;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

pub(crate) struct CallFrames {
    section: Bytes,
    is_eh_frame: bool,
    arch: Arch,
    word_bytes: u8,
    bases: BaseAddresses,
    index: Index,
    context: Box<UnwindContext<usize>>,
    unpacked_bytes: usize,
}

enum Index {
    /// `.eh_frame_hdr`, which the linker has sorted, and the address of `.eh_frame`.
    Header(Bytes, u64),
    /// The first address and the offset of each entry.
    Built(Vec<(u64, usize)>),
}

impl CallFrames {
    pub(crate) fn eh_frame(elf: &Elf) -> Option<Self> {
        let text = elf.section(".text").map_or(0, |section| section.address);
        let bases = BaseAddresses::default().set_text(text);
        // The segment is there even if the section headers are gone.
        let by_header = || {
            let segment = elf
                .segments
                .iter()
                .find(|segment| segment.kind == crate::elf::consts::PT_GNU_EH_FRAME)?;
            let header = elf.bytes.slice(segment.offset, segment.file_size)?;
            let bases = bases.clone().set_eh_frame_hdr(segment.address);
            let parsed =
                EhFrameHdr::new(&header, LittleEndian).parse(&bases, elf.word_size() as u8).ok()?;
            let address = parsed.table().and(parsed.eh_frame_ptr().direct().ok())?;
            Self::new(
                elf,
                elf.bytes_from(address)?,
                true,
                bases.set_eh_frame(address),
                Some(Index::Header(header, address)),
            )
        };
        by_header().or_else(|| {
            let section = elf.section(".eh_frame")?;
            Self::new(elf, elf.stored(section)?, true, bases.set_eh_frame(section.address), None)
        })
    }

    pub(crate) fn debug_frame(elf: &Elf) -> Option<Self> {
        let (section, unpacked_bytes) =
            elf.debug_section(".debug_frame").ok().filter(|(section, _)| !section.is_empty())?;
        Some(Self {
            unpacked_bytes,
            ..Self::new(elf, section, false, BaseAddresses::default(), None)?
        })
    }

    fn new(
        elf: &Elf,
        section: Bytes,
        is_eh_frame: bool,
        bases: BaseAddresses,
        index: Option<Index>,
    ) -> Option<Self> {
        // 32-bit x86 is not unwound, but its table gives the bounds of its functions.
        let is_known =
            elf.arch() != Arch::Other || is_eh_frame && elf.machine == crate::elf::consts::EM_386;
        let arch = (is_known && elf.endian == gimli::RunTimeEndian::Little).then(|| elf.arch())?;
        let word_bytes = elf.word_size() as u8;
        let index = index.unwrap_or_else(|| {
            Index::Built(if is_eh_frame {
                build_index(&eh_frame(&section, arch, word_bytes), &bases)
            } else {
                build_index(&debug_frame(&section, arch), &bases)
            })
        });
        Some(Self {
            section,
            is_eh_frame,
            arch,
            word_bytes,
            bases,
            index,
            context: Box::default(),
            unpacked_bytes: 0,
        })
    }

    /// Fills `rule` with the row for `address`, if there is one.
    pub(crate) fn rule(&mut self, address: u64, rule: &mut Rule) -> bool {
        let offset = self.entry_offset(address).filter(|_| self.arch != Arch::Other);
        let Some(offset) = offset else { return false };
        let lookup = Lookup {
            bases: &self.bases,
            context: &mut self.context,
            roles: Roles::of(self.arch),
            offset,
            address,
        };
        if self.is_eh_frame {
            lookup.fill(&eh_frame(&self.section, self.arch, self.word_bytes), rule).is_some()
        } else {
            lookup.fill(&debug_frame(&self.section, self.arch), rule).is_some()
        }
    }

    /// The code that the `.eh_frame` entry for `address` covers, and the address of its exception table.
    #[cfg(feature = "disassemble")]
    pub(crate) fn extent(&self, address: u64) -> Option<(std::ops::Range<u64>, Option<u64>)> {
        let (section, offset) =
            (eh_frame(&self.section, self.arch, self.word_bytes), self.entry_offset(address)?);
        let entry = section.fde_from_offset(&self.bases, offset.into(), EhFrame::cie_from_offset);
        let entry = entry.ok().filter(|entry| entry.contains(address))?;
        let table = entry.lsda().and_then(|table| table.direct().ok());
        Some((entry.initial_address()..entry.end_address(), table))
    }

    /// The canonical frame address at `address` by `.eh_frame`, if it is a register plus an offset.
    #[cfg(feature = "disassemble")]
    pub(crate) fn frame_address(&mut self, address: u64) -> Option<(u16, i64)> {
        let (section, offset) =
            (eh_frame(&self.section, self.arch, self.word_bytes), self.entry_offset(address)?);
        let entry = section.fde_from_offset(&self.bases, offset.into(), EhFrame::cie_from_offset);
        let row =
            entry.ok()?.unwind_info_for_address(&section, &self.bases, &mut self.context, address);
        match row.ok()?.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Some((register.0, *offset)),
            CfaRule::Expression(_) => None,
        }
    }

    fn entry_offset(&self, address: u64) -> Option<usize> {
        match &self.index {
            Index::Header(header, start) => {
                let header = EhFrameHdr::new(header, LittleEndian)
                    .parse(&self.bases, self.word_bytes)
                    .ok()?;
                let entry = header.table()?.lookup(address, &self.bases).ok()?.direct().ok()?;
                usize::try_from(entry.checked_sub(*start)?).ok()
            }
            Index::Built(entries) => Some(
                entries[entries.partition_point(|&(start, _)| start <= address).checked_sub(1)?].1,
            ),
        }
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let entries =
            if let Index::Built(entries) = &self.index { size_of_val(&entries[..]) } else { 0 };
        size_of::<UnwindContext<usize>>() + self.unpacked_bytes + entries
    }
}

impl Rule {
    /// The row for an offset in `size` bytes of generated code, by the `.eh_frame` that a jitdump gave with it.
    pub(crate) fn of_generated(
        &mut self,
        table: &[u8],
        arch: Arch,
        size: u64,
        offset: u64,
    ) -> Option<()> {
        /// Anywhere will do, as the table's addresses count from its own, which follows the code.
        const CODE: u64 = 1 << 32;
        let section = eh_frame(table, arch, 8);
        let bases = BaseAddresses::default().set_text(CODE);
        let bases = bases.set_eh_frame(CODE.checked_add(size)?.checked_next_multiple_of(8)?);
        let entries = build_index(&section, &bases);
        // Runtimes disagree on the gap before the table, but a lone entry starts with the code.
        let start = if let [(start, _)] = entries[..] { start } else { CODE };
        let address = start.checked_add(offset)?;
        let &(_, offset) = entries.iter().rfind(|(start, _)| *start <= address)?;
        let (context, roles) = (&mut UnwindContext::new(), Roles::of(arch));
        Lookup { bases: &bases, context, roles, offset, address }.fill(&section, self)?;
        self.kind = FrameKind::Derived;
        Some(())
    }
}

fn vendor(arch: Arch) -> Vendor {
    if arch == Arch::Aarch64 { Vendor::AArch64 } else { Vendor::Default }
}

fn eh_frame(bytes: &[u8], arch: Arch, word_bytes: u8) -> EhFrame<Slice<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(word_bytes);
    section.set_vendor(vendor(arch));
    section
}

fn debug_frame(bytes: &[u8], arch: Arch) -> DebugFrame<Slice<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(vendor(arch));
    section
}

fn build_index<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
) -> Vec<(u64, usize)> {
    let (mut index, mut entries) = (Vec::new(), section.entries(bases));
    while let Ok(Some(entry)) = entries.next() {
        // A linker moves the entries of discarded functions to address 0.
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(S::cie_from_offset)
            && entry.initial_address() != 0
            && entry.len() != 0
        {
            index.push((entry.initial_address(), entry.offset()));
        }
    }
    index.sort_unstable();
    index
}

struct Lookup<'a> {
    bases: &'a BaseAddresses,
    context: &'a mut UnwindContext<usize>,
    roles: Roles,
    offset: usize,
    address: u64,
}

impl Lookup<'_> {
    fn fill<'a, S: UnwindSection<Slice<'a>>>(self, section: &S, rule: &mut Rule) -> Option<()> {
        let entry =
            section.fde_from_offset(self.bases, self.offset.into(), S::cie_from_offset).ok()?;
        let row =
            entry.unwind_info_for_address(section, self.bases, self.context, self.address).ok()?;
        let number = |register: gimli::Register| {
            u8::try_from(register.0).ok().filter(|&number| {
                number <= self.roles.program_counter && usize::from(number) < COUNT
            })
        };
        let code = |expression: &UnwindExpression<usize>| {
            Some(expression.get(section).ok()?.0.slice().to_vec())
        };
        rule.return_address = number(entry.cie().return_address_register())?;
        rule.frame_address = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                FrameAddress::Register(number(*register)?, *offset)
            }
            CfaRule::Expression(expression) => FrameAddress::Expression(code(expression)?),
        };
        rule.saved.clear();
        for (register, how) in row.registers() {
            let Some(register) = number(*register) else { continue };
            let saved = match how {
                RegisterRule::SameValue => continue,
                RegisterRule::Offset(offset) => Saved::AtOffset(*offset),
                RegisterRule::ValOffset(offset) => Saved::IsOffset(*offset),
                RegisterRule::Register(other) => {
                    number(*other).map_or(Saved::Nowhere, Saved::InRegister)
                }
                RegisterRule::Expression(expression) => Saved::AtExpression(code(expression)?),
                RegisterRule::ValExpression(expression) => Saved::IsExpression(code(expression)?),
                _ => Saved::Nowhere,
            };
            rule.saved.push((register, saved));
        }
        rule.kind = match rule.saved.contains(&(rule.return_address, Saved::Nowhere)) {
            true => FrameKind::Outermost,
            false if entry.is_signal_trampoline() => FrameKind::Signal,
            false => FrameKind::Call,
        };
        Some(())
    }
}
