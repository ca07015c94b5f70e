//! Sampling by bytes. A block is followed with a chance of its size in the period, and then stands for so many.

/// The number of blocks that one stands for, or `None` if it is passed over. It has been through sampling once in
/// `taken` bytes already, and once in `wanted` is asked for; either may be 0.
///
/// What is left to chance goes by the block's time and address, so that a recording gives the same answer.
pub(super) fn weight(
    size: u64,
    taken: u32,
    wanted: u32,
    time_ns: u64,
    address: u64,
) -> Option<u32> {
    let (unit, period) = (size.max(1), u64::from(taken.max(wanted)));
    if unit >= period {
        return Some(1);
    }
    let chance = scramble(scramble(time_ns) ^ address);
    let is_kept = ((chance >> 32) * period) >> 32 < unit.max(taken.into());
    // A fraction of a block is rounded up as often as its size says, which keeps the mean.
    let is_rounded_up = (u64::from(chance as u32) * unit) >> 32 < period % unit;
    is_kept.then_some((period / unit) as u32 + u32::from(is_rounded_up))
}

/// The last step of SplitMix64.
fn scramble(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_weights_of_any_size_add_up_to_the_number_of_blocks() {
        const BLOCKS: u64 = 400_000;
        for size in [0, 24, 100, 700, 999, 1000, 5000] {
            let total = |taken| {
                let weights =
                    (0..BLOCKS).filter_map(|at| weight(size, taken, 1000, 50 * at, 0x1000));
                weights.map(u64::from).sum::<u64>() as f64
            };
            let chance = (size.max(1) as f64 / 1000.0).min(1.0);
            let deviation = (BLOCKS as f64 * (1.0 / chance - 0.75)).sqrt();
            assert!((total(0) - BLOCKS as f64).abs() < 4.0 * deviation, "{size}: {}", total(0));
            // Each of these stands for those that the kernel passed over.
            let expected = BLOCKS as f64 / chance;
            assert!((total(1000) / expected - 1.0).abs() < 0.002, "{size}: {}", total(1000));
        }
    }
}
