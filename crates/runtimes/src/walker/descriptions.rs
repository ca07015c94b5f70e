//! What the walkers send once and then name by a key.

use rustc_hash::FxHashMap;

const MAX_BYTES: usize = 16 << 20;

/// When it is full a new epoch begins, in which the walkers send again what they meet. The last epoch's are kept for
/// the samples that are still on their way.
#[derive(Default)]
pub(crate) struct Descriptions {
    current: FxHashMap<u64, Box<[u8]>>,
    last: FxHashMap<u64, Box<[u8]>>,
    bytes: usize,
    epoch: u64,
}

impl Descriptions {
    pub(crate) fn get(&self, key: u64) -> Option<&[u8]> {
        self.current.get(&key).or_else(|| self.last.get(&key)).map(|bytes| &**bytes)
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// A word for the kind, one for the key, and the bytes.
    pub(crate) fn add(&mut self, record: &[u8]) {
        let Some((key, bytes)) = record.get(8..).and_then(<[u8]>::split_first_chunk) else {
            return;
        };
        if self.bytes > MAX_BYTES {
            (self.last, self.bytes) = (std::mem::take(&mut self.current), 0);
            self.epoch += 1;
        }
        self.bytes += record.len() + 32;
        self.current.insert(u64::from_ne_bytes(*key), bytes.into());
    }
}
