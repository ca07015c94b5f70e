//! The cgroups that are made and removed during a run.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::{Cgroup, CgroupNames, children};

#[derive(Debug)]
pub(in crate::live) enum Change {
    Made(Cgroup),
    Removed(Cgroup),
    /// It was gone before it could be opened.
    Missed(PathBuf),
}

/// It watches each folder in which a matching cgroup could appear. Those below a match need no watching.
#[derive(Debug)]
pub(crate) struct CgroupWatch {
    names: CgroupNames,
    pub(in crate::live) cgroups: Vec<Cgroup>,
    pub(in crate::live) inotify: Option<OwnedFd>,
    folders: FxHashMap<i32, PathBuf>,
    /// Whether every such folder is watched. The kernel limits a user's watches.
    is_complete: bool,
    changes: Vec<Change>,
}

impl CgroupWatch {
    /// `cgroups` are those that have been opened already.
    pub(crate) fn new(names: CgroupNames, cgroups: Vec<Cgroup>) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let (folders, changes) = Default::default();
        let mut watch = Self { names, cgroups, inotify, folders, is_complete: false, changes };
        watch.search_all();
        watch
    }

    /// What has changed since the last look. Only a `thorough` one finds what is not watched.
    pub(in crate::live) fn look(&mut self, thorough: bool) -> Vec<Change> {
        let (mut buffer, mut heard) = ([MaybeUninit::uninit(); 4096], Vec::new());
        let mut reader = self.inotify.as_ref().map(|fd| inotify::Reader::new(fd, &mut buffer));
        let mut has_overflowed = false;
        while let Some(Ok(event)) = reader.as_mut().map(inotify::Reader::next) {
            has_overflowed |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            } else if let Some((folder, name)) =
                self.folders.get(&event.wd()).zip(event.file_name())
            {
                heard.push((event.events(), folder.join(OsStr::from_bytes(name.to_bytes()))));
            }
        }
        for (what, path) in heard {
            if what.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
                self.search(path);
            } else if !self.drop_removed(&path) && self.names.matches(&path) {
                self.changes.push(Change::Missed(path));
            }
        }
        if has_overflowed || thorough && !self.is_complete {
            self.search_all();
        }
        std::mem::take(&mut self.changes)
    }

    fn search_all(&mut self) {
        let root = self.names.root.clone();
        self.is_complete = true;
        self.drop_removed(&root);
        self.search(root);
    }

    /// Lets go of the cgroups at or below `path` that are no more, and says whether there was one.
    fn drop_removed(&mut self, path: &Path) -> bool {
        let is_removed = |cgroup: &mut Cgroup| cgroup.path.starts_with(path) && !cgroup.exists();
        let before = self.changes.len();
        self.changes.extend(self.cgroups.extract_if(.., is_removed).map(Change::Removed));
        self.changes.len() > before
    }

    fn search(&mut self, path: PathBuf) {
        let mut paths = vec![path];
        while let Some(path) = paths.pop() {
            if self.names.matches(&path) {
                // One that is gone already is told of by the event of its removal.
                if let Ok(cgroup) = Cgroup::open(path)
                    && self.cgroups.iter().all(|known| known.inode != cgroup.inode)
                {
                    self.cgroups.push(cgroup.clone());
                    self.changes.push(Change::Made(cgroup));
                }
            } else if self.names.may_hold(&path) {
                let flags = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
                let flags = flags | WatchFlags::ONLYDIR;
                match self.inotify.as_ref().map(|fd| inotify::add_watch(fd, &path, flags)) {
                    Some(Ok(watch)) => drop(self.folders.insert(watch, path.clone())),
                    Some(Err(rustix::io::Errno::NOENT)) => {}
                    _ => self.is_complete = false,
                }
                paths.extend(children(&path));
            }
        }
    }
}
