//! Finding a program or library by name, in our file system or a container's, and naming it to the kernel.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use perfscope_core::{Error, Result};

/// The kernel's own limit on the links in one path.
const MAX_LINKS: usize = 40;
const OVERLAYFS_MAGIC: u32 = 0x794c_7630;
const PROGRAM_FOLDERS: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// One file, which no later change of names can turn into another unnoticed.
#[derive(Clone, Debug)]
pub(super) struct CodeFile {
    /// Our way to it.
    pub(super) path: PathBuf,
    /// The path that the target has or had for it, with no links.
    pub(super) name: PathBuf,
    /// An overlay has a device of its own for files that it shares with other overlays.
    device: Option<u64>,
    inode: u64,
    content: (u64, i64, i64),
}

impl CodeFile {
    pub(super) fn new(path: PathBuf, name: PathBuf) -> Option<Self> {
        let about = path.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_overlay = rustix::fs::statfs(&path).ok()?.f_type as u32 == OVERLAYFS_MAGIC;
        Some(Self {
            device: (!is_overlay).then(|| about.dev()),
            inode: about.ino(),
            content: (about.size(), about.mtime(), about.mtime_nsec()),
            path,
            name,
        })
    }

    /// The file at one of our own paths.
    pub(super) fn at(path: &Path) -> Option<Self> {
        // Most paths that are tried are of no file.
        path.is_file().then_some(())?;
        let real = path.canonicalize().or_else(|_| fs::read_link(path));
        let (path, name) = (std::path::absolute(path).ok()?, real.unwrap_or_else(|_| path.into()));
        Self::new(path, name)
    }

    /// The part of its inode number that an overlay leaves alone.
    pub(super) fn number(&self) -> u32 {
        self.inode as u32
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        match self.device.zip(other.device) {
            Some((one, two)) => (one, self.inode) == (two, other.inode),
            None => (self.number(), self.content.0) == (other.number(), other.content.0),
        }
    }

    /// Whether it has the same size and time.
    pub(super) fn has_content_of(&self, other: &Self) -> bool {
        self.content == other.content
    }

    /// Itself, if our way still leads there.
    pub(super) fn again(&self) -> Option<Self> {
        Self::new(self.path.clone(), self.name.clone()).filter(|now| now.is(self))
    }

    pub(super) fn file_name(&self) -> &[u8] {
        self.name.file_name().unwrap_or_default().as_bytes()
    }
}

/// Adds `file` unless it is there, and says whether it was new.
pub(super) fn add_distinct(files: &mut Vec<CodeFile>, file: &CodeFile) -> bool {
    let is_new = !files.iter().any(|other| other.is(file));
    files.extend(is_new.then(|| file.clone()));
    is_new
}

/// The file system as some process sees it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Root {
    Ours,
    /// `/proc/PID/root`.
    Foreign(PathBuf),
}

impl Root {
    /// The file at an absolute path.
    pub(super) fn file(&self, path: &Path) -> Option<CodeFile> {
        let Self::Foreign(_) = self else { return CodeFile::at(path) };
        let name = self.without_links(path)?;
        CodeFile::new(self.reach(&name), name)
    }

    fn reach(&self, path: &Path) -> PathBuf {
        match self {
            Self::Ours => path.into(),
            Self::Foreign(root) => root.join(path.strip_prefix("/").unwrap_or(path)),
        }
    }

    /// The kernel would follow an absolute link out of the container.
    fn without_links(&self, path: &Path) -> Option<PathBuf> {
        let (mut done, mut left, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
        loop {
            let mut parts = left.components();
            let Some(part) = parts.next() else { return Some(done) };
            let mut rest = parts.as_path().to_owned();
            match part {
                Component::ParentDir => _ = done.pop(),
                _ => done.push(part),
            }
            if let Component::Normal(_) = part
                && let Ok(target) = fs::read_link(self.reach(&done))
            {
                links += 1;
                (links <= MAX_LINKS).then(|| done.pop())?;
                rest = target.join(rest);
            }
            left = rest;
        }
    }

    /// The program that `name` starts.
    pub(super) fn program(&self, name: &OsStr) -> Option<CodeFile> {
        let folders = match self {
            Self::Ours => folders_in("PATH"),
            Self::Foreign(_) => PROGRAM_FOLDERS.map(Into::into).into(),
        };
        folders.iter().find_map(|folder| self.file(&folder.join(name)))
    }

    /// The paths of the installed libraries, best first.
    pub(super) fn libraries(&self) -> Vec<PathBuf> {
        let mut folders = if *self == Self::Ours { folders_in("LD_LIBRARY_PATH") } else { vec![] };
        // The folder of our own C library is the one for this architecture.
        let mapped = perfscope_base::proc::own_regions().into_iter();
        let mut paths = mapped.filter_map(|region| String::from_utf8(region.path).ok());
        let libc = paths.find(|path| path.contains("/libc.so"));
        folders.extend(libc.and_then(|path| Some(Path::new(&path).parent()?.to_owned())));
        let multiarch = format!("{}-linux-gnu", env::consts::ARCH);
        folders.extend(["/usr/lib", "/lib"].map(|folder| Path::new(folder).join(&multiarch)));
        folders
            .extend(["/usr/local/lib", "/usr/lib64", "/lib64", "/usr/lib", "/lib"].map(Into::into));
        let (mut paths, mut listed) = (Vec::new(), Vec::new());
        for folder in folders.iter().filter_map(|folder| self.without_links(folder)) {
            if !listed.contains(&folder) {
                let entries = fs::read_dir(self.reach(&folder)).into_iter().flatten().flatten();
                paths.extend(entries.map(|entry| folder.join(entry.file_name())));
                listed.push(folder);
            }
        }
        // The loader's cache holds the paths of the rest among its strings.
        let cache = self.file("/etc/ld.so.cache".as_ref()).filter(|file| file.content.0 < 16 << 20);
        let cache = cache.and_then(|file| fs::read(file.path).ok()).unwrap_or_default();
        let cached = cache.split(|&byte| byte == 0).filter(|text| text.starts_with(b"/"));
        paths.extend(cached.map(|text| PathBuf::from(OsStr::from_bytes(text))));
        paths
    }

    /// The library that a name such as `libc`, `ssl` or `libz.so.1` means.
    pub(super) fn library(&self, name: &str) -> Option<CodeFile> {
        let stem = library_name(name);
        let versioned =
            if stem.contains(".so") { format!("{stem}.") } else { format!("{stem}.so.") };
        let paths = self.libraries();
        paths.chunk_by(|one, next| one.parent() == next.parent()).find_map(|folder| {
            let named = |wanted: &dyn Fn(&str) -> bool| {
                let is_wanted =
                    |path: &&PathBuf| path.file_name().and_then(OsStr::to_str).is_some_and(wanted);
                self.file(folder.iter().filter(is_wanted).max()?)
            };
            // `libc.so` is a linker script, so a numbered name comes first.
            named(&|file| file.starts_with(&versioned)).or_else(|| {
                named(&|file| file.strip_suffix(".so").unwrap_or(file) == stem || file == stem)
            })
        })
    }
}

pub(super) fn library_name(name: &str) -> String {
    if name.starts_with("lib") { name.to_owned() } else { format!("lib{name}") }
}

/// The file that `name` means: a path, a program on `PATH`, or a library such as `libc`.
pub(super) fn find(name: &str) -> Result<PathBuf> {
    if name.contains('/') || Path::new(name).is_file() {
        // Links are left alone: /proc/PID/root leads into a container only while it is unresolved.
        return std::path::absolute(name).map_err(|cause| Error::io(format!("find {name}"), cause));
    }
    let found = Root::Ours.program(name.as_ref()).or_else(|| Root::Ours.library(name));
    found.map(|file| file.path).ok_or_else(|| {
        Error::usage(format!("there is no program or library '{name}'; give its path"))
    })
}

pub(super) fn folders_in(variable: &str) -> Vec<PathBuf> {
    let folders = env::var_os(variable).map(|list| env::split_paths(&list).collect::<Vec<_>>());
    folders.iter().flatten().filter_map(|folder| std::path::absolute(folder).ok()).collect()
}

/// A path that the kernel can parse. It holds for as long as this lives.
#[derive(Debug)]
pub(super) struct KernelPath {
    pub(super) text: String,
    _open: Option<File>,
}

impl KernelPath {
    /// The kernel splits a definition at spaces, so such a path goes by its descriptor.
    pub(super) fn new(path: &Path) -> Result<Self> {
        let is_plain = |text: &&str| text.bytes().all(|b| b.is_ascii_graphic() && b != b'#');
        if let Some(text) = path.to_str().filter(is_plain) {
            return Ok(Self { text: text.into(), _open: None });
        }
        let file = File::open(path)
            .map_err(|cause| Error::io(format!("open {}", path.display()), cause))?;
        Ok(Self { text: format!("/proc/self/fd/{}", file.as_raw_fd()), _open: Some(file) })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_in_a_container_never_lead_out_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let inside = |path| folder.path().join(path);
        fs::create_dir_all(inside("usr/lib")).unwrap();
        fs::write(inside("usr/lib/libc-2.31.so"), "").unwrap();
        for (link, target) in [
            ("lib", "/usr/lib"),
            ("usr/lib/libc.so.6", "../../../lib/libc-2.31.so"),
            ("loop", "loop"),
        ] {
            symlink(target, inside(link)).unwrap();
        }
        let root = Root::Foreign(folder.path().into());
        let found = root.library("c").unwrap();
        assert_eq!(
            (found.name, found.path),
            ("/usr/lib/libc-2.31.so".into(), inside("usr/lib/libc-2.31.so"))
        );
        assert!(
            root.file("/loop".as_ref()).is_none() && root.file("/etc/passwd".as_ref()).is_none()
        );
    }
}
