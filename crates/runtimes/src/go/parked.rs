//! The goroutines that sleep on a semaphore of the runtime's, as those do that wait for a mutex.
//!
//! The runtime keeps them in a table of trees. Each node is the first waiter for one address, and leads the others.

use crate::memory::Memory;

const ROOTS: u64 = 251;
const ROOT_SIZE: u64 = 64;
const MAX_WAITERS: usize = 1 << 15;
const MAX_FRAMES: usize = 128;

/// The addresses that the `lea` instructions of some code at `start` take, relative to themselves.
pub(super) fn addresses_taken(start: u64, code: &[u8]) -> impl Iterator<Item = u64> {
    code.windows(7).zip(7..).filter_map(move |(bytes, end)| match *bytes {
        [0x48 | 0x4c, 0x8d, mode, a, b, c, d] if mode & 0xc7 == 5 => {
            start.checked_add(end)?.checked_add_signed(i32::from_le_bytes([a, b, c, d]).into())
        }
        _ => None,
    })
}

/// Each waiting goroutine, and the address that it waits on.
pub(super) fn waiters(memory: &dyn Memory, table: u64) -> Vec<[u64; 2]> {
    let mut waiters = Vec::new();
    for root in 0..ROOTS {
        let mut nodes = Vec::from_iter(memory.u64(table.wrapping_add(root * ROOT_SIZE + 8)));
        while let Some(node) = nodes.pop().filter(|_| waiters.len() < MAX_WAITERS) {
            let mut bytes = [[0; 8]; 10];
            if node == 0 || memory.read(node, bytes.as_flattened_mut()).is_none() {
                continue;
            }
            let [goroutine, left, right, first, second, .., older_next, newer_next] =
                bytes.map(u64::from_le_bytes);
            // From Go 1.26 the address stands there twice, and the first may be hidden from the collector.
            let is_twice = first == second || first == 0;
            let (address, next) = if is_twice { (second, newer_next) } else { (first, older_next) };
            // The node may have been put to another use meanwhile.
            if goroutine != 0 && address != 0 && (address >> 3) % ROOTS == root {
                waiters.push([goroutine, address]);
                nodes.extend([left, right, next]);
            }
        }
    }
    waiters
}

/// The return addresses of a parked goroutine, unless it has moved meanwhile. `saved` is where it keeps its frame pointer.
pub(super) fn returns(memory: &dyn Memory, saved: u64) -> Option<Vec<u64>> {
    let first = memory.u64(saved)?;
    let (mut record, mut returns) = (first, Vec::new());
    while record != 0 && returns.len() < MAX_FRAMES {
        let mut words = [[0; 8]; 2];
        memory.read(record, words.as_flattened_mut())?;
        let [next, address] = words.map(u64::from_le_bytes);
        returns.push(address);
        record = next;
    }
    (memory.u64(saved)? == first).then_some(returns)
}
