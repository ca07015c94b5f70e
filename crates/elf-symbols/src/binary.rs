//! One ELF file with its debug files.

use std::path::{Path, PathBuf};

use crate::demangle::{demangle, demangle_full};
use crate::dwarf::{DebugInfo, Early};
use crate::elf::symbols::{Symbol, SymbolKind, SymbolTable};
use crate::elf::{Elf, sdt};
use crate::frame::{Detail, Frame, Name};
use crate::go::{GoSection, GoTable};
use crate::notices::Notices;
use crate::unwind::{CallFrames, Guidance, Rule};
use crate::{Arch, BuildId, DebugSearch, Error, FileKind, Frames, Notice, SdtProbe};

/// An ELF file, for questions about its addresses and functions.
///
/// Opening reads only the headers. Debug files are found, and tables built, when first needed.
/// Addresses are the file's own virtual addresses, as `nm` and `addr2line` use them.
///
/// ```
/// let mut binary = perfscope_symbols::Binary::open("/proc/self/exe")?;
/// let main = binary.functions_named("main").remove(0);
/// assert_eq!(binary.resolve(main.address).function().name(), Some("main"));
/// # Ok::<(), perfscope_symbols::Error>(())
/// ```
pub struct Binary {
    pub(crate) elf: Elf,
    /// Where the file was, which is where its debug files are looked for.
    path: PathBuf,
    pub(crate) search: DebugSearch,
    pub(crate) notices: Notices,
    parsed: Parsed,
}

impl std::fmt::Debug for Binary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Binary").finish_non_exhaustive()
    }
}

/// Everything that can be made again from the file. The outer `None`s mean "not yet looked for".
#[derive(Default)]
struct Parsed {
    debug_file: Option<Option<Elf>>,
    symbols: Option<SymbolTable>,
    dwarf: Option<Option<DebugInfo>>,
    early_dwarf: Option<Option<Early>>,
    eh_frame: Option<Option<CallFrames>>,
    debug_frame: Option<Option<CallFrames>>,
    go: Option<Option<GoSection>>,
    #[cfg(feature = "disassemble")]
    linkage: Option<crate::flow::Linkage>,
    scratch: Vec<Frame>,
}

/// A function in a symbol table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Function {
    /// The demangled name, without C++ parameters.
    pub name: String,
    /// The name as the file has it.
    pub raw_name: String,
    /// The virtual address of its first instruction.
    pub address: u64,
    /// Its length in bytes.
    pub size: u64,
    /// The offset in the file of its first instruction, which a uprobe takes.
    pub file_offset: Option<u64>,
    /// Whether it is an IFUNC, such as `memcpy`: the code here runs once, to choose the real function.
    pub is_indirect: bool,
}

impl Binary {
    /// Opens a file, and will look for its debug files in the [usual places](DebugSearch::default).
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(path, DebugSearch::default())
    }

    /// Opens a file, and will look for its debug files where `search` says.
    pub fn open_with(path: impl AsRef<Path>, search: DebugSearch) -> Result<Self, Error> {
        Ok(Self::new(Elf::open(path.as_ref())?, path.as_ref(), search))
    }

    /// Reads an image held in memory. Its debug files are looked for by build id.
    pub fn from_bytes(image: Vec<u8>, search: DebugSearch) -> Result<Self, Error> {
        let path = Path::new("[memory]");
        Ok(Self::new(Elf::parse(image.into(), path)?, path, search))
    }

    /// Finds a build by its id alone: its executable, or else its debug file.
    pub fn find(build_id: BuildId, search: DebugSearch) -> Option<Self> {
        let mut notices = Notices::default();
        let elf = search
            .executable(build_id, &mut notices)
            .or_else(|| search.debug_file_by_id(build_id, &mut notices))?;
        let path = elf.path.clone();
        let mut binary = Self::new(elf, &path, search);
        binary.notices.extend(notices.take());
        Some(binary)
    }

    pub(crate) fn new(elf: Elf, path: &Path, search: DebugSearch) -> Self {
        let mut notices = Notices::default();
        if let Some(damage) = elf.damage {
            notices.add(Notice::new(
                "binary_damaged",
                format!("{}: {damage}, so names may be missing", path.display()),
            ));
        }
        Self { elf, path: path.to_owned(), search, notices, parsed: Parsed::default() }
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its build id, if it has one.
    pub fn build_id(&self) -> Option<BuildId> {
        self.elf.build_id
    }

    /// Its instruction set.
    pub fn arch(&self) -> Arch {
        self.elf.arch()
    }

    /// Whether its addresses have 64 bits.
    pub fn is_64_bit(&self) -> bool {
        self.elf.is_64
    }

    /// What this file is good for, leaving its debug files aside.
    pub fn kinds(&self) -> Vec<FileKind> {
        FileKind::of(&self.elf)
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.elf.bytes
    }

    /// Whether this file itself has a full symbol table.
    pub fn has_symbol_table(&self) -> bool {
        self.elf.has_symtab()
    }

    /// Whether this file itself has DWARF.
    pub fn has_dwarf(&self) -> bool {
        self.elf.has_dwarf()
    }

    /// Whether the file has been cut or rewritten since it was opened.
    pub fn has_changed(&self) -> bool {
        !self.elf.is_intact()
    }

    /// What is wrong with the file, if it is damaged, or was cut or rewritten after it was opened.
    pub fn damage(&self) -> Option<&'static str> {
        self.elf.damage.or((!self.elf.is_intact()).then_some("it was changed while in use"))
    }

    /// The same open file, for another thread. It outlasts the file's name, and has no tables yet.
    #[must_use]
    #[doc(hidden)]
    pub fn share(&self) -> Self {
        Self::new(self.elf.clone(), &self.path, self.search.clone())
    }

    /// The virtual address of a byte of the file, if a segment loads it.
    pub fn address_of_offset(&self, file_offset: u64) -> Option<u64> {
        self.elf.address_of_offset(file_offset)
    }

    /// The offset in the file of a virtual address.
    pub fn offset_of_address(&self, address: u64) -> Option<u64> {
        self.elf.offset_of_address(address)
    }

    /// The separate debug file in use, if the file needs one and one was found.
    pub fn debug_file(&mut self) -> Option<&Path> {
        self.debug_elf().map(|elf| &*elf.path)
    }

    /// The function, inlined functions and source lines at an address.
    pub fn resolve(&mut self, address: u64) -> Frames {
        self.frames(address, Detail { inlines: true, lines: true })
    }

    /// [`resolve`](Self::resolve) for many addresses, with the answers in their order. Scattered
    /// addresses are much faster this way, as the tables are walked from end to end.
    pub fn resolve_all(&mut self, addresses: &[u64]) -> Vec<Frames> {
        let mut sorted: Vec<(u64, usize)> = addresses.iter().copied().zip(0..).collect();
        sorted.sort_unstable();
        let mut answers = vec![Frames::unknown(); addresses.len()];
        for same in sorted.chunk_by(|a, b| a.0 == b.0) {
            let frames = self.resolve(same[0].0);
            same.iter().for_each(|&(_, index)| answers[index] = frames.clone());
        }
        answers
    }

    /// Only the real function at an address, which is much cheaper than [`resolve`](Self::resolve).
    pub fn function_at(&mut self, address: u64) -> Option<Function> {
        let (symbol, _) =
            self.symbols().find(address).filter(|(symbol, _)| symbol.kind != SymbolKind::Data)?;
        self.describe(vec![symbol]).pop()
    }

    /// Every function, aliases included, in order of address.
    pub fn functions(&mut self) -> Vec<Function> {
        self.functions_where(|_| true)
    }

    /// The functions of one name, in order of address. Overloads, static functions and symbol
    /// versions can make several. The name may be mangled, or demangled with or without parameters.
    pub fn functions_named(&mut self, name: &str) -> Vec<Function> {
        // Demangling is slow, and a mangled name always holds its identifiers as they are.
        let mut identifiers = name.split(['(', '<']).next().unwrap_or(name).split("::");
        let is_literal =
            |part: &&str| part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let hint = identifiers
            .by_ref()
            .last()
            .filter(|part| is_literal(part) && !name.starts_with("std::"))
            .unwrap_or_default();
        let mut found = self.functions_where(|raw| {
            let unversioned = raw.split('@').next().unwrap_or(raw);
            let is_demangled =
                || demangle(unversioned) == name || demangle_full(unversioned) == name;
            raw == name || unversioned == name || (raw.contains(hint) && is_demangled())
        });
        found.dedup_by_key(|function| function.address);
        found
    }

    fn functions_where(&mut self, wanted: impl Fn(&str) -> bool) -> Vec<Function> {
        let table = self.symbols();
        let functions = table
            .all()
            .filter(|symbol| matches!(symbol.kind, SymbolKind::Function | SymbolKind::Indirect));
        let symbols = functions
            .filter(|symbol| wanted(&String::from_utf8_lossy(table.raw_name(symbol))))
            .collect();
        let mut functions = self.describe(symbols);
        functions.sort_unstable_by(|a, b| (a.address, &a.raw_name).cmp(&(b.address, &b.raw_name)));
        functions.dedup();
        functions
    }

    fn describe(&self, symbols: Vec<Symbol>) -> Vec<Function> {
        let describe = |symbol: Symbol| {
            let raw_name = String::from_utf8_lossy(self.parsed.symbols.as_ref()?.raw_name(&symbol))
                .into_owned();
            Some(Function {
                name: demangle(&raw_name).into_owned(),
                raw_name,
                address: symbol.address,
                size: symbol.size,
                file_offset: self.elf.offset_of_address(symbol.address),
                is_indirect: symbol.kind == SymbolKind::Indirect,
            })
        };
        symbols.into_iter().filter_map(describe).collect()
    }

    /// The address of a function or variable, by the name that the file has for it.
    pub fn symbol_address(&mut self, raw_name: &str) -> Option<u64> {
        self.symbol_range(raw_name).map(|range| range.start)
    }

    /// The addresses that a function or variable takes up, by the name that the file has for it.
    pub fn symbol_range(&mut self, raw_name: &str) -> Option<std::ops::Range<u64>> {
        let table = self.symbols();
        table
            .all()
            .find(|symbol| table.raw_name(symbol) == raw_name.as_bytes())
            .map(|symbol| symbol.address..symbol.address.saturating_add(symbol.size))
    }

    /// Its table of Go functions, if Go 1.18 or later built it.
    pub fn go_table(&mut self) -> Option<GoTable<'_>> {
        self.parsed.go.get_or_insert_with(|| GoSection::find(&self.elf)).as_ref()?.table()
    }

    /// The sites of its static probes.
    pub fn sdt_probes(&self) -> Vec<SdtProbe> {
        sdt::probes(&self.elf)
    }

    /// What the user should know, such as that a debug file is damaged. Each is given once.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.notices.take()
    }

    pub(crate) fn frames(&mut self, address: u64, detail: Detail) -> Frames {
        let symbol = self.symbols().find(address);
        let mut frames = std::mem::take(&mut self.parsed.scratch);
        frames.push(symbol.map_or_else(Frame::default, |(symbol, name)| {
            Frame::named(name, address - symbol.address)
        }));
        if !self.describe_go(address, detail, &mut frames) && (detail.inlines || detail.lines) {
            self.load_dwarf();
            if let Some(Some(dwarf)) = &mut self.parsed.dwarf {
                dwarf.describe(address, detail, &mut frames, &mut self.notices);
            }
        }
        if !self.check_intact() {
            frames.clear();
        }
        let found = Frames::take(&mut frames);
        self.parsed.scratch = frames;
        found
    }

    /// Puts the calls that Go has inlined before the real function, and says whether `address` is in Go code.
    /// They cost little, and the hot function is usually one of them, so `detail` does not leave them out.
    fn describe_go(&mut self, address: u64, detail: Detail, frames: &mut Vec<Frame>) -> bool {
        let calls = self.go_table().map(|table| table.calls_at(address));
        let Some(mut calls) = calls.map(Iterator::peekable) else { return false };
        let Some(real) = calls.peek().and_then(|_| frames.pop()) else { return false };
        frames.extend(calls.map(|call| {
            let source = call.source.filter(|_| detail.lines);
            let name = real.name.clone().filter(|_| !call.is_inlined);
            Frame {
                name: name.or_else(|| Some(Name::new(call.name))),
                file: source.map(|(file, _)| String::from_utf8_lossy(file).into()),
                line: source.map_or(0, |(_, line)| line),
                inlined: call.is_inlined,
                is_go: true,
                ..real.clone()
            }
        }));
        true
    }

    fn load_dwarf(&mut self) {
        if self.parsed.dwarf.is_none() {
            let elf = self.debug_elf().cloned().unwrap_or_else(|| self.elf.clone());
            let early = self.parsed.early_dwarf.take().flatten();
            let early = early.and_then(|early| early.finish(&elf, &mut self.notices));
            let load = || DebugInfo::new(&elf, &self.path, &self.search, &mut self.notices);
            self.parsed.dwarf = Some(early.unwrap_or_else(|| elf.has_dwarf().then(load).flatten()));
        }
    }

    /// Says that its DWARF will be needed, and returns whether that started a thread.
    pub(crate) fn expect_dwarf(&mut self) -> bool {
        let is_news = self.parsed.dwarf.is_none() && self.parsed.early_dwarf.is_none();
        is_news
            && self.go_table().is_none()
            && self
                .parsed
                .early_dwarf
                .insert(Early::start(&self.elf, &self.path, &self.search))
                .is_some()
    }

    /// Whatever was read from a file that has been rewritten is another build's, so it is dropped.
    fn check_intact(&mut self) -> bool {
        let debug_file = self.parsed.debug_file.as_ref().and_then(Option::as_ref);
        let changed =
            [Some(&self.elf), debug_file].into_iter().flatten().find(|elf| !elf.is_intact());
        if let Some(elf) = changed {
            self.notices.add(Notice::new(
                "binary_changed",
                format!(
                    "{} was cut or overwritten while in use, so its names are lost",
                    elf.path.display()
                ),
            ));
        }
        changed.is_none()
    }

    pub(crate) fn eh_frame(&mut self) -> Option<&mut CallFrames> {
        self.parsed.eh_frame.get_or_insert_with(|| CallFrames::eh_frame(&self.elf)).as_mut()
    }

    #[cfg(feature = "disassemble")]
    pub(crate) fn linkage(&mut self) -> (&crate::flow::Linkage, &Elf) {
        (
            self.parsed.linkage.get_or_insert_with(|| crate::flow::Linkage::read(&self.elf)),
            &self.elf,
        )
    }

    /// Fills `rule` with the way to the caller of the code at `address`.
    pub(crate) fn unwind_rule(
        &mut self,
        address: u64,
        is_exact: bool,
        rule: &mut Rule,
    ) -> Guidance {
        let mut found = self.tabled_rule(address, rule);
        if found.is_none() && is_exact && self.elf.is_tail_call(address) {
            rule.set_frameless(self.elf.arch());
            found = Some(Guidance::Rule(()));
        }
        let found = found.or_else(|| self.derived_rule(address, is_exact, rule));
        if !self.check_intact() {
            return Guidance::NoRule;
        }
        found.unwrap_or_else(|| {
            let text = format!(
                "{} has code with no unwind table; if that keeps no frame pointer, its caller is missing from stacks",
                self.path.display()
            );
            self.notices.add(Notice::new("unwind_table_missing", text));
            Guidance::NoRule
        })
    }

    #[cfg(feature = "disassemble")]
    fn derived_rule(&mut self, address: u64, is_exact: bool, rule: &mut Rule) -> Option<Guidance> {
        let function = self.function_at(address);
        rule.derive(&self.elf, function, address, is_exact)
    }

    #[cfg(not(feature = "disassemble"))]
    fn derived_rule(
        &mut self,
        _address: u64,
        _is_exact: bool,
        _rule: &mut Rule,
    ) -> Option<Guidance> {
        None
    }

    fn tabled_rule(&mut self, address: u64, rule: &mut Rule) -> Option<Guidance> {
        if self.eh_frame().is_some_and(|frames| frames.rule(address, rule)) {
            return Some(Guidance::Rule(()));
        }
        let go = self.parsed.go.get_or_insert_with(|| GoSection::find(&self.elf));
        let go = go.as_ref().and_then(|section| rule.of_go(&self.elf, section.table()?, address));
        if go.is_some() || rule.recognize(&self.elf, address) {
            return go.or(Some(Guidance::Rule(())));
        }
        if self.parsed.debug_frame.is_none() {
            let own = CallFrames::debug_frame(&self.elf);
            // Samples are waiting, so this is no time for a download.
            let debug_file =
                || self.search.offline().debug_file(&self.elf, &self.path, &mut Notices::default());
            self.parsed.debug_frame = Some(own.or_else(|| CallFrames::debug_frame(&debug_file()?)));
        }
        let debug_frame = self.parsed.debug_frame.as_mut().and_then(Option::as_mut);
        debug_frame?.rule(address, rule).then_some(Guidance::Rule(()))
    }

    pub(crate) fn debug_elf(&mut self) -> Option<&Elf> {
        let find = || {
            let found = (!self.elf.has_dwarf())
                .then(|| self.search.debug_file(&self.elf, &self.path, &mut self.notices))??;
            if let Some(damage) = found.damage {
                self.notices.add(Notice::new(
                    "binary_damaged",
                    format!("{}: {damage}, so names may be missing", found.path.display()),
                ));
            }
            Some(found)
        };
        self.parsed.debug_file.get_or_insert_with(find).as_ref()
    }

    pub(crate) fn symbols(&mut self) -> &mut SymbolTable {
        if self.parsed.symbols.is_none() {
            // A file that has its symbols is not worth a search, let alone a download.
            let mut extra = if self.elf.has_symtab() {
                None
            } else {
                self.debug_elf().filter(|elf| elf.has_symtab()).cloned()
            };
            if extra.is_none() && !self.elf.has_symtab() {
                extra = self
                    .elf
                    .mini_debug_info()
                    .map_err(|error| {
                        self.notices.add(Notice::new("debug_info_unusable", error.to_string()))
                    })
                    .ok()
                    .flatten();
            }
            let files: Vec<&Elf> = extra.iter().chain([&self.elf]).collect();
            self.parsed.symbols = Some(SymbolTable::new(&self.elf, &files));
        }
        self.parsed.symbols.get_or_insert_default()
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        let frames =
            [&self.parsed.eh_frame, &self.parsed.debug_frame].into_iter().flatten().flatten();
        let dwarf = self.parsed.dwarf.iter().flatten().map(DebugInfo::heap_bytes).sum::<usize>();
        dwarf
            + self.parsed.symbols.as_ref().map_or(0, SymbolTable::heap_bytes)
            + frames.map(CallFrames::heap_bytes).sum::<usize>()
    }

    /// Frees all tables, but keeps hold of the file.
    pub(crate) fn release(&mut self) {
        self.parsed = Parsed::default();
    }
}
