//! What users get: the packages, the static binary, and the promise that their programs keep building.

mod changelog;
mod checker;
mod credits;
pub(crate) mod dist;
mod interface;
mod outside;
pub(crate) mod package;
pub(crate) mod semver;

use std::process::Command;

use anyhow::{Result, bail};

use crate::process::Checked;
use crate::{packages, places};

/// The published libraries and their folders, each after those that it uses.
const LIBRARIES: [(&str, &str); 9] = [
    ("perfscope-base", "crates/base"),
    ("perfscope-report", "crates/report"),
    ("perfscope-tracefs", "crates/tracefs-events"),
    ("perfscope-symbols", "crates/elf-symbols"),
    ("perfscope-amd-pcm", "crates/amd-pcm"),
    ("perfscope-core", "crates/perf-core"),
    ("perfscope-runtimes", "crates/runtimes"),
    ("perfscope-analyzers", "crates/analyzers"),
    ("perfscope-remote", "crates/remote"),
];
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Licences and bans, and whether a program compiles against the packages.
pub(crate) fn check_packages() -> Result<String> {
    let mut deny = Command::new("cargo-deny");
    deny.current_dir(places::workspace()).env("PATH", packages::search_path()?);
    let allowed = deny.args(["--locked", "check", "licenses", "bans"]).quietly();
    match (allowed, outside::Outside::new()?.check_analyzer()) {
        (Err(one), Err(other)) => bail!("{one:#}\n{other:#}"),
        (one, other) => one.and(other)?,
    }
    Ok("licences and bans hold, and an analyzer compiles against the packages".into())
}

fn git(words: &[&str]) -> Result<String> {
    Ok(Command::new("git").current_dir(places::workspace()).args(words).read()?.trim().into())
}
