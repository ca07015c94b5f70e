//! Symbol tables, merged and sorted by address.

use std::cmp::Reverse;

use goblin::container::Ctx;
use goblin::elf::{Sym, Symtab};
use rustc_hash::FxHashMap;

use super::{Elf, consts, plt, split_c_string};
use crate::bytes::Bytes;
use crate::frame::Name;
use crate::go::{GoSection, GoTable};

/// A symbol table in its file.
pub(crate) struct RawTable {
    entries: Bytes,
    pub(crate) strings: Bytes,
    layout: Ctx,
}

impl RawTable {
    pub(crate) fn new(elf: &Elf, kind: u32) -> Option<Self> {
        let (entries, strings) = match elf.section_of_kind(kind) {
            Some(section) => {
                (elf.stored(section)?, elf.stored(elf.sections.get(section.link as usize)?)?)
            }
            None if kind == consts::SHT_DYNSYM && elf.sections.is_empty() => {
                Self::in_dynamic_segment(elf)?
            }
            None => return None,
        };
        Some(Self { entries, strings, layout: elf.layout })
    }

    /// A file without section headers still has what the loader needs. That gives no count of
    /// symbols, but GNU ld and mold put the strings right after them.
    fn in_dynamic_segment(elf: &Elf) -> Option<(Bytes, Bytes)> {
        let tags = elf.dynamic_tags();
        let value = |wanted: u64| tags.iter().find(|tag| tag.0 == wanted).map(|tag| tag.1);
        let start = value(consts::DT_SYMTAB)?;
        let followers = [
            consts::DT_STRTAB,
            consts::DT_VERSYM,
            consts::DT_VERNEED,
            consts::DT_VERDEF,
            consts::DT_HASH,
            consts::DT_GNU_HASH,
        ];
        let end =
            followers.into_iter().filter_map(value).filter(|&address| address > start).min()?;
        let strings =
            elf.bytes_from(value(consts::DT_STRTAB)?)?.slice(0, value(consts::DT_STRSZ)?)?;
        Some((elf.bytes_from(start)?.slice(0, end - start)?, strings))
    }

    pub(crate) fn entries(&self) -> Symtab<'_> {
        let count = self.entries.len() / Sym::size(self.layout.container);
        Symtab::parse(&self.entries, 0, count, self.layout).unwrap_or_default()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SymbolKind {
    Function,
    /// An IFUNC: the code at its address only chooses the real function.
    Indirect,
    PltEntry,
    Data,
}

#[derive(Clone, Copy)]
pub(crate) struct Symbol {
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) kind: SymbolKind,
    name: u32,
    strings: u8,
    binding: u8,
    /// Assembly labels have no size. Until the table is sorted, theirs reaches to their section's end.
    pub(crate) is_sized: bool,
    /// It has no type, and so may mark data among the code.
    #[cfg_attr(not(feature = "disassemble"), allow(dead_code))]
    pub(crate) is_label: bool,
}

impl Symbol {
    fn end(&self) -> u64 {
        self.address.saturating_add(self.size)
    }
}

#[derive(Default)]
pub(crate) struct SymbolTable {
    strings: Vec<Bytes>,
    /// One symbol for each address.
    by_address: Vec<Symbol>,
    /// The other names of those addresses, and labels inside functions.
    aliases: Vec<Symbol>,
    names: FxHashMap<usize, Name>,
    heap_bytes: usize,
}

impl SymbolTable {
    /// Merges the symbols of `files`. The PLT is read from `code`.
    pub(crate) fn new(code: &Elf, files: &[&Elf]) -> Self {
        let mut table = Self::default();
        let mut symbols = Vec::new();
        for elf in files {
            for raw in [consts::SHT_SYMTAB, consts::SHT_DYNSYM]
                .into_iter()
                .filter_map(|kind| RawTable::new(elf, kind))
            {
                let entries = raw.entries().iter().skip(1);
                symbols.extend(
                    entries.filter_map(|entry| adopt(elf, &raw, &entry, table.strings.len() as u8)),
                );
                table.strings.push(raw.strings);
            }
        }
        if files.iter().all(|elf| !elf.has_symtab()) {
            table.add_go(code, &mut symbols);
        }
        symbols.sort_unstable_by_key(|symbol| symbol.address);
        table.add_plt(code, &mut symbols);
        table.choose(symbols);
        table
    }

    /// A stripped Go program still names its functions, for its own tracebacks.
    fn add_go(&mut self, code: &Elf, symbols: &mut Vec<Symbol>) {
        let Some(section) = GoSection::find(code) else { return };
        let functions = section.table().into_iter().flat_map(GoTable::functions);
        symbols.extend(functions.filter(|function| function.size > 0).filter_map(|function| {
            Some(Symbol {
                address: function.address,
                size: function.size,
                kind: SymbolKind::Function,
                name: function.name_offset.try_into().ok()?,
                strings: self.strings.len() as u8,
                binding: consts::STB_GLOBAL,
                is_sized: true,
                is_label: false,
            })
        }));
        self.strings.push(section.bytes);
    }

    fn add_plt(&mut self, code: &Elf, symbols: &mut Vec<Symbol>) {
        let ifunc_name = |resolver: u64| {
            let here = &symbols[symbols.partition_point(|symbol| symbol.address < resolver)..];
            let here = here.iter().take_while(|symbol| symbol.address == resolver);
            let best = here.min_by_key(|symbol| {
                (symbol.kind != SymbolKind::Indirect, self.raw_name(symbol).len())
            });
            best.map(|symbol| self.raw_name(symbol).to_vec())
        };
        let entries = plt::entries(code, ifunc_name);
        // mold names its PLT entries `puts$plt`, without a size; ours are sized, and so they win.
        let mut strings = Vec::new();
        for entry in entries {
            let Ok(name) = u32::try_from(strings.len()) else { break };
            strings.extend_from_slice(&entry.target);
            strings.extend_from_slice(b"@plt\0");
            let (strings, binding) = (self.strings.len() as u8, consts::STB_GLOBAL);
            symbols.push(Symbol {
                address: entry.address,
                size: entry.size,
                kind: SymbolKind::PltEntry,
                name,
                strings,
                binding,
                is_sized: true,
                is_label: false,
            });
        }
        self.heap_bytes += strings.len();
        self.strings.push(strings.into());
        symbols.sort_by_key(|symbol| symbol.address);
    }

    /// Of several names for one address we show the one that perf shows, so that reports compare.
    fn choose(&mut self, symbols: Vec<Symbol>) {
        let (mut chosen, mut aliases) = (Vec::<Symbol>::with_capacity(symbols.len()), Vec::new());
        let mut sized_end = 0;
        for group in symbols.chunk_by(|a, b| a.address == b.address) {
            let rank = |&index: &usize| {
                let (symbol, name) = (&group[index], self.raw_name(&group[index]));
                let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
                let (weak, global) =
                    (symbol.binding == consts::STB_WEAK, symbol.binding == consts::STB_GLOBAL);
                (
                    !symbol.is_sized,
                    weak,
                    !global,
                    underscores,
                    Reverse(name.len()),
                    symbol.strings,
                    symbol.name,
                )
            };
            let best =
                if group.len() == 1 { 0 } else { (0..group.len()).min_by_key(rank).unwrap_or(0) };
            let symbol = group[best];
            if !symbol.is_sized && symbol.address < sized_end {
                aliases.extend_from_slice(group);
                continue;
            }
            aliases.extend(group[..best].iter().chain(&group[best + 1..]));
            if let Some(previous) = chosen.last_mut().filter(|previous| !previous.is_sized) {
                previous.size = previous.size.min(symbol.address - previous.address);
            }
            if symbol.is_sized {
                sized_end = sized_end.max(symbol.end());
            }
            chosen.push(symbol);
        }
        chosen.shrink_to_fit();
        self.heap_bytes += (chosen.len() + aliases.capacity()) * size_of::<Symbol>();
        (self.by_address, self.aliases) = (chosen, aliases);
    }

    pub(crate) fn raw_name(&self, symbol: &Symbol) -> &[u8] {
        split_c_string(
            self.strings[usize::from(symbol.strings)]
                .get(symbol.name as usize..)
                .unwrap_or_default(),
        )
        .0
    }

    /// The symbol that covers `address`. An address in a gap has none: the nearest name would be wrong.
    pub(crate) fn find(&mut self, address: u64) -> Option<(Symbol, Name)> {
        let after = self.by_address.partition_point(|symbol| symbol.address <= address);
        // Hand-written assembly nests one function in another, but never many.
        let index = (after.saturating_sub(4)..after)
            .rev()
            .find(|&index| address < self.by_address[index].end())?;
        let symbol = self.by_address[index];
        if let Some(name) = self.names.get(&index) {
            return Some((symbol, name.clone()));
        }
        let name = Name::new(self.raw_name(&symbol));
        self.heap_bytes += name.raw.len() + name.shown.len() + 80;
        self.names.insert(index, name.clone());
        Some((symbol, name))
    }

    /// Every symbol, aliases included, in no order.
    pub(crate) fn all(&self) -> impl Iterator<Item = Symbol> {
        let sized = |alias: &Symbol| {
            let shown =
                self.by_address.binary_search_by_key(&alias.address, |symbol| symbol.address);
            let size = if alias.is_sized {
                alias.size
            } else {
                shown.map_or(0, |index| self.by_address[index].size)
            };
            Symbol { size, ..*alias }
        };
        self.by_address.iter().copied().chain(self.aliases.iter().map(sized))
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }
}

/// `None` for an entry that names no code or data of this file.
fn adopt(elf: &Elf, raw: &RawTable, entry: &Sym, strings: u8) -> Option<Symbol> {
    let index = entry.st_shndx as u32;
    if index == consts::SHN_UNDEF || (index >= consts::SHN_LORESERVE && index != consts::SHN_XINDEX)
    {
        return None;
    }
    let section = elf.sections.get(entry.st_shndx).filter(|_| index != consts::SHN_XINDEX);
    // An object file's sections all start at 0, so only one of them can be given names.
    if elf.is_relocatable && *section?.name != *b".text" {
        return None;
    }
    // Arm's `$x` and `$d` mark code and data, and `.L` labels are the assembler's own.
    let is_label =
        || !matches!(raw.strings.get(entry.st_name..), Some([b'$', ..] | [b'.', b'L', ..]));
    let kind = match entry.st_type() {
        consts::STT_FUNC => SymbolKind::Function,
        consts::STT_GNU_IFUNC => SymbolKind::Indirect,
        consts::STT_NOTYPE if section?.is_code() && is_label() => SymbolKind::Function,
        consts::STT_OBJECT if entry.st_size != 0 => SymbolKind::Data,
        _ => return None,
    };
    // The low bit of a 32-bit Arm function's address says that it is Thumb code.
    let is_thumb = elf.machine == consts::EM_ARM && kind != SymbolKind::Data;
    let address = entry.st_value & !u64::from(is_thumb);
    let size = if entry.st_size != 0 {
        entry.st_size
    } else {
        section?.addresses().end.checked_sub(address)?
    };
    let symbol = Symbol {
        address,
        size,
        kind,
        name: entry.st_name as u32,
        strings,
        binding: entry.st_bind(),
        is_sized: entry.st_size != 0,
        is_label: entry.st_type() == consts::STT_NOTYPE,
    };
    (entry.st_name != 0 && size != 0).then_some(symbol)
}
