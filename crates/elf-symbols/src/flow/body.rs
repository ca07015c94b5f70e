//! The bounds of a piece of code, and the tables that lead into it and out of it.

use gimli::{EndianSlice, LittleEndian, Reader};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Destination;
use super::patches::Patches;
use super::step::{Isa, Kind, Step};
use crate::Binary;
use crate::bytes::Bytes;
use crate::elf::symbols::SymbolKind;
use crate::elf::{Elf, plt};

/// Larger than any compiler's function. An unsized symbol can claim a whole section.
const LARGEST: u64 = 16 << 20;

/// A function, or one part of a function that the compiler has split.
#[derive(Clone)]
pub(super) struct Body {
    pub(super) start: u64,
    pub(super) code: Bytes,
    pub(super) name: Option<String>,
    /// False for a bare label, which may mark data.
    pub(super) is_code: bool,
    /// In Go, `main.cold` is a function like any other.
    pub(super) is_go: bool,
    /// Nothing says where it ends, so it may take in the functions after it.
    pub(super) is_unbounded: bool,
}

impl Body {
    /// By the symbol's size, or else the unwind table, or else up to the next symbol.
    pub(super) fn at(binary: &mut Binary, address: u64) -> Option<Self> {
        let found = binary.symbols().find(address).map(|(symbol, _)| symbol);
        if found.is_some_and(|symbol| symbol.kind == SymbolKind::Data) {
            return None;
        }
        let unwound = binary.eh_frame().and_then(|frames| frames.extent(address)).map(|e| e.0);
        let (start, size, is_code) = match (found, unwound) {
            (Some(symbol), unwound) if symbol.is_sized => {
                (symbol.address, symbol.size, !symbol.is_label || unwound.is_some())
            }
            (_, Some(range)) => (range.start, range.end - range.start, true),
            (symbol, None) => symbol.map(|s| (s.address, s.size, !s.is_label))?,
        };
        let name = found
            .filter(|symbol| symbol.address == start)
            .map(|symbol| String::from_utf8_lossy(binary.symbols().raw_name(&symbol)).into_owned());
        let code = binary.elf.bytes_from(start)?.slice(0, size.min(LARGEST))?;
        let is_go = match binary.go_table() {
            Some(table) => table.function_at(address).is_some(),
            None => binary.elf.section(".gopclntab").is_some(),
        };
        let body = Self { start, code, name, is_code, is_go, is_unbounded: false };
        (body.holds(address) && binary.elf.has_code()).then_some(body)
    }

    /// Code that has neither a symbol nor an unwind entry, as most of a stripped musl has not. It must be all
    /// instructions up to the next symbol, and it ends before the first function that it calls.
    pub(super) fn before_next_symbol(binary: &mut Binary, isa: Isa, start: u64) -> Option<Self> {
        let text = binary.elf.section(".text")?.addresses();
        let later = binary.symbols().all().map(|symbol| symbol.address).filter(|&at| at > start);
        let end = later.fold(text.end, u64::min);
        let size =
            end.checked_sub(start).filter(|&size| text.contains(&start) && size <= LARGEST)?;
        let code = binary.elf.bytes_from(start)?.slice(0, size)?;
        let body =
            Self { start, code, name: None, is_code: true, is_go: false, is_unbounded: true };
        let (mut reached, mut first_called) = (start, end);
        for step in body.sweep(isa, start) {
            reached = step.end();
            if let Kind::Call(Some(target)) = step.kind
                && target > start
            {
                first_called = first_called.min(target);
            }
        }
        let code = body.code.slice(0, first_called - start).filter(|_| reached == end)?;
        Some(Self { code, ..body })
    }

    pub(super) fn end(&self) -> u64 {
        self.start.saturating_add(self.code.len() as u64)
    }

    pub(super) fn holds(&self, address: u64) -> bool {
        (self.start..self.end()).contains(&address)
    }

    pub(super) fn step(&self, isa: Isa, address: u64) -> Option<Step> {
        isa.decode(&self.code, usize::try_from(address.checked_sub(self.start)?).ok()?, address)
    }

    /// What follows `from`, if all of it is instructions.
    pub(super) fn sweep(&self, isa: Isa, from: u64) -> impl Iterator<Item = Step> {
        std::iter::successors(self.step(isa, from), move |step| self.step(isa, step.end()))
    }

    pub(super) fn boundaries(&self, isa: Isa) -> FxHashSet<u64> {
        self.sweep(isa, self.start).map(|step| step.address).collect()
    }

    /// The function that its name says it was split from.
    pub(super) fn owner(&self) -> Option<&str> {
        let name = self.name.as_deref().filter(|_| !self.is_go)?;
        name.strip_suffix(".cold").or_else(|| {
            let (owner, number) = name.rsplit_once(".cold.").or(name.rsplit_once(".__part."))?;
            number.parse::<u32>().is_ok().then_some(owner)
        })
    }

    pub(super) fn is_fragment(&self) -> bool {
        self.owner().is_some()
    }

    /// Where the unwinder resumes it for a `catch` or a destructor. `None` if its table cannot be read.
    pub(super) fn landing_pads(&self, binary: &mut Binary) -> Option<Vec<u64>> {
        const OMITTED: u8 = 0xff;
        let extent = binary.eh_frame().and_then(|frames| frames.extent(self.start));
        let Some((range, Some(table))) = extent else { return Some(Vec::new()) };
        let bytes = binary.elf.bytes_from(table)?;
        let mut table = EndianSlice::new(&bytes, LittleEndian);
        if table.read_u8().ok()? != OMITTED {
            return None;
        }
        if table.read_u8().ok()? != OMITTED {
            table.read_uleb128().ok()?;
        }
        let (encoding, length) = (table.read_u8().ok()?, table.read_uleb128().ok()?);
        let (mut sites, mut pads) = (table.split(usize::try_from(length).ok()?).ok()?, Vec::new());
        while !sites.is_empty() {
            let mut field = || match gimli::DwEhPe(encoding) {
                gimli::DW_EH_PE_uleb128 => sites.read_uleb128().ok(),
                gimli::DW_EH_PE_udata4 => sites.read_u32().ok().map(u64::from),
                _ => None,
            };
            let (_start, _length, pad) = (field()?, field()?, field()?);
            pads.extend(range.start.checked_add(pad).filter(|_| pad != 0));
            sites.read_uleb128().ok()?;
        }
        Some(pads)
    }
}

/// What the loader writes into a file.
pub(crate) struct Linkage {
    /// The slot that each stub of the procedure linkage table jumps through.
    stubs: FxHashMap<u64, u64>,
    imports: FxHashMap<u64, plt::Target>,
    pointers: FxHashMap<u64, u64>,
    pub(super) patches: Patches,
}

impl Linkage {
    pub(crate) fn read(elf: &Elf) -> Self {
        Self {
            stubs: plt::stubs(elf).into_iter().map(|(address, _, slot)| (address, slot)).collect(),
            imports: plt::targets(elf),
            pointers: plt::pointers(elf),
            patches: Patches::read(elf),
        }
    }

    /// The pointer at `address`, in the file's own addresses.
    pub(super) fn pointer(&self, elf: &Elf, address: u64) -> Option<u64> {
        self.pointers.get(&address).copied().or_else(|| elf.word(&elf.bytes_from(address)?))
    }

    /// Where a jump through `slot` leads, unless the program can change that.
    pub(super) fn through_slot(&self, elf: &Elf, slot: u64) -> Option<Destination> {
        match self.imports.get(&slot) {
            Some(plt::Target::Named { name, is_weak }) => {
                let import = if *is_weak { Destination::WeakImport } else { Destination::Import };
                Some(import(String::from_utf8_lossy(name).into_owned()))
            }
            Some(plt::Target::Chosen(resolver)) => Some(Destination::Chosen(*resolver)),
            None => {
                elf.section(".got").filter(|got| got.addresses().contains(&slot))?;
                self.pointer(elf, slot).map(Destination::Address)
            }
        }
    }

    /// Where a jump to `address` leads, if that is a stub.
    pub(super) fn through_stub(&self, elf: &Elf, address: u64) -> Option<Destination> {
        let mut sections = plt::SECTIONS.iter().filter_map(|name| elf.section(name));
        sections.find(|section| section.addresses().contains(&address))?;
        let slot = self.stubs.get(&address);
        Some(slot.and_then(|&slot| self.through_slot(elf, slot)).unwrap_or(Destination::Unknown))
    }
}
