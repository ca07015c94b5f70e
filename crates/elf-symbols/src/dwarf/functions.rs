//! The functions of a unit, and the calls that were inlined into them.

use std::cell::OnceCell;

use gimli::{Abbreviation, AttributeValue, EntriesRaw, Range, UnitOffset, UnitRef};

use super::{RangeIndex, Reader};
use crate::frame::Name;

/// Entries may share one long list of ranges, so their number needs a cap of its own.
pub(super) const MAX_RANGES: usize = 4_000_000;
/// The parent of the calls that the function makes itself.
const FUNCTION: u32 = u32::MAX;

pub(super) struct Functions<'a> {
    functions: Vec<Function<'a>>,
    by_address: RangeIndex<u32>,
}

pub(super) struct Function<'a> {
    pub(super) entry: UnitOffset,
    pub(super) inlines: OnceCell<Inlines<'a>>,
}

#[derive(Default)]
pub(super) struct Inlines<'a> {
    calls: Vec<Call<'a>>,
    /// The parent call, the start, the end and the call, in that order.
    ranges: Vec<(u32, u64, u64, u32)>,
}

#[derive(Default)]
pub(super) struct Call<'a> {
    pub(super) origin: Option<AttributeValue<Reader<'a>>>,
    pub(super) name: OnceCell<Option<Name>>,
    pub(super) file: Option<u64>,
    pub(super) line: u32,
    pub(super) column: u32,
}

impl<'a> Functions<'a> {
    /// What was read before any damage is kept. Unless `is_thorough`, the insides of types and
    /// functions are jumped over where the compiler says how far.
    pub(super) fn read(
        unit: UnitRef<Reader<'a>>,
        lowest_code: u64,
        is_thorough: bool,
    ) -> (Self, gimli::Result<()>) {
        let (mut functions, mut ranges) = (Vec::new(), Vec::new());
        let mut walk = || {
            let mut entries = unit.entries_raw(None)?;
            while !entries.is_empty() && ranges.len() < MAX_RANGES {
                let entry = entries.next_offset();
                let Some(abbreviation) = entries.read_abbreviation()? else { continue };
                let tag = abbreviation.tag();
                let is_scope = matches!(
                    tag,
                    gimli::DW_TAG_compile_unit | gimli::DW_TAG_namespace | gimli::DW_TAG_module
                );
                let may_skip = abbreviation.has_children() && !is_thorough && !is_scope;
                if tag != gimli::DW_TAG_subprogram && !may_skip {
                    entries.skip_attributes(abbreviation.attributes())?;
                    continue;
                }
                let found = Attributes::read(unit, &mut entries, abbreviation)?;
                if tag == gimli::DW_TAG_subprogram {
                    let before = ranges.len();
                    found.each_range(unit, |range| {
                        ranges.extend(
                            (range.begin >= lowest_code).then_some((range, functions.len() as u32)),
                        )
                    })?;
                    functions.extend(
                        (ranges.len() > before)
                            .then(|| Function { entry, inlines: OnceCell::new() }),
                    );
                }
                if let Some(sibling) =
                    found.sibling.filter(|&sibling| may_skip && sibling > entries.next_offset())
                {
                    entries = unit.entries_raw(Some(sibling))?;
                }
            }
            Ok(())
        };
        let outcome = walk();
        (Self { functions, by_address: RangeIndex::new(ranges) }, outcome)
    }

    /// The function at `address`, and the start of that part of it.
    pub(super) fn find(&self, address: u64) -> Option<(u64, &Function<'a>)> {
        let (start, index) = self.by_address.covering(address).next()?;
        Some((start, self.functions.get(index as usize)?))
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&self.functions[..]) + self.by_address.heap_bytes()
    }
}

impl<'a> Function<'a> {
    pub(super) fn read_inlines(
        &self,
        unit: UnitRef<Reader<'a>>,
    ) -> (Inlines<'a>, gimli::Result<()>) {
        let mut inlines = Inlines::default();
        let mut walk = || {
            let mut entries = unit.entries_raw(Some(self.entry))?;
            // The depth and number of each call that we are inside. A nested function is `None`.
            let mut open: Vec<(isize, Option<u32>)> = Vec::new();
            loop {
                let depth = entries.next_depth();
                if let Some(abbreviation) = entries.read_abbreviation()? {
                    while open.pop_if(|(opened, _)| *opened >= depth).is_some() {}
                    let parent = open.last().map_or(Some(FUNCTION), |&(_, call)| call);
                    if let (gimli::DW_TAG_inlined_subroutine, Some(parent)) =
                        (abbreviation.tag(), parent)
                    {
                        let (found, number) = (
                            Attributes::read(unit, &mut entries, abbreviation)?,
                            inlines.calls.len() as u32,
                        );
                        let outcome = found.each_range(unit, |range| {
                            inlines.ranges.push((parent, range.begin, range.end, number))
                        });
                        inlines.calls.push(found.call);
                        open.push((depth, Some(number)));
                        outcome?;
                    } else {
                        open.extend(
                            (abbreviation.tag() == gimli::DW_TAG_subprogram && depth > 0)
                                .then_some((depth, None)),
                        );
                        entries.skip_attributes(abbreviation.attributes())?;
                    }
                }
                if entries.next_depth() <= 0 || inlines.ranges.len() >= MAX_RANGES {
                    return Ok(());
                }
            }
        };
        let outcome = walk();
        inlines.ranges.sort_unstable();
        (inlines, outcome)
    }
}

impl<'a> Inlines<'a> {
    /// The calls that `address` is inside, outermost first.
    pub(super) fn chain(&self, address: u64) -> impl Iterator<Item = &Call<'a>> {
        let mut parent = FUNCTION;
        std::iter::from_fn(move || {
            let before = &self.ranges
                [..self.ranges.partition_point(|range| (range.0, range.1) <= (parent, address))];
            // GCC sometimes lets the ranges of neighbouring calls overlap.
            let near = before.iter().rev().take(4).take_while(|range| range.0 == parent);
            parent = near.filter(|range| address < range.2).map(|range| range.3).max()?;
            self.calls.get(parent as usize)
        })
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.calls.capacity() * size_of::<Call>()
            + self.ranges.capacity() * size_of::<(u32, u64, u64, u32)>()
    }
}

/// What we need of one entry.
#[derive(Default)]
struct Attributes<'a> {
    low: Option<u64>,
    high: Option<AttributeValue<Reader<'a>>>,
    ranges: Option<AttributeValue<Reader<'a>>>,
    sibling: Option<UnitOffset>,
    call: Call<'a>,
}

impl<'a> Attributes<'a> {
    fn read(
        unit: UnitRef<Reader<'a>>,
        entries: &mut EntriesRaw<Reader<'a>>,
        abbreviation: &Abbreviation,
    ) -> gimli::Result<Self> {
        let mut found = Self::default();
        for &spec in abbreviation.attributes() {
            let attribute = entries.read_attribute_inline(spec)?;
            let number = || {
                attribute.udata_value().and_then(|number| u32::try_from(number).ok()).unwrap_or(0)
            };
            match spec.name() {
                gimli::DW_AT_low_pc => found.low = unit.attr_address(attribute.value())?,
                gimli::DW_AT_high_pc => found.high = Some(attribute.value()),
                gimli::DW_AT_ranges => found.ranges = Some(attribute.value()),
                gimli::DW_AT_abstract_origin => found.call.origin = Some(attribute.raw_value()),
                gimli::DW_AT_call_file => found.call.file = attribute.udata_value(),
                gimli::DW_AT_call_line => found.call.line = number(),
                gimli::DW_AT_call_column => found.call.column = number(),
                gimli::DW_AT_sibling => {
                    if let AttributeValue::UnitRef(offset) = attribute.raw_value() {
                        found.sibling = Some(offset);
                    }
                }
                _ => {}
            }
        }
        Ok(found)
    }

    fn each_range(
        &self,
        unit: UnitRef<Reader<'a>>,
        mut visit: impl FnMut(Range),
    ) -> gimli::Result<()> {
        if let Some(mut list) =
            self.ranges.map(|ranges| unit.attr_ranges(ranges)).transpose()?.flatten()
        {
            while let Some(range) = list.next()? {
                visit(range);
            }
        } else if let (Some(begin), Some(high)) = (self.low, self.high) {
            let end = if let AttributeValue::Udata(size) = high {
                begin.checked_add(size)
            } else {
                unit.attr_address(high)?
            };
            end.filter(|&end| begin < end).into_iter().for_each(|end| visit(Range { begin, end }));
        }
        Ok(())
    }
}
