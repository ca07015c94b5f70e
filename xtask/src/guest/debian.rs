//! Debian's packages, unpacked and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Checked;
use crate::{packages, places};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Where packages come from.
pub(super) struct Archive {
    /// apt's state for another suite. With none, it is this machine's.
    state: Option<PathBuf>,
}

impl Archive {
    /// The packages that this machine would install.
    pub(super) fn this_machine() -> Result<Self> {
        packages::update_lists().map(|()| Self { state: None })
    }

    /// Another suite of this machine's mirror. apt's own settings and lists stay as they are.
    pub(super) fn suite(name: &str) -> Result<Self> {
        let state = places::cached_folder(&format!("apt-{name}"), |state| {
            let mirror = Self::this_machine()?.mirror()?;
            fs::create_dir_all(state.join("lists/partial"))?;
            let source = format!("deb [signed-by={KEYRING}] {mirror} {name} main\n");
            Ok(fs::write(state.join("sources.list"), source)?)
        })?;
        let (archive, _lock) = (Self { state: Some(state) }, places::lock("apt")?);
        archive.apt("apt-get").args(["-qq", "--error-on=any", "update"]).read()?;
        Ok(archive)
    }

    fn mirror(&self) -> Result<String> {
        let query = ["indextargets", "--format=$(REPO_URI)", "Origin: Debian", "Label: Debian"];
        let mirrors = self.apt("apt-get").args(query).read()?;
        Ok(mirrors
            .lines()
            .next()
            .context("apt has no Debian mirror; guests need Debian 12")?
            .into())
    }

    fn apt(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        apt.env("LC_ALL", "C");
        if let Some(state) = self.state.as_deref().map(Path::display) {
            let settings = [
                format!("Dir::Etc::SourceList={state}/sources.list"),
                format!("Dir::Etc::SourceParts={state}/none"),
                format!("Dir::State::Lists={state}/lists"),
                "Dir::State::Status=/dev/null".to_owned(),
                format!("Dir::Cache={state}"),
                "Acquire::Languages=none".to_owned(),
            ];
            apt.args(settings.iter().flat_map(|setting| ["-o", setting]));
        }
        apt
    }

    pub(super) fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let listing = self.apt("apt-cache").args(["depends", package]).read()?;
        let name = |line: &str| Some(line.split_once("Depends: ")?.1.to_owned());
        Ok(listing.lines().filter_map(name).collect())
    }

    pub(super) fn unpack(&self, packages: &[&str], tree: &Path) -> Result<()> {
        eprintln!("xtask: fetching {}", packages.join(" "));
        let downloads = tempfile::tempdir()?;
        let mut download = self.apt("apt-get");
        download.args(["-qq", "download"]).args(packages).current_dir(&downloads).read()?;
        for archive in fs::read_dir(&downloads)? {
            Command::new("dpkg-deb").arg("-x").arg(archive?.path()).arg(tree).read()?;
        }
        Ok(())
    }
}
