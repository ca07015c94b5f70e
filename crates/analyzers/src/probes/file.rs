//! Finding a program or library by name, and naming it to the kernel.

use std::env;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use perfscope_core::{Error, Result};

/// The file that `name` means: a path, a program on `PATH`, or a library such as `libc`.
pub(super) fn find(name: &str) -> Result<PathBuf> {
    if name.contains('/') || Path::new(name).is_file() {
        // Links are left alone: /proc/PID/root leads into a container only while it is unresolved.
        return std::path::absolute(name).map_err(|cause| Error::io(format!("find {name}"), cause));
    }
    let mut programs = folders_in("PATH").into_iter().map(|folder| folder.join(name));
    programs.find(|path| path.is_file()).or_else(|| library(name)).ok_or_else(|| {
        Error::usage(format!("there is no program or library '{name}'; give its path"))
    })
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    let folders = env::var_os(variable).map(|list| env::split_paths(&list).collect::<Vec<_>>());
    folders.unwrap_or_default().into_iter().filter(|folder| folder.is_absolute()).collect()
}

fn library(name: &str) -> Option<PathBuf> {
    let stem = if name.starts_with("lib") { name.to_owned() } else { format!("lib{name}") };
    let versioned = if stem.contains(".so") { format!("{stem}.") } else { format!("{stem}.so.") };
    let mut folders = folders_in("LD_LIBRARY_PATH");
    // The folder of our own C library is the one for this architecture.
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let libc = maps.split_ascii_whitespace().find(|word| word.contains("/libc.so"));
    folders.extend(libc.and_then(|path| Path::new(path).parent()).map(Path::to_owned));
    folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());
    folders.extend(["/usr/local/lib", "/usr/lib64", "/lib64", "/usr/lib", "/lib"].map(Into::into));
    folders.iter().find_map(|folder| {
        let names = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.file_name());
        // `libc.so` is a linker script, so a numbered name comes first.
        let numbered = names.filter(|file| file.to_string_lossy().starts_with(&versioned)).max();
        let plain = [stem.clone(), format!("{stem}.so")].map(Into::into);
        numbered.into_iter().chain(plain).map(|file| folder.join(file)).find(|path| path.is_file())
    })
}

/// A path that the kernel can parse. It holds for as long as this lives.
#[derive(Debug)]
pub(super) struct KernelPath {
    pub(super) text: String,
    _open: Option<File>,
}

impl KernelPath {
    /// The kernel splits a definition at spaces, so such a path goes by its descriptor.
    pub(super) fn new(path: &Path) -> Result<Self> {
        let is_plain = |text: &&str| text.bytes().all(|b| b.is_ascii_graphic() && b != b'#');
        if let Some(text) = path.to_str().filter(is_plain) {
            return Ok(Self { text: text.into(), _open: None });
        }
        let file = File::open(path)
            .map_err(|cause| Error::io(format!("open {}", path.display()), cause))?;
        Ok(Self { text: format!("/proc/self/fd/{}", file.as_raw_fd()), _open: Some(file) })
    }
}
