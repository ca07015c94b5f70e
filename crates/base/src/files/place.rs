//! A name in a folder that is held open.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, AtFlags, CWD, FileType, OFlags};
use rustix::io::Errno;

use super::walk::{Entry, Missing, Walk, kind_of, refuse_planted};
use super::{Readers, with_suffix};

/// Where a file is or will be. It stays in the folder that was found, whatever becomes of the path.
#[derive(Clone, Debug)]
pub struct Place {
    folder: Arc<OwnedFd>,
    name: OsString,
}

impl Place {
    /// Finds the folder of `path` without passing a planted link. Nothing planted may bear the last name either,
    /// unless it is a regular file: that can be replaced or set aside without being opened.
    pub fn of(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::find(&mut Walk::new(Missing::Fail), None, path.as_ref())
    }

    fn find(walk: &mut Walk, start: Option<&OwnedFd>, path: &Path) -> io::Result<Self> {
        let text = path.as_os_str().as_encoded_bytes();
        let name = path.file_name().filter(|name| text.ends_with(name.as_encoded_bytes()));
        let name = name.ok_or(if text.is_empty() { Errno::NOENT } else { Errno::ISDIR })?;
        let folder = walk.folder(start, path.parent().unwrap_or(path))?;
        let place = Self { folder: Arc::new(folder), name: name.into() };
        match place.entry()? {
            Some(Entry::Other(about)) if kind_of(&about) != FileType::RegularFile => {
                refuse_planted(&place.folder, name, &about).map(|()| place)
            }
            _ => Ok(place),
        }
    }

    fn entry(&self) -> io::Result<Option<Entry>> {
        Walk::new(Missing::Fail).entry(&self.folder, &self.name)
    }

    /// Where the links under this name lead, if none of them is planted.
    pub fn followed(mut self) -> io::Result<Self> {
        let mut walk = Walk::new(Missing::Fail);
        while let Some(Entry::Link(target)) = walk.entry(&self.folder, &self.name)? {
            self = Self::find(&mut walk, Some(&self.folder), &target)?;
        }
        Ok(self)
    }

    /// The name with `suffix` after it, in the same folder.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        Self { folder: Arc::clone(&self.folder), name: with_suffix(&self.name, suffix).into() }
    }

    /// Whether something is here that is not ours to rename: anything but a regular file, or an open descriptor.
    pub(super) fn is_stream(&self) -> io::Result<bool> {
        Ok(match self.entry()? {
            Some(Entry::Other(about)) => kind_of(&about) != FileType::RegularFile,
            Some(Entry::Magic) => true,
            Some(Entry::Link(_)) | None => false,
        })
    }

    /// Opens what is here for writing, or else makes a file. `manner` is `TRUNC` or `APPEND`.
    pub(super) fn open(&self, manner: OFlags) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC | manner;
        let open = |flags| {
            fs::openat(&self.folder, &self.name, flags, Readers::Umask.narrow(0o666))
                .map(File::from)
        };
        match self.entry()? {
            None => match open(flags | OFlags::CREATE | OFlags::EXCL) {
                Err(Errno::EXIST) => {}
                created => return Ok(created?),
            },
            Some(Entry::Magic) => return Ok(open(flags)?),
            Some(Entry::Other(about)) => refuse_planted(&self.folder, &self.name, &about)?,
            Some(Entry::Link(_)) => {}
        }
        // It may have been exchanged since, so what was opened is looked at before it is emptied.
        let file = open(flags.difference(OFlags::TRUNC) | OFlags::NOFOLLOW)?;
        let about = fs::fstat(&file)?;
        refuse_planted(&self.folder, &self.name, &about)?;
        if manner == OFlags::TRUNC && kind_of(&about) == FileType::RegularFile {
            file.set_len(0)?;
        }
        Ok(file)
    }

    /// Opens the device that is here, for reading and writing that never wait.
    pub fn open_device(&self) -> io::Result<File> {
        let mut flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        flags.set(OFlags::NOFOLLOW, !matches!(self.entry()?, Some(Entry::Magic)));
        let device = fs::openat(&self.folder, &self.name, flags, fs::Mode::empty())?;
        refuse_planted(&self.folder, &self.name, &fs::fstat(&device)?).map(|()| device.into())
    }

    /// Makes the file, for reading and writing. It fails if anything has the name.
    pub fn create_new(&self, readers: Readers) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(fs::openat(&self.folder, &self.name, flags, readers.narrow(0o666))?.into())
    }

    /// Fails now if a regular file could not be put here later, in place of what is here.
    pub fn check_replaceable(&self) -> io::Result<()> {
        match self.clone().followed().and_then(|end| end.is_stream()) {
            Ok(true) => return Err(io::Error::other("it exists and is not a regular file")),
            // A link that leads nowhere is replaced like any other.
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
        // Under the sticky bit, only root and the folder's owner can take the name of another user's file.
        let around = fs::fstat(&self.folder)?;
        let us = rustix::process::geteuid().as_raw();
        if let Some(Entry::Other(about)) = self.entry()?
            && fs::Mode::from_raw_mode(around.st_mode).contains(fs::Mode::SVTX)
            && ![0, around.st_uid, about.st_uid].contains(&us)
        {
            let text = format!("it is a file of another user (uid {})", about.st_uid);
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, text));
        }
        self.scratch().map(drop)
    }

    /// Gives what is here the name of `other`, and says whether anything was here.
    pub fn rename_to(&self, other: &Self) -> io::Result<bool> {
        match fs::renameat(&self.folder, &self.name, &other.folder, &other.name) {
            Err(Errno::NOENT) => Ok(false),
            renamed => Ok(renamed.map(|()| true)?),
        }
    }

    /// Adds `.old` to the name of what is here, if anything is.
    pub fn set_aside(&self) -> io::Result<()> {
        let old = self.with_suffix(".old");
        self.entry()?.map_or(Ok(()), |_| {
            self.rename_to(&old).map(drop).map_err(|cause| {
                let text = format!("what is there cannot become {}: {cause}", old.name.display());
                io::Error::new(cause.kind(), text)
            })
        })
    }

    /// Removes the name.
    pub fn remove(&self) -> io::Result<()> {
        Ok(fs::unlinkat(&self.folder, &self.name, AtFlags::empty())?)
    }

    /// A private file in this folder, which vanishes when it is closed.
    pub fn scratch(&self) -> io::Result<File> {
        self.unnamed(Readers::Owner).or_else(|_| {
            let (place, file) = self.under_free_name(|place| place.create_new(Readers::Owner))?;
            place.remove().map(|()| file)
        })
    }

    /// A file with no name in this folder, which can be given one. Not every file system has those.
    pub(super) fn unnamed(&self, readers: Readers) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        Ok(fs::openat(&self.folder, ".", flags, readers.narrow(0o666))?.into())
    }

    /// Gives an [unnamed](Self::unnamed) file this name.
    pub(super) fn link(&self, file: &File) -> io::Result<()> {
        let open = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(fs::linkat(CWD, open, &self.folder, &self.name, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// Gives `make` temporary names in this folder until one is free.
    pub(super) fn under_free_name<T>(
        &self,
        make: impl Fn(&Self) -> io::Result<T>,
    ) -> io::Result<(Self, T)> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        loop {
            let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
            let name = format!(".perfscope-{}-{serial}.tmp", std::process::id()).into();
            let place = Self { folder: Arc::clone(&self.folder), name };
            match make(&place) {
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                made => return made.map(|made| (place, made)),
            }
        }
    }
}
