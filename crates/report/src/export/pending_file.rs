//! The files of exports, with errors that name them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use perfscope_base::files::{self, Pending, Place, Readers};

use super::ExportError;

/// A file that appears only if it is published.
#[derive(Debug)]
pub(super) struct PendingFile {
    path: PathBuf,
    file: Pending,
}

impl PendingFile {
    /// Fails now if publishing would fail for want of a folder or of leave to write in it.
    pub(super) fn create(path: &Path) -> Result<Self, ExportError> {
        match Place::of(path).and_then(|place| Pending::new(place, Readers::Umask)) {
            Ok(file) => Ok(Self { path: path.to_owned(), file }),
            Err(error) => Err(ExportError::Write(path.to_owned(), error)),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn error(&self, error: io::Error) -> ExportError {
        ExportError::Write(self.path.clone(), error)
    }

    /// Gives the file its name.
    pub(super) fn publish(self) -> Result<PathBuf, ExportError> {
        match self.file.publish() {
            Ok(()) => Ok(self.path),
            Err(error) => Err(ExportError::Write(self.path, error)),
        }
    }
}

impl Write for PendingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// A label as part of a file name, where it cannot choose another folder.
pub(super) fn file_name_part(label: &str) -> String {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_:+".contains(c);
    label.chars().take(120).map(|c| if allowed(c) { c } else { '_' }).collect()
}

/// Starts a file that grows in place. One that is there already gains `.old`.
pub(super) fn create_keeping_old(path: &Path) -> io::Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(1 << 16, files::create_keeping_old(path, Readers::Umask)?))
}
