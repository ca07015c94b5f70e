//! The Debian, Python and conda-forge packages named in `xtask/packages`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use perfscope_testkit::{files_in, need};

use crate::places;
use crate::process::{Checked, cargo};

/// Installs whatever is missing.
pub(crate) fn install() -> Result<()> {
    install_debian(&entries("txt")?)?;
    install_python(&entries("pip.txt")?)?;
    install_conda(&entries("conda.txt")?)?;
    entries("runtimes.txt")?.iter().try_for_each(|spec| install_runtime(spec))
}

/// `PATH`, with the virtual environment first and conda-forge's programs last, where they exist.
pub(crate) fn search_path() -> Result<OsString> {
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let programs =
        |name: &str| anyhow::Ok(Some(places::cache(name)?.join("bin")).filter(|bin| bin.exists()));
    let folders = programs("venv")?.into_iter().chain(std::env::split_paths(&inherited));
    Ok(std::env::join_paths(folders.chain(programs("conda/prefix")?))?)
}

/// A program from crates.io, as `NAME` or `NAME@VERSION`. It is built once, unless it is on `PATH`.
pub(crate) fn cargo_tool(package: &str) -> Result<PathBuf> {
    let name = package.split('@').next().unwrap_or(package);
    if let Some(program) = need::which(name) {
        return Ok(program);
    }
    let root = places::cached_folder(package, |root| {
        eprintln!("installing {package} into {}", root.display());
        let mut install = cargo();
        install.env("CARGO_PROFILE_DEV_DEBUG", "0").env("CARGO_INCREMENTAL", "0");
        install
            .args(["install", "--quiet", "--debug", "--locked", package, "--root"])
            .arg(root)
            .run()
    })?;
    Ok(root.join("bin").join(name))
}

/// Refreshes apt's lists.
pub(crate) fn update_lists() -> Result<()> {
    apt_get().arg("update").run()
}

/// The names in all lists called `DOMAIN.extension`.
fn entries(extension: &str) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for list in files_in(places::workspace().join("xtask/packages")) {
        let file = list.file_name().unwrap_or_default().to_string_lossy();
        if file.split_once('.').is_some_and(|(_, rest)| rest == extension) {
            names.extend(parse_list(&fs::read_to_string(&list)?).map(String::from));
        }
    }
    Ok(names)
}

fn parse_list(text: &str) -> impl Iterator<Item = &str> {
    text.lines()
        .filter_map(|line| line.split('#').next())
        .map(str::trim)
        .filter(|name| !name.is_empty())
}

fn apt_get() -> Command {
    let mut command = Command::new(if need::root().is_ok() { "env" } else { "sudo" });
    command.args([
        "DEBIAN_FRONTEND=noninteractive",
        "apt-get",
        "-qq",
        "-y",
        "-o",
        "DPkg::Lock::Timeout=300",
    ]);
    command
}

fn install_debian(wanted: &BTreeSet<String>) -> Result<()> {
    let known =
        Command::new("dpkg-query").args(["-W", "-f", "${db:Status-Status} ${Package}\n"]).read();
    let known = known.context("installing packages needs Debian 12")?;
    let installed: BTreeSet<_> =
        known.lines().filter_map(|line| line.strip_prefix("installed ")).collect();
    let missing: Vec<_> =
        wanted.iter().map(String::as_str).filter(|name| !installed.contains(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("installing {}", missing.join(" "));
    update_lists()?;
    apt_get().args(["install", "--no-install-recommends"]).args(missing).read().map(drop)
}

fn install_python(wanted: &BTreeSet<String>) -> Result<()> {
    // Debian's interpreter and its packages, so that the environment adds to what apt installed.
    let venv = places::cached_folder("venv", |folder| {
        Command::new("/usr/bin/python3")
            .args(["-m", "venv", "--system-site-packages"])
            .arg(folder)
            .run()
    })?;
    let _lock = places::lock("venv")?;
    let installed = venv.join(format!("installed-{}", places::fingerprint(wanted)));
    if !installed.exists() {
        eprintln!("installing Python packages into {}", venv.display());
        Command::new(venv.join("bin/python3"))
            .args(["-m", "pip", "install", "--quiet"])
            .args(wanted)
            .run()?;
        fs::write(installed, "")?;
    }
    Ok(())
}

fn install_conda(wanted: &BTreeSet<String>) -> Result<()> {
    let _lock = places::lock("conda")?;
    let folder = places::cache("conda")?;
    let installed = folder.join(format!("installed-{}", places::fingerprint(wanted)));
    if wanted.is_empty() || installed.exists() {
        return Ok(());
    }
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    create_conda_prefix(
        &folder.join("prefix"),
        &Vec::from_iter(wanted.iter().map(String::as_str)),
    )?;
    Ok(fs::write(installed, "")?)
}

/// Each version of a language's runtime has a folder of its own, which is not on `PATH`.
fn install_runtime(spec: &str) -> Result<()> {
    let create = |folder: &Path| create_conda_prefix(&folder.join("prefix"), &[spec]);
    places::cached_folder(&spec.replace('=', "-"), create).map(drop)
}

fn create_conda_prefix(prefix: &Path, wanted: &[&str]) -> Result<()> {
    let names = wanted.join(" ");
    let micromamba = need::which("micromamba")
        .with_context(|| format!("{names} comes from conda-forge: put micromamba on PATH"))?;
    eprintln!("installing {names} into {}", prefix.display());
    Command::new(micromamba)
        .args([
            "create",
            "--quiet",
            "--yes",
            "--override-channels",
            "--channel",
            "conda-forge",
            "--prefix",
        ])
        .arg(prefix)
        .args(wanted)
        .run()
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_allow_comments_and_empty_lines() {
        let names: Vec<_> = super::parse_list("# why\nzstd\n\n  gdb  # because\n").collect();
        assert_eq!(names, ["zstd", "gdb"]);
    }
}
