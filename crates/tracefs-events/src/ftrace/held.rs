//! Pages that `extract` has taken from the kernel and not yet saved.
//!
//! The kernel gives a page only by removing it from the buffer. So each goes straight to a file that outlives a
//! failure or a kill, and the next `extract` of that instance begins with what is there.
//!
//! ```text
//! ROOT/BOOT-ID/top/CLOCK.PAGE-SIZE.CPU
//! ROOT/BOOT-ID/instances/NAME/CLOCK.PAGE-SIZE.CPU
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use perfscope_base::files::{self, Readers};

use super::Instance;
use super::output::free_bytes;
use crate::recording::dat::write::Spool;
use crate::{Error, Result};

/// Memory, like the buffer itself, and for what does not fit there a disk.
fn roots() -> [PathBuf; 2] {
    let uid = rustix::process::geteuid().as_raw();
    ["/run/perfscope/extract".into(), format!("/var/tmp/perfscope-extract-{uid}").into()]
}

/// Those that are there, and are nobody else's.
fn present_roots() -> impl Iterator<Item = PathBuf> {
    let is_usable = |root: &PathBuf| files::create_folder(root, Readers::Owner).is_ok();
    roots().into_iter().filter(|root| root.exists()).filter(is_usable)
}

/// The ids in a page mean something only until the machine restarts.
fn boot_id() -> String {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.map_or_else(|_| "unknown".into(), |id| id.trim().into())
}

fn folder_of(root: &Path, instance: &Instance) -> PathBuf {
    match instance.name() {
        "" => root.join(boot_id()).join("top"),
        name => root.join(boot_id()).join("instances").join(name),
    }
}

/// How much waits for the next `extract` of this instance.
pub(crate) fn bytes(instance: &Instance) -> u64 {
    let folders = present_roots().flat_map(|root| fs::read_dir(folder_of(&root, instance)));
    folders.flatten().flatten().flat_map(|file| file.metadata()).map(|about| about.len()).sum()
}

/// Forgets what waits, because it is saved or the buffer has been emptied on purpose.
pub(super) fn discard(instance: &Instance) {
    for root in present_roots() {
        let (folder, boot_id) = (folder_of(&root, instance), boot_id());
        let boots = fs::read_dir(&root).into_iter().flatten().flatten();
        let earlier = boots.filter(|boot| boot.file_name() != *boot_id).map(|boot| boot.path());
        // What cannot be removed is saved once more, which loses nothing.
        earlier.chain([folder.clone()]).for_each(|folder| drop(fs::remove_dir_all(folder)));
        let above = folder.ancestors().take_while(|above| above.starts_with(&root));
        above.for_each(|above| drop(fs::remove_dir(above)));
    }
}

/// The folder for one instance's pages.
pub(super) struct Held(PathBuf);

impl Held {
    /// The one that is there, or else a new one where `bytes` leave half of the room to others.
    pub(super) fn open(instance: &Instance, bytes: u64) -> Result<Self> {
        let mut present = present_roots().map(|root| folder_of(&root, instance));
        if let Some(folder) = present.find(|folder| folder.exists()) {
            return Ok(Self(folder));
        }
        let create = |root: &Path| -> io::Result<Self> {
            files::create_folder(root, Readers::Owner)?;
            if free_bytes(&File::open(root)?) / 2 < bytes {
                return Err(io::ErrorKind::StorageFull.into());
            }
            let folder = folder_of(root, instance);
            files::create_folder(&folder, Readers::Owner).map(|()| Self(folder))
        };
        let [memory, disk] = roots();
        create(&memory)
            .or_else(|_| create(&disk))
            .map_err(|cause| Error::io("hold the events in", &disk, cause))
    }

    /// One CPU's file, to be added to. A page that a kill has cut short is left out.
    pub(super) fn spool(&self, clock: &str, page_size: usize, cpu: u32) -> Result<Spool> {
        let path = self.0.join(format!("{clock}.{page_size}.{cpu}"));
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let spool = opened.and_then(|file| {
            let size = file.metadata()?.len();
            Ok(Spool { cpu, file, size: size - size % page_size as u64 })
        });
        spool.map_err(|cause| self.failure(cause))
    }

    pub(super) fn failure(&self, cause: io::Error) -> Error {
        Error::io("hold the events in", &self.0, cause)
    }
}
