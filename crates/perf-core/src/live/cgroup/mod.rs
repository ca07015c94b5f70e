//! Finding cgroups by name or pattern, and their members.

pub(super) mod moves;
pub(super) mod strangers;
pub(crate) mod watch;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use regex_lite::Regex;

use crate::error::nearest;
use crate::{Error, ErrorKind, Result};

/// A cgroup with all below it. One that is removed and made again is another.
#[derive(Clone, Debug)]
pub(crate) struct Cgroup {
    pub(super) path: PathBuf,
    pub(crate) folder: Arc<File>,
    pub(crate) inode: u64,
}

impl Cgroup {
    fn open(path: PathBuf) -> io::Result<Self> {
        let folder = File::open(&path)?;
        Ok(Self { path, inode: folder.metadata()?.ino(), folder: Arc::new(folder) })
    }

    fn exists(&self) -> bool {
        self.path.metadata().is_ok_and(|about| about.ino() == self.inode)
    }

    /// Whether a task may ever have run in it.
    pub(super) fn was_used(&self) -> bool {
        let has_members = !self.threads().is_empty();
        let usage = fs::read(self.path.join("cpu.stat")).unwrap_or_default();
        has_members
            || usage.starts_with(b"usage_usec ") && !usage.starts_with(b"usage_usec 0\n")
            || !self.exists()
    }

    pub(crate) fn threads(&self) -> Vec<u32> {
        let read = |folder: PathBuf| {
            fs::read_to_string(folder.join("cgroup.threads"))
                .or_else(|_| fs::read_to_string(folder.join("tasks")))
        };
        let lists: Vec<String> = subtree(&self.path).into_iter().flat_map(read).collect();
        // A member outside our pid namespace is listed as 0.
        lists
            .iter()
            .flat_map(|list| list.lines())
            .filter_map(|tid| tid.parse().ok())
            .filter(|&tid| tid != 0)
            .collect()
    }
}

/// The cgroups that some names mean, whenever those are made.
#[derive(Clone, Debug)]
pub(crate) struct CgroupNames {
    root: PathBuf,
    paths: Vec<PathBuf>,
    patterns: Vec<Regex>,
}

impl CgroupNames {
    /// Each name is a path below the root, or a regular expression that matches whole paths or last parts.
    /// It also gives the cgroups that there are now, and fails if a name has none.
    pub(crate) fn find(names: &[String]) -> Result<(Self, Vec<Cgroup>)> {
        let mut all = Self { root: hierarchy()?, paths: Vec::new(), patterns: Vec::new() };
        let mut paths = Vec::new();
        for name in names {
            paths.extend(all.add(name)?);
        }
        // An event on a cgroup covers those below it, which would otherwise count twice.
        paths.sort();
        paths.dedup_by(|inner, outer| inner.starts_with(outer));
        let open = |path: PathBuf| {
            Cgroup::open(path.clone())
                .map_err(|cause| Error::io(format!("open {}", path.display()), cause))
        };
        Ok((all, paths.into_iter().map(open).collect::<Result<_>>()?))
    }

    fn add(&mut self, name: &str) -> Result<Vec<PathBuf>> {
        let root = &self.root;
        let name = name.strip_prefix(&*root.to_string_lossy()).unwrap_or(name).trim_matches('/');
        if root.join(name).is_dir() {
            self.paths.push(root.join(name));
            return Ok(vec![root.join(name)]);
        }
        let pattern = Regex::new(&format!("(?:^|/)(?:{name})$")).map_err(|cause| {
            Error::usage(format!("'{name}' is neither a cgroup nor a regular expression: {cause}"))
        })?;
        let all = subtree(root);
        let all: Vec<&str> = all.iter().filter_map(|path| self.below_root(path)).collect();
        let found = all.iter().filter(|path| pattern.is_match(path));
        let found: Vec<_> = found.map(|path| root.join(path)).collect();
        if found.is_empty() {
            let hint = nearest(name, all).map(|near| format!("; did you mean '{near}'?"));
            let (root, hint) = (root.display(), hint.unwrap_or_default());
            let message = format!("no cgroup under {root} matches '{name}'{hint}");
            return Err(Error::new(ErrorKind::NoTarget, message));
        }
        self.patterns.push(pattern);
        Ok(found)
    }

    fn below_root<'a>(&self, path: &'a Path) -> Option<&'a str> {
        path.strip_prefix(&self.root).ok()?.to_str().filter(|path| !path.is_empty())
    }

    fn matches(&self, path: &Path) -> bool {
        let fits = |path| self.patterns.iter().any(|pattern| pattern.is_match(path));
        self.paths.iter().any(|named| named == path) || self.below_root(path).is_some_and(fits)
    }

    /// Whether a cgroup below this one could match.
    fn may_hold(&self, path: &Path) -> bool {
        !self.patterns.is_empty() || self.paths.iter().any(|named| named.starts_with(path))
    }
}

/// The version 1 hierarchy that has the `perf_event` controller, or else version 2, which has it implicitly.
fn hierarchy() -> Result<PathBuf> {
    let mounts = perfscope_base::proc::mounts()
        .map_err(|cause| Error::io("read /proc/self/mounts", cause))?;
    let of_type = |wanted| mounts.iter().filter(move |(mount, _)| mount.fs_vfstype == wanted);
    let mut first =
        of_type("cgroup").filter(|(mount, _)| mount.fs_mntops.contains_key("perf_event"));
    first.next().or_else(|| of_type("cgroup2").next()).map(|(_, place)| place.clone()).ok_or_else(
        || {
            Error::new(
                ErrorKind::Unsupported,
                "no cgroup hierarchy is mounted; run `mount -t cgroup2 none /sys/fs/cgroup`",
            )
        },
    )
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

fn subtree(root: &Path) -> Vec<PathBuf> {
    let mut folders = vec![root.to_owned()];
    let mut next = 0;
    while let Some(below) = folders.get(next).map(|folder| children(folder)) {
        folders.extend(below);
        next += 1;
    }
    folders
}
