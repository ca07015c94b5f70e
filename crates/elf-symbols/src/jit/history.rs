//! The code that a jitdump says has been replaced, and when.

use rustc_hash::FxHashMap;

const BLOCK_BITS: u32 = 12;
/// A piece counts once for each block that it touches.
const MAX_ENTRIES: usize = 1 << 20;

/// What held some addresses until other code was put there.
pub(super) struct Piece<T> {
    pub(super) addresses: std::ops::Range<u64>,
    pub(super) until_ns: u64,
    /// Whether we learnt of its end only after later samples had been given to it, as when a runtime buffers its file.
    pub(super) came_late: bool,
    pub(super) code: T,
}

pub(super) struct History<T> {
    pieces: Vec<Piece<T>>,
    by_block: FxHashMap<u64, Vec<u32>>,
    entries: usize,
}

impl<T> Default for History<T> {
    fn default() -> Self {
        Self { pieces: Vec::new(), by_block: FxHashMap::default(), entries: 0 }
    }
}

impl<T> History<T> {
    /// Says whether there was room. Once there is none, nothing more is kept.
    pub(super) fn add(&mut self, piece: Piece<T>) -> bool {
        let blocks = piece.addresses.start >> BLOCK_BITS..=(piece.addresses.end - 1) >> BLOCK_BITS;
        self.entries = self.entries.saturating_add((blocks.end() - blocks.start()) as usize + 1);
        if self.entries > MAX_ENTRIES {
            return false;
        }
        let place = self.pieces.len() as u32;
        blocks.for_each(|block| self.by_block.entry(block).or_default().push(place));
        self.pieces.push(piece);
        true
    }

    /// The earlier holders of an address, oldest first.
    pub(super) fn at(&self, address: u64) -> impl Iterator<Item = &Piece<T>> {
        let places = self.by_block.get(&(address >> BLOCK_BITS)).into_iter().flatten();
        let pieces = places.map(|&place| &self.pieces[place as usize]);
        pieces.filter(move |piece| piece.addresses.contains(&address))
    }
}
