//! Finding cgroups by name or pattern, and their members.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::error::nearest;
use crate::{Error, ErrorKind, Result};

/// A cgroup with all below it.
#[derive(Debug)]
pub(crate) struct Cgroup {
    path: PathBuf,
    pub(crate) folder: File,
}

impl Cgroup {
    /// Each name is a path below the root, or a regular expression that matches whole paths or last parts.
    pub(crate) fn find(names: &[String]) -> Result<Vec<Self>> {
        let mut paths = Vec::new();
        for name in names {
            paths.extend(matching(&hierarchy()?, name)?);
        }
        // An event on a cgroup covers those below it, which would otherwise count twice.
        paths.sort();
        paths.dedup_by(|inner, outer| inner.starts_with(outer));
        let open = |path: PathBuf| match File::open(&path) {
            Ok(folder) => Ok(Self { path, folder }),
            Err(cause) => Err(Error::io(format!("open {}", path.display()), cause)),
        };
        paths.into_iter().map(open).collect()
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

/// The version 1 hierarchy that has the `perf_event` controller, or else version 2, which has it implicitly.
fn hierarchy() -> Result<PathBuf> {
    let mounts = fs::read("/proc/self/mounts")
        .map_err(|cause| Error::io("read /proc/self/mounts", cause))?;
    let mounts = String::from_utf8_lossy(&mounts);
    let find = |wanted: &dyn Fn(&str, &str) -> bool| {
        mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, filesystem, options, ..] if wanted(filesystem, options) => {
                Some(PathBuf::from(path))
            }
            _ => None,
        })
    };
    find(&|filesystem, options| {
        filesystem == "cgroup" && options.split(',').any(|option| option == "perf_event")
    })
    .or_else(|| find(&|filesystem, _| filesystem == "cgroup2"))
    .ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "no cgroup hierarchy is mounted; run `mount -t cgroup2 none /sys/fs/cgroup`",
        )
    })
}

fn subtree(root: &Path) -> Vec<PathBuf> {
    let mut folders = vec![root.to_owned()];
    let mut next = 0;
    while let Some(entries) = folders.get(next).map(fs::read_dir) {
        let entries = entries.into_iter().flatten().flatten();
        folders.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
        next += 1;
    }
    folders
}

fn matching(root: &Path, name: &str) -> Result<Vec<PathBuf>> {
    let name = name.strip_prefix(&*root.to_string_lossy()).unwrap_or(name).trim_matches('/');
    if root.join(name).is_dir() {
        return Ok(vec![root.join(name)]);
    }
    let pattern = Regex::new(&format!("(?:^|/)(?:{name})$")).map_err(|cause| {
        Error::usage(format!("'{name}' is neither a cgroup nor a regular expression: {cause}"))
    })?;
    let all: Vec<String> = subtree(root)
        .iter()
        .filter_map(|path| Some(path.strip_prefix(root).ok()?.to_str()?.to_owned()))
        .collect();
    let found: Vec<_> = all
        .iter()
        .filter(|path| !path.is_empty() && pattern.is_match(path))
        .map(|path| root.join(path))
        .collect();
    if found.is_empty() {
        let hint = nearest(name, all.iter().map(String::as_str))
            .map(|near| format!("; did you mean '{near}'?"));
        let message = format!(
            "no cgroup under {} matches '{name}'{}",
            root.display(),
            hint.unwrap_or_default()
        );
        return Err(Error::new(ErrorKind::NoTarget, message));
    }
    Ok(found)
}
