//! Finding a program or library by name, and naming it to the kernel.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::executable_mappings;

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

/// The code that a program will have once it starts, with this process's `LD_PRELOAD`.
pub(super) fn of_command(program: &OsStr) -> Result<Vec<PathBuf>> {
    let name = program.to_string_lossy();
    let program = find(&name).ok().filter(|path| path.is_file()).ok_or_else(|| {
        Error::new(ErrorKind::CommandNotFound, format!("{name}: command not found"))
    })?;
    // The loader alone knows its search rules. The program is about to be run in any case.
    let listing = Command::new("ldd").arg(&program).stdin(Stdio::null()).output();
    let listing = listing.map(|output| output.stdout).unwrap_or_default();
    let path = |line: &str| {
        let path = line.split_once(" => ").map_or(line, |(_, path)| path).rsplit_once(" (")?.0;
        std::path::absolute(path.trim()).ok()
    };
    let mut files = vec![program];
    files.extend(String::from_utf8_lossy(&listing).lines().filter_map(path));
    // A script, or a program such as `env`, goes on to start others.
    files.extend(library("libc"));
    Ok(distinct(files))
}

/// The code that running processes or threads have mapped, in whatever container.
pub(super) fn of_tasks(tasks: &[u32]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for &task in tasks {
        let mappings = executable_mappings(task).map_err(|e| Error::new(ErrorKind::NoTarget, e))?;
        // These links lead to the very file that is mapped, even once an upgrade has replaced it.
        files.extend(mappings.iter().filter(|m| m.path().is_absolute()).map(|mapping| {
            let (start, end) = (mapping.start(), mapping.start() + mapping.size());
            PathBuf::from(format!("/proc/{task}/map_files/{start:x}-{end:x}"))
        }));
    }
    Ok(distinct(files))
}

fn distinct(mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut seen = rustc_hash::FxHashSet::default();
    files.retain(|path| path.metadata().is_ok_and(|file| seen.insert((file.dev(), file.ino()))));
    files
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
