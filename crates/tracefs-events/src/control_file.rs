//! Reading and writing the small files of tracefs.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use crate::{Error, Result};

const FIRST_READ_SIZE: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// Opening a list with `O_TRUNC` empties it.
    Replace,
    Append,
}

pub(crate) fn read(path: &Path) -> Result<String> {
    // `header_page` and `filter` answer only the first read, which `fs::read` makes a small one.
    let mut bytes = vec![0; FIRST_READ_SIZE];
    let read = File::open(path).and_then(|mut file| {
        let first = file.read(&mut bytes)?;
        bytes.truncate(first);
        file.read_to_end(&mut bytes)
    });
    read.map_err(|cause| Error::tracefs("read", path, cause))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Writes `text` to `file` below `root`, which is tracefs or an instance. A refusal comes with the kernel's reason.
pub(crate) fn write(root: &Path, file: &str, text: &str, mode: Mode) -> Result<()> {
    let path = root.join(file);
    let mut control = OpenOptions::new()
        .write(true)
        .append(mode == Mode::Append)
        .truncate(mode == Mode::Replace)
        .open(&path)
        .map_err(|cause| match cause.kind() {
            ErrorKind::PermissionDenied if !rustix::process::geteuid().is_root() => {
                Error::Refused {
                    message: format!(
                        "cannot write {}: {cause}; changing what is traced needs root",
                        path.display()
                    ),
                }
            }
            _ => Error::io("write", &path, cause),
        })?;
    let log = || fs::read_to_string(root.join("error_log")).unwrap_or_default();
    let before = log();
    control
        .write_all(text.as_bytes())
        .map_err(|cause| refusal(&path, text, &cause, &before, &log()))
}

fn refusal(path: &Path, text: &str, cause: &io::Error, log_before: &str, log_after: &str) -> Error {
    // An entry of `error_log` is three lines: the reason, the command and a caret.
    let entry = log_after.rfind("\n[").map_or(log_after, |start| &log_after[start + 1..]);
    let explained = entry.split_once("] ").filter(|_| !log_before.contains(entry));
    let reason =
        explained.map_or_else(|| cause.to_string(), |(_, reason)| reason.trim_end().to_owned());
    Error::Refused {
        message: format!(
            "the kernel refused `{}` in {}: {reason}",
            text.trim_end(),
            path.display()
        ),
    }
}
