//! The DWARF of one binary, for questions that start from the source.

use std::cell::LazyCell;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use gimli::{
    AttributeValue, BaseAddresses, CfaRule, DebugFrame, DwarfSections, EhFrame, RunTimeEndian,
    UnwindContext, UnwindSection,
};

use super::convention::{number_arguments, passed_in};
use super::dwarf_types::DwarfTypes;
use super::entry::{Entry, EntryId, Reader, Units};
use super::location::Moment;
use super::relocate::Layout;
use super::scope::Scope;
use super::value::{Base, Storage};
use super::visible::{NOT_YET_STORED, Reading};
use super::{copies, lines};
use crate::bytes::Bytes;
use crate::dwarf::find_supplement;
use crate::elf::{Elf, consts};
use crate::{Binary, Error};

/// An address where a function or a line begins.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Site {
    /// A virtual address of the file. In a kernel module, ask [`Program::module_symbol_at`] for its meaning.
    pub address: u64,
    /// The demangled name of the function whose source this is.
    pub function: String,
    /// The source file.
    pub file: String,
    /// The line, or 0 if it is not known.
    pub line: u32,
    /// The line that the function is declared on.
    pub function_line: u32,
    /// Whether this copy of the function is inlined into another.
    pub is_inlined: bool,
    /// Whether it stands for the function's entry, and not for a line.
    pub is_entry: bool,
    /// Whether the compiler may have made copies of the line that it did not mark as such.
    pub may_have_copies: bool,
    /// `None` for a stray statement of a function that has no instructions left here.
    pub(super) owner: Option<EntryId>,
    pub(super) frame: EntryId,
    /// An instruction of the line itself, which tells its block. The one at `address` may be another line's.
    pub(super) own_instruction: u64,
}

/// The functions, lines and variables of a program, a library, vmlinux or a kernel module.
pub struct Program {
    /// The file that holds the DWARF.
    path: PathBuf,
    main: DwarfSections<Bytes>,
    supplement: Option<DwarfSections<Bytes>>,
    debug_frame: Bytes,
    /// With its address.
    eh_frame: (Bytes, u64),
    endian: RunTimeEndian,
    machine: u16,
    word_bytes: u8,
    code: gimli::Range,
    layout: Option<Layout>,
}

impl Program {
    /// Reads a binary's DWARF, or its debug file's. `None` if there is neither.
    pub fn read(binary: &mut Binary) -> Result<Option<Self>, Error> {
        let elf = binary.debug_elf().cloned().unwrap_or_else(|| binary.elf.clone());
        if !elf.has_dwarf() {
            return Ok(None);
        }
        let layout = elf.is_relocatable.then(|| Layout::new(&elf));
        let section = |elf: &Elf, name: &str| {
            let (content, _) = elf.debug_section(name)?;
            match &layout {
                Some(layout) => layout.apply(elf, name, content),
                None => Ok(content),
            }
        };
        let load = |elf: &Elf| {
            DwarfSections::load(|id| match id {
                gimli::SectionId::DebugMacro | gimli::SectionId::DebugMacinfo => {
                    Ok(Bytes::default())
                }
                _ => section(elf, id.name()),
            })
        };
        let supplement = find_supplement(&elf, &binary.search, &mut binary.notices);
        let code = || elf.sections.iter().filter(|section| section.is_code() && section.size != 0);
        let linked = gimli::Range {
            begin: code().map(|section| section.address).min().unwrap_or(0),
            end: code().map(|section| section.addresses().end).max().unwrap_or(0),
        };
        let eh_frame = binary.elf.section(".eh_frame").filter(|_| layout.is_none());
        let eh_frame = eh_frame.and_then(|found| Some((binary.elf.stored(found)?, found.address)));
        Ok(Some(Self {
            main: load(&elf)?,
            supplement: supplement.as_ref().map(load).transpose()?,
            debug_frame: section(&elf, ".debug_frame")?,
            eh_frame: eh_frame.unwrap_or_default(),
            endian: elf.endian,
            machine: elf.machine,
            word_bytes: elf.word_size() as u8,
            code: layout.as_ref().map_or(linked, |layout| layout.addresses),
            layout,
            path: elf.path,
        }))
    }

    /// The entry of every copy of a function, inlined or not, and of the real functions that start
    /// at `aliases`. The name may be mangled, or demangled with or without parameters.
    pub fn entries(&self, function: &str, aliases: &[u64]) -> Result<Vec<Site>, Error> {
        let mut sites = self.gather(|root| {
            let mut copies = copies::read(root, &self.code)?;
            copies.retain(|copy| {
                !copy.is_second_part
                    && (copy.is_named(function)
                        || !copy.is_inlined() && aliases.contains(&copy.start))
            });
            Ok(copies.iter().map(|copy| copy.site(copy.start, None)).collect())
        })?;
        sites.dedup_by_key(|site| site.address);
        Ok(sites)
    }

    /// Where each of `lines` begins, in every copy, in the files whose paths end with `file`.
    pub fn lines(&self, file: &str, lines: RangeInclusive<u32>) -> Result<Vec<Site>, Error> {
        let file = Path::new(file.trim_start_matches("./"));
        let mut sites = self.gather(|root| lines::sites(root, &self.code, file, &lines))?;
        sites.dedup_by_key(|site| (site.address, site.line));
        Ok(sites)
    }

    /// The site at an address: a real function's entry, or else a place in the innermost copy there.
    pub fn site_at(&self, address: u64) -> Result<Option<Site>, Error> {
        let sites = self.gather(|root| {
            if !root.ranges()?.iter().any(|range| (range.begin..range.end).contains(&address)) {
                return Ok(Vec::new());
            }
            let copies = copies::read(root, &self.code)?;
            let called = copies.iter().find(|copy| copy.start == address && !copy.is_inlined());
            let inside = || Some(copies.iter().rfind(|c| c.holds(address))?.site(address, Some(0)));
            Ok(called.map(|copy| copy.site(address, None)).or_else(inside).into_iter().collect())
        })?;
        Ok(sites.into_iter().next())
    }

    /// For a real function's first instruction, the place where it has stored its parameters.
    pub fn after_prologue(&self, site: &Site) -> Option<Site> {
        let units = self.units().ok().filter(|_| !site.is_inlined)?;
        let address = lines::prologue_end(&units.entry(site.frame).ok()?, site.address)?;
        Some(Site { address, own_instruction: address, ..site.clone() })
    }

    /// The variables at a site. `is_conventional` says that the function takes its arguments as
    /// the calling convention has it, which a compiler's clone such as `f.isra.0` need not.
    pub fn scope(&self, site: &Site, is_conventional: bool) -> Result<Scope<'_>, Error> {
        let units = self.units()?;
        let frame = units.entry(site.frame).map_err(|cause| self.damaged(cause))?;
        let owner = site.owner.and_then(|id| units.entry(id).ok());
        let start = copies::start_of(&frame, &frame.ranges().unwrap_or_default());
        let frame_address = LazyCell::new(|| self.frame_address(site.address));
        let without_base = Moment {
            address: site.address,
            is_entry: site.is_entry,
            is_call: start == Some(site.address),
            frame_address: &|| (*frame_address).clone(),
            frame_base: &|| None,
        };
        let frame_base =
            || Some(without_base.evaluate(&frame, gimli::DW_AT_frame_base).ok()?.pop()?.storage);
        let moment = Moment { frame_base: &frame_base, ..without_base };
        let is_argument_register = &|register| match self.machine {
            consts::EM_X86_64 => matches!(register, 1 | 2 | 4 | 5 | 8 | 9 | 17..=24),
            consts::EM_AARCH64 => matches!(register, 0..=7 | 64..=71),
            consts::EM_ARM => register < 4,
            consts::EM_386 => register < 3,
            _ => false,
        };
        let frame_base_is_fixed = matches!(frame.own(gimli::DW_AT_frame_base), Some(AttributeValue::Exprloc(code)) if *code.0 == [gimli::DW_OP_call_frame_cfa.0]);
        let has_prologue = LazyCell::new(|| lines::prologue_end(&frame, site.address) != start);
        let has_prologue = &|| *has_prologue;
        let reading =
            Reading { site, moment, is_argument_register, frame_base_is_fixed, has_prologue };
        let variables = owner.iter().flat_map(|owner| reading.variables(owner)).collect();
        let returns = owner.as_ref().and_then(Entry::type_id).map(Into::into);
        let is_c = owner.as_ref().is_some_and(has_c_convention);
        let is_passed = moment.is_call && is_conventional && !site.is_inlined;

        let types = DwarfTypes { units, is_big_endian: self.endian == RunTimeEndian::Big };
        let mut scope = Scope { types: Box::new(types), variables, returns };
        let word_bytes = self.word_bytes.into();
        if is_c {
            number_arguments(&mut scope, word_bytes, false);
        }
        for variable in scope.variables.iter_mut().filter(|_| is_passed) {
            if let (Err(NOT_YET_STORED), Some(first)) = (&variable.parts, variable.argument) {
                variable.parts = Ok(passed_in(first, word_bytes, word_bytes));
            }
        }
        Ok(scope)
    }

    /// In a kernel module, the symbol that holds an address, and how far in it is.
    pub fn module_symbol_at(&self, address: u64) -> Option<(&str, u64)> {
        let symbols = self.layout.iter().flat_map(|layout| &layout.symbols);
        let holding = symbols.filter(|symbol| address.wrapping_sub(symbol.address) < symbol.size);
        // The module's own name for its entry points is the one that stays unique.
        let symbol =
            holding.min_by_key(|s| matches!(&*s.name, "init_module" | "cleanup_module"))?;
        Some((&symbol.name, address - symbol.address))
    }

    /// In a kernel module, each function's name and address.
    pub fn module_functions(&self) -> impl Iterator<Item = (&str, u64)> {
        let symbols = self.layout.iter().flat_map(|layout| &layout.symbols);
        symbols.filter(|symbol| symbol.is_function).map(|symbol| (&*symbol.name, symbol.address))
    }

    /// Whether some of its DWARF is in `.dwo` files, which are not read for variables.
    pub fn is_split(&self) -> bool {
        let is_split = |root: Entry<'_, '_>| root.unit().dwo_id.is_some();
        self.units().is_ok_and(|units| units.roots().flatten().any(is_split))
    }

    fn units(&self) -> Result<Units<'_>, Error> {
        Units::new(
            self.main
                .borrow_with_sup(self.supplement.as_ref(), |bytes| Reader::new(bytes, self.endian)),
        )
        .map_err(|cause| self.damaged(cause))
    }

    /// The sites of all units, by address. A damaged unit could hold one, so it is an error.
    fn gather(
        &self,
        find: impl Fn(&Entry<'_, '_>) -> gimli::Result<Vec<Site>>,
    ) -> Result<Vec<Site>, Error> {
        let mut sites = Vec::new();
        for root in self.units()?.roots() {
            sites.extend(root.and_then(|root| find(&root)).map_err(|cause| self.damaged(cause))?);
        }
        sites.sort_by_key(|site| (site.address, site.line));
        Ok(sites)
    }

    fn damaged(&self, cause: gimli::Error) -> Error {
        Error::malformed(&self.path, format!("its DWARF is damaged: {cause}"))
    }

    /// The canonical frame address: the stack pointer just before the call.
    fn frame_address(&self, address: u64) -> Option<Storage> {
        fn find<'a, S: UnwindSection<Reader<'a>>>(
            section: &S,
            bases: &BaseAddresses,
            address: u64,
        ) -> Option<Storage> {
            let mut context = Box::new(UnwindContext::new());
            let row =
                section.unwind_info_for_address(bases, &mut context, address, S::cie_from_offset);
            let &CfaRule::RegisterAndOffset { register, offset } = row.ok()?.cfa() else {
                return None;
            };
            Some(Storage::of(Base::Register(register.0)).add(offset))
        }
        let is_aarch64 = self.machine == consts::EM_AARCH64;
        let vendor = if is_aarch64 { gimli::Vendor::AArch64 } else { gimli::Vendor::Default };
        let mut eh_frame = EhFrame::new(&self.eh_frame.0, self.endian);
        eh_frame.set_address_size(self.word_bytes);
        eh_frame.set_vendor(vendor);
        let mut debug_frame = DebugFrame::new(&self.debug_frame, self.endian);
        debug_frame.set_address_size(self.word_bytes);
        debug_frame.set_vendor(vendor);
        let bases = BaseAddresses::default().set_eh_frame(self.eh_frame.1);
        find(&eh_frame, &bases, address).or_else(|| find(&debug_frame, &bases, address))
    }
}

/// Rust and Go pass arguments in ways of their own, and a compiler may say that it changed the way.
fn has_c_convention(function: &Entry<'_, '_>) -> bool {
    // After link-time optimization only the function's origin is in a unit of its own language.
    let root = function.origins().last().and_then(|origin| origin.root().ok());
    let Some(AttributeValue::Language(language)) = root.and_then(|r| r.own(gimli::DW_AT_language))
    else {
        return false;
    };
    let name = language.static_string().unwrap_or_default().trim_start_matches("DW_LANG_");
    let is_c = name.starts_with("C_plus_plus") || name.trim_end_matches(char::is_numeric) == "C";
    is_c && function.holder(gimli::DW_AT_calling_convention).is_none()
}
