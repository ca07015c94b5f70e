//! Files that appear whole or not at all, and files that keep their predecessor.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use super::ExportError;

/// A file under a temporary name, which is removed unless it is published.
#[derive(Debug)]
pub(super) struct PendingFile {
    path: PathBuf,
    /// Made at the first write, so that a run that is killed early leaves nothing behind.
    temporary: Option<(PathBuf, BufWriter<File>)>,
}

impl PendingFile {
    /// Fails now if publishing would fail for want of a folder or of leave to write in it.
    pub(super) fn create(path: &Path) -> Result<Self, ExportError> {
        let file = Self { path: path.to_owned(), temporary: None };
        if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            return Err(file.error(io::Error::other("it exists and is not a regular file")));
        }
        unnamed_beside(path).map_err(|error| file.error(error))?;
        Ok(file)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn error(&self, error: io::Error) -> ExportError {
        ExportError::Write(self.path.clone(), error)
    }

    fn open(&mut self) -> io::Result<&mut (PathBuf, BufWriter<File>)> {
        match self.temporary {
            Some(ref mut open) => Ok(open),
            None => {
                let (name, file) = create_beside(&self.path)?;
                Ok(self.temporary.insert((name, BufWriter::with_capacity(1 << 16, file))))
            }
        }
    }

    /// Gives the file its name.
    pub(super) fn publish(mut self) -> Result<PathBuf, ExportError> {
        let path = self.path.clone();
        let renamed = self.open().and_then(|(name, writer)| {
            writer.flush()?;
            fs::rename(name, &path)
        });
        renamed.map_err(|error| self.error(error))?;
        self.temporary = None;
        Ok(path)
    }
}

impl Write for PendingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open()?.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.open()?.1.flush()
    }
}

impl Drop for PendingFile {
    fn drop(&mut self) {
        if let Some((name, _)) = &self.temporary {
            let _ = fs::remove_file(name);
        }
    }
}

/// A new file in the folder of `path`. It never follows a link that somebody planted there.
fn create_beside(path: &Path) -> io::Result<(PathBuf, File)> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    loop {
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let name = path.with_file_name(format!(".perfscope-{}-{serial}.tmp", std::process::id()));
        match File::create_new(&name) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            result => return result.map(|file| (name, file)),
        }
    }
}

/// Scratch space in the folder of `path`, which vanishes when it is closed.
pub(super) fn unnamed_beside(path: &Path) -> io::Result<File> {
    let (name, file) = create_beside(path)?;
    fs::remove_file(name).map(|()| file)
}

/// `name` with `suffix` after it. Unlike an extension, it replaces nothing.
pub(super) fn with_suffix(name: &Path, suffix: &str) -> PathBuf {
    let mut name = name.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// A label as part of a file name, where it cannot choose another folder.
pub(super) fn file_name_part(label: &str) -> String {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_:+".contains(c);
    label.chars().take(120).map(|c| if allowed(c) { c } else { '_' }).collect()
}

/// Starts a file that grows in place. One that is there already gains `.old`.
pub(super) fn create_keeping_old(path: &Path) -> io::Result<BufWriter<File>> {
    match fs::rename(path, with_suffix(path, ".old")) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(BufWriter::with_capacity(1 << 16, File::create_new(path)?)),
    }
}
