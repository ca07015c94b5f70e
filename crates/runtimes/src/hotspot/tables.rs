//! The tables in which HotSpot describes its own structures, for its debugger. They are filled in when the library is
//! loaded, so they are read from the process.

use std::collections::HashMap;

use crate::memory::Memory;

const MAX_ENTRIES: u64 = 1 << 13;
const MAX_STRIDE: u64 = 256;
const MAX_TEXT: usize = 256;

/// The variables that say where each table is, how long its entries are, and where their members lie.
pub(super) const EXPORTS: [&str; 15] = [
    "gHotSpotVMStructs",
    "gHotSpotVMStructEntryArrayStride",
    "gHotSpotVMStructEntryTypeNameOffset",
    "gHotSpotVMStructEntryFieldNameOffset",
    "gHotSpotVMStructEntryIsStaticOffset",
    "gHotSpotVMStructEntryOffsetOffset",
    "gHotSpotVMStructEntryAddressOffset",
    "gHotSpotVMTypes",
    "gHotSpotVMTypeEntryArrayStride",
    "gHotSpotVMTypeEntryTypeNameOffset",
    "gHotSpotVMTypeEntrySizeOffset",
    "gHotSpotVMIntConstants",
    "gHotSpotVMIntConstantEntryArrayStride",
    "gHotSpotVMIntConstantEntryNameOffset",
    "gHotSpotVMIntConstantEntryValueOffset",
];

/// By name: the offset of `Type::_field`, or its address if it is static; the size of `Type`; a constant's value.
pub(super) struct Tables(pub(super) HashMap<String, u64>);

impl Tables {
    /// `exports` has the address in the process of each of [`EXPORTS`].
    pub(super) fn read(memory: &dyn Memory, exports: [u64; EXPORTS.len()]) -> Option<Self> {
        let values: Vec<_> = exports.iter().map(|&at| memory.u64(at)).collect::<Option<_>>()?;
        let (fields, rest) = values.split_first_chunk::<7>()?;
        let (types, constants) = rest.split_first_chunk::<4>()?;
        let mut named = HashMap::new();

        let [table, stride, owner, name, is_static, offset, address] = *fields;
        each_entry(memory, [table, stride, owner], |owner, entry| {
            let value = entry.u64(if entry.u32(is_static)? == 0 { offset } else { address })?;
            named.insert(format!("{owner}::{}", text(memory, entry.u64(name)?)?), value);
            Some(())
        })?;
        let [table, stride, name, size] = *types;
        each_entry(memory, [table, stride, name], |name, entry| {
            named.insert(name.into(), entry.u64(size)?);
            Some(())
        })?;
        let [table, stride, name, value] = *constants.first_chunk::<4>()?;
        each_entry(memory, [table, stride, name], |name, entry| {
            named.insert(name.into(), entry.u32(value)?.into());
            Some(())
        })?;
        Some(Self(named))
    }

    /// `names` has spaces between those that one thing has had in different versions.
    pub(super) fn get(&self, names: &str) -> Option<u64> {
        names.split(' ').find_map(|name| self.0.get(name).copied())
    }
}

/// Gives each entry's name and bytes. A table ends with an entry that has no name.
fn each_entry(
    memory: &dyn Memory,
    [table, stride, name_at]: [u64; 3],
    mut each: impl FnMut(&str, &[u8]) -> Option<()>,
) -> Option<()> {
    let mut entry = vec![0; Some(stride).filter(|&it| it <= MAX_STRIDE)? as usize];
    let (mut name_address, mut name) = (0, String::new());
    for index in 0..MAX_ENTRIES {
        memory.read(table.wrapping_add(index * stride), &mut entry)?;
        match entry.as_slice().u64(name_at)? {
            0 => return Some(()),
            address if address == name_address => {}
            address => (name_address, name) = (address, text(memory, address)?),
        }
        each(&name, &entry)?;
    }
    None
}

/// A C string, or the start of a long one.
pub(super) fn text(memory: &(impl Memory + ?Sized), address: u64) -> Option<String> {
    let mut bytes = [0; MAX_TEXT];
    // The next page may not be mapped.
    let in_page = (0x1000 - address as usize % 0x1000).min(MAX_TEXT);
    memory.read(address, &mut bytes).or_else(|| memory.read(address, &mut bytes[..in_page]))?;
    Some(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?).into_owned())
}
