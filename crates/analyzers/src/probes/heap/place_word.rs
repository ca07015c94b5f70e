//! All that the eBPF programs need to know of a place, as one constant. `heap.c` reads the same bits.

use perfscope_symbols::LastJump;

use crate::probes::machine::Machine;

const MARK: u64 = 0xa5 << 56;
const ON_STACK: u64 = 32;
const ZERO: u64 = 62;
const ALL_ONES: u64 = 63;
const DEPTH_BITS: u32 = 20;
/// Its DWARF number on x86-64.
const FRAME_POINTER: u16 = 6;

/// `numbers` are in the words of the kernel's fetches. A return has its result as the only one.
pub(super) fn encode(
    machine: Machine,
    shape: u64,
    numbers: &[String],
    jump: Option<&LastJump>,
) -> Option<u64> {
    let mut word = MARK | u64::from(machine.word_bytes() == 4) << 26 | shape;
    for position in 0..3 {
        let source = numbers.get(position).map_or(Some(ZERO), |fetch| source(fetch, machine))?;
        word |= source << (8 + 6 * position);
    }
    if let Some(&LastJump { condition, stack_pointer: (base, depth), .. }) = jump {
        (depth < 1 << DEPTH_BITS).then_some(())?;
        word |= condition.map_or(0, |code| 16 | u64::from(code)) << 27;
        word |= u64::from(base == FRAME_POINTER) << 32 | u64::from(depth) << 33;
    }
    Some(word)
}

fn source(fetch: &str, machine: Machine) -> Option<u64> {
    if let Some(offset) = fetch.strip_suffix("(%sp)") {
        let slot = offset.parse::<u64>().ok()? / u64::from(machine.word_bytes());
        return Some(ON_STACK + slot).filter(|&source| source < ZERO);
    }
    match fetch {
        "\\-1" => Some(ALL_ONES),
        register => machine.saved_register(machine.register_named(register)?),
    }
}
