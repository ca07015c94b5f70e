//! Public test files, which are kept outside the project.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cache;

/// The folder that `PERFSCOPE_CORPUS` names, if it is set. Tests usually want [`corpus!`](crate::corpus!).
pub fn corpus() -> Option<PathBuf> {
    let root =
        PathBuf::from(std::env::var_os("PERFSCOPE_CORPUS").filter(|value| !value.is_empty())?);
    assert!(root.is_dir(), "PERFSCOPE_CORPUS names {}, which is not a folder", root.display());
    Some(root)
}

/// The path of a file or folder in the corpus; or returns from the test, with a skip that never fails.
///
/// ```
/// use perfscope_testkit::{corpus, files_in};
///
/// fn there_are_recordings() {
///     assert!(!files_in(corpus!("perf-data")).is_empty());
/// }
/// ```
#[macro_export]
macro_rules! corpus {
    () => {
        match $crate::corpus() {
            Some(root) => root,
            None => {
                return $crate::record_skip(
                    $crate::SkipKind::Optional,
                    "PERFSCOPE_CORPUS is not set",
                )
            }
        }
    };
    ($path:expr) => {
        $crate::corpus!().join($path)
    };
}

/// Every file below `folder`, at any depth, sorted.
pub fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut pending = vec![folder.as_ref().to_owned()];
    while let Some(folder) = pending.pop() {
        for entry in
            fs::read_dir(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()))
        {
            let entry = entry.expect("read a folder");
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder { pending.push(entry.path()) } else { files.push(entry.path()) }
        }
    }
    files.sort();
    files
}

/// Unpacks a `.tar.gz` or `.tar.zst` archive, once, and returns the folder. Do not write to it.
pub fn unpack(archive: impl AsRef<Path>) -> PathBuf {
    let archive = archive.as_ref();
    let bytes = fs::read(archive).unwrap_or_else(|error| panic!("{}: {error}", archive.display()));
    cache::entry("unpacked", bytes, |folder| {
        let mut tar = Command::new("tar");
        tar.args(["--no-same-owner", "-xf"]).arg(archive).arg("-C").arg(folder);
        crate::workload::run_tool(&mut tar)
    })
    .unwrap_or_else(|error| panic!("cannot unpack {}: {error}", archive.display()))
}
