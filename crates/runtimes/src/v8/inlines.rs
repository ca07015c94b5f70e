//! Which functions run at an address in optimized code.

use super::maglev;
use crate::memory::Memory;

/// The size of `struct v8_code` in `code.h`, and that of a part of the table.
const HEAD: usize = 48;
const PART: u64 = 8192;
const MAX_PARTS: u64 = 16;

/// The key of no description.
const UNNAMED: u64 = 2;

pub(super) struct Inlines {
    /// The key of the function that the code was made for.
    pub(super) function: u64,
    start: u64,
    /// From this offset on, nothing is known.
    known: u64,
    /// For each inlined call: the one that it is in, and its function's key. Calls count from 1, and 0 is none.
    calls: Vec<(u16, u64)>,
    /// The offset at which each run of instructions begins, and the call that it is in.
    runs: Vec<(u32, u16)>,
}

/// The inlined call that a `SourcePosition` is in.
fn call_of(position: u64) -> u16 {
    (position >> 31) as u16
}

impl Inlines {
    pub(super) fn parse<'a>(key: u64, get: impl Fn(u64) -> Option<&'a [u8]>) -> Option<Self> {
        let description = get(key)?;
        let field = |index: u64| description.u64(8 * index);
        let call = |call: &[u8]| Some((call_of(call.u64(0)?), call.u64(8)?));
        let calls: Vec<_> = description.get(HEAD..)?.chunks(16).map(call).collect::<Option<_>>()?;
        let (exits, instructions) = (field(2)?, field(3)?);
        let table = |index: u64| {
            let parts = field(4 + index)?.div_ceil(PART);
            let part = |part| get(key.wrapping_add(2 * (index * MAX_PARTS + part)));
            (parts <= MAX_PARTS).then_some(())?;
            Some((1..=parts).map(part).collect::<Option<Vec<_>>>()?.concat())
        };
        let read = || match instructions {
            _ if calls.is_empty() => Some((Vec::new(), u64::MAX)),
            0 => Some((runs(&table(0)?), exits)),
            size => Some((maglev::runs(&table(0)?, size as u32, exits as u32, &table(1)?)?, size)),
        };
        let (mut runs, known) = read().unwrap_or_default();
        runs.dedup_by_key(|(_, call)| *call);
        Some(Self { function: field(0)?, start: field(1)?, known, calls, runs })
    }

    /// The keys of the functions that were inlined at an instruction, innermost first.
    pub(super) fn at(&self, address: u64) -> impl Iterator<Item = u64> {
        let offset = address.wrapping_sub(self.start);
        let run = self.runs.partition_point(|&(start, _)| u64::from(start) <= offset);
        let mut next = self.runs[..run].last().map_or(0, |&(_, call)| call);
        if offset >= self.known {
            next = u16::MAX;
        }
        std::iter::from_fn(move || {
            let index = next.checked_sub(1)?;
            let (outer, key) = self.calls.get(usize::from(index)).copied().unwrap_or((0, UNNAMED));
            // A call is listed after the one that it is in.
            next = outer.min(index);
            Some(key)
        })
    }

    pub(super) fn len(&self) -> usize {
        self.calls.len() + self.runs.len()
    }
}

/// Each entry of TurboFan's table of source positions is two steps from the last: in the code, and in the source.
fn runs(mut table: &[u8]) -> Vec<(u32, u16)> {
    let (mut runs, mut offset, mut position) = (Vec::new(), 0u32, 0i64);
    while let (Some(in_code), Some(in_source)) = (number(&mut table), number(&mut table)) {
        // The sign tells statements from expressions.
        offset = offset.saturating_add(in_code.max(!in_code) as u32);
        position = position.wrapping_add(in_source);
        runs.push((offset, call_of(position as u64)));
    }
    // The slow paths of all functions follow the last position, and have none of their own.
    runs.last_mut().into_iter().for_each(|(_, call)| *call = 0);
    runs
}

/// Seven bits a byte, lowest first, with the sign in the lowest.
fn number(table: &mut &[u8]) -> Option<i64> {
    let last = table.iter().take(10).position(|&byte| byte < 0x80)?;
    let bytes = table.split_off(..=last)?;
    let bits = bytes.iter().rfold(0, |bits: u64, &byte| bits << 7 | u64::from(byte & 0x7f));
    Some((bits >> 1) as i64 ^ -((bits & 1) as i64))
}
