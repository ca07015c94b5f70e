//! A folder of ELF files, keyed by build id and kind.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{env, fmt};

use perfscope_base::files::{self, Readers};

use crate::elf::Elf;
use crate::{BuildId, Error};

/// The layout under it is `BUILD_ID/KIND`, with the file's first path in `BUILD_ID/KIND.origin`.
const LAYOUT_VERSION: &str = "v1";
const DEFAULT_CAPACITY: u64 = 2 << 30;
/// A temporary file this old was left by a writer that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// What a file is good for. The names are those of the debuginfod protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FileKind {
    /// It holds the code: enough to unwind and disassemble.
    Executable,
    /// It holds DWARF or a full symbol table.
    DebugInfo,
}

impl FileKind {
    /// `executable` or `debuginfo`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Executable => "executable",
            Self::DebugInfo => "debuginfo",
        }
    }

    /// A file that was never stripped is of both kinds.
    pub(crate) fn of(elf: &Elf) -> Vec<Self> {
        let is_debug_info = elf.has_dwarf() || elf.has_symtab() || !elf.has_code();
        [(Self::Executable, elf.has_code()), (Self::DebugInfo, is_debug_info)]
            .into_iter()
            .filter_map(|(kind, is)| is.then_some(kind))
            .collect()
    }
}

impl fmt::Display for FileKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A file in a [`Store`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredFile {
    /// Its build id.
    pub build_id: BuildId,
    /// What it is stored as.
    pub kind: FileKind,
    /// Its size in bytes.
    pub size: u64,
    /// Where the stored copy is.
    pub path: PathBuf,
    /// Where it was added from.
    pub origin: PathBuf,
    /// When it was last added or found.
    pub last_used: SystemTime,
}

/// A local store of ELF files, so that recordings keep their names after the binaries have changed.
///
/// Files appear whole or not at all, and several processes may share one store. Past the cap, the
/// files used longest ago are removed.
#[derive(Clone, Debug)]
pub struct Store {
    folder: PathBuf,
    capacity: u64,
}

impl Store {
    /// The store in `folder`, which is created by the first addition.
    pub fn at(folder: impl AsRef<Path>) -> Self {
        Self { folder: folder.as_ref().join(LAYOUT_VERSION), capacity: DEFAULT_CAPACITY }
    }

    /// The user's store: `$PERFSCOPE_STORE`, or else `perfscope/store` in the user's cache folder.
    /// Its cap is `$PERFSCOPE_STORE_SIZE`, if that is set.
    pub fn of_user() -> Result<Self, Error> {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache =
            || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        let store = variable("PERFSCOPE_STORE")
            .or_else(|| Some(cache()?.join("perfscope/store")))
            .map(Self::at)
            .ok_or(Error::NoStore)?;
        let capacity = variable("PERFSCOPE_STORE_SIZE")
            .map(|text| text.to_string_lossy().into_owned())
            .map(|text| perfscope_base::parse_size(&text).map_err(|_| Error::Size(text)))
            .transpose()?;
        Ok(store.capacity(capacity.unwrap_or(DEFAULT_CAPACITY)))
    }

    /// Sets the cap in bytes, which each addition enforces. The default is 2 GiB.
    #[must_use]
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    #[cfg(feature = "debuginfod")]
    pub(crate) fn cap(&self) -> u64 {
        self.capacity
    }

    /// The path of a stored file. Finding it counts as using it.
    pub fn find(&self, build_id: BuildId, kind: FileKind) -> Option<PathBuf> {
        let path =
            build_id.spellings().map(|id| self.path_of(id, kind)).find(|path| path.is_file())?;
        // A read-only store is still good to read.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        Some(path)
    }

    /// Copies an ELF file in, as each kind that it is.
    pub fn add(&self, path: impl AsRef<Path>) -> Result<Vec<StoredFile>, Error> {
        let path = path.as_ref();
        self.add_elf(
            &Elf::open(path)?,
            &std::path::absolute(path).unwrap_or_else(|_| path.to_owned()),
        )
    }

    pub(crate) fn add_elf(&self, elf: &Elf, origin: &Path) -> Result<Vec<StoredFile>, Error> {
        let build_id = elf.build_id.ok_or_else(|| Error::NoBuildId { path: elf.path.clone() })?;
        let size = elf.bytes.len() as u64;
        if let Some(damage) = elf.damage {
            return Err(Error::malformed(&elf.path, damage));
        } else if size > self.capacity {
            return Err(Error::TooLarge { path: elf.path.clone(), size, capacity: self.capacity });
        }
        let (mut stored, mut copy, mut grew) = (Vec::new(), None::<PathBuf>, false);
        for kind in FileKind::of(elf) {
            let path = self.path_of(build_id, kind);
            // Symbols alone must give way to DWARF, and never replace it.
            let kept = self
                .find(build_id, kind)
                .and_then(|path| Elf::open(&path).ok())
                .filter(|old| old.damage.is_none());
            if kept.is_none_or(|old| {
                kind == FileKind::DebugInfo && elf.has_dwarf() && !old.has_dwarf()
            }) {
                self.publish(elf, copy.as_deref(), &path)
                    .map_err(|cause| Error::write(&path, cause))?;
                let note = path.with_extension("origin");
                files::create(&note)
                    .and_then(|mut file| file.write_all(origin.as_os_str().as_encoded_bytes()))
                    .map_err(|cause| Error::write(&note, cause))?;
                (copy, grew) = (Some(path), true);
            }
            stored.extend(self.describe(build_id, kind));
        }
        if grew {
            self.shrink(build_id)?;
        }
        Ok(stored)
    }

    /// Puts the file at `path` in one step. A file of both kinds is one file with two names.
    fn publish(&self, elf: &Elf, same_content: Option<&Path>, path: &Path) -> io::Result<()> {
        let temporary = self.temporary_path()?;
        let written = (|| {
            if same_content.is_none_or(|source| fs::hard_link(source, &temporary).is_err()) {
                let mut file = File::create_new(&temporary)?;
                file.write_all(&elf.bytes)?;
                file.sync_data()?;
            }
            if !elf.is_intact() {
                return Err(io::Error::other(format!(
                    "{} changed while it was copied",
                    elf.path.display()
                )));
            }
            path.parent().map_or(Ok(()), |build| files::create_folder(build, Readers::Umask))?;
            fs::rename(&temporary, path)
        })();
        written.inspect_err(|_| drop(fs::remove_file(&temporary)))
    }

    /// A fresh name on the store's file system.
    pub(crate) fn temporary_path(&self) -> io::Result<PathBuf> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        // The files may come from programs that other users cannot read.
        files::create_folder(&self.folder, Readers::Owner)?;
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        Ok(self.folder.join(format!(
            "partial-{}-{nanos}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        )))
    }

    /// Every stored file, in order of build id.
    pub fn list(&self) -> Result<Vec<StoredFile>, Error> {
        let entries = match fs::read_dir(&self.folder) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(|cause| Error::read(&self.folder, cause))?,
        };
        let mut ids: Vec<BuildId> = entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        ids.sort_unstable();
        let kinds =
            |id| [FileKind::Executable, FileKind::DebugInfo].map(|kind| self.describe(id, kind));
        Ok(ids.into_iter().flat_map(kinds).flatten().collect())
    }

    /// Removes whole builds, those used longest ago first, but not `keep`.
    fn shrink(&self, keep: BuildId) -> Result<(), Error> {
        use std::os::unix::fs::MetadataExt;
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().as_encoded_bytes().starts_with(b"partial-")
                && age() > Some(ABANDONED_AFTER)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let files = self.list()?;
        let summary = |build: &[StoredFile]| {
            let inode =
                |file: &StoredFile| file.path.metadata().ok().map(|metadata| metadata.ino());
            let size =
                build.chunk_by(|a, b| inode(a) == inode(b)).map(|names| names[0].size).sum::<u64>();
            (build.iter().map(|file| file.last_used).max(), build[0].build_id, size)
        };
        let mut builds: Vec<_> =
            files.chunk_by(|a, b| a.build_id == b.build_id).map(summary).collect();
        builds.sort_unstable();
        let mut total: u64 = builds.iter().map(|&(_, _, size)| size).sum();
        for (_, id, size) in builds {
            if total > self.capacity && id != keep {
                let folder = self.folder.join(id.to_string());
                match fs::remove_dir_all(&folder) {
                    Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                        return Err(Error::write(&folder, cause));
                    }
                    _ => total -= size,
                }
            }
        }
        Ok(())
    }

    fn describe(&self, build_id: BuildId, kind: FileKind) -> Option<StoredFile> {
        use std::os::unix::ffi::OsStringExt;
        let path = self.path_of(build_id, kind);
        let metadata = path.metadata().ok()?;
        let origin = std::ffi::OsString::from_vec(
            fs::read(path.with_extension("origin")).unwrap_or_default(),
        )
        .into();
        Some(StoredFile {
            build_id,
            kind,
            size: metadata.len(),
            path,
            origin,
            last_used: metadata.modified().ok()?,
        })
    }

    fn path_of(&self, build_id: BuildId, kind: FileKind) -> PathBuf {
        self.folder.join(build_id.to_string()).join(kind.as_str())
    }
}
