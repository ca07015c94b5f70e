//! Follows a path as the kernel would, one name at a time, and looks at who made each link.
//!
//! Each step is taken from the descriptor of the last, so nothing can be exchanged once it has been looked at.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, CWD, FileType, Mode, OFlags, PROC_SUPER_MAGIC, Stat};
use rustix::io::Errno;

use super::Readers;
use crate::user::is_on_our_side;

/// The kernel's own limit.
const MAX_LINKS: u32 = 40;
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// What a folder that is not there leads to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Missing {
    Fail,
    Create(Readers),
}

pub(super) struct Walk {
    missing: Missing,
    links: u32,
}

/// What a name in a folder is.
pub(super) enum Entry {
    Link(PathBuf),
    /// A link of `/proc`, which leads to an open file and not to a path. Only the kernel can follow it.
    Magic,
    Other(Stat),
}

pub(super) fn kind_of(about: &Stat) -> FileType {
    FileType::from_raw_mode(about.st_mode)
}

impl Walk {
    pub(super) fn new(missing: Missing) -> Self {
        Self { missing, links: 0 }
    }

    /// Opens the folder that `path` names, seen from `start` or else from the working folder.
    pub(super) fn folder(&mut self, start: Option<&OwnedFd>, path: &Path) -> io::Result<OwnedFd> {
        let first = if path.is_absolute() { "/" } else { "." };
        let mut folder = fs::openat(start.map_or(CWD, AsFd::as_fd), first, FOLDER, Mode::empty())?;
        for component in path.components() {
            folder = match component {
                Component::Normal(name) => self.enter(&folder, name)?,
                Component::ParentDir => fs::openat(&folder, "..", FOLDER, Mode::empty())?,
                _ => folder,
            };
        }
        Ok(folder)
    }

    fn enter(&mut self, folder: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
        let open = |flags| fs::openat(folder, name, FOLDER | flags, Mode::empty());
        if let Missing::Create(readers) = self.missing
            && matches!(open(OFlags::NOFOLLOW), Err(Errno::NOENT))
        {
            // Whoever was quicker to make it is looked at below.
            match fs::mkdirat(folder, name, readers.narrow(0o777)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        match open(OFlags::NOFOLLOW) {
            Ok(inner) if self.missing == Missing::Fail => Ok(inner),
            Ok(inner) => refuse_planted(folder, name, &fs::fstat(&inner)?).map(|()| inner),
            Err(Errno::NOTDIR | Errno::LOOP) => match self.entry(folder, name)? {
                Some(Entry::Link(target)) => self.folder(Some(folder), &target),
                Some(Entry::Magic) => Ok(open(OFlags::empty())?),
                _ => Err(Errno::NOTDIR.into()),
            },
            Err(errno) => Err(errno.into()),
        }
    }

    /// Looks at a name without following it. A planted link is an error.
    pub(super) fn entry(&mut self, folder: &OwnedFd, name: &OsStr) -> io::Result<Option<Entry>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let entry = match fs::openat(folder, name, flags, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            entry => entry?,
        };
        let about = fs::fstat(&entry)?;
        if kind_of(&about) != FileType::Symlink {
            return Ok(Some(Entry::Other(about)));
        }
        refuse_planted(folder, name, &about)?;
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        } else if is_in_proc(folder) {
            return Ok(Some(Entry::Magic));
        }
        let target = fs::readlinkat(&entry, "", Vec::new())?;
        Ok(Some(Entry::Link(OsString::from_vec(target.into_bytes()).into())))
    }
}

/// Before Linux 3.12 a descriptor that is only a path cannot be asked for its file system.
fn is_in_proc(folder: &OwnedFd) -> bool {
    let opened = fs::openat(folder, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    opened.and_then(fs::fstatfs).is_ok_and(|system| system.f_type == PROC_SUPER_MAGIC)
}

fn is_planted(folder: BorrowedFd<'_>, entry: &Stat) -> io::Result<bool> {
    let (around, kind) = (fs::fstat(folder)?, kind_of(entry));
    let writers = Mode::from_raw_mode(around.st_mode) & (Mode::WGRP | Mode::WOTH);
    let is_public = writers.contains(Mode::WOTH);
    // Only root can make a device.
    if is_on_our_side(entry.st_uid) || kind == FileType::CharacterDevice {
        // A hard link bears the name of the file's owner, whoever has made it.
        return Ok(is_public && kind != FileType::Directory && entry.st_nlink > 1);
    }
    let is_guest = !writers.is_empty() && entry.st_uid != around.st_uid;
    if is_guest || is_public && kind == FileType::Symlink {
        return Ok(true);
    } else if is_on_our_side(around.st_uid) {
        return Ok(false);
    }
    let above = fs::openat(folder, "..", FOLDER, Mode::empty())?;
    let identity = |about: Stat| (about.st_dev, about.st_ino);
    Ok(identity(fs::fstat(&above)?) != identity(around) && is_planted(above.as_fd(), &around)?)
}

pub(super) fn refuse_planted(folder: &OwnedFd, name: &OsStr, entry: &Stat) -> io::Result<()> {
    if !is_planted(folder.as_fd(), entry)? {
        return Ok(());
    }
    let noun = match kind_of(entry) {
        FileType::Symlink => "link",
        FileType::Directory => "folder",
        FileType::Fifo => "named pipe",
        FileType::Socket => "socket",
        _ => "file",
    };
    let what = match is_on_our_side(entry.st_uid) {
        true => "a hard link, which another user may have made,".into(),
        false => format!("a {noun} of another user (uid {})", entry.st_uid),
    };
    let name = name.display();
    let text = format!("{name} is {what} in a shared folder; remove it, or choose another name");
    Err(io::Error::new(io::ErrorKind::PermissionDenied, text))
}
