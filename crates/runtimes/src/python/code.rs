//! A code object, as the walker described it at the moment of a sample.

use std::borrow::Cow;

use super::layout::Layout;
use super::lines::line_at;
use crate::memory::Memory;

/// Where the name, the file and the line table are in a description. See `walk.h`.
const PARTS_AT: [usize; 3] = [96, 96 + 256, 96 + 256 + 512];
/// The most that is read of each part later.
const MAX_PART: [u64; 3] = [1 << 12, 1 << 14, 1 << 20];

pub(super) struct Code<'a> {
    pub(super) layout: &'a Layout,
    pub(super) description: &'a [u8],
    pub(super) memory: &'a dyn Memory,
}

impl Code<'_> {
    pub(super) fn name(&self) -> Option<String> {
        self.text(0)
    }

    pub(super) fn file(&self) -> Option<String> {
        self.text(1)
    }

    /// A position before the first instruction is that of a frame that has not started.
    pub(super) fn line(&self, position: i64) -> Option<u32> {
        let first_line = self.description.u32(8)?;
        match u64::try_from(position) {
            Ok(position) => line_at(self.layout.minor, &self.part(2)?.0, first_line, position),
            Err(_) => (position >= -2).then_some(first_line),
        }
    }

    fn text(&self, index: usize) -> Option<String> {
        let (bytes, width) = self.part(index)?;
        let character = |unit: &[u8]| {
            let number = unit.iter().rfold(0, |number, &byte| number << 8 | u32::from(byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        matches!(width, 1 | 2 | 4).then(|| bytes.chunks(width as usize).map(character).collect())
    }

    /// Its bytes, and how many of them make a character.
    fn part(&self, index: usize) -> Option<(Cow<'_, [u8]>, u64)> {
        let field = |number: u64| self.description.u64(16 + 24 * index as u64 + 8 * number);
        match (field(0)?, usize::try_from(field(1)?).ok()?, field(2)?) {
            (object, _, 0) => self.read_late(index, object),
            (_, size, width) => {
                Some((self.description.get(PARTS_AT[index]..)?.get(..size)?.into(), width))
            }
        }
    }

    /// Reads a part that was too long for the walker, or whose page was not in memory. Such an object is not one of
    /// the short-lived, but it counts only if the code object still has it afterwards.
    fn read_late(&self, index: usize, object: u64) -> Option<(Cow<'_, [u8]>, u64)> {
        const COMPACT: u32 = 8;
        const ASCII: u32 = 16;
        let Self { layout, memory, description } = *self;
        let head = object.checked_add(layout.object_size)?;
        let (mut data, mut width) = (head.checked_add(16)?, 1);
        if index < 2 {
            let state = memory.u32(data)? >> layout.string_kind_shift;
            data = object.checked_add(layout.string_sizes[usize::from(state & ASCII == 0)])?;
            width = u64::from(state & 7) * u64::from(state & COMPACT != 0);
        }
        let size = memory.u64(head)?.checked_mul(width).filter(|&size| size <= MAX_PART[index])?;
        let mut bytes = vec![0; size as usize];
        memory.read(data, &mut bytes)?;
        let code = description.u64(0)?;
        let has_part = |(index, &offset): (usize, &u64)| {
            memory.u64(code.wrapping_add(offset)) == description.u64(16 + 24 * index as u64)
        };
        let is_same = layout.code_parts.iter().enumerate().all(has_part)
            && memory.u32(code.wrapping_add(layout.code_first_line)) == description.u32(8);
        is_same.then_some((bytes.into(), width))
    }
}
