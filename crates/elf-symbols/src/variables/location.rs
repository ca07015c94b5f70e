//! DWARF location expressions, reduced to registers, offsets and loads.

use gimli::{AttributeValue, Expression, Operation, RawLocListEntry};

use super::entry::{Entry, Reader};
use super::value::{Base, Part, Storage};

pub(super) const OPTIMIZED_OUT: &str = "is optimized out here";
const COMPUTED: &str = "is not stored here, only computed from other values";
const MAX_OPERATIONS: usize = 256;

/// An address, and what is known of the frame there.
#[derive(Clone, Copy)]
pub(super) struct Moment<'f> {
    pub(super) address: u64,
    /// Whether it is the start of a copy of a function, where parameters have their first values.
    pub(super) is_entry: bool,
    /// Whether it is the first instruction of a real function.
    pub(super) is_call: bool,
    pub(super) frame_address: &'f dyn Fn() -> Option<Storage>,
    pub(super) frame_base: &'f dyn Fn() -> Option<Storage>,
}

impl Moment<'_> {
    /// Where a variable is. The error completes "it ...".
    pub(super) fn locate(&self, variable: &Entry<'_, '_>) -> Result<Vec<Part>, &'static str> {
        if let Some(holder) = variable.holder(gimli::DW_AT_location) {
            return self.evaluate(&holder, gimli::DW_AT_location);
        }
        let holder = variable.holder(gimli::DW_AT_const_value).ok_or(OPTIMIZED_OUT)?;
        let constant = match holder.own(gimli::DW_AT_const_value) {
            Some(AttributeValue::Sdata(number)) => number,
            other => other.and_then(|value| value.udata_value()).ok_or(COMPUTED)? as i64,
        };
        Ok(vec![Part::value(Storage::of(Base::Constant(constant)))])
    }

    pub(super) fn evaluate(
        &self,
        entry: &Entry<'_, '_>,
        attribute: gimli::DwAt,
    ) -> Result<Vec<Part>, &'static str> {
        let code = match entry.own(attribute).ok_or(OPTIMIZED_OUT)? {
            AttributeValue::Exprloc(code) => code,
            list => self.choose(entry, list).ok_or(OPTIMIZED_OUT)?,
        };
        let mut operations = code.operations(entry.unit().encoding());
        let (mut parts, mut offset) = (Vec::new(), 0u64);
        let (mut stack, mut in_memory, mut is_understood) = (Vec::new(), true, true);
        for _ in 0..MAX_OPERATIONS {
            let (bytes, is_last) = match operations.next().map_err(|_| COMPUTED)? {
                None => (None, true),
                Some(Operation::Piece { size_in_bits, bit_offset: None })
                    if size_in_bits % 8 == 0 =>
                {
                    (Some(size_in_bits / 8), false)
                }
                Some(Operation::Piece { .. }) => break,
                Some(operation) => {
                    in_memory &=
                        !matches!(operation, Operation::Register { .. } | Operation::StackValue);
                    is_understood &= self.apply(entry, operation, &mut stack).is_some();
                    continue;
                }
            };
            if let Some(storage) = stack.pop().filter(|_| is_understood) {
                parts.push(Part { offset, bytes, storage, in_memory });
            }
            if is_last {
                let why = if is_understood { OPTIMIZED_OUT } else { COMPUTED };
                return if parts.is_empty() { Err(why) } else { Ok(parts) };
            }
            offset = offset.saturating_add(bytes.unwrap_or(0));
            (stack, in_memory, is_understood) = (Vec::new(), true, true);
        }
        Err(COMPUTED)
    }

    fn apply<'a>(
        &self,
        entry: &Entry<'_, 'a>,
        operation: Operation<Reader<'a>>,
        stack: &mut Vec<Storage>,
    ) -> Option<()> {
        let unit = entry.unit();
        let constant = |storage: Storage| match storage.base {
            Base::Constant(number) if storage.loads.is_empty() => {
                Some(number.wrapping_add(storage.plus))
            }
            _ => None,
        };
        let top = match operation {
            Operation::StackValue | Operation::Nop => return Some(()),
            Operation::Register { register } => Storage::of(Base::Register(register.0)),
            Operation::RegisterOffset { register, offset, .. } => {
                Storage::of(Base::Register(register.0)).add(offset)
            }
            Operation::FrameOffset { offset } => (self.frame_base)()?.add(offset),
            Operation::CallFrameCFA => (self.frame_address)()?,
            Operation::Address { address } => Storage::of(Base::Address(address)),
            Operation::AddressIndex { index } => {
                Storage::of(Base::Address(unit.address(index).ok()?))
            }
            Operation::UnsignedConstant { value } => Storage::of(Base::Constant(value as i64)),
            Operation::SignedConstant { value } => Storage::of(Base::Constant(value)),
            Operation::PlusConstant { value } => stack.pop()?.add(value as i64),
            Operation::Plus => constant(stack.pop()?).and_then(|n| Some(stack.pop()?.add(n)))?,
            Operation::Minus => {
                constant(stack.pop()?).and_then(|n| Some(stack.pop()?.add(n.wrapping_neg())))?
            }
            Operation::Deref { size, space: false, .. } if size == unit.address_size() => {
                stack.pop()?.load()
            }
            Operation::EntryValue { expression } if self.is_call => {
                match Expression(expression).operations(unit.encoding()).next().ok()?? {
                    Operation::Register { register } => Storage::of(Base::Register(register.0)),
                    _ => return None,
                }
            }
            _ => return None,
        };
        stack.push(top);
        Some(())
    }

    /// The expression that a list has for this address.
    ///
    /// At an entry, a range with no instructions counts: it holds a parameter's value from before
    /// the statements that needed no code. gimli's own reader passes over such ranges.
    fn choose<'a>(
        &self,
        entry: &Entry<'_, 'a>,
        list: AttributeValue<Reader<'a>>,
    ) -> Option<Expression<Reader<'a>>> {
        let unit = entry.unit();
        let mut ranges = unit.raw_locations(unit.attr_locations_offset(list).ok()??).ok()?;
        let (mut base, mut fallback) = (unit.low_pc, None);
        let address = |index| unit.address(index).ok();
        while let Some(range) = ranges.next().ok()? {
            let (begin, end, code) = match range {
                RawLocListEntry::BaseAddress { addr } => {
                    base = addr;
                    continue;
                }
                RawLocListEntry::BaseAddressx { addr } => {
                    base = address(addr)?;
                    continue;
                }
                RawLocListEntry::DefaultLocation { data } => {
                    fallback = Some(data);
                    continue;
                }
                RawLocListEntry::AddressOrOffsetPair { begin, end, data }
                | RawLocListEntry::OffsetPair { begin, end, data } => {
                    (base.wrapping_add(begin), base.wrapping_add(end), data)
                }
                RawLocListEntry::StartEnd { begin, end, data } => (begin, end, data),
                RawLocListEntry::StartxEndx { begin, end, data } => {
                    (address(begin)?, address(end)?, data)
                }
                RawLocListEntry::StartLength { begin, length, data } => {
                    (begin, begin.wrapping_add(length), data)
                }
                RawLocListEntry::StartxLength { begin, length, data } => {
                    (address(begin)?, address(begin)?.wrapping_add(length), data)
                }
            };
            if (begin..end).contains(&self.address) || self.is_entry && begin == self.address {
                return Some(code);
            }
        }
        fallback
    }
}
