//! `cargo xtask semver`: the libraries' interfaces against those of the last release.

use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use perfscope_testkit::files_in;

use super::changelog::Named;
use super::interface::Interface;
use super::{LIBRARIES, VERSION, checker, git};
use crate::artifacts::Artifacts;
use crate::process::{Checked, cargo};
use crate::{docs, places};

/// The last release is the last commit that changed this file.
const MARK: &str = ".ci/released";
/// The interface of the last release.
const LISTING: &str = ".ci/interface.txt";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run cargo-semver-checks too, which takes ten minutes to build and longer to run
    #[arg(long)]
    full: bool,
    /// Keep today's interface as that of the release
    #[arg(long, conflicts_with = "full")]
    save: bool,
    /// Read rustdoc's JSON from this folder, and do not make it
    #[arg(long, value_name = "DIR")]
    json: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let json = options.json.clone().map_or_else(docs::as_json, Ok)?;
    if options.save {
        let head = format!("# The interface of {VERSION}, written by `cargo xtask semver --save`.");
        let listing = format!("{head}\n{}", interface(&json)?);
        return Ok(fs::write(places::workspace().join(LISTING), listing)?);
    }
    let build = ["test", "--workspace", "--all-features", "--no-run", "--quiet"];
    print!("{}", check(&json, &Artifacts::of(cargo().args(build))?)?);
    if options.full {
        checker::run(&last_release()?, &interface(&json)?, &named()?)?;
    }
    Ok(())
}

fn interface(json: &Path) -> Result<Interface> {
    Interface::from_rustdoc(json, &LIBRARIES.map(|(name, _)| name.replace('-', "_")))
}

fn named() -> Result<Named> {
    Ok(Named::in_changelog(&fs::read_to_string(places::workspace().join("CHANGELOG.md"))?))
}

/// Fails on a break that the changelog does not name. Returns what it has found.
pub(crate) fn check(json: &Path, artifacts: &Artifacts) -> Result<String> {
    let old = Interface::parse(&fs::read_to_string(places::workspace().join(LISTING))?);
    let (new, named) = (interface(json)?, named()?);
    let (mut text, mut unnamed) = (String::new(), String::new());
    for found in old.broken_by(&new) {
        match named.has(found.path, found.member) {
            true => writeln!(text, "in the changelog: {found}")?,
            false => writeln!(unnamed, "{found}")?,
        }
    }
    let kept: Vec<_> = old.paths().filter(|path| new.has(path)).collect();
    match compile_old_programs(&kept, artifacts) {
        Ok(examples) => writeln!(
            text,
            "{} paths and {examples} examples of the last release compile",
            kept.len()
        )?,
        Err(error) => writeln!(unnamed, "a program of the last release fails: {error:#}")?,
    }
    ensure!(unnamed.is_empty(), "{unnamed}Mend each break, or name its item in CHANGELOG.md.");
    Ok(text)
}

/// Imports each path, and checks the last release's examples unchanged. Returns how many those are.
fn compile_old_programs(paths: &[&str], artifacts: &Artifacts) -> Result<usize> {
    let folder = tempfile::tempdir()?;
    let [archive, file] = ["examples.tar", "old.rs"].map(|name| folder.path().join(name));
    git(&["archive", "-o", &archive.to_string_lossy(), &last_release()?, "examples"])?;
    Command::new("tar").current_dir(&folder).arg("-xf").arg(archive).read()?;
    let mut examples = files_in(folder.path().join("examples"));
    examples.retain(|file| file.extension().is_some_and(|extension| extension == "rs"));

    let mut source = String::new();
    paths.iter().try_for_each(|path| writeln!(source, "use {path} as _;"))?;
    for (number, example) in examples.iter().enumerate() {
        writeln!(source, "#[path = {example:?}] mod example_{number};")?;
    }
    fs::write(&file, source)?;
    let mut rustc = artifacts.rustc(folder.path(), &LIBRARIES.map(|(name, _)| name))?;
    rustc.args(["--crate-type=lib", "--emit=metadata"]).arg(file).quietly()?;
    Ok(examples.len())
}

fn last_release() -> Result<String> {
    let is_shallow = git(&["rev-parse", "--is-shallow-repository"])? == "true";
    ensure!(
        !is_shallow,
        "the last release cannot be found in a shallow clone; run `git fetch --unshallow`"
    );
    let commit = git(&["log", "-1", "--format=%h", "--", MARK])?;
    ensure!(!commit.is_empty(), "no commit has {MARK}");
    Ok(commit)
}
