//! Turns the kernel's records from the other byte order into ours.
//!
//! Tracepoint payloads and copied stacks stay as they are: their formats say how to read them.

use rustc_hash::FxHashMap;

use crate::attr::{branch, flag, read, sample};
use crate::record::{Header, kind};
use crate::{Attr, CatalogEvent};

const MISC_MMAP_BUILD_ID: u16 = 1 << 14;
/// The widths of the members of a branch's flags, in the order that they are declared.
const BRANCH_FLAG_WIDTHS: [u32; 9] = [1, 1, 1, 1, 16, 4, 2, 4, 3];

#[derive(Debug, Default)]
pub(super) struct Swapper {
    attrs: Vec<Attr>,
    by_id: FxHashMap<u64, usize>,
}

/// The part of a record that is still in the other order.
struct Rest<'a>(&'a mut [u8]);

impl<'a> Rest<'a> {
    fn skip(&mut self, len: u64) -> Option<&'a mut [u8]> {
        let (head, rest) =
            std::mem::take(&mut self.0).split_at_mut_checked(len.try_into().ok()?)?;
        self.0 = rest;
        Some(head)
    }

    /// Swaps numbers of these sizes.
    fn numbers(&mut self, sizes: &[u64]) -> Option<()> {
        sizes.iter().try_for_each(|&size| self.skip(size).map(<[u8]>::reverse))
    }

    fn number<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = self.skip(N as u64)?;
        bytes.reverse();
        (*bytes).try_into().ok()
    }

    fn word(&mut self) -> Option<u64> {
        self.number().map(u64::from_ne_bytes)
    }

    fn words(&mut self, count: u64) -> Option<()> {
        self.skip(count.checked_mul(8)?)?.chunks_exact_mut(8).for_each(<[u8]>::reverse);
        Some(())
    }

    /// Swaps those of `fields` that the event takes.
    fn fixed(&mut self, attr: &Attr, fields: &[u64]) -> Option<()> {
        fields.iter().filter(|&&field| attr.samples(field)).try_for_each(|&field| {
            self.numbers(if matches!(field, sample::TID | sample::CPU) { &[4, 4] } else { &[8] })
        })
    }

    fn registers(&mut self, mask: u64) -> Option<()> {
        if self.word()? == 0 { Some(()) } else { self.words(mask.count_ones().into()) }
    }
}

const SAMPLE_HEAD: [u64; 9] = [
    sample::IDENTIFIER,
    sample::IP,
    sample::TID,
    sample::TIME,
    sample::ADDR,
    sample::ID,
    sample::STREAM_ID,
    sample::CPU,
    sample::PERIOD,
];
const TRAILER: [u64; 6] =
    [sample::TID, sample::TIME, sample::ID, sample::STREAM_ID, sample::CPU, sample::IDENTIFIER];

impl Swapper {
    pub(super) fn add(&mut self, event: &CatalogEvent) {
        self.by_id.extend(event.ids.iter().map(|&id| (id, self.attrs.len())));
        self.attrs.push(event.attr);
    }

    /// A record that is too short is left half done, for the decoder to refuse.
    pub(super) fn swap(&self, header: Header, record: &mut [u8]) -> Option<()> {
        let mut rest = Rest(record);
        rest.numbers(&[4, 2, 2])?;
        let attr = self.writer(header, rest.0)?;
        if header.kind == kind::SAMPLE {
            return swap_sample(attr, rest);
        }
        let fields = TRAILER.iter().filter(|&&field| attr.samples(field)).count();
        let trailer_len = if attr.has(flag::SAMPLE_ID_ALL) { 8 * fields } else { 0 };
        let mut body = Rest(rest.skip(rest.0.len().checked_sub(trailer_len)? as u64)?);
        rest.fixed(attr, &TRAILER);
        match header.kind {
            kind::MMAP | kind::MMAP2 => {
                body.numbers(&[4, 4, 8, 8, 8])?;
                match header.kind {
                    kind::MMAP => return Some(()),
                    _ if header.misc & MISC_MMAP_BUILD_ID != 0 => drop(body.skip(24)?),
                    _ => body.numbers(&[4, 4, 8, 8])?,
                }
                body.numbers(&[4, 4])
            }
            kind::COMM | kind::SWITCH_CPU_WIDE => body.numbers(&[4, 4]),
            kind::FORK | kind::EXIT => body.numbers(&[4, 4, 4, 4, 8]),
            kind::LOST
            | kind::LOST_SAMPLES
            | kind::THROTTLE
            | kind::UNTHROTTLE
            | kind::CALLCHAIN_DEFERRED => body.words(body.0.len() as u64 / 8),
            kind::KSYMBOL => body.numbers(&[8, 4, 2, 2]),
            _ => Some(()),
        }
    }

    fn writer(&self, header: Header, body: &[u8]) -> Option<&Attr> {
        let first = self.attrs.first()?;
        let count = |fields: u64| 8 * (first.sample_type & fields).count_ones() as usize;
        let at = match (header.kind, first.samples(sample::IDENTIFIER)) {
            (kind::SAMPLE, true) => Some(0),
            (kind::SAMPLE, false) => {
                Some(count(sample::IP | sample::TID | sample::TIME | sample::ADDR))
            }
            (_, true) => body.len().checked_sub(8),
            (_, false) => body.len().checked_sub(8 + count(sample::STREAM_ID | sample::CPU)),
        };
        let id = at.and_then(|at| body.get(at..)?.first_chunk().copied()).map(u64::from_ne_bytes);
        let index = id.and_then(|id| self.by_id.get(&id.swap_bytes()));
        Some(index.map_or(first, |&index| &self.attrs[index]))
    }
}

fn swap_sample(attr: &Attr, mut rest: Rest<'_>) -> Option<()> {
    rest.fixed(attr, &SAMPLE_HEAD)?;
    if attr.samples(sample::READ) {
        let count = |bits: u64| u64::from((attr.read_format & bits).count_ones());
        let members = if count(read::GROUP) == 1 { rest.word()? } else { 1 };
        rest.words(count(read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING))?;
        rest.words(members.checked_mul(1 + count(read::ID | read::LOST))?)?;
    }
    if attr.samples(sample::CALLCHAIN) {
        let depth = rest.word()?;
        rest.words(depth)?;
    }
    if attr.samples(sample::RAW) {
        let size = u32::from_ne_bytes(rest.number()?);
        rest.skip(size.into())?;
    }
    if attr.samples(sample::BRANCH_STACK) {
        let count = rest.word()?;
        rest.words((attr.branch_sample_type & branch::HW_INDEX != 0).into())?;
        for _ in 0..count {
            rest.words(2)?;
            let flags = rest.skip(8)?;
            let little = branch_flags(u64::from_be_bytes((*flags).try_into().ok()?));
            flags.copy_from_slice(&little.to_ne_bytes());
        }
        rest.words(if attr.branch_sample_type & branch::COUNTERS != 0 { count } else { 0 })?;
    }
    if attr.samples(sample::REGS_USER) {
        rest.registers(attr.sample_regs_user)?;
    }
    if attr.samples(sample::STACK_USER)
        && let size @ 1.. = rest.word()?
    {
        rest.skip(size)?;
        rest.word()?;
    }
    // All that the decoder reads after this is in whole words.
    rest.words(rest.0.len() as u64 / 8)
}

/// Moves each member from its big-endian place, counted from the top, to its little-endian one.
fn branch_flags(big: u64) -> u64 {
    let (mut little, mut used) = (0, 0);
    for width in BRANCH_FLAG_WIDTHS {
        little |= (big << used >> (64 - width)) << used;
        used += width;
    }
    little
}
