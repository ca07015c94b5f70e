//! Sums by key.

use rustc_hash::FxHashMap;

/// The most sums kept, over all rows and columns, and the most rows.
const MAX_SUMS: usize = if cfg!(test) { 800 } else { 8 << 20 };
const MAX_ROWS: usize = if cfg!(test) { 100 } else { 1 << 20 };
/// A key can be as long as a path.
const MAX_KEY_BYTES: usize = if cfg!(test) { 1000 } else { 128 << 20 };

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Key {
    Number(i128),
    Text(Box<[u8]>),
    /// All the keys that found no room.
    Other,
}

#[derive(Debug)]
pub(super) struct Row {
    pub(super) key: Key,
    /// The slot of its first event.
    pub(super) slot: usize,
    pub(super) label: Vec<u8>,
    /// Whether the label came from a `comm=`, which wins over the thread's name.
    pub(super) is_labelled: bool,
    pub(super) events: u64,
    /// With a `printkey=`: whether the machine's own programs have had this key, and whether 32-bit ones have.
    pub(super) widths: [bool; 2],
}

#[derive(Debug, Default)]
pub(super) struct Rows {
    width: usize,
    by_number: FxHashMap<i128, u32>,
    by_text: FxHashMap<Box<[u8]>, u32>,
    key_bytes: usize,
    other: Option<u32>,
    pub(super) rows: Vec<Row>,
    /// `width` sums for each row.
    pub(super) sums: Vec<i128>,
}

impl Rows {
    pub(super) fn new(width: usize) -> Self {
        Self { width, ..Self::default() }
    }

    #[inline]
    pub(super) fn find_number(&mut self, key: i128, slot: usize) -> usize {
        match self.by_number.get(&key) {
            Some(&row) => row as usize,
            None => self.insert(Key::Number(key), slot),
        }
    }

    #[inline]
    pub(super) fn find_text(&mut self, key: &[u8], slot: usize) -> usize {
        match self.by_text.get(key) {
            Some(&row) => row as usize,
            None => self.insert(Key::Text(key.into()), slot),
        }
    }

    #[cold]
    fn insert(&mut self, key: Key, slot: usize) -> usize {
        if let Some(other) = self.other {
            return other as usize;
        }
        let row = self.rows.len();
        let has_room =
            row < MAX_ROWS && self.sums.len() < MAX_SUMS && self.key_bytes < MAX_KEY_BYTES;
        let key = if has_room { key } else { Key::Other };
        match &key {
            Key::Number(number) => self.by_number.insert(*number, row as u32),
            Key::Text(text) => {
                self.key_bytes += text.len();
                self.by_text.insert(text.clone(), row as u32)
            }
            Key::Other => self.other.replace(row as u32),
        };
        let (label, widths) = Default::default();
        self.rows.push(Row { key, slot, label, is_labelled: false, events: 0, widths });
        self.sums.resize(self.sums.len() + self.width, 0);
        row
    }

    #[inline]
    pub(super) fn sums_mut(&mut self, row: usize) -> &mut [i128] {
        &mut self.sums[row * self.width..][..self.width]
    }

    /// Forgets the rows and keeps the memory.
    pub(super) fn clear(&mut self) {
        self.by_number.clear();
        self.by_text.clear();
        (self.other, self.key_bytes) = (None, 0);
        self.rows.clear();
        self.sums.clear();
    }
}
