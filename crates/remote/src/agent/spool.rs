//! What waits on disk until the collector has it. Several agents may share one spool: each locks what it has in hand.
//!
//! ```text
//! v1/profiles/END-RUN-NUMBER-COUNT   a PackedProfile; COUNT is the profiles that it holds or tells of
//! v1/runs/RUN                        a PackedProfile, to be sent if the run's agent is killed
//! v1/files/ID.KINDS                  an ELF file
//! v1/files/ID.KINDS.origin           the path that it had
//! ```

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use perfscope_base::files::{self, Readers};
use perfscope_core::{Error, Result};
use perfscope_symbols::{Binary, DebugSearch};

use super::offers::Offer;
use crate::file_key::FileKey;
use crate::token::hex;
use crate::wire::Profile;

/// A writer has locked its file by then.
const LOCKED_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct Spool {
    pub(super) folder: PathBuf,
    profiles: PathBuf,
    runs: PathBuf,
    files: PathBuf,
    capacity: u64,
    /// Held from making room until it is filled.
    writing: Mutex<()>,
}

/// Removes a file that a dead agent left unfinished. One that lives holds a lock on it.
fn remove_if_abandoned(path: &Path) {
    let Ok(file) = File::open(path) else { return };
    let modified = file.metadata().and_then(|about| about.modified());
    if modified.is_ok_and(|when| when.elapsed().is_ok_and(|age| age > LOCKED_WITHIN))
        && !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
    {
        let _ = fs::remove_file(path);
    }
}

/// In order of name, with sizes.
fn list(folder: &Path) -> Vec<(PathBuf, u64)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(about) = entry.metadata() else { continue };
        if !entry.file_name().as_bytes().starts_with(b".") {
            found.push((entry.path(), about.len()));
        } else {
            remove_if_abandoned(&entry.path());
        }
    }
    found.sort();
    found
}

fn size(listed: &[(PathBuf, u64)]) -> u64 {
    listed.iter().map(|entry| entry.1).sum()
}

/// A file of the spool that other agents leave alone for as long as this is kept.
pub(super) struct Claimed {
    path: PathBuf,
    file: File,
}

impl Claimed {
    /// The file appears whole, and outlives a kill. It does not wait for the disk, whose other users would wait too.
    fn write(path: PathBuf, bytes: &[u8]) -> io::Result<Self> {
        let mut file = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
        let _ = file.as_file().try_lock();
        file.write_all(bytes)?;
        Ok(Self { file: file.persist(&path)?, path })
    }

    /// `None` if it is gone, or somebody has it in hand.
    fn take(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let is_free = !matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        (is_free && file.metadata().ok()?.nlink() > 0).then(|| Self { path: path.into(), file })
    }

    pub(super) fn read(path: &Path) -> Option<(Self, Vec<u8>)> {
        let (mut claimed, mut bytes) = (Self::take(path)?, Vec::new());
        claimed.file.read_to_end(&mut bytes).ok().map(|_| (claimed, bytes))
    }

    pub(super) fn replace(&mut self, bytes: &[u8]) -> io::Result<()> {
        *self = Self::write(self.path.clone(), bytes)?;
        self.sync()
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_all().and_then(|()| File::open(self.path.with_file_name("."))?.sync_all())
    }

    /// Lets it wait, through a crash of the machine too.
    pub(super) fn make_durable(self) {
        // If it is damaged after all, the collector refuses it and it counts as dropped.
        let _ = self.sync();
    }

    pub(super) fn remove(self) {
        // One that stays is sent again, and counts once.
        let _ = fs::remove_file(&self.path);
    }
}

/// How many profiles go missing if this one does.
pub(super) fn stands_for(path: &Path) -> u64 {
    path.to_string_lossy().rsplit('-').next().and_then(|count| count.parse().ok()).unwrap_or(1)
}

impl Spool {
    pub(super) fn open(folder: &Path, capacity: u64) -> Result<Self> {
        let [profiles, runs, files] =
            ["profiles", "runs", "files"].map(|part| folder.join("v1").join(part));
        for part in [&profiles, &runs, &files] {
            let made = files::create_folder(part, Readers::Owner);
            made.and_then(|()| tempfile::tempfile_in(part)).map_err(|cause| {
                Error::io(
                    format!("write in the spool {} (--spool names another)", folder.display()),
                    cause,
                )
            })?;
        }
        Ok(Self {
            folder: folder.into(),
            profiles,
            runs,
            files,
            capacity,
            writing: Mutex::default(),
        })
    }

    /// The folders of later versions.
    pub(super) fn newer_parts(&self) -> Vec<PathBuf> {
        let version = |path: &Path| path.file_name()?.to_str()?.strip_prefix('v')?.parse().ok();
        let paths = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|e| e.path());
        paths.filter(|path| version(path).is_some_and(|version: u32| version > 1)).collect()
    }

    /// Oldest first.
    pub(super) fn profiles(&self) -> Vec<PathBuf> {
        list(&self.profiles).into_iter().map(|(path, _)| path).collect()
    }

    /// How many profiles no agent is sending.
    pub(super) fn count_waiting(&self) -> usize {
        self.profiles()
            .iter()
            .filter(|path| stands_for(path) > 0)
            .filter_map(|path| Claimed::take(path))
            .count()
    }

    fn path_of(&self, profile: &Profile) -> PathBuf {
        let Profile { end_unix_ns, run, sequence, .. } = profile;
        self.profiles.join(format!(
            "{end_unix_ns}-{}-{sequence}-{}",
            hex(run),
            profile.stands_for()
        ))
    }

    /// Keeps `word` for the next agent, in place of the run's last one.
    pub(super) fn leave_word(&self, file: &mut Option<Claimed>, word: &Profile) -> io::Result<()> {
        *file = Some(Claimed::write(self.runs.join(hex(&word.run)), &word.pack()?)?);
        Ok(())
    }

    /// Puts the last words of killed agents among the profiles.
    pub(super) fn take_over_runs(&self) {
        for (file, packed) in list(&self.runs).iter().filter_map(|(path, _)| Claimed::read(path)) {
            match Profile::unpack(&packed) {
                // If it stays, the next agent tries again.
                Ok(word) => drop(fs::rename(&file.path, self.path_of(&word))),
                Err(_) => file.remove(),
            }
        }
    }

    /// Drops the oldest profiles until `bytes` more fit, and adds what they stood for to `dropped`.
    fn make_room(&self, bytes: u64, dropped: &mut Vec<u64>) -> io::Result<()> {
        let room = self.capacity.checked_sub(size(&list(&self.files)) + bytes);
        let room = room.ok_or_else(full)?;
        let profiles = list(&self.profiles);
        let mut used = size(&profiles);
        for (path, bytes) in profiles {
            if used <= room {
                break;
            }
            if let Some(file) = Claimed::take(&path) {
                file.remove();
                dropped.push(stands_for(&path));
                used -= bytes;
            }
        }
        if used <= room { Ok(()) } else { Err(full()) }
    }

    pub(super) fn put_profile(
        &self,
        profile: &Profile,
        packed: &[u8],
        dropped: &mut Vec<u64>,
    ) -> io::Result<Claimed> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        self.make_room(packed.len() as u64, dropped)?;
        Claimed::write(self.path_of(profile), packed)
    }

    /// Files get three quarters of the spool at most, and never push a profile out.
    pub(super) fn put_file(&self, offer: &Offer) -> io::Result<()> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let (origin, bytes) = (offer.origin.as_os_str().as_bytes(), offer.binary.bytes());
        let files = size(&list(&self.files)) + (origin.len() + bytes.len()) as u64;
        if files > self.capacity / 4 * 3 || files + size(&list(&self.profiles)) > self.capacity {
            return Err(full());
        }
        let path = self.files.join(name_of(&offer.key));
        let origin = Claimed::write(path.with_added_extension("origin"), origin)?;
        Claimed::write(path, bytes)
            .and_then(|file| origin.sync().and_then(|()| file.sync()))
            .and_then(|()| offer.binary.damage().map(io::Error::other).map_or(Ok(()), Err))
            .inspect_err(|_| self.remove_file(&offer.key))
    }

    pub(super) fn files(&self) -> Vec<Offer> {
        let open = |(path, _): (PathBuf, u64)| {
            if path.extension().is_some_and(|end| end == "origin")
                && !path.with_extension("").exists()
            {
                remove_if_abandoned(&path);
            }
            let origin = fs::read(path.with_added_extension("origin")).ok()?;
            let binary = Binary::open_with(&path, DebugSearch::only([])).ok();
            let key =
                binary.as_ref().and_then(FileKey::of).filter(|key| path.ends_with(name_of(key)));
            if key.is_none() {
                let _ = fs::remove_file(&path)
                    .and_then(|()| fs::remove_file(path.with_added_extension("origin")));
            }
            Some(Offer { key: key?, origin: OsString::from_vec(origin).into(), binary: binary? })
        };
        list(&self.files).into_iter().filter_map(open).collect()
    }

    pub(super) fn remove_file(&self, key: &FileKey) {
        for suffix in ["", ".origin"] {
            let _ = fs::remove_file(self.files.join(name_of(key) + suffix));
        }
    }
}

fn full() -> io::Error {
    io::Error::other("it is full; see --spool-size")
}

fn name_of(key: &FileKey) -> String {
    format!("{}.{}", key.id, key.kinds)
}
