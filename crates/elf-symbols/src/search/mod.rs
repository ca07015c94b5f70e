//! Finding executables and debug files by build id and by name.

#[cfg(feature = "debuginfod")]
mod debuginfod;

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Weak;

use gimli::Endianity;

use crate::elf::{Elf, split_c_string};
use crate::notices::Notices;
use crate::process::root::Root;
use crate::{BuildId, FileKind, Notice, Store};

/// Where to look for debug files, and for the binaries of a recording.
///
/// Whatever is found must have the right build id; failing that, the checksum in `.gnu_debuglink`.
#[derive(Clone, Debug)]
pub struct DebugSearch {
    symfs: Option<PathBuf>,
    debug_folders: Vec<PathBuf>,
    perf_cache: Option<PathBuf>,
    store: Option<Store>,
    debuginfod_urls: Vec<String>,
    /// The file system of the container that the binary came from.
    container: Weak<Root>,
    /// If set, the only files that are ever opened.
    only: Option<Vec<PathBuf>>,
}

impl Default for DebugSearch {
    /// Beside the binary, `/usr/lib/debug`, perf's `~/.debug`, the user's [`Store`], and the
    /// servers in `DEBUGINFOD_URLS`.
    fn default() -> Self {
        let home = || Some(Path::new(&env::var_os("HOME")?).join(".debug"));
        let urls = env::var("DEBUGINFOD_URLS").unwrap_or_default();
        Self {
            debug_folders: vec!["/usr/lib/debug".into()],
            perf_cache: env::var_os("PERF_BUILDID_DIR").map(PathBuf::from).or_else(home),
            store: Store::of_user().ok(),
            debuginfod_urls: urls.split_whitespace().map(str::to_owned).collect(),
            ..Self::beside_binary()
        }
    }
}

impl DebugSearch {
    /// Looks only beside the binary, and in the places that are then added.
    pub fn beside_binary() -> Self {
        Self {
            symfs: None,
            debug_folders: Vec::new(),
            perf_cache: None,
            store: None,
            debuginfod_urls: Vec::new(),
            container: Weak::new(),
            only: None,
        }
    }

    /// Looks at these files alone, and follows no path that a binary names. It is for files from elsewhere.
    pub fn only(files: impl IntoIterator<Item = PathBuf>) -> Self {
        Self { only: Some(files.into_iter().collect()), ..Self::beside_binary() }
    }

    /// Looks for paths under `folder`, a copy of another machine's files.
    #[must_use]
    pub fn symfs(self, folder: impl Into<PathBuf>) -> Self {
        Self { symfs: Some(folder.into()), ..self }
    }

    /// Adds a folder that is laid out like `/usr/lib/debug`.
    #[must_use]
    pub fn debug_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.debug_folders.push(folder.into());
        self
    }

    /// Looks in a folder that is laid out like perf's `~/.debug`.
    #[must_use]
    pub fn perf_cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { perf_cache: Some(folder.into()), ..self }
    }

    /// Looks in this store, and keeps downloads there.
    #[must_use]
    pub fn store(self, store: Store) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Asks these debuginfod servers for what is not on this machine. It needs the `debuginfod`
    /// feature and a [`store`](Self::store). The words are those of `DEBUGINFOD_URLS`; a server after
    /// `ima:enforcing` is not asked, as no signatures are checked.
    #[must_use]
    pub fn debuginfod(self, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { debuginfod_urls: urls.into_iter().map(Into::into).collect(), ..self }
    }

    pub(crate) fn in_container(&self, container: Weak<Root>) -> Self {
        Self { container, ..self.clone() }
    }

    pub(crate) fn offline(&self) -> Self {
        Self { debuginfod_urls: Vec::new(), ..self.clone() }
    }

    pub(crate) fn has_symfs(&self) -> bool {
        self.symfs.is_some()
    }

    /// Everywhere that an absolute path may be.
    pub(crate) fn places(&self, path: &Path) -> Vec<PathBuf> {
        if self.only.is_some() {
            return Vec::new();
        }
        let in_container = self.container.upgrade().map(|root| root.resolve(path));
        self.symfs
            .iter()
            .map(|root| under(root, path))
            .chain(in_container)
            .chain([path.to_owned()])
            .collect()
    }

    fn places_by_id(&self, id: BuildId, kind: FileKind) -> Vec<PathBuf> {
        if let Some(files) = &self.only {
            return files.clone();
        }
        let (suffix, perf_names): (_, &[_]) = match kind {
            FileKind::Executable => ("", &["elf", "vdso"]),
            FileKind::DebugInfo => (".debug", &["debug", "elf"]),
        };
        let mut places = Vec::new();
        for name in id.spellings().map(|id| format!(".build-id/{}", id.fanned_out())) {
            places.extend(
                self.debug_folders
                    .iter()
                    .flat_map(|folder| self.places(&folder.join(format!("{name}{suffix}")))),
            );
            for cache in
                self.symfs.iter().map(|symfs| symfs.join(".debug")).chain(self.perf_cache.clone())
            {
                // Before Linux 4.8 the entry was the file itself.
                places.extend(
                    perf_names
                        .iter()
                        .map(|file| cache.join(&name).join(file))
                        .chain([cache.join(&name)]),
                );
            }
        }
        places.extend(self.store.as_ref().and_then(|store| store.find(id, kind)));
        places
    }

    /// The file that has this build id and holds code.
    pub(crate) fn executable(&self, id: BuildId, notices: &mut Notices) -> Option<Elf> {
        let mut found = open_each(self.places_by_id(id, FileKind::Executable));
        found
            .find(|elf| elf.has_build_id(&id) && elf.has_code())
            .or_else(|| self.download(id, FileKind::Executable, notices))
    }

    /// The best debug file for a build: one with DWARF, or else one with symbols.
    pub(crate) fn debug_file_by_id(&self, id: BuildId, notices: &mut Notices) -> Option<Elf> {
        let found = open_each(self.places_by_id(id, FileKind::DebugInfo))
            .filter(|elf| elf.has_build_id(&id));
        best_debug_file(found, || self.download(id, FileKind::DebugInfo, notices))
    }

    /// The best debug file for `binary`, which was at `path`.
    pub(crate) fn debug_file(
        &self,
        binary: &Elf,
        path: &Path,
        notices: &mut Notices,
    ) -> Option<Elf> {
        let _span = tracing::debug_span!("find_debug_file", ?path).entered();
        let mut places =
            binary.build_id.map_or_else(Vec::new, |id| self.places_by_id(id, FileKind::DebugInfo));
        let link = binary
            .section(".gnu_debuglink")
            .and_then(|section| binary.stored(section))
            .unwrap_or_default();
        let checksum = link.last_chunk::<4>().map(|checksum| binary.endian.read_u32(checksum));
        let mut names = vec![[path.file_name().unwrap_or_default().as_bytes(), b".debug"].concat()];
        names.extend(checksum.map(|_| split_c_string(&link).0.to_vec()));
        for (folder, name) in folders_of(path).iter().flat_map(|folder| {
            names.iter().rev().map(move |name| (folder, OsStr::from_bytes(name)))
        }) {
            let global = self.debug_folders.iter().map(|global| under(global, folder));
            places.extend(
                [folder.clone(), folder.join(".debug")]
                    .into_iter()
                    .chain(global)
                    .flat_map(|folder| self.places(&folder.join(name))),
            );
        }
        let mut refused = None;
        let found = open_each(places).filter(|elf| {
            let belongs = match (binary.build_id, checksum) {
                (Some(id), _) => elf.has_build_id(&id),
                (None, Some(checksum)) => crc32(&elf.bytes) == checksum,
                (None, None) => return false,
            };
            if !belongs && elf.has_dwarf() {
                refused = Some(elf.path.clone());
            }
            belongs
        });
        let best = best_debug_file(found, || {
            self.download(binary.build_id?, FileKind::DebugInfo, notices)
        });
        if let (None, Some(refused)) = (&best, refused) {
            notices.add(Notice::new(
                "debug_file_other_build",
                format!(
                    "{} is from another build than {}, so it is not used",
                    refused.display(),
                    path.display()
                ),
            ));
        }
        best
    }

    /// A copy of a kernel's kallsyms, which `perf record` leaves in its cache.
    pub(crate) fn kallsyms(&self, id: BuildId) -> Option<Vec<u8>> {
        let mut caches =
            self.symfs.iter().map(|symfs| symfs.join(".debug")).chain(self.perf_cache.clone());
        caches.find_map(|cache| {
            std::fs::read(cache.join(format!(".build-id/{}/kallsyms", id.fanned_out()))).ok()
        })
    }

    #[cfg(feature = "debuginfod")]
    fn download(&self, id: BuildId, kind: FileKind, notices: &mut Notices) -> Option<Elf> {
        if self.store.is_none() && !self.debuginfod_urls.is_empty() {
            let cause = Store::of_user().err().unwrap_or(crate::Error::NoStore);
            notices.add(Notice::new(
                "debuginfod_failed",
                format!("debuginfod is not asked, as {cause}"),
            ));
        }
        let store = self.store.as_ref()?;
        debuginfod::download(&self.debuginfod_urls, id, kind, store, notices)
    }

    #[cfg(not(feature = "debuginfod"))]
    fn download(&self, _: BuildId, _: FileKind, notices: &mut Notices) -> Option<Elf> {
        if !self.debuginfod_urls.is_empty() {
            notices.add(Notice::new("debuginfod_failed", "debuginfod is not asked, as this program was built without the `debuginfod` feature"));
        }
        None
    }
}

fn best_debug_file(
    found: impl Iterator<Item = Elf>,
    download: impl FnOnce() -> Option<Elf>,
) -> Option<Elf> {
    let mut symbols_only = None;
    for elf in found {
        if elf.has_dwarf() && elf.damage.is_none() {
            return Some(elf);
        } else if symbols_only.is_none()
            && (elf.has_symtab() || elf.damage.is_some() || elf.section(".debug_str").is_some())
        {
            symbols_only = Some(elf);
        }
    }
    download().or(symbols_only)
}

/// The folder that a path names, and the one that its symbolic links lead to.
fn folders_of(path: &Path) -> Vec<PathBuf> {
    let paths = [std::path::absolute(path), path.canonicalize()];
    let mut folders: Vec<PathBuf> =
        paths.iter().flatten().filter_map(|path| path.parent().map(Path::to_owned)).collect();
    folders.dedup();
    folders
}

pub(crate) fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn open_each(places: Vec<PathBuf>) -> impl Iterator<Item = Elf> {
    places.into_iter().filter_map(|path| Elf::open(&path).ok())
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}
