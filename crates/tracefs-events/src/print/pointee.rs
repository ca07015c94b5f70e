//! The `%p` forms that print what the pointer points to.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use super::digits::{decimal, hex_byte};
use crate::{IntField, Layout};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pointee {
    Mac {
        separator: Option<u8>,
        reversed: bool,
    },
    Ipv4 {
        zeros: bool,
        reversed: bool,
    },
    Ipv6 {
        colons: bool,
        compressed: bool,
    },
    Socket {
        port: bool,
        compressed: bool,
        big_endian: bool,
    },
    Uuid {
        upper: bool,
        little_endian: bool,
    },
    Hex(Option<u8>),
    Bits {
        as_list: bool,
        layout: Layout,
    },
    /// `phys_addr_t` and `dma_addr_t`.
    Address(Layout),
}

fn unsigned(size: usize, big_endian: bool) -> IntField {
    IntField { offset: 0, size: size as u8, signed: false, big_endian }
}

impl Pointee {
    /// `form` is what follows `%p`.
    pub(super) fn parse(form: &[u8], layout: Layout) -> Option<Self> {
        let has = |letter: u8| form[1..].contains(&letter);
        let big_endian = layout.is_big_endian();
        Some(match form {
            [b'M', b'F', ..] => Self::Mac { separator: Some(b'-'), reversed: false },
            [kind @ (b'M' | b'm'), ..] => {
                Self::Mac { separator: (*kind == b'M').then_some(b':'), reversed: has(b'R') }
            }
            [kind @ (b'I' | b'i'), b'4', ..] => Self::Ipv4 {
                zeros: *kind == b'i',
                reversed: has(b'l') || (has(b'h') && !big_endian),
            },
            [kind @ (b'I' | b'i'), b'6', ..] => {
                Self::Ipv6 { colons: *kind == b'I', compressed: has(b'c') }
            }
            [b'I' | b'i', b'S', ..] => {
                Self::Socket { port: has(b'p'), compressed: has(b'c'), big_endian }
            }
            [b'U', ..] => {
                Self::Uuid { upper: has(b'B') || has(b'L'), little_endian: has(b'l') || has(b'L') }
            }
            [b'h', b'C', ..] => Self::Hex(Some(b':')),
            [b'h', b'D', ..] => Self::Hex(Some(b'-')),
            [b'h', b'N', ..] => Self::Hex(None),
            [b'h', ..] => Self::Hex(Some(b' ')),
            [b'b', ..] => Self::Bits { as_list: has(b'l'), layout },
            [b'a', ..] => Self::Address(layout),
            _ => return None,
        })
    }

    pub(super) fn write(self, bytes: &[u8], count: usize, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Mac { separator, reversed } => {
                hex_bytes(&ordered::<6>(bytes, reversed)?, 1, separator, out)
            }
            Self::Ipv4 { zeros, reversed } => {
                let [a, b, c, d] = ordered(bytes, reversed)?;
                let width = if zeros { 3 } else { 0 };
                write!(out, "{a:0width$}.{b:0width$}.{c:0width$}.{d:0width$}").ok()?;
            }
            Self::Ipv6 { compressed: true, .. } => {
                write!(out, "{}", Ipv6Addr::from(*bytes.first_chunk::<16>()?)).ok()?
            }
            Self::Ipv6 { colons, .. } => {
                hex_bytes(bytes.get(..16)?, 2, colons.then_some(b':'), out)
            }
            Self::Socket { port, compressed, big_endian } => {
                const AF_INET: i64 = 2;
                const AF_INET6: i64 = 10;
                match unsigned(2, big_endian).get(bytes)? {
                    AF_INET => {
                        write!(out, "{}", Ipv4Addr::from(*bytes.get(4..)?.first_chunk::<4>()?))
                            .ok()?
                    }
                    AF_INET6 => {
                        out.extend(port.then_some(b'['));
                        Self::Ipv6 { colons: true, compressed }.write(bytes.get(8..)?, 0, out)?;
                        out.extend(port.then_some(b']'));
                    }
                    _ => return out.write_all(b"(einval)").ok(),
                }
                if port {
                    out.push(b':');
                    decimal(unsigned(2, true).get(&bytes[2..])?, out);
                }
            }
            Self::Uuid { upper, little_endian } => {
                let start = out.len();
                let mut uuid: [u8; 16] = *bytes.first_chunk()?;
                for group in [0..4, 4..6, 6..8, 8..10, 10..16] {
                    if little_endian && group.start < 8 {
                        uuid[group.clone()].reverse();
                    }
                    out.extend((group.start > 0).then_some(b'-'));
                    hex_bytes(&uuid[group], 1, None, out);
                }
                if upper {
                    out[start..].make_ascii_uppercase();
                }
            }
            Self::Hex(separator) => hex_bytes(bytes.get(..count.min(64))?, 1, separator, out),
            Self::Bits { as_list, layout } => bits(bytes, count, as_list, layout, out)?,
            Self::Address(layout) => {
                let size = layout.long_size();
                let address = unsigned(size, layout.is_big_endian()).get(bytes)?;
                write!(out, "0x{address:0width$x}", width = 2 * size).ok()?;
            }
        }
        Some(())
    }
}

fn ordered<const N: usize>(bytes: &[u8], reversed: bool) -> Option<[u8; N]> {
    let mut bytes = *bytes.first_chunk::<N>()?;
    if reversed {
        bytes.reverse();
    }
    Some(bytes)
}

fn hex_bytes(bytes: &[u8], group: usize, separator: Option<u8>, out: &mut Vec<u8>) {
    for (index, &byte) in bytes.iter().enumerate() {
        out.extend(separator.filter(|_| index > 0 && index % group == 0));
        hex_byte(byte, out);
    }
}

fn bits(
    bytes: &[u8],
    count: usize,
    as_list: bool,
    layout: Layout,
    out: &mut Vec<u8>,
) -> Option<()> {
    let size = layout.long_size();
    let long = unsigned(size, layout.is_big_endian());
    let bytes = bytes.get(..count.div_ceil(8 * size) * size)?;
    let is_set = |bit: usize| {
        bit < count && long.read(&bytes[bit / (8 * size) * size..]) >> (bit % (8 * size)) & 1 != 0
    };
    let start = out.len();
    if as_list {
        for first in (0..count).filter(|&bit| is_set(bit) && (bit == 0 || !is_set(bit - 1))) {
            out.extend((out.len() > start).then_some(b','));
            decimal(first, out);
            if let Some(last) = (first + 1..count).take_while(|&bit| is_set(bit)).last() {
                out.push(b'-');
                decimal(last, out);
            }
        }
    } else {
        for digit in (0..count.div_ceil(4)).rev() {
            let value: u8 = (0..4).map(|bit| u8::from(is_set(4 * digit + bit)) << bit).sum();
            write!(out, "{value:x}").ok()?;
            out.extend((digit > 0 && digit % 8 == 0).then_some(b','));
        }
    }
    Some(())
}
