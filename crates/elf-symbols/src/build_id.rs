//! The identity of a binary.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use crate::Error;
use crate::elf::{self, Elf};

const MAX_BYTES: usize = 32;

/// The kernel and perf.data hold this many bytes of an id.
const PERF_BYTES: usize = 20;

/// The GNU build id of an ELF file. A stripped file and its debug file share one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BuildId {
    bytes: [u8; MAX_BYTES],
    len: u8,
}

impl BuildId {
    /// `None` if `bytes` is empty, all zeros or longer than 32.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut id = Self { bytes: [0; MAX_BYTES], len: u8::try_from(bytes.len()).ok()? };
        id.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        bytes.iter().any(|&byte| byte != 0).then_some(id)
    }

    /// Reads the id of an ELF file. `None` if it was linked without one.
    pub fn of_file(path: impl AsRef<Path>) -> Result<Option<Self>, Error> {
        Ok(Elf::open(path.as_ref())?.build_id)
    }

    /// The id of the running kernel.
    pub fn of_kernel() -> Option<Self> {
        Self::in_notes_file(Path::new("/sys/kernel/notes"))
    }

    /// The id of a loaded kernel module, such as `ext4`.
    pub fn of_kernel_module(name: &str) -> Option<Self> {
        Self::in_notes_file(&Path::new("/sys/module").join(name).join("notes/.note.gnu.build-id"))
    }

    /// The id of the running kernel's vDSO.
    pub fn of_vdso() -> Option<Self> {
        crate::process::vdso::own()?.build_id
    }

    fn in_notes_file(path: &Path) -> Option<Self> {
        elf::notes::build_id(&std::fs::read(path).ok()?, 4, goblin::container::Ctx::default())
    }

    /// The id's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }

    /// Whether both name one build. Unlike `==`, this allows for perf.data, which cuts a long id
    /// to 20 bytes and, in older files, pads a short one with zeros.
    pub fn matches(&self, other: &Self) -> bool {
        let cut = [self.len, other.len].contains(&(PERF_BYTES as u8));
        self == other || (cut && self.bytes[..PERF_BYTES] == other.bytes[..PERF_BYTES])
    }

    /// The id, then what it may have been before perf.data padded it: MD5, or lld's 8-byte hash.
    pub(crate) fn spellings(self) -> impl Iterator<Item = Self> {
        let unpadded = [16, 8].map(|len| {
            let (id, padding) = self.as_bytes().split_at_checked(len)?;
            Self::new(id).filter(|_| {
                len + padding.len() == PERF_BYTES && padding.iter().all(|&byte| byte == 0)
            })
        });
        std::iter::once(self).chain(unpadded.into_iter().flatten())
    }

    /// `ab/cdef...`, as directories of files by build id spell it.
    pub(crate) fn fanned_out(&self) -> String {
        let mut text = self.to_string();
        text.insert(2, '/');
        text
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BuildId({self})")
    }
}

impl FromStr for BuildId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let byte = |pair: &[u8]| Some((digit(pair.first()?)? << 4 | digit(pair.get(1)?)?) as u8);
        let bytes: Option<Vec<u8>> = text.as_bytes().chunks(2).map(byte).collect();
        bytes.and_then(|bytes| Self::new(&bytes)).ok_or_else(|| Error::BuildId(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hex_goes_both_ways() {
        assert_eq!("00Ab10".parse::<BuildId>().unwrap().to_string(), "00ab10");
        for bad in ["", "abc", "0000", "+1", "éé", &"ab".repeat(33)] {
            assert!(bad.parse::<BuildId>().is_err(), "{bad}");
        }
    }

    #[test]
    fn an_id_padded_by_perf_matches_the_file() {
        let short = BuildId::new(&[7; 8]).unwrap();
        let padded: BuildId = format!("{short}{}", "00".repeat(12)).parse().unwrap();
        assert!(padded.matches(&short) && short.matches(&padded));
        assert!(padded.spellings().any(|id| id == short));
        assert!(!BuildId::new(&[7; 20]).unwrap().matches(&short));
    }
}
