//! Debian's kernels and their headers, unpacked into the user's cache and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::process::Checked;
use crate::{packages, places};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Series {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    #[value(name = "6.12-rt")]
    V6_12Rt,
}

impl Series {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
            Self::V6_12Rt => "6.12-rt",
        }
    }

    /// The package of the newest image in the series.
    fn image_package(self) -> Result<String> {
        let meta = match self {
            Self::V6_1 => "linux-image-amd64".to_owned(),
            _ => format!("linux-image-{}-amd64", self.name()),
        };
        let prefix = format!("linux-image-{}.", self.name().trim_end_matches("-rt"));
        let package = dependencies(&meta)?.into_iter().find(|package| package.starts_with(&prefix));
        package.with_context(|| {
            format!("apt has no {} kernel behind {meta}; guests need Debian 12", self.name())
        })
    }
}

pub(super) struct Kernel {
    /// As `uname -r` prints it.
    pub(super) release: String,
    /// The package's files.
    pub(super) tree: PathBuf,
}

impl Kernel {
    pub(super) fn fetch(series: Series) -> Result<Self> {
        let tree = places::cached_folder(&format!("kernel-{}", series.name()), |tree| {
            let attempt = || {
                series
                    .image_package()
                    .and_then(|package| unpack(&[&package], tree).map(|()| package))
            };
            let package =
                attempt().or_else(|_| packages::update_lists().and_then(|()| attempt()))?;
            let release = package.trim_start_matches("linux-image-");
            if !tree.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", tree.join("lib"))?;
            }
            Command::new("busybox").args(["depmod", "-b"]).arg(tree).arg(release).read()?;
            write_index(&tree.join("lib/modules").join(release), &tree.join("index"))?;
            Ok(fs::write(tree.join("release"), release)?)
        })?;
        Ok(Self { release: fs::read_to_string(tree.join("release"))?, tree })
    }

    pub(super) fn image(&self) -> PathBuf {
        self.tree.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub(super) fn modules(&self) -> PathBuf {
        self.tree.join("lib/modules").join(&self.release)
    }

    /// Builds `NAME.ko` for this kernel, once.
    pub(super) fn build_module(&self, name: &str, source: &str) -> Result<PathBuf> {
        let entry = format!("module-{}", places::fingerprint((name, source, &self.release)));
        let folder = places::cached_folder(&entry, |folder| {
            fs::write(folder.join(format!("{name}.c")), source)?;
            fs::write(folder.join("Kbuild"), format!("obj-m := {name}.o\n"))?;
            let mut make = Command::new("make");
            make.arg("-C").arg(self.headers()?).arg(format!("M={}", folder.display()));
            // Type information for a module would need pahole and the kernel's own vmlinux.
            make.args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"]).read().map(drop)
        })?;
        Ok(folder.join(format!("{name}.ko")))
    }

    fn headers(&self) -> Result<PathBuf> {
        let package = format!("linux-headers-{}", self.release);
        let tree = places::cached_folder(&package, |tree| {
            let parts = dependencies(&package).with_context(|| {
                format!(
                    "apt no longer has {package}; remove {} to get the current kernel",
                    self.tree.display()
                )
            })?;
            let is_needed = |part: &&str| {
                part.starts_with("linux-headers-") || part.starts_with("linux-kbuild-")
            };
            let wanted: Vec<_> =
                parts.iter().chain([&package]).map(String::as_str).filter(is_needed).collect();
            unpack(&wanted, tree)?;
            let makefile = tree.join("usr/src").join(&package).join("Makefile");
            let moved = fs::read_to_string(&makefile)?
                .replace("/usr/src", &format!("{}/usr/src", tree.display()));
            Ok(fs::write(makefile, moved)?)
        })?;
        Ok(tree.join("usr/src").join(package))
    }
}

/// Copies modprobe's indexes, with absolute paths, so that they work from another folder.
fn write_index(modules: &Path, index: &Path) -> Result<()> {
    fs::create_dir(index)?;
    for name in ["modules.alias", "modules.builtin", "modules.symbols"] {
        fs::copy(modules.join(name), index.join(name))?;
    }
    let absolute = |line: &str| {
        let files: Vec<_> =
            line.split_whitespace().map(|file| modules.join(file).display().to_string()).collect();
        files.join(" ") + "\n"
    };
    let relative = fs::read_to_string(modules.join("modules.dep"))?;
    Ok(fs::write(index.join("modules.dep"), relative.lines().map(absolute).collect::<String>())?)
}

fn dependencies(package: &str) -> Result<Vec<String>> {
    let listing = Command::new("apt-cache").env("LC_ALL", "C").args(["depends", package]).read()?;
    Ok(listing
        .lines()
        .filter_map(|line| Some(line.split_once("Depends: ")?.1.to_owned()))
        .collect())
}

fn unpack(packages: &[&str], tree: &Path) -> Result<()> {
    eprintln!("xtask: fetching {}", packages.join(" "));
    let downloads = tempfile::tempdir()?;
    Command::new("apt-get")
        .args(["-qq", "download"])
        .args(packages)
        .current_dir(&downloads)
        .read()?;
    for archive in fs::read_dir(&downloads)? {
        Command::new("dpkg-deb").arg("-x").arg(archive?.path()).arg(tree).read()?;
    }
    Ok(())
}
