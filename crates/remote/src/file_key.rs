//! What identifies a file, and what it is good for.

use std::fmt;
use std::str::FromStr;

use perfscope_symbols::{Binary, BuildId, FileKind};

use crate::token::sha256_hex;
use crate::wire;

const HASHED: &str = "sha256-";

/// A build id, or the hash of a file that has none. It is always safe as a part of a path.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct FileId(String);

impl FileId {
    pub(crate) fn of(binary: &Binary) -> Self {
        Self(match binary.build_id() {
            Some(id) => id.to_string(),
            None => format!("{HASHED}{}", sha256_hex(binary.bytes())),
        })
    }
}

impl FromStr for FileId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = match text.strip_prefix(HASHED) {
            Some(hash) if hash.len() == 64 => {
                hash.parse::<BuildId>().ok().map(|id| format!("{HASHED}{id}"))
            }
            Some(_) => None,
            None => text.parse::<BuildId>().ok().map(|id| id.to_string()),
        };
        id.map(Self).ok_or_else(|| {
            format!("a build id is 1 to 32 bytes in hexadecimal, or {HASHED} and a file's hash")
        })
    }
}

impl fmt::Display for FileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a file holds. Copies of one build differ in this, and each that adds something is worth keeping.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Kinds(u32);

impl Kinds {
    pub(crate) const CODE: Self = Self(1);
    pub(crate) const SYMBOLS: Self = Self(2);
    pub(crate) const DWARF: Self = Self(4);
    const NAMES: [(Self, &str); 3] =
        [(Self::CODE, "code"), (Self::SYMBOLS, "symbols"), (Self::DWARF, "dwarf")];

    pub(crate) fn of(binary: &Binary) -> Option<Self> {
        let has_code = binary.kinds().contains(&FileKind::Executable);
        let (symbols, dwarf) = (binary.has_symbol_table(), binary.has_dwarf());
        Self::from_bits(u32::from(has_code) | u32::from(symbols) << 1 | u32::from(dwarf) << 2)
    }

    pub(crate) fn from_bits(bits: u32) -> Option<Self> {
        (1..8).contains(&bits).then_some(Self(bits))
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        (1..8).map(Self).find(|kinds| kinds.to_string() == name)
    }

    pub(crate) fn bits(self) -> u32 {
        self.0
    }

    pub(crate) fn covers(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    #[must_use]
    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Display for Kinds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let held = Self::NAMES.iter().filter(|(kind, _)| self.covers(*kind));
        f.write_str(&held.map(|&(_, name)| name).collect::<Vec<_>>().join("-"))
    }
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct FileKey {
    pub(crate) id: FileId,
    pub(crate) kinds: Kinds,
}

impl FileKey {
    /// `None` for a file with nothing of use in it.
    pub(crate) fn of(binary: &Binary) -> Option<Self> {
        Some(Self { kinds: Kinds::of(binary)?, id: FileId::of(binary) })
    }

    pub(crate) fn from_wire(build_id: &str, kinds: u32) -> Result<Self, String> {
        let kinds = Kinds::from_bits(kinds).ok_or("a file's kinds are a number from 1 to 7")?;
        Ok(Self { id: build_id.parse()?, kinds })
    }

    pub(crate) fn to_wire(&self) -> wire::FileKey {
        wire::FileKey { build_id: self.id.to_string(), kinds: self.kinds.bits() }
    }
}
