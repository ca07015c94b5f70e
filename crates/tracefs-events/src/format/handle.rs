//! Handles that read one field from a payload, resolved once and copied freely.

/// Reads one integer field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntField {
    pub(crate) offset: u32,
    /// 1, 2, 4 or 8.
    pub(crate) size: u8,
    pub(crate) signed: bool,
    pub(crate) big_endian: bool,
}

impl IntField {
    /// The value, sign- or zero-extended; 0 if the payload ends before the field does.
    #[inline]
    pub fn read(&self, payload: &[u8]) -> i64 {
        self.get(payload).unwrap_or(0)
    }

    /// The value, or `None` if the payload ends before the field does.
    #[inline]
    pub fn get(&self, payload: &[u8]) -> Option<i64> {
        // The word that ends where the field does holds it in its top bits. A match on the size
        // would compile to an indirect jump, which costs more than all the rest.
        let size = usize::from(self.size.clamp(1, 8));
        let through = payload.get(..(self.offset as usize).checked_add(size)?)?;
        let word = through.last_chunk().copied().unwrap_or_else(|| padded(through));
        let spare = 64 - 8 * size as u32;
        let top = if self.big_endian {
            u64::from_be_bytes(word) << spare
        } else {
            u64::from_le_bytes(word)
        };
        Some(if self.signed { top as i64 >> spare } else { (top >> spare) as i64 })
    }

    /// Whether the field is signed. If not, cast what [`Self::read`] gives to `u64`.
    pub fn is_signed(&self) -> bool {
        self.signed
    }
}

/// Fewer than eight bytes, at the end of a word.
#[inline]
fn padded(bytes: &[u8]) -> [u8; 8] {
    bytes.iter().fold(0u64, |word, &byte| word << 8 | u64::from(byte)).to_be_bytes()
}

/// Where the bytes of a field that is not a number lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Fixed {
        offset: u32,
        size: u32,
    },
    /// From `offset` to the end of the payload.
    Tail {
        offset: u32,
    },
    /// `word` holds a length above a 16-bit offset, which counts from `base`.
    Located {
        word: IntField,
        base: u32,
    },
}

impl Extent {
    /// The offset and length that the payload claims.
    #[inline]
    pub(crate) fn claimed(&self, payload: &[u8]) -> (usize, usize) {
        match *self {
            Self::Fixed { offset, size } => (offset as usize, size as usize),
            Self::Tail { offset } => {
                (offset as usize, payload.len().saturating_sub(offset as usize))
            }
            Self::Located { word, base } => {
                let word = word.read(payload) as usize;
                (base as usize + (word & 0xffff), (word >> 16) & 0xffff)
            }
        }
    }

    /// As many of the bytes as the payload holds.
    #[inline]
    pub(crate) fn bytes<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        let (offset, length) = self.claimed(payload);
        let rest = payload.get(offset..).unwrap_or_default();
        &rest[..length.min(rest.len())]
    }
}

/// Reads one string field: a `char` array, a `__data_loc` or a `__rel_loc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextField(pub(crate) Extent);

impl TextField {
    /// The text up to its NUL. It need not be UTF-8, and is cut short if the payload is.
    #[inline]
    pub fn read<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        until_nul(self.0.bytes(payload))
    }
}

#[inline]
pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    // Task names are the common case, and one register holds them.
    if let Ok(name) = <[u8; 16]>::try_from(bytes) {
        const ONES: u128 = u128::MAX / 255;
        let word = u128::from_le_bytes(name);
        let zeros = word.wrapping_sub(ONES) & !word & (ONES << 7);
        return &bytes[..zeros.trailing_zeros() as usize / 8];
    }
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}
