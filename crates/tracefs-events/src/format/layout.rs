//! Byte order and word size.

/// How the traced machine lays out its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    big_endian: bool,
    long_size: u8,
}

impl Layout {
    /// This program's own layout.
    pub const NATIVE: Self = Self::new(cfg!(target_endian = "big"), size_of::<usize>());

    /// A layout whose `long` takes 4 bytes if `long_size` is 4, and otherwise 8.
    pub const fn new(big_endian: bool, long_size: usize) -> Self {
        Self { big_endian, long_size: if long_size == 4 { 4 } else { 8 } }
    }

    /// Whether the most significant byte comes first.
    pub const fn is_big_endian(self) -> bool {
        self.big_endian
    }

    /// The bytes in a `long` or a pointer.
    pub const fn long_size(self) -> usize {
        self.long_size as usize
    }
}

impl Default for Layout {
    fn default() -> Self {
        Self::NATIVE
    }
}
