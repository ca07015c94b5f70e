//! The copies of functions in a unit: real ones, and those inlined into them.

use std::rc::Rc;

use gimli::Range;
use rustc_hash::FxHashMap;

use super::Site;
use super::entry::{Entry, EntryId};
use crate::demangle::{demangle, demangle_full};

/// What all the copies of a function share.
pub(super) struct Declared {
    /// The entry at the end of the chain of origins.
    id: EntryId,
    name: String,
    linkage_name: Option<String>,
    pub(super) file: String,
    pub(super) line: u32,
}

impl Declared {
    fn read(entry: &Entry<'_, '_>) -> Self {
        Self {
            id: entry.origins().last().map_or(entry.id(), |origin| origin.id()),
            name: entry.name(),
            linkage_name: entry.text(gimli::DW_AT_linkage_name),
            file: entry.declared_file().unwrap_or_default(),
            line: entry.declared_line(),
        }
    }
}

pub(super) struct FunctionCopy<'u, 'a> {
    pub(super) entry: Entry<'u, 'a>,
    /// The real function that holds it, which is itself unless it is inlined.
    frame: EntryId,
    pub(super) declared: Rc<Declared>,
    pub(super) ranges: Vec<Range>,
    pub(super) start: u64,
    /// GCC splits a function in two and may inline the second part again. No call enters there.
    pub(super) is_second_part: bool,
}

impl FunctionCopy<'_, '_> {
    pub(super) fn is_inlined(&self) -> bool {
        self.frame != self.entry.id()
    }

    pub(super) fn holds(&self, address: u64) -> bool {
        address == self.start || self.ranges.iter().any(|r| (r.begin..r.end).contains(&address))
    }

    /// Whether it is the function `wanted`: mangled, or demangled with or without parameters.
    pub(super) fn is_named(&self, wanted: &str) -> bool {
        let Declared { name, linkage_name, .. } = &*self.declared;
        // Demangling is slow, and every spelling holds the plain name.
        if name.is_empty() || !wanted.contains(name.split('<').next().unwrap_or(name)) {
            return false;
        }
        match linkage_name {
            Some(raw) if raw.starts_with("_Z") || raw.starts_with("_R") => {
                raw == wanted || demangle(raw) == wanted || demangle_full(raw) == wanted
            }
            _ => name == wanted || wanted.ends_with(&format!("::{name}")) && self.path() == wanted,
        }
    }

    /// GCC gives a C++ function with internal linkage no mangled name.
    fn path(&self) -> String {
        let ancestors = self.entry.origins().last().map(|origin| origin.ancestors());
        let mut names: Vec<_> = ancestors.iter().flatten().skip(1).map(Entry::name).collect();
        for name in names.iter_mut().filter(|name| name.is_empty()) {
            *name = "(anonymous namespace)".into();
        }
        names.push(self.declared.name.clone());
        names.join("::")
    }

    pub(super) fn site(&self, address: u64, line: Option<u32>) -> Site {
        let Declared { name, linkage_name, file, line: declared_line, .. } = &*self.declared;
        Site {
            address,
            function: linkage_name
                .as_ref()
                .map_or_else(|| name.clone(), |raw| demangle(raw).into()),
            file: file.clone(),
            line: line.unwrap_or(*declared_line),
            function_line: *declared_line,
            is_inlined: self.is_inlined(),
            is_entry: line.is_none(),
            may_have_copies: false,
            owner: Some(self.entry.id()),
            frame: self.frame,
            own_instruction: address,
        }
    }
}

/// The first instruction of a copy, which need not have the lowest address.
pub(super) fn start_of(entry: &Entry<'_, '_>, ranges: &[Range]) -> Option<u64> {
    let address = |name| entry.unit().attr_address(entry.own(name)?).ok()?;
    let first = address(gimli::DW_AT_low_pc).or(ranges.first().map(|range| range.begin));
    address(gimli::DW_AT_entry_pc)
        .or_else(|| first?.checked_add(entry.number(gimli::DW_AT_entry_pc).unwrap_or(0)))
}

/// Every copy in the unit of `root`, each before those that are inlined into it.
pub(super) fn read<'u, 'a>(
    root: &Entry<'u, 'a>,
    code: &Range,
) -> gimli::Result<Vec<FunctionCopy<'u, 'a>>> {
    let unit = root.unit();
    let mut entries = unit.entries_raw(None)?;
    let mut copies: Vec<FunctionCopy<'u, 'a>> = Vec::new();
    let mut by_origin = FxHashMap::default();
    // The depth and index of each copy that we are inside.
    let mut open: Vec<(isize, usize)> = Vec::new();
    while !entries.is_empty() {
        let (depth, offset) = (entries.next_depth(), entries.next_offset());
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        entries.skip_attributes(abbreviation.attributes())?;
        while open.pop_if(|(opened, _)| *opened >= depth).is_some() {}
        let parent = match (abbreviation.tag(), open.last()) {
            (gimli::DW_TAG_subprogram, _) => None,
            (gimli::DW_TAG_inlined_subroutine, Some(&(_, parent))) => Some(&copies[parent]),
            _ => continue,
        };
        let mut names = abbreviation.attributes().iter().map(|attribute| attribute.name());
        if !names.any(|name| matches!(name, gimli::DW_AT_low_pc | gimli::DW_AT_ranges)) {
            continue;
        }
        let entry = root.beside(offset)?;
        let ranges = entry.ranges()?;
        // A linker moves the code that it discards to the bottom or the top of the addresses.
        let Some(start) =
            start_of(&entry, &ranges).filter(|at| (code.begin..code.end).contains(at))
        else {
            continue;
        };
        let origin = entry.reference(gimli::DW_AT_abstract_origin).unwrap_or(entry.id());
        let declared = by_origin.entry(origin).or_insert_with(|| Rc::new(Declared::read(&entry)));
        let is_second_part = parent.is_some_and(|parent| parent.declared.id == declared.id)
            && entry.number(gimli::DW_AT_call_line).is_none_or(|at| at == declared.line.into());
        let frame = parent.map_or(entry.id(), |parent| parent.frame);
        open.push((depth, copies.len()));
        let declared = declared.clone();
        copies.push(FunctionCopy { entry, frame, declared, ranges, start, is_second_part });
    }
    Ok(copies)
}
