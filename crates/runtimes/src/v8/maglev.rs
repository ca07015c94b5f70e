//! Which inlined call each instruction of Maglev's code is in.
//!
//! Maglev keeps no table of that. But it tells for each exit to the deoptimizer, and nearly every call and every check
//! has an exit. So those are exact, and an instruction between them goes with the nearest.

use std::collections::BTreeMap;

use crate::memory::Memory;

const EXIT_SIZE: u32 = 4;
const LOOP_ALIGNMENT: u32 = 64;
const TRAP: u8 = 0xcc;

/// The offset at which each run of instructions begins, and its call. `body` has the instructions, which end in the
/// exits, and at `size` the table of safepoints.
pub(super) fn runs(
    body: &[u8],
    size: u32,
    exits: u32,
    relocations: &[u8],
) -> Option<Vec<(u32, u16)>> {
    let calls = calls_of_exits(relocations)?;
    let code = body.get(..exits as usize)?;
    let call_of_exit = |offset: u32| {
        let past = offset.checked_sub(exits).filter(|past| past % EXIT_SIZE == 0)?;
        calls.get((past / EXIT_SIZE) as usize).copied()
    };
    let target =
        |end: u32, distance: [u8; 4]| end.wrapping_add_signed(i32::from_le_bytes(distance));
    let (mut points, mut jumps) = (BTreeMap::from([(0, 0)]), Vec::new());
    for at in 0..exits {
        match code[at as usize..] {
            // A conditional jump
            [0x0f, 0x80..=0x8f, a, b, c, d, ..] => {
                points.extend(call_of_exit(target(at + 6, [a, b, c, d])).map(|call| (at, call)));
            }
            // `mov %rbp, %rsp; pop %rbp`
            [0x48, 0x8b, 0xe5, 0x5d, ..] => _ = points.insert(at, 0),
            [0xe9, a, b, c, 0xff, ..] => jumps.push((at + 5, target(at + 5, [a, b, c, 0xff]))),
            [0xeb, a @ 0x80..=0xff, ..] => {
                jumps.push((at + 2, target(at + 2, [a, 0xff, 0xff, 0xff])))
            }
            _ => {}
        }
    }
    for (returns_to, exit) in safepoints(body.get(size as usize..)?)? {
        points.insert(returns_to.checked_sub(1).filter(|&at| at < exits)?, call_of_exit(exit)?);
    }
    let mut slow_path = None;
    for (end, back) in jumps.into_iter().filter(|(end, back)| back < end) {
        let (before, after) = (points.range(..=back).next_back(), points.range(back..).next());
        let (_, &near) = before.into_iter().chain(after).min_by_key(|(at, _)| at.abs_diff(back))?;
        let mut inside = points.range(back..end).map(|(_, &call)| call);
        let (first, last) = (inside.clone().next(), inside.next_back());
        let edges = match code.get(end as usize) {
            // A slow path goes with the code that it jumps back to. A trap parts it from the next.
            Some(&TRAP) => [slow_path.replace(end + 1).zip(Some(near)), Some((end, near))],
            // The ends of a loop go with what is inside it.
            _ if back % LOOP_ALIGNMENT == 0 => [Some(back).zip(first), Some(end - 1).zip(last)],
            _ => continue,
        };
        for (at, call) in edges.into_iter().flatten() {
            points.entry(at).or_insert(call);
        }
    }
    let mut last = 0;
    let halfway = |(at, call): (u32, u16)| (at - (at - std::mem::replace(&mut last, at)) / 2, call);
    // A frame that has been deoptimized returns to its exit.
    let starts = (exits.checked_sub(1)?..u32::MAX).step_by(EXIT_SIZE as usize);
    Some(points.into_iter().map(halfway).chain(starts.zip(calls.iter().copied())).collect())
}

/// Relocations are written backwards, so they begin with the last exit's: its number, reason, call and source position.
fn calls_of_exits(relocations: &[u8]) -> Option<Vec<u16>> {
    let number = |bytes: &[u8]| Some(u32::from_be_bytes(*bytes.first_chunk()?));
    let count = number(relocations)? as usize + 1;
    let records = relocations.as_chunks::<21>().0.get(..count)?.iter().rev();
    let call = |(index, record): (u32, &[u8; 21])| {
        (number(record)? == index).then_some(number(&record[9..])?.wrapping_add(1) as u16)
    };
    (0..).zip(records).map(call).collect()
}

/// The return address of each call that has an exit, and that exit.
fn safepoints(table: &[u8]) -> Option<Vec<(u32, u32)>> {
    const HEAD: usize = 16;
    let (count, form) = (table.u32(4)? as usize, table.u32(8)? as usize);
    if form & 1 == 0 {
        return Some(Vec::new());
    }
    let [registers, offset, index] = [1, 4, 7].map(|shift| form >> shift & 7);
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |all: u32, &byte| all << 8 | u32::from(byte));
    // An exit is given as one more than its offset, or as 0.
    let exit = |entry: &[u8]| number(&entry[offset + index..][..offset]).checked_sub(1);
    let entries = table.get(HEAD..)?.chunks_exact(2 * offset + index + 1 + registers).take(count);
    Some(entries.filter_map(|entry| Some((number(&entry[..offset]), exit(entry)?))).collect())
}
