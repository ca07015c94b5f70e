//! The instructions of aarch64 that change the flow, and those that the kernel's uprobes cannot step over.

use super::Destination;
use super::step::{Computed, Kind, MISHANDLED, REFUSED, Step};

const NOP: u32 = 0xd503_201f;
/// More instructions than lie between an exclusive load and its store.
const LONGEST_EXCLUSIVE: usize = 16;

fn is(word: u32, mask: u32, value: u32) -> bool {
    word & mask == value
}

/// The words before `offset`, nearest first.
fn before(code: &[u8], offset: usize) -> impl Iterator<Item = u32> {
    code[..offset].as_rchunks().1.iter().rev().map(|word| u32::from_le_bytes(*word))
}

pub(super) fn step(code: &[u8], offset: usize, address: u64) -> Option<Step> {
    let word = code.get(offset..)?.first_chunk().filter(|_| address.is_multiple_of(4))?;
    let word = u32::from_le_bytes(*word);
    // A signed count of words, in `bits` bits from bit `low`.
    let near = |low: u32, bits: u32| {
        address
            .wrapping_add_signed(i64::from((word << (32 - low - bits)) as i32 >> (32 - bits)) * 4)
    };
    let is_register_branch = is(word, 0xfe00_0000, 0xd600_0000);
    let is_exception = is(word, 0xff00_0000, 0xd400_0000);
    let is_literal = is(word, 0x3b00_0000, 0x1800_0000);
    let kind = match word {
        NOP => Kind::Padding,
        ..=0xffff => Kind::Stop,
        _ if is(word, 0xfc00_0000, 0x1400_0000) => Kind::Jump(near(0, 26)),
        _ if is(word, 0xfc00_0000, 0x9400_0000) => Kind::Call(Some(near(0, 26))),
        _ if is(word, 0xff00_0000, 0x5400_0000) || is(word, 0x7e00_0000, 0x3400_0000) => {
            Kind::Branch(near(5, 19))
        }
        _ if is(word, 0x7e00_0000, 0x3600_0000) => Kind::Branch(near(5, 14)),
        _ if is_register_branch => match word >> 21 & 7 {
            0 => Kind::Indirect,
            1 => Kind::Call(None),
            2 => Kind::Return,
            _ => Kind::Stop,
        },
        _ if is(word, 0xffe0_001f, 0xd400_0001) => Kind::Call(None),
        _ if is_exception => Kind::Stop,
        _ => Kind::Next,
    };
    let is_exclusive = |word: u32| is(word, 0x3f80_0000, 0x0800_0000);
    let is_atomic = is(word, 0x3f00_0000, 0x0800_0000);
    // Of the hints, the kernel steps over those of branch targets and pointer authentication.
    let is_hint = is(word, 0xffff_f01f, NOP);
    let is_system = is(word, 0xffd0_0000, 0xd510_0000) || is(word, 0xfff8_f01f, 0xd500_401f);
    let is_authenticated = is_register_branch && word & 0x800 != 0;
    let last_exclusive = before(code, offset)
        .take(LONGEST_EXCLUSIVE)
        .take_while(|&word| !is(word, 0xfe00_0000, 0xd600_0000))
        .find(|&word| is_exclusive(word));
    let hazard = if is_exception
        || is_atomic
        || is_authenticated
        || is_hint && matches!(word >> 5 & 0x7f, 1..=6)
        || is_system && word & 1 << 21 == 0
    {
        Some(REFUSED)
    } else if is_literal
        || last_exclusive.is_some_and(|word| word & 1 << 22 != 0) && kind == Kind::Next
    {
        // A trap makes the exclusive store fail for ever, and many kernels fetch a literal unguarded.
        Some(MISHANDLED)
    } else {
        None
    };
    let reference = is_literal.then(|| near(5, 19));
    Some(Step { address, len: 4, kind, reference, hazard, keeps_registers: is_hint })
}

/// A switch adds an entry of its table to a base, just before its `br`.
pub(super) fn computed(code: &[u8], offset: usize) -> Computed {
    let jump = code[offset..].first_chunk().map_or(0, |word| u32::from_le_bytes(*word));
    let register = jump >> 5 & 31;
    let written = before(code, offset).take(4).find(|word| word & 31 == register);
    let raises_stack =
        |word: u32| is(word, 0xff80_03ff, 0x9100_03ff) || is(word, 0xffc0_03e0, 0xa8c0_03e0);
    Computed {
        tables: Vec::new(),
        slot: None,
        is_sum: written.is_some_and(|word| is(word, 0xff00_0000, 0x8b00_0000)),
        follows_epilogue: before(code, offset).take(3).any(raises_stack),
        to: Destination::Register(register as u16),
    }
}
