//! DWARF entries that can be followed from unit to unit, and into a dwz file.

use std::cell::RefCell;
use std::rc::Rc;

use gimli::{
    AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Dwarf, Range, Unit, UnitHeader,
    UnitOffset, UnitRef,
};
use rustc_hash::FxHashMap;

pub(super) type Reader<'a> = gimli::EndianSlice<'a, gimli::RunTimeEndian>;

/// A kernel has thousands of units, and each holds its abbreviations.
const MAX_OPEN_UNITS: usize = 64;
/// An inlined copy, its abstract function and that one's declaration make three.
const MAX_ORIGINS: usize = 8;
const MAX_RANGES: usize = 65_536;
const IN_SUPPLEMENT: u64 = 1 << 63;

/// An offset in `.debug_info`, with [`IN_SUPPLEMENT`] for that of the dwz file.
pub(super) type EntryId = u64;

pub(super) struct Units<'a> {
    dwarf: Dwarf<Reader<'a>>,
    /// In order of their ids.
    headers: Vec<(EntryId, UnitHeader<Reader<'a>>)>,
    open: RefCell<FxHashMap<EntryId, Rc<Unit<Reader<'a>>>>>,
}

impl<'a> Units<'a> {
    pub(super) fn new(dwarf: Dwarf<Reader<'a>>) -> gimli::Result<Self> {
        let mut headers = Vec::new();
        for (file, mark) in [(&dwarf, 0)].into_iter().chain(dwarf.sup().zip(Some(IN_SUPPLEMENT))) {
            for header in file.units() {
                let header = header?;
                headers.push((header.offset().0 as u64 | mark, header));
            }
        }
        Ok(Self { dwarf, headers, open: RefCell::default() })
    }

    /// The top entry of each unit that can hold code.
    pub(super) fn roots(&self) -> impl Iterator<Item = gimli::Result<Entry<'_, 'a>>> {
        let own = self.headers.iter().filter(|(start, _)| start & IN_SUPPLEMENT == 0);
        own.map(|(start, header)| self.entry(start + header.root_offset().0 as u64))
    }

    pub(super) fn entry(&self, id: EntryId) -> gimli::Result<Entry<'_, 'a>> {
        let index = self.headers.partition_point(|(start, _)| *start <= id).checked_sub(1);
        let (start, header) = self.headers[index.ok_or(gimli::Error::MissingUnitDie)?];
        let mut open = self.open.borrow_mut();
        let unit = match open.get(&start) {
            Some(unit) => unit.clone(),
            None => {
                if open.len() >= MAX_OPEN_UNITS {
                    open.clear();
                }
                let unit = Rc::new(self.file(start).unit(header)?);
                open.entry(start).or_insert(unit).clone()
            }
        };
        let raw = unit.entry(UnitOffset((id - start) as usize))?;
        Ok(Entry { units: self, unit, start, raw })
    }

    fn file(&self, id: EntryId) -> &Dwarf<Reader<'a>> {
        self.dwarf.sup().filter(|_| id & IN_SUPPLEMENT != 0).unwrap_or(&self.dwarf)
    }
}

#[derive(Clone)]
pub(super) struct Entry<'u, 'a> {
    units: &'u Units<'a>,
    unit: Rc<Unit<Reader<'a>>>,
    start: EntryId,
    raw: DebuggingInformationEntry<Reader<'a>>,
}

impl<'u, 'a> Entry<'u, 'a> {
    pub(super) fn id(&self) -> EntryId {
        self.start + self.raw.offset().0 as u64
    }

    pub(super) fn tag(&self) -> DwTag {
        self.raw.tag()
    }

    pub(super) fn unit(&self) -> UnitRef<'_, Reader<'a>> {
        self.unit.unit_ref(self.units.file(self.start))
    }

    /// Another entry of the same unit.
    pub(super) fn beside(&self, offset: UnitOffset) -> gimli::Result<Self> {
        Ok(Self { raw: self.unit.entry(offset)?, unit: self.unit.clone(), ..*self })
    }

    pub(super) fn root(&self) -> gimli::Result<Self> {
        self.beside(self.unit.root_offset())
    }

    pub(super) fn own(&self, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        self.raw.attr_value(name)
    }

    pub(super) fn number(&self, name: DwAt) -> Option<u64> {
        self.raw.attr(name)?.udata_value()
    }

    pub(super) fn reference(&self, name: DwAt) -> Option<EntryId> {
        match self.own(name)? {
            AttributeValue::UnitRef(offset) => self.start.checked_add(offset.0 as u64),
            AttributeValue::DebugInfoRef(offset) => {
                Some(offset.0 as u64 | self.start & IN_SUPPLEMENT)
            }
            AttributeValue::DebugInfoRefSup(offset) => Some(offset.0 as u64 | IN_SUPPLEMENT),
            _ => None,
        }
    }

    pub(super) fn follow(&self, name: DwAt) -> Option<Self> {
        self.units.entry(self.reference(name)?).ok()
    }

    /// This entry, then those that it is a copy or the definition of.
    pub(super) fn origins(&self) -> impl Iterator<Item = Self> + use<'u, 'a> {
        let next = |entry: &Self| {
            entry
                .follow(gimli::DW_AT_abstract_origin)
                .or_else(|| entry.follow(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self.clone()), next).take(MAX_ORIGINS)
    }

    /// The nearest of its origins that has the attribute.
    pub(super) fn holder(&self, name: DwAt) -> Option<Self> {
        self.origins().find(|entry| entry.raw.has_attr(name))
    }

    pub(super) fn text(&self, name: DwAt) -> Option<String> {
        let holder = self.holder(name)?;
        Some(holder.unit().attr_string(holder.own(name)?).ok()?.to_string_lossy().into_owned())
    }

    pub(super) fn name(&self) -> String {
        self.text(gimli::DW_AT_name).unwrap_or_default()
    }

    pub(super) fn type_id(&self) -> Option<EntryId> {
        self.holder(gimli::DW_AT_type)?.reference(gimli::DW_AT_type)
    }

    pub(super) fn declared_line(&self) -> u32 {
        let line =
            self.holder(gimli::DW_AT_decl_line).and_then(|e| e.number(gimli::DW_AT_decl_line));
        line.and_then(|line| line.try_into().ok()).unwrap_or(0)
    }

    pub(super) fn declared_file(&self) -> Option<String> {
        let holder = self.holder(gimli::DW_AT_decl_file)?;
        holder.file_path(holder.number(gimli::DW_AT_decl_file)?)
    }

    /// The path of a file in this unit's line table.
    pub(super) fn file_path(&self, index: u64) -> Option<String> {
        let unit = self.unit();
        let header = unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        // Folder 0 is the folder of the build.
        let folder = file.directory(header).filter(|_| file.directory_index() != 0);
        let parts = [folder, Some(file.path_name())].map(|part| unit.attr_string(part?).ok());
        let path: std::path::PathBuf = [unit.comp_dir]
            .into_iter()
            .chain(parts)
            .flatten()
            .map(|part| part.to_string_lossy().into_owned())
            .collect();
        Some(path.components().collect::<std::path::PathBuf>().to_string_lossy().into_owned())
    }

    pub(super) fn ranges(&self) -> gimli::Result<Vec<Range>> {
        self.unit().die_ranges(&self.raw)?.take(MAX_RANGES).collect()
    }

    /// What was read before any damage is kept.
    pub(super) fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        let mut read = || {
            let mut tree = self.unit.entries_tree(Some(self.raw.offset()))?;
            let mut nodes = tree.root()?.children();
            while let Some(node) = nodes.next()? {
                children.push(Self { raw: node.entry().clone(), unit: self.unit.clone(), ..*self });
            }
            gimli::Result::Ok(())
        };
        let _ = read();
        children
    }

    /// The entries that enclose this one, outermost first.
    pub(super) fn ancestors(&self) -> Vec<Self> {
        let mut ancestors = Vec::new();
        let mut next = self.root().ok();
        while let Some(entry) = next.filter(|entry| entry.id() != self.id()) {
            next = entry.children().into_iter().rfind(|child| child.id() <= self.id());
            ancestors.push(entry);
        }
        ancestors
    }
}
