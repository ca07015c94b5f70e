//! Compilation units: which one holds an address, and what their entries are called.

use std::cell::{Cell, OnceCell, RefCell};

use gimli::{AttributeValue, Dwarf, DwarfPackage, Unit, UnitHeader, UnitOffset, UnitRef, UnitType};
use rustc_hash::FxHashMap;

use super::functions::{Functions, MAX_RANGES};
use super::lines::Lines;
use super::sections::Sections;
use super::{RangeIndex, Reader};
use crate::frame::{Detail, Frame, Name};

/// An inlined call refers to an abstract function, and that to a declaration. More is a loop.
const MAX_REFERENCES: usize = 16;
/// About what a unit's abbreviations and line header take.
const UNIT_BYTES: usize = 16 << 10;

pub(super) struct Units<'a> {
    sections: &'a Sections,
    dwarf: Dwarf<Reader<'a>>,
    package: OnceCell<Option<DwarfPackage<Reader<'a>>>>,
    slots: Vec<Slot<'a>>,
    supplement_slots: Vec<Slot<'a>>,
    by_address: RangeIndex<u32>,
    /// By where the text is, so that each name is demangled once.
    names: RefCell<FxHashMap<usize, Name>>,
    pub(super) problems: RefCell<Vec<String>>,
    pub(super) heap_bytes: Cell<usize>,
}

struct Slot<'a> {
    header: UnitHeader<Reader<'a>>,
    parsed: OnceCell<Option<Box<Parsed<'a>>>>,
}

struct Parsed<'a> {
    unit: Unit<Reader<'a>>,
    split: OnceCell<Option<Box<Split<'a>>>>,
    lines: OnceCell<Lines>,
    top_functions: OnceCell<Functions<'a>>,
    all_functions: OnceCell<Functions<'a>>,
}

struct Split<'a> {
    dwarf: Dwarf<Reader<'a>>,
    unit: Unit<Reader<'a>>,
}

impl<'a> Units<'a> {
    pub(super) fn new(sections: &'a Sections) -> Self {
        let dwarf = sections.dwarf();
        let slots = |dwarf: &Dwarf<Reader<'a>>| {
            dwarf
                .units()
                .map_while(Result::ok)
                .map(|header| Slot { header, parsed: OnceCell::new() })
                .collect()
        };
        let mut units = Self {
            sections,
            slots: slots(&dwarf),
            supplement_slots: dwarf.sup().map_or_else(Vec::new, slots),
            dwarf,
            package: OnceCell::new(),
            by_address: RangeIndex::new(Vec::new()),
            names: RefCell::default(),
            problems: RefCell::default(),
            heap_bytes: Cell::new(0),
        };
        units.checked(units.dwarf.units().find_map(Result::err).map_or(Ok(()), Err));
        units.by_address = RangeIndex::new(units.unit_ranges());
        units.count(units.by_address.heap_bytes() + size_of_val(&units.slots[..]));
        units
    }

    /// `.debug_aranges` spares us opening each unit, but clang leaves its units out of it.
    fn unit_ranges(&self) -> Vec<(gimli::Range, u32)> {
        let (mut ranges, mut listed) = (Vec::new(), vec![false; self.slots.len()]);
        let mut headers = self.dwarf.debug_aranges.headers();
        while let Ok(Some(header)) = headers.next() {
            let Ok(index) = self
                .slots
                .binary_search_by_key(&header.debug_info_offset().0, |slot| slot.header.offset().0)
            else {
                continue;
            };
            let before = ranges.len();
            ranges.extend(
                header.entries().map_while(Result::ok).map(|entry| (entry.range(), index as u32)),
            );
            listed[index] |= ranges.len() > before;
        }
        for (index, slot) in self.slots.iter().enumerate().filter(|&(index, _)| !listed[index]) {
            if matches!(slot.header.type_(), UnitType::Compilation | UnitType::Skeleton(_))
                && let Some(found) = self.checked(
                    self.dwarf.unit(slot.header).and_then(|unit| self.dwarf.unit_ranges(&unit)),
                )
            {
                let found =
                    found.map_while(Result::ok).take(MAX_RANGES.saturating_sub(ranges.len()));
                ranges.extend(found.map(|range| (range, index as u32)));
            }
        }
        if ranges.len() >= MAX_RANGES && listed.contains(&false) {
            self.complain(
                "its units pass the cap on address ranges, so some source lines are missing",
            );
        }
        ranges.retain(|(range, _)| {
            range.begin >= self.sections.lowest_code && range.begin < range.end
        });
        ranges
    }

    pub(super) fn describe(
        &self,
        address: u64,
        detail: Detail,
        frames: &mut Vec<Frame>,
    ) -> Option<()> {
        // Where a linker has merged equal functions, the first unit's is the one it kept.
        let index = self.by_address.covering(address).map(|(_, index)| index).min()? as usize;
        let parsed = self.parsed(&self.dwarf, &self.slots[index])?;
        let skeleton = parsed.unit.unit_ref(&self.dwarf);
        let lines = detail.lines.then(|| {
            parsed.lines.get_or_init(|| {
                let (lines, outcome) = Lines::read(skeleton, self.sections.lowest_code);
                self.checked(outcome);
                self.count(lines.heap_bytes());
                lines
            })
        });
        let place = |frame: &mut Frame, (file, line, column): (Option<u64>, u32, u32)| {
            if let Some(lines) = lines {
                (frame.file, frame.line, frame.column) =
                    (file.and_then(|file| lines.file(skeleton, file)), line, column);
            }
        };
        if detail.inlines || frames[0].name.is_none() {
            let unit = self
                .split(index, parsed)
                .map_or(skeleton, |split| split.unit.unit_ref(&split.dwarf));
            let list = |is_thorough| {
                let (functions, outcome) =
                    Functions::read(unit, self.sections.lowest_code, is_thorough);
                self.checked(outcome);
                self.count(functions.heap_bytes());
                functions
            };
            // Lambdas and the like are defined inside other entries, which the quick walk skips.
            let nested = || {
                frames[0]
                    .name
                    .as_ref()
                    .and_then(|_| parsed.all_functions.get_or_init(|| list(true)).find(address))
            };
            if let Some((start, function)) =
                parsed.top_functions.get_or_init(|| list(false)).find(address).or_else(nested)
            {
                if frames[0].name.is_none() {
                    frames[0].name = self.name(unit, AttributeValue::UnitRef(function.entry));
                    frames[0].offset = address - start;
                }
                let calls = function.inlines.get_or_init(|| {
                    let (calls, outcome) = function.read_inlines(unit);
                    self.checked(outcome);
                    self.count(calls.heap_bytes());
                    calls
                });
                for call in calls.chain(address).take_while(|_| detail.inlines) {
                    place(frames.last_mut()?, (call.file, call.line, call.column));
                    let name = call.name.get_or_init(|| self.name(unit, call.origin?)).clone();
                    frames.push(Frame {
                        name,
                        offset: frames[0].offset,
                        inlined: true,
                        ..Frame::default()
                    });
                }
            }
        }
        frames.reverse();
        let row = lines?.find(address)?;
        place(&mut frames[0], (Some(row.file.into()), row.line, row.column));
        Some(())
    }

    fn parsed<'s>(&self, dwarf: &Dwarf<Reader<'a>>, slot: &'s Slot<'a>) -> Option<&'s Parsed<'a>> {
        let parse = || {
            self.count(UNIT_BYTES);
            let unit = self.checked(dwarf.unit(slot.header))?;
            Some(Box::new(Parsed {
                unit,
                split: OnceCell::new(),
                lines: OnceCell::new(),
                top_functions: OnceCell::new(),
                all_functions: OnceCell::new(),
            }))
        };
        slot.parsed.get_or_init(parse).as_deref()
    }

    /// With `-gsplit-dwarf` the binary has a skeleton with the lines, and the functions are elsewhere.
    fn split<'s>(&self, index: usize, parsed: &'s Parsed<'a>) -> Option<&'s Split<'a>> {
        let (skeleton, id) = (&parsed.unit, parsed.unit.dwo_id?);
        let with_unit = |dwarf: Dwarf<Reader<'a>>| {
            let mut unit = dwarf
                .units()
                .map_while(Result::ok)
                .filter_map(|header| dwarf.unit(header).ok())
                .find(|unit| unit.dwo_id == Some(id))?;
            unit.copy_relocated_attributes(skeleton);
            Some(Box::new(Split { dwarf, unit }))
        };
        let in_package = || {
            with_unit(
                self.package
                    .get_or_init(|| self.sections.package())
                    .as_ref()?
                    .find_cu(id, &self.dwarf)
                    .ok()??,
            )
        };
        let in_object = || {
            let name = self.dwarf.attr_string(skeleton, skeleton.dwo_name().ok()??).ok()?;
            let mut dwarf = self.sections.object(
                index,
                skeleton.comp_dir.map_or(&[], |folder| folder.slice()),
                name.slice(),
            )?;
            dwarf.make_dwo(&self.dwarf);
            with_unit(dwarf)
        };
        let find = || {
            let found = in_package().or_else(in_object);
            if found.is_none() {
                self.complain("its .dwo or .dwp files are missing, from another build or past the cap on unpacking, so inlined functions are left out");
            }
            found
        };
        parsed.split.get_or_init(find).as_deref()
    }

    /// The linkage name of the entry that `reference` leads to, or else its plain name.
    fn name<'s>(
        &'s self,
        mut unit: UnitRef<'s, Reader<'a>>,
        mut reference: AttributeValue<Reader<'a>>,
    ) -> Option<Name> {
        let mut best = None;
        'entries: for _ in 0..MAX_REFERENCES {
            let Some((owner, offset)) = self.follow(unit, reference) else { break };
            unit = owner;
            let mut entries = self.checked(unit.entries_raw(Some(offset)))?;
            let mut next = None;
            for &spec in self.checked(entries.read_abbreviation())??.attributes() {
                let attribute = self.checked(entries.read_attribute(spec))?;
                match attribute.name() {
                    gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name => {
                        best = unit.attr_string(attribute.value()).ok().or(best);
                        break 'entries;
                    }
                    gimli::DW_AT_name => {
                        best = best.or_else(|| unit.attr_string(attribute.value()).ok())
                    }
                    gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => {
                        next = Some(attribute.value())
                    }
                    _ => {}
                }
            }
            let Some(next) = next else { break };
            reference = next;
        }
        let text = best?.slice();
        let make = || {
            self.count(2 * text.len() + 96);
            Name::new(text)
        };
        Some(self.names.borrow_mut().entry(text.as_ptr() as usize).or_insert_with(make).clone())
    }

    fn follow<'s>(
        &'s self,
        from: UnitRef<'s, Reader<'a>>,
        reference: AttributeValue<Reader<'a>>,
    ) -> Option<(UnitRef<'s, Reader<'a>>, UnitOffset)> {
        let (dwarf, slots, offset) = match reference {
            AttributeValue::UnitRef(offset) => return Some((from, offset)),
            AttributeValue::DebugInfoRef(offset) if std::ptr::eq(from.dwarf, &self.dwarf) => {
                (from.dwarf, &self.slots, offset)
            }
            AttributeValue::DebugInfoRef(offset)
                if from.dwarf.file_type == gimli::DwarfFileType::Dwo =>
            {
                return Some((from, offset.to_unit_offset(&from.header)?));
            }
            AttributeValue::DebugInfoRef(offset) | AttributeValue::DebugInfoRefSup(offset) => {
                (self.dwarf.sup()?, &self.supplement_slots, offset)
            }
            _ => return None,
        };
        let slot = &slots
            [slots.partition_point(|slot| slot.header.offset().0 <= offset.0).checked_sub(1)?];
        Some((self.parsed(dwarf, slot)?.unit.unit_ref(dwarf), offset.to_unit_offset(&slot.header)?))
    }

    fn checked<T>(&self, outcome: gimli::Result<T>) -> Option<T> {
        outcome
            .map_err(|_| {
                self.complain(
                    "its DWARF is damaged, so some source lines and inlined functions are missing",
                )
            })
            .ok()
    }

    fn complain(&self, problem: &str) {
        let (text, mut problems) =
            (format!("{}: {problem}", self.sections.path.display()), self.problems.borrow_mut());
        if !problems.contains(&text) {
            problems.push(text);
        }
    }

    fn count(&self, bytes: usize) {
        self.heap_bytes.set(self.heap_bytes.get() + bytes);
    }
}
