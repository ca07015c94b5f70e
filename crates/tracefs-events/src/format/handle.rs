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
        let bytes = payload.get(self.offset as usize..)?;
        macro_rules! load {
            ($unsigned:ty, $signed:ty) => {{
                let raw = *bytes.first_chunk()?;
                let raw = if self.big_endian {
                    <$unsigned>::from_be_bytes(raw)
                } else {
                    <$unsigned>::from_le_bytes(raw)
                };
                if self.signed { raw as $signed as i64 } else { raw as i64 }
            }};
        }
        Some(match self.size {
            4 => load!(u32, i32),
            8 => load!(u64, i64),
            2 => load!(u16, i16),
            _ => load!(u8, i8),
        })
    }

    /// Whether the field is signed. If not, cast what [`Self::read`] gives to `u64`.
    pub fn is_signed(&self) -> bool {
        self.signed
    }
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
