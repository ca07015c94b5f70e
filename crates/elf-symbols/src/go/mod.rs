//! Go's table of functions, which its runtime needs and so even a stripped program has.

mod section;
mod values;

use gimli::{Endianity, RunTimeEndian};

pub(crate) use self::section::GoSection;
pub use self::values::GoCall;
use crate::elf::split_c_string;

/// The layout of Go 1.18 and 1.19, and the one since, which adds a function's first line.
const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;

const OUTERMOST_FLAG: u8 = 1;
const SETS_STACK_FLAG: u8 = 1 << 1;
const ASSEMBLY_FLAG: u8 = 1 << 2;

/// The `.gopclntab` of a program built by Go 1.18 or later. It is read in place.
///
/// ```no_run
/// let mut binary = perfscope_symbols::Binary::open("./server")?;
/// for function in binary.go_table().iter().flat_map(|table| table.functions()) {
///     println!("{:#x} {}", function.address, String::from_utf8_lossy(function.name));
/// }
/// # Ok::<(), perfscope_symbols::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct GoTable<'a> {
    endian: RunTimeEndian,
    is_since_1_20: bool,
    /// The unit of distances between instructions.
    instruction_bytes: u8,
    /// What the functions' offsets count from.
    text: u64,
    names_offset: usize,
    names: &'a [u8],
    /// For each package, the places in `files` of its files.
    units: &'a [u8],
    files: &'a [u8],
    /// The numbers that change along a function, such as its line.
    values: &'a [u8],
    /// For each function its offset and the place of its record, then the last one's end, then the records.
    index: &'a [u8],
    count: usize,
    /// What a record's offsets of further data count from, such as that of its inlined calls.
    data: &'a [u8],
}

/// A function in a [`GoTable`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct GoFunction<'a> {
    /// As `main.(*Server).Serve`.
    pub name: &'a [u8],
    /// The virtual address of its first instruction.
    pub address: u64,
    /// Its length in bytes, with the padding up to the next function.
    pub size: u64,
    /// Whether it is written in assembly, and so takes its arguments on the stack.
    pub is_assembly: bool,
    /// Whether it is the first function of a goroutine, a thread or a signal's handler.
    pub is_outermost: bool,
    /// Whether it sets the stack pointer, as it must to go to another stack.
    pub sets_stack_pointer: bool,
    /// Where the runtime resumes it once a deferred call has recovered from a panic.
    pub recovery: Option<u64>,
    /// The place of `name` in the table.
    pub(crate) name_offset: usize,
    record_offset: usize,
}

impl<'a> GoTable<'a> {
    /// Reads the table that `bytes` start with. `None` if there is none, or it is older than Go 1.18.
    ///
    /// Its addresses and inlined calls need the rest of the file, which [`Binary::go_table`](crate::Binary::go_table) has.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let &[first, b, c, d, 0, 0, instruction_bytes @ (1 | 2 | 4), word_bytes @ (4 | 8)] =
            bytes.first_chunk()?
        else {
            return None;
        };
        let endian = if first == 0xff { RunTimeEndian::Big } else { RunTimeEndian::Little };
        let is_since_1_20 = match endian.read_u32(&[first, b, c, d]) {
            MAGIC_1_18 => false,
            MAGIC_1_20 => true,
            _ => return None,
        };
        let word = |index: usize| {
            let rest = bytes.get(8 + index * usize::from(word_bytes)..)?;
            match word_bytes {
                4 => rest.get(..4).map(|word| endian.read_u32(word).into()),
                _ => rest.get(..8).map(|word| endian.read_u64(word)),
            }
        };
        let number = |index| usize::try_from(word(index)?).ok();
        let part = |index: usize| bytes.get(number(index)?..number(index + 1)?);
        let table = Self {
            endian,
            is_since_1_20,
            instruction_bytes,
            text: word(2)?,
            names_offset: number(3)?,
            names: part(3)?,
            units: part(4)?,
            files: part(5)?,
            values: part(6)?,
            index: bytes.get(number(7)?..)?,
            count: number(0)?,
            data: bytes,
        };
        (table.count > 0 && table.count < table.index.len() / 8).then_some(table)
    }

    /// Every function, in order of address.
    pub fn functions(self) -> impl Iterator<Item = GoFunction<'a>> {
        (0..self.count).filter_map(move |number| self.function(number))
    }

    /// The function that holds an address.
    pub fn function_at(self, address: u64) -> Option<GoFunction<'a>> {
        let offset = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let (entries, _) = self.index.as_chunks::<8>();
        let after = entries[..self.count]
            .partition_point(|&[a, b, c, d, ..]| self.endian.read_u32(&[a, b, c, d]) <= offset);
        let function = self.function(after.checked_sub(1)?)?;
        (address.checked_sub(function.address)? < function.size).then_some(function)
    }

    fn function(self, number: usize) -> Option<GoFunction<'a>> {
        let (start, end) =
            (self.read(self.index, number * 8)?, self.read(self.index, number * 8 + 8)?);
        let record_offset = self.read(self.index, number * 8 + 4)? as usize;
        let record = self.index.get(record_offset..)?;
        let (address, name) =
            (self.text.checked_add(start.into())?, self.read(record, 4)? as usize);
        let recovery = Some(self.read(record, 12)?).filter(|&offset| offset != 0);
        let flags = record.get(self.record_bytes() - 3)?;
        (self.read(record, 0)? == start).then_some(GoFunction {
            name: split_c_string(self.names.get(name..)?).0,
            address,
            size: end.checked_sub(start)?.into(),
            is_assembly: flags & ASSEMBLY_FLAG != 0,
            is_outermost: flags & OUTERMOST_FLAG != 0,
            sets_stack_pointer: flags & SETS_STACK_FLAG != 0,
            recovery: recovery.and_then(|offset| address.checked_add(offset.into())),
            name_offset: self.names_offset + name,
            record_offset,
        })
    }

    /// The fixed part of a function's record. It ends in the flags, a spare byte, and the count of further data.
    fn record_bytes(self) -> usize {
        if self.is_since_1_20 { 44 } else { 40 }
    }

    fn read(self, bytes: &[u8], offset: usize) -> Option<u32> {
        Some(self.endian.read_u32(bytes.get(offset..)?.get(..4)?))
    }
}
