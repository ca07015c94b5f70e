//! A function, as the walker described it at the moment of a sample.

use super::layout::Layout;
use crate::memory::Memory;

/// The size of `struct v8_function` in `heap.h`.
const HEAD: usize = 56;
/// The most characters of a script whose lines are counted.
const MAX_SOURCE: u64 = 16 << 20;
const MAX_LINES: usize = 1 << 20;

pub(super) struct Function {
    /// It is empty if V8 has none for it.
    pub(super) name: String,
    pub(super) file: String,
    /// It differs between scripts.
    pub(super) script_key: u64,
    script: u64,
    script_id: u32,
    source_length: u64,
    /// In characters.
    start: i32,
    /// The lines before the script's first.
    line_offset: i32,
}

impl Function {
    pub(super) fn parse(description: &[u8]) -> Option<Self> {
        let field = |index: u64| description.u64(8 * index);
        let name_end = usize::try_from(field(6)?).ok()?;
        Some(Self {
            name: text(description.get(HEAD..name_end)?),
            file: text(description.get(name_end..)?),
            script: field(0)?,
            script_id: field(1)? as u32,
            script_key: field(2)?,
            source_length: field(3)?,
            start: field(4)? as i32,
            line_offset: field(5)? as i32,
        })
    }

    /// The line at which it begins.
    pub(super) fn line(&self, line_ends: &[u32]) -> Option<u32> {
        let before = line_ends.partition_point(|&end| i64::from(end) < i64::from(self.start));
        (before as u32 + 1).checked_add_signed(self.line_offset).filter(|_| before < MAX_LINES)
    }

    /// Where its script's lines end. V8 seldom has them, so the source is read now. That counts only if the script
    /// is where it was, before and after.
    pub(super) fn line_ends(&self, layout: &Layout, memory: &dyn Memory) -> Option<Vec<u32>> {
        const CHUNK: u64 = 32 << 10;
        let heap = Heap { layout, memory };
        let place = || heap.characters(self.source(heap)?, self.source_length);
        let (data, width) = place().filter(|_| self.source_length <= MAX_SOURCE)?;
        let (mut ends, mut bytes, mut last) = (Vec::new(), Vec::new(), 0);
        for first in (0..self.source_length).step_by(CHUNK as usize) {
            bytes.resize((CHUNK.min(self.source_length - first) * width) as usize, 0);
            memory.read(data.checked_add(first * width)?, &mut bytes)?;
            for (at, unit) in (first as u32..).zip(units(&bytes, width == 2)) {
                if matches!(unit, 0x0d | 0x2028 | 0x2029) || unit == 0x0a && last != 0x0d {
                    ends.push(at);
                }
                last = unit;
            }
            ends.truncate(MAX_LINES);
        }
        (place()? == (data, width)).then_some(ends)
    }

    fn source(&self, heap: Heap<'_>) -> Option<u64> {
        let (script, layout) = (self.script, heap.layout);
        let is_there = heap.type_of(script)? == layout.script_type
            && heap.field(script, layout.script_line_ends + 8)? >> 32 == u64::from(self.script_id);
        heap.field(script, layout.script_source).filter(|_| is_there)
    }
}

/// A string in pieces, as `v8_piece` wrote them.
pub(super) fn text(mut pieces: &[u8]) -> String {
    let mut all = Vec::new();
    while let Some((head, rest)) = pieces.split_first_chunk()
        && let head = usize::from(u16::from_le_bytes(*head))
        && let Some((bytes, rest)) = rest.split_at_checked(head >> 1)
    {
        all.extend(units(bytes, head & 1 == 1));
        pieces = rest;
    }
    String::from_utf16_lossy(&all)
}

/// Of UTF-16 if they are wide, and of Latin-1 if not.
fn units(bytes: &[u8], is_wide: bool) -> impl Iterator<Item = u16> {
    let unit = |bytes: &[u8]| bytes.iter().rfold(0, |unit, &byte| unit << 8 | u16::from(byte));
    bytes.chunks_exact(1 + usize::from(is_wide)).map(unit)
}

#[derive(Clone, Copy)]
struct Heap<'a> {
    layout: &'a Layout,
    memory: &'a dyn Memory,
}

impl Heap<'_> {
    fn field(self, object: u64, offset: u64) -> Option<u64> {
        (object & 7 == 1).then_some(())?;
        self.memory.u64((object - 1).checked_add(offset)?)
    }

    fn type_of(self, object: u64) -> Option<u64> {
        Some(self.field(self.field(object, 0)?, self.layout.map_type)? & 0xffff)
    }

    /// The address and the width of the characters of a string of this length. A source has been flattened.
    fn characters(self, mut string: u64, length: u64) -> Option<(u64, u64)> {
        const HOPS: usize = 4;
        // The bits of a string's type. `heap.h` has the same.
        const NARROW: u64 = 8;
        const UNCACHED: u64 = 16;
        let (layout, mut skipped) = (self.layout, 0u64);
        let length_of = |string| Some(self.field(string, layout.string_length)? & 0xffff_ffff);
        (length_of(string)? == length).then_some(())?;
        for _ in 0..HOPS {
            let kind = self.type_of(string).filter(|&kind| kind < 0x80)?;
            let width = if kind & NARROW == 0 { 2 } else { 1 };
            let at = |data: u64| {
                (skipped + length <= length_of(string)?).then_some(())?;
                Some((data.checked_add(skipped * width)?, width))
            };
            string = match kind & 7 {
                0 => return at((string - 1).checked_add(layout.string_data)?),
                1 => self.field(string, layout.cons_first)?,
                2 if kind & UNCACHED == 0 => {
                    return at(self.field(string, layout.external_resource + 8)?);
                }
                3 => {
                    skipped += self.field(string, layout.sliced_offset)? >> 32;
                    self.field(string, layout.sliced_parent)?
                }
                5 => self.field(string, layout.thin_actual)?,
                _ => return None,
            };
        }
        None
    }
}
