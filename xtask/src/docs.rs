//! rustdoc on every library, once: its warnings are errors, and its JSON describes the interfaces.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::places;
use crate::process::{Checked, cargo};

/// It has `CRATE.json` for each library.
pub(crate) fn folder() -> PathBuf {
    places::target().join("interfaces")
}

/// Fills [`folder`] and returns it.
///
/// `cargo doc` would first check every dependency, which the build has compiled already. So Cargo is asked for
/// the doctests, and a stand-in for rustdoc documents each library in their place.
pub(crate) fn as_json() -> Result<PathBuf> {
    let folder = folder();
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut cargo = cargo();
    cargo.env("RUSTDOC", places::workspace().join("xtask/src/rustdoc.sh")).env("JSON_DIR", &folder);
    cargo.args(["test", "--workspace", "--all-features", "--doc", "--quiet", "--no-fail-fast"]);
    cargo.quietly().map(|()| folder)
}
