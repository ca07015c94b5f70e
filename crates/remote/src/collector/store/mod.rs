//! All that a collector keeps. Each object appears whole or not at all, and is durable once written.
//!
//! ```text
//! layout                                 the version of what follows
//! v1/files/ID/KINDS                      an ELF file, such as 4f1c.../code-symbols-dwarf
//! v1/files/ID/claim.KINDS.N              who is uploading that
//! v1/files/ID/used                       when an agent last asked about the build
//! v1/profiles/HOUR/HOST/END-RUN-NUMBER   a PackedProfile; HOST is a hash of the name
//! v1/hosts/HOST                          a Host
//! v1/tasks/ID                            a Task
//! ```
//!
//! Every part of a path is a number, a hash or a [`FileId`](crate::file_key::FileId).

mod files;
mod fleet;
mod profiles;
mod retention;
#[cfg(feature = "s3")]
mod s3;

use std::fs::File;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use perfscope_base::files::{Readers, create_folder};
use perfscope_core::{Error, ErrorKind, Result};

pub(super) use self::files::{Claim, path_of};
use super::CollectorOptions;

const LAYOUT: &str = "perfscope collector store 1\n";

pub(super) struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Where the objects are, if on this machine.
    folder: Option<PathBuf>,
    /// Where files that have no name yet are made.
    scratch: PathBuf,
    remembered: fleet::Remembered,
}

fn failed(cause: object_store::Error) -> Error {
    Error::new(ErrorKind::Io, format!("the store failed: {cause}"))
}

fn modified_ns(object: &ObjectMeta) -> u64 {
    crate::moment::unix_ns(object.last_modified.into())
}

fn name_of(path: &Path) -> &str {
    path.filename().unwrap_or_default()
}

impl Store {
    pub(super) async fn open(options: &CollectorOptions) -> Result<Self> {
        let place = &options.store;
        let store = match place.to_str().and_then(|place| place.split_once("://")) {
            #[cfg(feature = "s3")]
            Some(("s3", bucket)) => Self {
                objects: s3::connect(bucket, options)?,
                folder: None,
                scratch: options.scratch.clone().unwrap_or_else(std::env::temp_dir),
                remembered: Default::default(),
            },
            Some((scheme, _)) => {
                return Err(Error::usage(format!(
                    "this build keeps no store in {scheme}://; give a folder{}",
                    if cfg!(feature = "s3") { " or s3://BUCKET/PREFIX" } else { "" }
                )));
            }
            None if options.s3_endpoint.is_some()
                || options.s3_instance_role
                || options.scratch.is_some() =>
            {
                return Err(Error::usage(
                    "--s3-endpoint, --s3-instance-role and --scratch apply only to a store in s3://",
                ));
            }
            None => Self::in_folder(place)?,
        };
        store.check_layout().await.map_err(|error| error.about(place.display()))?;
        store.scratch_file()?;
        Ok(store)
    }

    fn in_folder(folder: &std::path::Path) -> Result<Self> {
        let contents = folder.join("v1");
        let folder = create_folder(&contents, Readers::Owner)
            .and_then(|()| shut_out_others(&contents))
            .and_then(|()| folder.canonicalize())
            .map_err(|cause| Error::io(format!("make the store {}", folder.display()), cause))?;
        let objects = LocalFileSystem::new_with_prefix(&folder).map_err(failed)?.with_fsync(true);
        Ok(Self {
            objects: Arc::new(objects),
            scratch: folder.clone(),
            folder: Some(folder),
            remembered: Default::default(),
        })
    }

    /// Marks a new store, and refuses one of another version.
    async fn check_layout(&self) -> Result<()> {
        match self.read(&"layout".into()).await? {
            None => self.write(&"layout".into(), LAYOUT.into()).await,
            Some(layout) if layout == LAYOUT => Ok(()),
            Some(layout) => Err(Error::input(format!(
                "its file 'layout' says '{}', and this collector reads '{}'; use a newer perfscope or another store",
                layout[..layout.len().min(60)].trim_ascii().escape_ascii(),
                LAYOUT.trim()
            ))),
        }
    }

    /// Whether the store answers.
    pub(super) async fn check_health(&self) -> Result<()> {
        self.objects.head(&"layout".into()).await.map(drop).map_err(failed)
    }

    /// A file with no name, of which a crash leaves nothing.
    pub(super) fn scratch_file(&self) -> Result<File> {
        use rustix::fs::{Mode, OFlags};
        // That of `tempfile` cannot be relied on to be given a name later.
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        rustix::fs::open(&self.scratch, flags, Mode::from_raw_mode(0o600))
            .map(File::from)
            .or_else(|_| tempfile::tempfile_in(&self.scratch))
            .map_err(|cause| Error::io(format!("make a file in {}", self.scratch.display()), cause))
    }

    pub(super) async fn read(&self, path: &Path) -> Result<Option<Bytes>> {
        match async { self.objects.get(path).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            outcome => outcome.map(Some).map_err(failed),
        }
    }

    async fn write(&self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        self.objects.put(path, bytes.into()).await.map(drop).map_err(failed)
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        match self.objects.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome.map_err(failed),
        }
    }

    async fn list(&self, folder: &Path) -> Result<Vec<ObjectMeta>> {
        self.objects.list(Some(folder)).try_collect().await.map_err(failed)
    }

    async fn folders_in(&self, folder: &Path) -> Result<Vec<Path>> {
        let listed = self.objects.list_with_delimiter(Some(folder)).await;
        listed.map(|listed| listed.common_prefixes).map_err(failed)
    }
}

/// The folder that the user gave may be open to all, and what is in this one has the umask's modes.
fn shut_out_others(folder: &std::path::Path) -> io::Result<()> {
    let mode = folder.metadata()?.permissions().mode();
    if mode & 0o007 == 0 {
        return Ok(());
    }
    match std::fs::set_permissions(folder, PermissionsExt::from_mode(mode & !0o007)) {
        // Its owner has chosen, or the file system has no modes.
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        outcome => outcome,
    }
}

fn host_part(name: &str) -> String {
    crate::token::sha256_hex(name.as_bytes())[..32].into()
}
