//! One argument of one site, and the two ways to it: the kernel's own fetch, or a recipe for an eBPF program.

use perfscope_symbols::{Binary, SdtProbe};

use super::operand::{Address, Extension, Index, Operand, Sum};
use crate::probes::fetch::near_uprobe;
use crate::probes::machine::Machine;

/// The bits of a recipe, as `operands.c` reads them. Its low half is the offset.
const MARK: u64 = 0x2d << 58;
const NO_REGISTER: u64 = 63;
const IS_SIGNED: u64 = 1 << 51;
const IS_MEMORY: u64 = 1 << 52;
const IS_HIGH_BYTE: u64 = 1 << 53;
pub(super) const IS_STRING: u64 = 1 << 54;
const IS_NARROW: u64 = 1 << 55;
const IS_THREAD_LOCAL: u64 = 1 << 56;
/// For a site at which the kernel fetches a field that needs a recipe at another.
pub(super) const FETCHED: u64 = MARK | 1 << 57 | NO_REGISTER << 38 | NO_REGISTER << 32;

/// Where an argument is, with its symbol looked up.
#[derive(Clone, Copy, Debug)]
enum Place {
    Register(u16),
    HighByte(u16),
    Constant(i64),
    /// At this address in the file.
    Global(u64),
    Memory(Address<'static>),
}

#[derive(Clone, Debug)]
pub(super) struct Argument<'a> {
    pub(super) text: &'a str,
    pub(super) bytes: u8,
    pub(super) is_signed: bool,
    pub(super) is_float: bool,
    place: Place,
    machine: Machine,
    site: &'a SdtProbe,
}

impl<'a> Argument<'a> {
    /// `text` is `[-]BYTES[f]@OPERAND`, or from the oldest headers an operand alone.
    pub(super) fn parse(
        text: &'a str,
        site: &'a SdtProbe,
        binary: &mut Binary,
    ) -> Result<Self, String> {
        let machine = Machine::of_elf(binary.bytes());
        let sized = text.split_once('@').and_then(|(size, operand)| {
            let digits = size.strip_suffix('f');
            Some((digits.unwrap_or(size).parse::<i8>().ok()?, digits.is_some(), operand))
        });
        let (size, is_float, operand) = sized.unwrap_or((machine.word_bytes() as i8, false, text));
        let (bytes, is_signed) = (size.unsigned_abs(), size < 0);
        let refuse = |why: &str| format!("the operand '{text}' {why}");
        if !matches!(bytes, 1 | 2 | 4 | 8) {
            return Err(refuse("does not have 1, 2, 4 or 8 bytes"));
        }
        let operand = Operand::parse(operand, machine);
        let place = match operand.ok_or_else(|| refuse("is not understood"))? {
            Operand::Vector => {
                return Err(refuse(
                    "is a floating-point register, which the kernel shows no probe",
                ));
            }
            Operand::Register(_) if bytes > machine.word_bytes() => {
                return Err(refuse("is wider than its register"));
            }
            Operand::Register(number) => Place::Register(number),
            Operand::HighByte(number) => Place::HighByte(number),
            Operand::Constant(sum) => {
                let (number, spare) =
                    (value(sum, binary).map_err(|why| refuse(&why))?, 64 - 8 * bytes);
                Place::Constant(match is_signed {
                    true => number << spare >> spare,
                    false => ((number as u64) << spare >> spare) as i64,
                })
            }
            Operand::Memory(Address { base, index, offset, is_thread_local, is_narrow }) => {
                let number = value(offset, binary).map_err(|why| refuse(&why))?;
                let offset = Sum { number, symbol: None };
                match base.is_none() && index.is_none() && !is_thread_local {
                    true => Place::Global(number as u64),
                    false => {
                        Place::Memory(Address { base, index, offset, is_thread_local, is_narrow })
                    }
                }
            }
        };
        let is_float = is_float && bytes >= 4;
        Ok(Self { text, bytes, is_signed, is_float, place, machine, site })
    }

    pub(super) fn constant(&self) -> Option<i64> {
        if let Place::Constant(number) = self.place { Some(number) } else { None }
    }

    /// In the kernel's words, if it has any for this.
    pub(super) fn fetch(&self) -> Option<String> {
        Some(match self.place {
            Place::Register(number) => self.machine.register(number)?,
            Place::Constant(number) => format!("\\{number}"),
            Place::Global(address) => {
                near_uprobe(address, self.site.address, self.site.file_offset)
            }
            Place::Memory(Address {
                base,
                index: None,
                offset,
                is_thread_local: false,
                is_narrow,
            }) if !is_narrow || self.machine.word_bytes() == 4 => {
                format!("{:+}({})", offset.number, self.machine.register(base?)?)
            }
            Place::HighByte(_) | Place::Memory(_) => return None,
        })
    }

    /// It gives the value at its own size, extended as its sign says.
    pub(super) fn recipe(&self) -> Option<u64> {
        let saved = |number: u16| self.machine.saved_register(number);
        let (base, index, offset, flags) = match self.place {
            Place::Register(number) => (saved(number)?, None, 0, 0),
            Place::HighByte(number) => (saved(number)?, None, 0, IS_HIGH_BYTE),
            Place::Global(address) => {
                let distance = address.wrapping_sub(self.site.address) as i64;
                (self.machine.saved_program_counter()?, None, distance, IS_MEMORY)
            }
            Place::Memory(Address { base, index, offset, is_thread_local, is_narrow }) => {
                let flags = [(is_thread_local, IS_THREAD_LOCAL), (is_narrow, IS_NARROW)];
                let flags = flags.iter().filter(|it| it.0).fold(IS_MEMORY, |all, it| all | it.1);
                (base.map_or(Some(NO_REGISTER), saved)?, index, offset.number, flags)
            }
            Place::Constant(_) => return None,
        };
        let index = match index {
            None => NO_REGISTER,
            Some(Index { register, shift, extension }) => {
                let extension = match extension {
                    Extension::Whole => 0,
                    Extension::UnsignedHalf => 1,
                    Extension::SignedHalf => 3,
                };
                saved(register)? | u64::from(shift) << 6 | extension << 9
            }
        };
        let offset = u64::from(i32::try_from(offset).ok()? as u32);
        let size = u64::from(self.bytes.ilog2()) << 49 | if self.is_signed { IS_SIGNED } else { 0 };
        Some(MARK | flags | size | index << 38 | base << 32 | offset)
    }
}

/// An error completes "the operand ...".
fn value(Sum { number, symbol }: Sum<'_>, binary: &mut Binary) -> Result<i64, String> {
    let Some(symbol) = symbol else { return Ok(number) };
    let lacks = |name: &str| match name.starts_with(".L") {
        true => format!("names {name}, a label that the assembler does not keep"),
        false => {
            format!("names {name}, which is not among the file's symbols; install its debug file")
        }
    };
    if let Some(name) = symbol.strip_suffix("@tpoff").or(symbol.strip_suffix("@TPOFF")) {
        let offset = binary.thread_local_offset(name).ok_or_else(|| lacks(name))?;
        return Ok(offset.wrapping_add(number));
    }
    let (name, mask) = symbol.strip_prefix(":lo12:").map_or((symbol, -1), |name| (name, 0xfff));
    match binary.symbol_addresses(name)[..] {
        [address] => Ok((address as i64).wrapping_add(number) & mask),
        [] if name.contains(['@', ':']) => Err("is relative to one of the loader's tables".into()),
        [] => Err(lacks(name)),
        _ => Err(format!("names {name}, and the file has several of that name")),
    }
}
