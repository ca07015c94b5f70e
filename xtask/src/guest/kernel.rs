//! Debian's kernels and their headers, unpacked into the user's cache and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::debian::Archive;
use crate::places;
use crate::process::Checked;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Series {
    #[value(name = "5.10")]
    V5_10,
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
            Self::V5_10 => "5.10",
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
            Self::V6_12Rt => "6.12-rt",
        }
    }

    fn archive(self) -> Result<Archive> {
        if self == Self::V5_10 { Archive::suite("bullseye") } else { Archive::this_machine() }
    }

    /// The package of the newest image in the series.
    fn image_package(self, archive: &Archive) -> Result<String> {
        let meta = match self {
            Self::V5_10 | Self::V6_1 => "linux-image-amd64".to_owned(),
            _ => format!("linux-image-{}-amd64", self.name()),
        };
        let prefix = format!("linux-image-{}.", self.name().trim_end_matches("-rt"));
        let package =
            archive.dependencies(&meta)?.into_iter().find(|package| package.starts_with(&prefix));
        package.with_context(|| {
            format!("apt has no {} kernel behind {meta}; guests need Debian 12", self.name())
        })
    }
}

pub(super) struct Kernel {
    series: Series,
    /// As `uname -r` prints it.
    pub(super) release: String,
    /// The package's files.
    pub(super) tree: PathBuf,
}

impl Kernel {
    pub(super) fn fetch(series: Series) -> Result<Self> {
        let tree = places::cached_folder(&format!("kernel-{}", series.name()), |tree| {
            let archive = series.archive()?;
            let package = series.image_package(&archive)?;
            archive.unpack(&[&package], tree)?;
            let release = package.trim_start_matches("linux-image-");
            if !tree.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", tree.join("lib"))?;
            }
            Command::new("busybox").args(["depmod", "-b"]).arg(tree).arg(release).read()?;
            write_index(&tree.join("lib/modules").join(release), &tree.join("index"))?;
            Ok(fs::write(tree.join("release"), release)?)
        })?;
        Ok(Self { series, release: fs::read_to_string(tree.join("release"))?, tree })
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
            // Linux 5.10 would ask for C89.
            fs::write(
                folder.join("Kbuild"),
                format!("obj-m := {name}.o\nccflags-y := -std=gnu11\n"),
            )?;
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
            let archive = self.series.archive()?;
            let parts = archive.dependencies(&package).with_context(|| {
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
            archive.unpack(&wanted, tree)?;
            let edit = |file: &str, old: &str, new: &str| {
                let path = tree.join("usr/src").join(&package).join(file);
                anyhow::Ok(fs::write(&path, fs::read_to_string(&path)?.replace(old, new))?)
            };
            edit("Makefile", "/usr/src", &format!("{}/usr/src", tree.display()))?;
            // Debian 11's compiler is not to be had here.
            if self.series == Series::V5_10 {
                edit(".kernelvariables", "gcc-10", "gcc")?;
            }
            Ok(())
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
