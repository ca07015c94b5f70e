//! One mapping of a process, and the file behind it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use perfscope_base::proc::{self, Region};

use super::vdso;
use crate::bytes::inode_generation;
use crate::elf::digest::{Watch, rewritten_unix_ns};
use crate::elf::{Elf, open_regular};
use crate::search::under;
use crate::{BuildId, Error};

const DELETED: &[u8] = b" (deleted)";

/// A range of addresses and what backs it, as an MMAP record or a line of `/proc/PID/maps` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    start: u64,
    size: u64,
    file_offset: u64,
    pub(crate) file: FileIdentity,
    pub(crate) before_unix_ns: Option<u64>,
}

/// All that is known about which file is meant. A path alone may mean another file by now.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileIdentity {
    pub(crate) path: PathBuf,
    pub(crate) build_id: Option<BuildId>,
    pub(crate) inode: Option<(u32, u32, u64)>,
    generation: Option<u32>,
    /// Where the ELF file starts, if the file is an archive.
    member_offset: u64,
    pub(crate) digest: Option<u64>,
}

impl Mapping {
    /// `path` is as the kernel gives it: a file, `[vdso]`, or `//anon` for JIT code.
    pub fn new(start: u64, len: u64, file_offset: u64, path: &[u8]) -> Self {
        let path = OsStr::from_bytes(path.strip_suffix(DELETED).unwrap_or(path)).into();
        Self {
            start,
            size: len,
            file_offset,
            file: FileIdentity {
                path,
                build_id: None,
                inode: None,
                member_offset: 0,
                generation: None,
                digest: None,
            },
            before_unix_ns: None,
        }
    }

    /// Reads a line of `/proc/PID/maps`. `None` if it is not one, or if the mapping is not executable.
    pub fn from_maps_line(line: &[u8]) -> Option<Self> {
        Self::of_region(Region::parse(line)?)
    }

    pub(crate) fn of_region(region: Region) -> Option<Self> {
        let (major, minor, inode) = region.inode.unwrap_or_default();
        let mapping = Self::new(region.start, region.len, region.file_offset, &region.path);
        region.executable.then(|| mapping.inode(major, minor, inode))
    }

    /// Only a file with this build id will be used.
    #[must_use]
    pub fn build_id(mut self, build_id: impl Into<Option<BuildId>>) -> Self {
        self.file.build_id = build_id.into();
        self
    }

    /// The file's device and inode number, which identify it on a live system. Inode 0 means unknown.
    #[must_use]
    pub fn inode(mut self, major: u32, minor: u32, inode: u64) -> Self {
        self.file.inode = (inode != 0).then_some((major, minor, inode));
        self
    }

    /// MMAP2's `ino_generation`, which tells a file from a later one that got its inode number.
    #[must_use]
    pub fn inode_generation(mut self, generation: u64) -> Self {
        self.file.generation = (generation != 0).then_some(generation as u32);
        self
    }

    /// Only a file with this [digest](crate::file_digest) will be used. It is for files without a build id.
    #[must_use]
    pub fn digest(mut self, digest: impl Into<Option<u64>>) -> Self {
        self.file.digest = digest.into();
        self
    }

    /// A Unix time, in nanoseconds, by which the mapping had been made. With neither a build id nor a digest to go by,
    /// a file that has changed since will not be used.
    #[must_use]
    pub fn before_unix_ns(self, before_unix_ns: impl Into<Option<u64>>) -> Self {
        Self { before_unix_ns: before_unix_ns.into(), ..self }
    }

    /// The first address.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The offset in the file of the first address.
    pub fn file_offset(&self) -> u64 {
        self.file_offset
    }

    /// The path as the process sees it, without a trailing ` (deleted)`.
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    /// The file's device and inode number, if known.
    pub fn file_inode(&self) -> Option<(u32, u32, u64)> {
        self.file.inode
    }

    /// The file's build id, if known.
    pub fn file_build_id(&self) -> Option<BuildId> {
        self.file.build_id
    }

    pub(crate) fn end(&self) -> u64 {
        self.start.saturating_add(self.size)
    }

    /// The same memory as a mapping of the ELF file that starts at `offset` in the archive.
    pub(crate) fn of_member(&self, offset: u64) -> Self {
        let file = FileIdentity { member_offset: offset, ..self.file.clone() };
        Self { file_offset: self.file_offset.saturating_sub(offset), file, ..self.clone() }
    }

    /// Memory that no ELF file backs. Code there was generated at run time.
    pub(crate) fn is_anonymous(&self) -> bool {
        let path = self.path().as_os_str().as_bytes();
        let prefixes: [&[u8]; 8] = [
            b"//anon",
            b"/dev/zero",
            b"/anon_hugepage",
            b"/SYSV",
            b"[heap]",
            b"[stack",
            b"[anon",
            b"/memfd:doublemapper",
        ];
        path.is_empty() || prefixes.iter().any(|prefix| path.starts_with(prefix))
    }

    /// Opens the very file that a live process has mapped. `roots` are those of containers, which
    /// serve when the process has already gone.
    pub(crate) fn open(
        &self,
        pid: u32,
        roots: impl Iterator<Item = PathBuf>,
    ) -> Result<Elf, Error> {
        let process = PathBuf::from(format!("/proc/{pid}"));
        // These links lead to deleted files too. `map_files` takes privilege, and `exe` does not.
        let links = [
            process.join(format!("map_files/{:x}-{:x}", self.start, self.end())),
            process.join("exe"),
        ];
        let links = links.into_iter().filter(|link| self.file.is_target_of(link));
        // With nothing to check a file against, a living process's own view is the only safe one.
        let may_guess = self.file.is_checkable() || !process.join("root").exists();
        let guesses = [self.file.path.clone()].into_iter().filter(|_| may_guess);
        let in_roots =
            roots.filter(|_| self.file.is_checkable()).map(|root| under(&root, self.path()));
        let by_path =
            [under(&process.join("root"), self.path())].into_iter().chain(guesses).chain(in_roots);
        // What a process still has mapped is what it runs, whatever has been done to the file.
        self.file
            .open_first(links, None)
            .or_else(|_| self.file.open_first(by_path, self.before_unix_ns))
    }
}

impl FileIdentity {
    pub(crate) fn is_checkable(&self) -> bool {
        self.build_id.is_some() || self.digest.is_some() || self.inode.is_some()
    }

    fn is_target_of(&self, link: &Path) -> bool {
        self.is_checkable()
            || fs::read_link(link).is_ok_and(|target| {
                Mapping::new(0, 0, 0, target.as_os_str().as_bytes()).path() == self.path
            })
    }

    /// The first of `places` that is this file, as it was at `before_unix_ns`.
    pub(crate) fn open_first(
        &self,
        places: impl Iterator<Item = PathBuf>,
        before_unix_ns: Option<u64>,
    ) -> Result<Elf, Error> {
        let mut failure = None;
        for place in places {
            let is_named = place.ends_with(self.path.strip_prefix("/").unwrap_or(&self.path));
            let error = match open_regular(&place).map(|file| self.check(file, before_unix_ns)) {
                Ok(Ok(elf)) => return Ok(elf),
                Ok(Err(error)) => error,
                Err(cause) => Error::read(&self.path, cause),
            };
            // Why the file at the path is wrong says more than that another place has none.
            if is_named && !matches!(failure, Some(Error::Malformed { .. } | Error::Changed { .. }))
            {
                failure = Some(error);
            }
        }
        Err(failure.unwrap_or_else(|| Error::read(&self.path, std::io::ErrorKind::NotFound.into())))
    }

    fn check(&self, file: File, before_unix_ns: Option<u64>) -> Result<Elf, Error> {
        const CHANGED: &str = "it has changed since it ran";
        let refuse =
            |reason: &str| Err(Error::Changed { path: self.path.clone(), reason: reason.into() });
        let about = file.metadata().map_err(|cause| Error::read(&self.path, cause))?;
        let is_known = self.build_id.is_some() || self.digest.is_some();
        if !is_known && !self.has_inode_of(&file) {
            return refuse("the file there now is not the one that was mapped");
        }
        let mut elf = match Elf::from_member(&file, &self.path, self.member_offset) {
            Err(Error::Malformed { .. }) if self.digest.is_some() => return refuse(CHANGED),
            other => other?,
        };
        elf.changed_unix_ns = rewritten_unix_ns(&about, elf.build_id.is_some());
        if !is_known && before_unix_ns.is_some_and(|mapped_ns| elf.changed_unix_ns > mapped_ns) {
            return refuse(CHANGED);
        }
        elf.watch = elf.build_id.is_none().then(|| Watch::new(file, about, &elf.bytes).into());
        match self.build_id {
            Some(id) if !elf.has_build_id(&id) => {
                let found = elf.build_id.map_or_else(|| "none".to_owned(), |id| id.to_string());
                refuse(&format!("its build id is {found}, but the file that ran had {id}"))
            }
            None if self.digest.is_some_and(|digest| elf.digest() != Some(digest)) => {
                refuse(CHANGED)
            }
            _ => Ok(elf),
        }
    }

    /// Devices are not compared: overlayfs and btrfs give `stat` another than they give mappings.
    fn has_inode_of(&self, file: &File) -> bool {
        let Some((_, _, inode)) = self.inode else { return true };
        let same_generation = || {
            self.generation
                .is_none_or(|wanted| inode_generation(file).is_none_or(|found| found == wanted))
        };
        file.metadata().is_ok_and(|metadata| metadata.ino() == inode) && same_generation()
    }

    /// Inode numbers mean nothing on another machine, or after a copy.
    pub(crate) fn without_inode(&self) -> Self {
        Self { inode: None, generation: None, ..self.clone() }
    }
}

/// The executable mappings of a running process, with the build ids of their files.
///
/// Anonymous code has the path `//anon`, as in the kernel's records.
pub fn executable_mappings(pid: u32) -> Result<Vec<Mapping>, Error> {
    let identify = |mapping: Mapping| {
        let id = if mapping.path() == Path::new(vdso::NAME) {
            BuildId::of_vdso().filter(|_| mapping.start > u64::from(u32::MAX))
        } else {
            mapping.file.inode.and_then(|_| mapping.open(pid, std::iter::empty()).ok()?.build_id)
        };
        mapping.build_id(id)
    };
    Ok(read_maps(pid)?.into_iter().map(identify).collect())
}

pub(crate) fn read_maps(pid: u32) -> Result<Vec<Mapping>, Error> {
    let unread = |cause| Error::read(Path::new(&format!("/proc/{pid}/maps")), cause);
    Ok(proc::regions(pid).map_err(unread)?.into_iter().filter_map(Mapping::of_region).collect())
}

/// Whether a process still has any part of a file mapped. `None` if it has gone.
pub(crate) fn is_loaded(pid: u32, path: &Path) -> Option<bool> {
    let regions = proc::regions(pid).ok().filter(|regions| !regions.is_empty())?;
    Some(regions.iter().any(|Region { path: mapped, .. }| {
        mapped.strip_suffix(DELETED).unwrap_or(mapped).ends_with(path.as_os_str().as_bytes())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_lines_keep_spaces_in_paths_and_drop_data() {
        let text = b"1000-3000 r-xp 00002000 fe:01 77    /opt/my app/a b (deleted)\n3000-4000 rw-p 00000000 00:00 0 \n5000-6000 rwxp 00000000 00:00 0 \n";
        let expected = [
            Mapping::new(0x1000, 0x2000, 0x2000, b"/opt/my app/a b").inode(0xfe, 1, 77),
            Mapping::new(0x5000, 0x1000, 0, b"//anon"),
        ];
        assert_eq!(
            text.split(|&byte| byte == b'\n')
                .filter_map(Mapping::from_maps_line)
                .collect::<Vec<_>>(),
            expected
        );
    }
}
