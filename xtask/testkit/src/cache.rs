//! Things built once and found again by a hash of what went into them.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Under /var/tmp, because unprivileged runs cannot enter a home folder and guests can see it.
pub(crate) fn root() -> PathBuf {
    if let Some(hosts) = std::env::var_os(crate::host::CACHE_VARIABLE) {
        return hosts.into();
    }
    let uid = rustix::process::geteuid().as_raw();
    let root = PathBuf::from(format!("/var/tmp/perfscope-testkit-{uid}"));
    if fs::create_dir(&root).is_ok() {
        open_to_all(&root);
    }
    let found =
        fs::symlink_metadata(&root).unwrap_or_else(|error| panic!("{}: {error}", root.display()));
    assert!(
        found.is_dir() && found.uid() == uid,
        "{} belongs to another user; remove it",
        root.display()
    );
    root
}

/// The folder for `inputs`, which `fill` makes if it is not there yet. It appears whole or not at all.
pub(crate) fn entry(
    name: &str,
    inputs: impl Hash,
    fill: impl FnOnce(&Path) -> Result<(), String>,
) -> Result<PathBuf, String> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    let root = root();
    let folder = root.join(format!("{name}-{:016x}", hasher.finish()));
    if !folder.exists() {
        let part =
            tempfile::tempdir_in(&root).map_err(|error| format!("{}: {error}", root.display()))?;
        fill(part.path())?;
        open_to_all(part.path());
        // Losing the race to another test is fine: its result is the same.
        if let Err(error) = fs::rename(part.path(), &folder)
            && !folder.exists()
        {
            return Err(format!("{}: {error}", folder.display()));
        }
    }
    Ok(folder)
}

fn open_to_all(folder: &Path) {
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755))
        .expect("set a cache folder's mode");
}
