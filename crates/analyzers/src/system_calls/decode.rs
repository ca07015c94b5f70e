//! The value of one argument.

use super::call::Call;
use super::constants::write_named;
use super::kind::{Kind, TIMED_FUTEXES, Way};
use super::structures::write_structure;
use super::table::Argument;
use crate::descriptors::Descriptor;

pub(super) const AT_FDCWD: i32 = -100;

pub(super) enum Value<'a> {
    Unknown,
    Signed(i64),
    Unsigned(u64),
    Hex(u64),
    Pointer(u64),
    Mode(u64),
    Descriptor(i32, Option<Descriptor<'a>>),
    /// With whether there was more.
    Text(&'a [u8], bool),
    /// Each with its NUL, but for a last one that is cut.
    Strings(&'a [u8], bool),
    /// It has been appended to the buffer.
    Written,
}

/// Whether an argument means anything, given those before it.
pub(super) fn is_used(call: &Call<'_>, argument: &Argument) -> bool {
    /// `O_CREAT` and `__O_TMPFILE`.
    const CREATES: u64 = 0x40 | 0x40_0000;
    const MREMAP_FIXED: u64 = 2;
    let before = || call.register(argument.place.wrapping_sub(1)).unwrap_or(0);
    let futex = || call.register(1).unwrap_or(0) as u32 & 0x7f;
    match argument.kind {
        Kind::Creation => before() & CREATES != 0,
        Kind::Remapped => before() & MREMAP_FIXED != 0,
        // These commands only get something.
        Kind::FcntlArgument => !matches!(before() as u32, 1 | 3 | 9 | 11 | 1025 | 1032 | 1034),
        Kind::FutexValue => !matches!(futex(), 6..=8 | 13),
        Kind::FutexTimeout => !matches!(futex(), 1 | 7 | 8 | 10),
        Kind::FutexOther => matches!(futex(), 3..=5 | 11 | 12),
        Kind::FutexLast => matches!(futex(), 4 | 5 | 9 | 10 | 12),
        _ => true,
    }
}

pub(super) fn decode<'a>(call: &Call<'a>, argument: &Argument, out: &mut Vec<u8>) -> Value<'a> {
    const MAP_ANONYMOUS: u64 = 0x20;
    let (place, is_narrow) = (argument.place, call.signature.is_narrow);
    let Some(value) = call.register(place) else { return Value::Unknown };
    let other = |place: u8| call.register(place).unwrap_or(0);
    let (int, short) = (Value::Signed((value as i32).into()), u64::from(value as u32));
    let named = |set: &str, out: &mut Vec<u8>| {
        write_named(set, short, out);
        Value::Written
    };
    let text = |way| call.piece(place, way).map(|piece| Value::Text(piece.bytes, piece.is_cut));
    match argument.kind {
        Kind::Int => int,
        Kind::Unsigned | Kind::FutexValue => Value::Unsigned(short),
        Kind::Long if is_narrow => int,
        Kind::Offset | Kind::Split if is_narrow => {
            Value::Signed((value | other(place + 1) << 32) as i64)
        }
        Kind::Long | Kind::Offset | Kind::Split => Value::Signed(value as i64),
        Kind::Size => Value::Unsigned(value),
        Kind::Hex => Value::Hex(value),
        Kind::Mode | Kind::Creation => Value::Mode(value & 0xffff),
        Kind::Named(constants) => {
            constants.write(short, out);
            Value::Written
        }
        Kind::Mapped if other(3) & MAP_ANONYMOUS != 0 => Value::Descriptor(value as i32, None),
        Kind::Descriptor | Kind::Folder | Kind::Mapped => {
            Value::Descriptor(value as i32, call.descriptor(place, Way::In))
        }
        Kind::Protocol => match other(0) as u32 {
            2 | 10 => named("ip_protocol", out),
            16 => named("netlink_protocol", out),
            _ => int,
        },
        Kind::SocketOption => match other(1) as u32 {
            0 => named("ip_option", out),
            1 => named("socket_option", out),
            6 => named("tcp_option", out),
            41 => named("ipv6_option", out),
            _ => int,
        },
        Kind::FcntlArgument => match other(1) as u32 {
            0 | 8 | 10 | 1030 | 1031 => int,
            2 => named("descriptor", out),
            4 => named(call.family.open_flags(), out),
            _ => Value::Hex(value),
        },
        Kind::FutexTimeout if !TIMED_FUTEXES.contains(&(other(1) as u32 & 0x7f)) => {
            Value::Unsigned(short)
        }
        Kind::FutexLast if matches!(other(1) & 0x7f, 9 | 10) => named("futex_bits", out),
        Kind::FutexLast => Value::Unsigned(short),
        _ if value == 0 => Value::Pointer(0),
        Kind::Path | Kind::Text => text(Way::In).unwrap_or(Value::Unknown),
        Kind::Strings => call
            .piece(place, Way::In)
            .map_or(Value::Unknown, |piece| Value::Strings(piece.bytes, piece.is_cut)),
        Kind::Link => call.piece(place, Way::Out).map_or(Value::Pointer(value), |piece| {
            Value::Text(piece.bytes.strip_suffix(b"\0").unwrap_or(piece.bytes), piece.is_cut)
        }),
        Kind::Data(way) => match call.piece(place, way) {
            // With `MSG_TRUNC`, more is reported than was written to the buffer.
            Some(piece) if piece.bytes.len() as u64 <= other(place + 1) => {
                Value::Text(piece.bytes, piece.is_cut)
            }
            _ => Value::Pointer(value),
        },
        _ => {
            let start = out.len();
            if write_structure(call, argument, out).is_some() {
                return Value::Written;
            }
            out.truncate(start);
            match argument.kind {
                Kind::Address(Way::In) => Value::Unknown,
                _ => Value::Pointer(value),
            }
        }
    }
}

#[inline]
pub(super) fn write_number(number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn write_digits(number: u64, bits: u32, least: u32, out: &mut Vec<u8>) {
    let count = (64 - number.leading_zeros()).div_ceil(bits).max(least);
    let digit =
        |index: u32| b"0123456789abcdef"[(number >> (index * bits) & ((1 << bits) - 1)) as usize];
    out.extend((0..count).rev().map(digit));
}

pub(super) fn write_hex(number: u64, out: &mut Vec<u8>) {
    out.extend_from_slice(if number == 0 { b"" } else { b"0x" });
    write_digits(number, 4, 1, out);
}

pub(super) fn write_mode(mode: u64, out: &mut Vec<u8>) {
    out.push(b'0');
    write_digits(mode, 3, 2, out);
}
