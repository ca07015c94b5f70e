//! What a [`GoTable`] says of each instruction: its frame's size, its line, and the calls that were inlined there.

use gimli::{EndianSlice, LittleEndian, Reader};

use super::{GoFunction, GoTable};
use crate::elf::split_c_string;

/// Places in a function's record.
const FRAME_SIZES: usize = 16;
const FILES: usize = 20;
const LINES: usize = 24;
const VALUE_COUNT: usize = 28;
const UNIT: usize = 32;
/// Places in the two lists that follow it.
const INLINED_CALL_NUMBERS: usize = 2;
const INLINED_CALLS: usize = 3;
/// The compiler inlines far less deeply.
const MAX_CALLS: usize = 256;

/// One function, real or inlined, that an instruction belongs to.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct GoCall<'a> {
    /// As `main.(*Server).Serve`.
    pub name: &'a [u8],
    /// The source file and line: of the instruction in the innermost function, and of the call in the others.
    pub source: Option<(&'a [u8], u32)>,
    /// Whether the compiler inlined it into the next.
    pub is_inlined: bool,
}

impl<'a> GoTable<'a> {
    /// How far the function at `address` has lowered the stack pointer by then.
    pub fn frame_size(self, address: u64) -> Option<u32> {
        self.value(&self.function_at(address)?, FRAME_SIZES, address)
    }

    /// The functions at an address, innermost inline first and the real one last.
    pub fn calls_at(self, address: u64) -> impl Iterator<Item = GoCall<'a>> {
        let (function, mut next) = (self.function_at(address), Some(address));
        (1..=MAX_CALLS).map_while(move |depth| {
            let (function, address) = (function.as_ref()?, next?);
            let inlined = self.inlined_call(function, address).filter(|_| depth < MAX_CALLS);
            next = inlined.map(|(_, call_site)| call_site);
            Some(GoCall {
                name: inlined.map_or(function.name, |(name, _)| name),
                source: self.source(function, address),
                is_inlined: inlined.is_some(),
            })
        })
    }

    fn source(self, function: &GoFunction<'_>, address: u64) -> Option<(&'a [u8], u32)> {
        let file =
            self.field(function, UNIT)?.checked_add(self.value(function, FILES, address)?)?;
        let place = self.read(self.units, (file as usize).checked_mul(4)?)?;
        let path = split_c_string(self.files.get(place as usize..)?).0;
        Some((path, self.value(function, LINES, address)?))
    }

    /// The name of the innermost inlined function, and an instruction whose line is that of its call.
    fn inlined_call(self, function: &GoFunction<'_>, address: u64) -> Option<(&'a [u8], u64)> {
        let lists = self.record_bytes();
        let value_count = self.field(function, VALUE_COUNT)? as usize;
        let data_count = usize::from(*self.index.get(function.record_offset + lists - 1)?);
        (value_count > INLINED_CALL_NUMBERS && data_count > INLINED_CALLS).then_some(())?;
        let number = self.value(function, lists + 4 * INLINED_CALL_NUMBERS, address)? as usize;
        let place = value_count.checked_mul(4)?.checked_add(lists + 4 * INLINED_CALLS)?;
        let calls = self.data.get(self.field(function, place)? as usize..)?;
        let (call_bytes, name_field) = if self.is_since_1_20 { (16, 4) } else { (20, 12) };
        let call = calls.chunks_exact(call_bytes).nth(number)?;
        let (name, offset) =
            (self.read(call, name_field)? as usize, self.read(call, name_field + 4)?);
        // A later Go may keep the calls elsewhere. What is read then is unlikely to lead to the start of a name.
        let is_name = name == 0 || self.names.get(name - 1) == Some(&0);
        (is_name && u64::from(offset) < function.size).then_some(())?;
        Some((
            split_c_string(self.names.get(name..)?).0,
            function.address.checked_add(offset.into())?,
        ))
    }

    fn field(self, function: &GoFunction<'_>, place: usize) -> Option<u32> {
        self.read(self.index, function.record_offset.checked_add(place)?)
    }

    /// A list alternates a change of the value, from -1 on, with the length of code that has the new value.
    fn value(self, function: &GoFunction<'_>, place: usize, address: u64) -> Option<u32> {
        let start = self.field(function, place).filter(|&start| start != 0)?;
        let mut list = EndianSlice::new(self.values.get(start as usize..)?, LittleEndian);
        let (mut value, mut end) = (-1i32, function.address);
        while end <= address {
            let change =
                list.read_uleb128_u32().ok().filter(|&it| it != 0 || end == function.address)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let length = list.read_uleb128_u32().ok().filter(|&length| length != 0)?;
            end = end.checked_add(u64::from(length) * u64::from(self.instruction_bytes))?;
        }
        value.try_into().ok()
    }
}
