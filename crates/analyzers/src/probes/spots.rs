//! From a place in the source or the symbol table to the instructions that get a breakpoint.

use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::variables::{KernelTypes, Scope, Site};
use perfscope_symbols::{Binary, Function};
use perfscope_tracefs::glob_match;

use super::image::Image;
use super::machine::{Convention, Machine};
use super::resolve::MAX_PLACES;
use super::spec::Place;

/// One instruction.
#[derive(Clone, Debug)]
pub(super) struct Spot {
    /// In the file. A kernel function that is known only by name has none.
    pub(super) address: Option<u64>,
    /// The symbol that holds it, or else its address, and how far in it is.
    pub(super) symbol: String,
    pub(super) offset: u64,
    pub(super) site: Option<Site>,
    pub(super) convention: Convention,
}

impl Spot {
    pub(super) fn is_inlined(&self) -> bool {
        self.site.as_ref().is_some_and(|site| site.is_inlined)
    }

    /// Whether the arguments are where a call leaves them. A clone such as `f.isra.0` has its own order.
    pub(super) fn is_call(&self) -> bool {
        let is_clone =
            [".isra.", ".constprop.", ".part.", ".cold", ".specialized.", ".argelim", ".argprom"]
                .iter()
                .any(|mark| self.symbol.contains(mark));
        self.offset == 0 && !self.is_inlined() && !(is_clone && self.site.is_some())
    }

    pub(super) fn describe(&self) -> String {
        format!("{}+{}", perfscope_symbols::demangle(&self.symbol), self.offset)
    }
}

impl Image {
    /// The instructions of a place. Without `wants_types`, DWARF is read only if the place needs it.
    pub(super) fn spots(&mut self, place: &Place, wants_types: bool) -> Result<Vec<Spot>> {
        match place {
            Place::Function { name, file, line: 0 } => self.entries(name, file.as_deref()),
            Place::Function { name, file, line } => {
                self.relative_line(name, file.as_deref(), *line)
            }
            Place::Line { file, line } => self.line(file, *line, |_| true),
            Place::Offset { symbol, offset } => self.offsets(symbol, *offset, wants_types),
            Place::Address(address) if self.binary.is_none() => Ok(vec![Spot {
                address: None,
                symbol: format!("{address:#x}"),
                offset: 0,
                site: None,
                convention: Convention::C,
            }]),
            Place::Address(address) => Ok(vec![self.spot_by_hand(*address, wants_types)?]),
            Place::Static { .. } => Err(Error::usage("a static probe has no variables or lines")),
        }
    }

    pub(super) fn scope(&self, spot: &Spot) -> Result<Option<Scope<'_>>> {
        match (&spot.site, &self.program, &self.kernel_types) {
            (Some(site), Some(program), _) => {
                program.scope(site, spot.is_call()).map(Some).map_err(Error::input)
            }
            (None, _, Some(types)) if spot.offset == 0 => Ok(types.scope(&spot.symbol)),
            _ => Ok(None),
        }
    }

    pub(super) fn after_prologue(&self, spot: &Spot) -> Option<Spot> {
        let site = spot.site.as_ref().filter(|_| spot.offset == 0)?;
        let later = self.program.as_ref()?.after_prologue(site)?;
        let offset = later.address - site.address;
        Some(Spot { address: Some(later.address), offset, site: Some(later), ..spot.clone() })
    }

    /// The place in the kernel's words.
    pub(super) fn location(&mut self, spot: &Spot) -> Result<String> {
        let Spot { symbol, offset, .. } = spot;
        match (spot.address, &self.user_path, &mut self.binary, &self.module) {
            (Some(address), Some(_), ..) => self.user_location(address),
            (_, _, _, Some(module)) => Ok(format!("{module}:{symbol}+{offset}")),
            // Static functions share names, but the distance from `_text` holds wherever the kernel is loaded.
            (Some(address), _, Some(binary), _) => match binary.symbol_address("_text") {
                Some(text) if binary.functions_named(symbol).len() != 1 => {
                    Ok(format!("_text+{}", address.wrapping_sub(text)))
                }
                _ => Ok(format!("{symbol}+{offset}")),
            },
            _ if *offset == 0 => Ok(symbol.clone()),
            _ => Ok(format!("{symbol}+{offset}")),
        }
    }

    pub(super) fn user_location(&self, address: u64) -> Result<String> {
        let offset = self.binary.as_ref().and_then(|binary| binary.offset_of_address(address));
        match self.user_path.as_ref().zip(offset) {
            Some((path, offset)) => Ok(format!("{}:{offset:#x}", path.text)),
            None => Err(Error::usage(format!("{} has no code at {address:#x}", self.title()))),
        }
    }

    /// A name with `*` or `?` is a pattern, unless a function has it, as `operator*` does.
    pub(super) fn is_pattern(&mut self, name: &str) -> bool {
        name.contains(['*', '?']) && self.functions_named(name).is_empty()
    }

    /// The functions that a pattern stands for.
    pub(super) fn expand(&mut self, name: &str) -> Result<Option<Vec<String>>> {
        if !self.is_pattern(name) {
            return Ok(None);
        }
        let mut names = self.function_names()?;
        names.retain(|other| !is_fragment(other) && glob_match(name.as_bytes(), other.as_bytes()));
        match names.len() {
            0 => Err(self.no_function(name)),
            1..=MAX_PLACES => Ok(Some(names)),
            count => Err(Error::usage(format!(
                "'{name}' matches {count} functions, and the most is {MAX_PLACES}; narrow it"
            ))),
        }
    }

    fn entries(&mut self, name: &str, file: Option<&str>) -> Result<Vec<Spot>> {
        if let Some(names) = self.expand(name)? {
            return self.real_functions(&names, true);
        }
        // BTF answers at once, where a kernel's DWARF takes seconds and is rarely installed.
        if self.binary.is_none() && file.is_none() {
            let found = self.kernel_function(name)?;
            self.module = self.module.take().or(self.types_module.clone());
            if found.as_ref().is_some_and(|spot| self.scope(spot).is_ok_and(|s| s.is_some()))
                || !self.load_dwarf()?
            {
                return found.map(|spot| vec![spot]).ok_or_else(|| self.no_function(name));
            }
        }
        let mut spots = self.copies(name)?;
        if let Some(file) = file {
            self.require_dwarf()?;
            let is_there = |site: &Site| std::path::Path::new(&site.file).ends_with(file);
            spots.retain(|spot| spot.site.as_ref().is_some_and(is_there));
            if spots.is_empty() {
                return Err(Error::usage(format!("no function '{name}' is defined in {file}")));
            }
        }
        if spots.is_empty() { Err(self.no_function(name)) } else { Ok(spots) }
    }

    /// Every copy that DWARF or the symbol table knows.
    pub(super) fn copies(&mut self, name: &str) -> Result<Vec<Spot>> {
        self.load_dwarf()?;
        let addresses = self.addresses_of(name)?;
        let mut spots = self.with_sites(name, &addresses)?;
        spots.retain(|spot| spot.is_inlined() || !is_fragment(&spot.symbol) || spot.symbol == name);
        Ok(spots)
    }

    fn with_sites(&mut self, name: &str, addresses: &[u64]) -> Result<Vec<Spot>> {
        let sites = self.program.as_ref().map(|program| program.entries(name, addresses));
        let sites = sites.transpose().map_err(Error::input)?.unwrap_or_default();
        let mut spots: Vec<_> = sites.into_iter().map(|s| self.spot(s.address, Some(s))).collect();
        for &address in addresses {
            if spots.iter().all(|spot| spot.address != Some(address)) {
                spots.push(self.spot(address, None));
            }
        }
        Ok(spots)
    }

    /// `names` are sorted.
    fn real_functions(&mut self, names: &[String], wants_types: bool) -> Result<Vec<Spot>> {
        if self.binary.is_none() {
            return names
                .iter()
                .filter_map(|name| self.kernel_function(name).transpose())
                .collect();
        }
        if wants_types || self.module.is_some() {
            self.load_dwarf()?;
        }
        let mut addresses = Vec::new();
        match &mut self.binary {
            Some(binary) if names.len() > 1 && self.module.is_none() => {
                let is_named = |f: &Function| {
                    names
                        .binary_search_by(|name| {
                            (**name).cmp(f.name.split('@').next().unwrap_or_default())
                        })
                        .is_ok()
                };
                let real = binary
                    .functions()
                    .into_iter()
                    .filter(|f| !f.is_indirect && !f.raw_name.ends_with("@plt"));
                addresses.extend(real.filter(is_named).map(|function| function.address));
            }
            _ => {
                for name in names {
                    addresses.extend(self.addresses_of(name)?);
                }
            }
        }
        let mut spots = self.with_sites("", &addresses)?;
        // A C++ function's later parts have its own name once they are demangled.
        spots.retain(|spot| !is_fragment(&spot.symbol) || names.contains(&spot.symbol));
        Ok(spots)
    }

    fn addresses_of(&mut self, name: &str) -> Result<Vec<u64>> {
        if let (Some(_), Some(program)) = (&self.module, &self.program) {
            let named = program.module_functions().filter(|(other, _)| *other == name);
            return Ok(named.map(|(_, address)| address).collect());
        }
        if self.module.is_some() {
            return Err(Error::usage(format!(
                "{} has no DWARF, so name the module and not its file",
                self.title()
            )));
        }
        let functions = self.functions_named(name);
        if functions.iter().any(|function| function.is_indirect) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "'{name}' only chooses a version for this CPU, once, and no call passes through it. Probe the versions, which the debug file names: '__{name}_*'"
                ),
            ));
        }
        Ok(functions.iter().map(|function| function.address).collect())
    }

    fn kernel_function(&mut self, name: &str) -> Result<Option<Spot>> {
        let module = self.module.clone();
        let mut found = self.kallsyms()?.named(name, module.as_deref());
        found.retain(|symbol| symbol.is_function);
        let owner = match &found[..] {
            [] => return Ok(None),
            [only] => only.module.map(str::to_owned),
            several => {
                let addresses: Vec<_> =
                    several.iter().map(|s| format!("0x{}", s.address)).collect();
                return Err(Error::usage(format!(
                    "{} kernel functions are called '{name}'; name the module, give the path of vmlinux, or probe one address: {}",
                    several.len(),
                    addresses.join(", ")
                )));
            }
        };
        // A module's types come with the kernel's, so they serve for both.
        if self.kernel_types.is_none() || owner.is_some() && self.types_module.is_none() {
            self.kernel_types = KernelTypes::running(owner.as_deref()).map_err(Error::input)?;
            self.types_module = owner;
        }
        Ok(Some(Spot {
            address: None,
            symbol: name.into(),
            offset: 0,
            site: None,
            convention: Convention::C,
        }))
    }

    fn offsets(&mut self, symbol: &str, offset: u64, wants_types: bool) -> Result<Vec<Spot>> {
        let mut spots = self.real_functions(&[symbol.into()], wants_types && offset == 0)?;
        if spots.is_empty() {
            return Err(self.no_function(symbol));
        }
        for spot in spots.iter_mut().filter(|_| offset != 0) {
            *spot = match spot.address {
                None => Spot { offset, ..spot.clone() },
                Some(start) => match self.spot(start.wrapping_add(offset), None) {
                    inside if inside.offset == offset => {
                        self.spot_by_hand(start + offset, wants_types)?
                    }
                    _ => {
                        return Err(Error::usage(format!(
                            "'{symbol}' ends before offset {offset}"
                        )));
                    }
                },
            };
        }
        Ok(spots)
    }

    /// An address that the user worked out.
    fn spot_by_hand(&mut self, address: u64, wants_types: bool) -> Result<Spot> {
        if let (true, Some(binary)) = (self.is_user(), &mut self.binary) {
            binary.check_instruction(address).map_err(|why| Error::usage(why.to_string()))?;
        }
        let has_dwarf = (wants_types || self.module.is_some()) && self.load_dwarf()?;
        let site = self.program.as_ref().filter(|_| has_dwarf).map(|p| p.site_at(address));
        Ok(self.spot(address, site.transpose().map_err(Error::input)?.flatten()))
    }

    fn relative_line(&mut self, name: &str, file: Option<&str>, line: u32) -> Result<Vec<Spot>> {
        let mut spots = Vec::new();
        for entry in self.definitions(name, file)? {
            let is_own = |site: &Site| site.function == entry.function;
            spots.extend(self.line(
                &entry.file,
                entry.function_line.saturating_add(line),
                is_own,
            )?);
        }
        Ok(spots)
    }

    /// One entry of each function of that name.
    pub(super) fn definitions(&mut self, name: &str, file: Option<&str>) -> Result<Vec<Site>> {
        if self.binary.is_none() && self.module.is_none() {
            self.module =
                self.kallsyms()?.named(name, None).first().and_then(|s| s.module).map(Into::into);
        }
        self.require_dwarf()?;
        let spots = if file.is_some() { self.entries(name, file)? } else { self.copies(name)? };
        let is_known = !spots.is_empty();
        let mut sites: Vec<_> = spots.into_iter().filter_map(|spot| spot.site).collect();
        let key = |site: &Site| (site.file.clone(), site.function_line, site.function.clone());
        sites.sort_by_key(key);
        sites.dedup_by_key(|site| key(site));
        match (sites.is_empty(), is_known) {
            (false, _) => Ok(sites),
            (true, false) => Err(self.no_function(name)),
            (true, true) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("source lines need DWARF, and {}", self.how_to_get_dwarf()),
            )),
        }
    }

    fn line(&mut self, file: &str, line: u32, is_own: impl Fn(&Site) -> bool) -> Result<Vec<Spot>> {
        let program = self.require_dwarf()?;
        let mut sites = program.lines(file, line..=line).map_err(Error::input)?;
        if !sites.iter().any(&is_own) {
            let all = program.lines(file, 1..=u32::MAX).map_err(Error::input)?;
            let nearest = all.iter().filter(|s| is_own(s)).min_by_key(|s| s.line.abs_diff(line));
            return Err(Error::usage(match nearest {
                Some(site) => format!(
                    "line {line} of {file} has no code of its own; the nearest is line {}, or {}:{}. `perfscope probe -L` shows them all",
                    site.line,
                    site.function,
                    site.line.saturating_sub(site.function_line)
                ),
                None => format!("{} has no code from {file}", self.title()),
            }));
        }
        // Another function that is declared no earlier is a sibling, such as another instance of a template.
        let declared = sites.iter().find(|site| is_own(site)).map(|site| site.function_line);
        sites.retain(|site| is_own(site) || Some(site.function_line) != declared);
        Ok(sites.into_iter().map(|site| self.spot(site.address, Some(site))).collect())
    }

    fn function_at(&mut self, address: u64) -> Option<Function> {
        self.binary.as_mut()?.function_at(address)
    }

    pub(super) fn spot(&mut self, address: u64, site: Option<Site>) -> Spot {
        let holder = match (&self.module, &self.program) {
            (Some(_), Some(program)) => {
                program.module_symbol_at(address).map(|(name, offset)| (name.to_owned(), offset))
            }
            _ => self.function_at(address).map(|f| (f.raw_name, address.wrapping_sub(f.address))),
        };
        let (symbol, offset) = holder.unwrap_or_else(|| (format!("{address:#x}"), 0));
        Spot { address: Some(address), symbol, offset, site, convention: self.convention(address) }
    }

    /// That of the function at `address`.
    pub(super) fn convention(&mut self, address: u64) -> Convention {
        let table = self.binary.as_mut().and_then(Binary::go_table);
        let Some(is_assembly) =
            table.and_then(|table| table.function_at(address)).map(|f| f.is_assembly)
        else {
            return Convention::C;
        };
        let has_registers = !is_assembly
            && matches!(self.machine, Machine::X86_64 | Machine::Aarch64)
            && self.function_at(address).is_none_or(|f| !f.raw_name.ends_with(".abi0"));
        if has_registers { Convention::Go } else { Convention::GoOnStack }
    }
}

/// The later part of a function that GCC has split. Its calls were counted where they entered.
fn is_fragment(symbol: &str) -> bool {
    symbol.contains(".part.") || symbol.contains(".cold")
}
