//! What stands in for the build id of a file that has none.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use super::Elf;
use crate::Error;

/// The start holds the headers and Go's own build id, and the end the symbols and the sizes of all sections.
const HEAD_BYTES: usize = 1 << 20;
const TAIL_BYTES: usize = 4 << 20;

/// A number that tells an ELF file from another build, for [`Mapping::digest`](crate::Mapping::digest).
///
/// It is the low half of the file's size, above a CRC-32 of its first MiB and its last four. Recordings store it.
pub fn file_digest(path: impl AsRef<Path>) -> Result<u64, Error> {
    Ok(digest(&Elf::open(path.as_ref())?.bytes))
}

pub(crate) fn digest(bytes: &[u8]) -> u64 {
    let (head, rest) = bytes.split_at(bytes.len().min(HEAD_BYTES));
    let mut crc = flate2::Crc::new();
    crc.update(head);
    crc.update(&rest[rest.len().saturating_sub(TAIL_BYTES)..]);
    (bytes.len() as u64) << 32 | u64::from(crc.sum())
}

/// When a file's content, name or mode last changed. Unlike its time of modification, no program can set it.
fn changed_unix_ns(about: &Metadata) -> u64 {
    (about.ctime().max(0) as u64)
        .saturating_mul(1_000_000_000)
        .saturating_add(about.ctime_nsec() as u64)
}

/// The latest Unix time, in nanoseconds, at which a binary is taken to have got its content.
///
/// Without a build id any change counts, since `cp -p` sets the time of modification back. With one only that time
/// does, since perf links such files into its cache, which is a change too.
pub fn rewritten_unix_ns(about: &Metadata, has_build_id: bool) -> u64 {
    let modified = about.modified().ok().filter(|_| has_build_id);
    let modified = modified.map(|time| time.duration_since(UNIX_EPOCH).unwrap_or_default());
    modified.map_or(u64::MAX, |since| since.as_nanos() as u64).min(changed_unix_ns(about))
}

/// Notices when a file without a build id is rewritten in place, which leaves its headers much the same.
pub(crate) struct Watch {
    file: File,
    pub(crate) digest: u64,
    opened: Metadata,
    /// The last change after which the content was still the same.
    checked_unix_ns: AtomicU64,
}

impl Watch {
    /// `opened` is from before `bytes` were read.
    pub(crate) fn new(file: File, opened: Metadata, bytes: &[u8]) -> Self {
        let checked_unix_ns = changed_unix_ns(&opened).into();
        Self { file, digest: digest(bytes), opened, checked_unix_ns }
    }

    /// A file that is only renamed or deleted is unchanged.
    pub(super) fn is_unchanged(&self, bytes: &[u8]) -> bool {
        let Ok(now) = self.file.metadata() else { return false };
        let is_covered = bytes.len() <= HEAD_BYTES + TAIL_BYTES;
        let is_same = changed_unix_ns(&now) == self.checked_unix_ns.load(Relaxed)
            || now.len() == self.opened.len()
                && (is_covered || now.modified().ok() == self.opened.modified().ok())
                && digest(bytes) == self.digest;
        if is_same {
            self.checked_unix_ns.store(changed_unix_ns(&now), Relaxed);
        }
        is_same
    }
}
