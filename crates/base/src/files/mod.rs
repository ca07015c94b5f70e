//! Files that are written, and that another user must be able neither to redirect nor to read along.
//!
//! Anybody can put a link, a named pipe, a file or a folder in `/tmp` under the name that root is about to write.
//! The kernel's guards against that are optional, so every output is found through a [`Place`], which walks the path
//! itself and refuses what was planted. Something is *planted* if it is another user's, and lies in a folder that
//! many can write, or in a folder that was planted. One's own links work as usual, and so does `/dev/stdout`.
//!
//! ```no_run
//! use std::io::Write;
//!
//! perfscope_base::files::create("/tmp/results.txt")?.write_all(b"42\n")?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod pending;
mod place;
mod walk;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

pub use self::pending::Pending;
pub use self::place::Place;
use self::walk::{Missing, Walk};

/// Whether writing to one of these names would destroy what the other holds or is about to.
///
/// `-` is no file, and a device or a pipe holds nothing.
pub fn is_same(one: &Path, other: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    match (one.metadata(), other.metadata()) {
        _ if one == "-" || other == "-" => false,
        (Ok(one), Ok(other)) => {
            one.is_file() && (one.dev(), one.ino()) == (other.dev(), other.ino())
        }
        _ => one == other,
    }
}

/// Who can read a new file or folder.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Readers {
    /// Its owner alone: for raw events, stacks and binaries, which are as private as what they were copied from.
    Owner,
    /// Whoever the umask allows, as with the shell's `>`: for results.
    Umask,
}

impl Readers {
    fn narrow(self, mode: u16) -> Mode {
        Mode::from_raw_mode((if self == Self::Owner { mode & 0o700 } else { mode }).into())
    }
}

/// As [`File::create`], unless that would write to or through something planted.
pub fn create(path: impl AsRef<Path>) -> io::Result<File> {
    Place::of(path)?.followed()?.open(OFlags::TRUNC)
}

/// As [`create`], but it adds to what the file holds.
pub fn append(path: impl AsRef<Path>) -> io::Result<File> {
    Place::of(path)?.followed()?.open(OFlags::APPEND)
}

/// Starts a file that grows in place. One that is there gains `.old`, but a device, a named pipe or
/// `/dev/stdout` is written as it is.
pub fn create_keeping_old(path: impl AsRef<Path>, readers: Readers) -> io::Result<File> {
    let (place, end) = (Place::of(&path)?, Place::of(&path)?.followed()?);
    if end.is_stream()? {
        return end.open(OFlags::TRUNC);
    }
    place.set_aside()?;
    place.create_new(readers)
}

/// As [`std::fs::create_dir_all`], for a folder whose files will be opened by their paths. It refuses a planted
/// folder on the way too, whose owner could exchange what is in it.
pub fn create_folder(path: impl AsRef<Path>, readers: Readers) -> io::Result<()> {
    Walk::new(Missing::Create(readers)).folder(None, path.as_ref()).map(drop)
}

/// `name` with `suffix` after it. Unlike an extension, it replaces nothing.
pub fn with_suffix(name: impl AsRef<Path>, suffix: &str) -> PathBuf {
    let mut name = name.as_ref().as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
