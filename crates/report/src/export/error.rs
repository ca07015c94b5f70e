//! Why an export failed.

use std::io;
use std::path::PathBuf;

pub(super) const NO_STACKS: &str = "the run gave no stacks (-g takes them, if there are events)";

/// Why an export failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ExportError {
    /// The file name's extension names no format.
    #[error(
        "cannot tell what to export to {0}: end the name in .folded, .svg, .html, .pb.gz (pprof), \
         .json.gz (Firefox Profiler), .pftrace (Perfetto) or .parquet"
    )]
    UnknownExtension(PathBuf),
    /// Parquet was left out of this build.
    #[error("cannot export to {0}: this build lacks the cargo feature `parquet`")]
    NoParquet(PathBuf),
    /// The run gave nothing that the format can hold.
    #[error("{0} was not written: {1}")]
    NothingToShow(PathBuf, &'static str),
    /// A file could not be created, written or renamed.
    #[error("cannot write {0}: {1}")]
    Write(PathBuf, io::Error),
    /// The metrics server could not listen.
    #[error("cannot serve metrics on `{0}`: {1}; give a free PORT or HOST:PORT")]
    Listen(String, io::Error),
}
