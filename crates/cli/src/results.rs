//! Where a command's results go: stdout, or the file of `-o`.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use perfscope_core::{Error, Result};

/// The file, or else stdout. Writes to a file are not buffered.
pub(crate) fn open_output(path: Option<&Path>) -> Result<Box<dyn Write>> {
    match path.filter(|&path| path != Path::new("-")) {
        Some(path) => Ok(Box::new(create(path)?)),
        None => Ok(Box::new(io::stdout().lock())),
    }
}

/// Makes or empties a file, but never one that another user has planted.
pub(crate) fn create(path: &Path) -> Result<File> {
    perfscope_base::files::create(path)
        .map_err(|cause| Error::io(format!("write {}", path.display()), cause))
}
