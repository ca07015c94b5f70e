//! The root folders of processes in containers.

use std::collections::VecDeque;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::fs::{Mode, OFlags};

use crate::search::under;

/// Each costs two descriptors, and keeps a dead container's file system mounted.
const MAX_ROOTS: usize = 64;

/// A process's root folder, held open so that it outlives the process.
#[derive(Debug)]
pub(crate) struct Root {
    folder: OwnedFd,
    /// Often a mount of its own, which is cut off from the root when the container ends.
    tmp: Option<OwnedFd>,
    identity: Identity,
}

/// The mount namespace, and the folder's device and inode.
type Identity = (u64, u64, u64);

impl Root {
    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.folder.as_raw_fd()).into()
    }

    /// Our way to a path of the container.
    pub(crate) fn resolve(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("/tmp"), &self.tmp) {
            (Ok(rest), Some(tmp)) => {
                Path::new(&format!("/proc/self/fd/{}", tmp.as_raw_fd())).join(rest)
            }
            _ => under(&self.path(), path),
        }
    }
}

/// The roots seen most recently that are not our own.
#[derive(Default)]
pub(crate) struct Roots {
    own: Option<Identity>,
    held: VecDeque<Arc<Root>>,
}

impl Roots {
    /// Leads nowhere if the process shares our root, or has gone.
    pub(crate) fn of_process(&mut self, pid: u32) -> Weak<Root> {
        self.hold(pid).as_ref().map_or_else(Weak::new, Arc::downgrade)
    }

    fn hold(&mut self, pid: u32) -> Option<Arc<Root>> {
        self.own = self.own.or_else(|| identify("self"));
        let identity = identify(&pid.to_string()).filter(|&identity| Some(identity) != self.own)?;
        let root = match self.held.iter().position(|root| root.identity == identity) {
            Some(index) => self.held.remove(index)?,
            None => {
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                let folder =
                    rustix::fs::open(format!("/proc/{pid}/root"), flags, Mode::empty()).ok()?;
                let tmp =
                    rustix::fs::openat(&folder, "tmp", flags | OFlags::NOFOLLOW, Mode::empty())
                        .ok();
                Arc::new(Root { folder, tmp, identity })
            }
        };
        self.held.push_front(root.clone());
        self.held.truncate(MAX_ROOTS);
        Some(root)
    }

    pub(crate) fn held(&self) -> impl Iterator<Item = &Arc<Root>> {
        self.held.iter()
    }
}

fn identify(process: &str) -> Option<Identity> {
    let folder = fs::metadata(format!("/proc/{process}/root")).ok()?;
    let namespace =
        fs::metadata(format!("/proc/{process}/ns/mnt")).map_or(0, |namespace| namespace.ino());
    Some((namespace, folder.dev(), folder.ino()))
}
