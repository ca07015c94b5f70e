//! Source lines and inlined functions from DWARF.
//!
//! A profile touches a small part of a program, so everything is read on first use: a unit's list of
//! functions, then one function's inlines, and a unit's line table only if lines are wanted.

mod early;
mod functions;
mod lines;
mod sections;
mod units;

use std::path::Path;

use self::sections::Sections;

pub(crate) use self::early::Early;
pub(crate) use self::sections::find_supplement;
use self::units::Units;
use crate::elf::Elf;
use crate::frame::{Detail, Frame};
use crate::notices::Notices;
use crate::{DebugSearch, Notice};

type Reader<'a> = gimli::EndianSlice<'a, gimli::RunTimeEndian>;

self_cell::self_cell!(
    struct Loaded {
        owner: Sections,
        #[not_covariant]
        dependent: Units,
    }
);

pub(crate) struct DebugInfo(Loaded);

impl DebugInfo {
    /// `elf` holds the DWARF of the binary at `path`.
    pub(crate) fn new(
        elf: &Elf,
        path: &Path,
        search: &DebugSearch,
        notices: &mut Notices,
    ) -> Option<Self> {
        if elf.is_relocatable {
            notices.add(Notice::new(
                "debug_info_unusable",
                format!("{} is not linked, so its source lines are not read", elf.path.display()),
            ));
            return None;
        }
        let sections = Sections::load(elf, path, search, notices)
            .map_err(|error| notices.add(Notice::new("debug_info_unusable", error.to_string())))
            .ok()?;
        Some(Self(Loaded::new(sections, |sections| Units::new(sections))))
    }

    /// `frames` holds the real function, named if it has a symbol. This adds what DWARF knows,
    /// and leaves the innermost frame first.
    pub(crate) fn describe(
        &mut self,
        address: u64,
        detail: Detail,
        frames: &mut Vec<Frame>,
        notices: &mut Notices,
    ) {
        self.0.with_dependent(|_, units| {
            units.describe(address, detail, frames);
            for text in units.problems.take() {
                notices.add(Notice::new("debug_info_unusable", text));
            }
        });
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.0.with_dependent(|sections, units| sections.unpacked_bytes() + units.heap_bytes.get())
    }
}

/// Values by address range, where ranges may overlap.
struct RangeIndex<T> {
    /// Start, end, the greatest end so far, and the value.
    entries: Vec<(u64, u64, u64, T)>,
}

impl<T: Copy + Ord> RangeIndex<T> {
    fn new(ranges: Vec<(gimli::Range, T)>) -> Self {
        let mut entries: Vec<_> =
            ranges.into_iter().map(|(range, value)| (range.begin, range.end, 0, value)).collect();
        entries.sort_unstable();
        let mut reach = 0;
        for entry in &mut entries {
            reach = entry.1.max(reach);
            entry.2 = reach;
        }
        Self { entries }
    }

    /// The ranges that hold `address`, as their starts and values, latest start first.
    fn covering(&self, address: u64) -> impl Iterator<Item = (u64, T)> {
        // Folded template instances overlap by the hundred; more than this is an attack.
        const MAX_OVERLAP: usize = 4096;
        let before = &self.entries[..self.entries.partition_point(|entry| entry.0 <= address)];
        let near = before.iter().rev().take_while(move |entry| entry.2 > address).take(MAX_OVERLAP);
        near.filter(move |entry| entry.1 > address).map(|entry| (entry.0, entry.3))
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.entries[..])
    }
}
