//! What can go wrong.

use std::io;
use std::path::{Path, PathBuf};

/// A failure. Its `Display` is the whole message, cause included.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named by the messages")]
pub enum Error {
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    /// A file could not be written.
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    /// A file is not an ELF file, or is damaged.
    #[error("{}: {reason}", path.display())]
    Malformed { path: PathBuf, reason: String },
    /// The file at a path is not the one that a process ran.
    #[error("{}: {reason}", path.display())]
    Changed { path: PathBuf, reason: String },
    /// Text that is not a build id.
    #[error("{0:?} is not a build id: expected an even number of hex digits, at most 64")]
    BuildId(String),
    /// Text that is not a size for the store.
    #[error(
        "{0:?} is not a size for the store: expected a number of bytes, or one like 500M or 4G"
    )]
    Size(String),
    /// A file that needs a build id has none.
    #[error("{} has no build id; link it with -Wl,--build-id", path.display())]
    NoBuildId { path: PathBuf },
    /// A file is larger than the whole store may be.
    #[error("{} has {size} bytes, more than the store's cap of {capacity}; raise the cap", path.display())]
    TooLarge { path: PathBuf, size: u64, capacity: u64 },
    /// Neither `PERFSCOPE_STORE`, `XDG_CACHE_HOME` nor `HOME` is set.
    #[error("there is no folder for the store: set PERFSCOPE_STORE or HOME")]
    NoStore,
    /// A function could not be disassembled.
    #[error("cannot disassemble {function} in {}: {reason}", path.display())]
    Disassembly { path: PathBuf, function: String, reason: String },
    /// A breakpoint at some place would not be safe, or would not see all that it should.
    #[error("{0}")]
    Unprobeable(String),
}

impl Error {
    pub(crate) fn read(path: &Path, cause: io::Error) -> Self {
        Self::Read { path: path.to_owned(), cause }
    }

    pub(crate) fn write(path: &Path, cause: io::Error) -> Self {
        Self::Write { path: path.to_owned(), cause }
    }

    pub(crate) fn malformed(path: &Path, reason: impl ToString) -> Self {
        Self::Malformed { path: path.to_owned(), reason: reason.to_string() }
    }
}
