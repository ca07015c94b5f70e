//! Which of a target's files the PATH of a probe means.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::probes::file::{CodeFile, Root, library_name};

/// A program or library as the user named it.
#[derive(Debug)]
pub(in crate::probes) struct Wanted {
    /// What has that name now: here first, then in the target's containers.
    pub(in crate::probes) files: Vec<CodeFile>,
    /// The paths that mean it, in whatever file system and whatever file was there.
    paths: Vec<PathBuf>,
    /// A name with no folder means every program of that name, or every library.
    program: Option<String>,
    library: Option<String>,
}

impl Wanted {
    pub(in crate::probes) fn new(name: &str, roots: &[Root]) -> Self {
        let mut wanted =
            Self { files: Vec::new(), paths: Vec::new(), program: None, library: None };
        let foreign = roots.iter().filter(|root| **root != Root::Ours);
        let roots = || [&Root::Ours].into_iter().chain(foreign.clone());
        if name.starts_with("/proc/") {
            // Its path in a container may be that of other files in others.
            wanted.files.extend(CodeFile::at(name.as_ref()));
            return wanted;
        } else if name.contains('/') || Path::new(name).is_file() {
            let path = std::path::absolute(name).unwrap_or_else(|_| name.into());
            wanted.files.extend(roots().filter_map(|root| root.file(&path)));
            // The file may be gone, and the links that led to its folder not.
            let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
            wanted.paths.extend(folder.zip(path.file_name()).map(|(folder, it)| folder.join(it)));
            wanted.paths.push(path);
        } else {
            wanted.files.extend(roots().filter_map(|root| root.program(name.as_ref())));
            wanted.program = Some(name.into());
            if wanted.files.is_empty() {
                wanted.files.extend(roots().filter_map(|root| root.library(name)));
                wanted.library = Some(library_name(name));
            }
        }
        wanted.paths.extend(wanted.files.iter().map(|file| file.name.clone()));
        wanted
    }

    pub(in crate::probes) fn is(&self, file: &CodeFile) -> bool {
        self.files.iter().any(|own| own.is(file)) || self.is_named(&file.name)
    }

    pub(in crate::probes) fn is_named(&self, path: &Path) -> bool {
        let name = file_name(path);
        self.paths.iter().any(|own| own == path)
            || self.program.as_ref().is_some_and(|own| own.as_bytes() == name)
            || self.library.as_ref().is_some_and(|own| is_library(name, own.as_bytes()))
    }

    /// Whether a file is called the same in another folder, in another version, or with a suffix such as `.old`.
    pub(in crate::probes) fn resembles(&self, path: &Path) -> bool {
        let name = file_name(path);
        let own = self.paths.iter().chain(self.files.iter().map(|file| &file.name));
        own.map(|own| file_name(own)).any(|own| {
            let is_suffixed = |rest: &[u8]| matches!(rest, [] | [b'.' | b'~', ..]);
            match stem(own) {
                Some(stem) => is_library(name, without_version(stem)),
                None => name.strip_prefix(own).is_some_and(is_suffixed),
            }
        })
    }
}

fn file_name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

/// What comes before `.so`.
fn stem(name: &[u8]) -> Option<&[u8]> {
    let ends = |&at: &usize| matches!(name.get(at + 3), None | Some(b'.'));
    memchr::memmem::find_iter(name, ".so").find(ends).map(|at| &name[..at])
}

/// `libc-2.31` as `libc`.
fn without_version(stem: &[u8]) -> &[u8] {
    let is_version = |text: &[u8]| {
        text.contains(&b'.') && text.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.')
    };
    let dash = stem.iter().rposition(|&byte| byte == b'-');
    dash.filter(|dash| is_version(&stem[dash + 1..])).map_or(stem, |dash| &stem[..dash])
}

/// Whether the file `name` is the library `wanted`, which may come with its `.so` and the start of its version.
fn is_library(name: &[u8], wanted: &[u8]) -> bool {
    let is_musl = name.starts_with(b"ld-musl-") || name.starts_with(b"libc.musl-");
    name.strip_prefix(wanted)
        .is_some_and(|rest| stem(wanted).is_some() && matches!(rest, [] | [b'.', ..]))
        || stem(name).is_some_and(|stem| stem == wanted || without_version(stem) == wanted)
        || is_musl && wanted == b"libc"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_known_by_its_stem_in_every_spelling() {
        for (name, wanted, expected) in [
            ("libc.so.6", "libc", true),
            ("libc-2.31.so", "libc", true),
            ("ld-musl-x86_64.so.1", "libc", true),
            ("libcap.so.2", "libc", false),
            ("libc-client.so.2007e", "libc", false),
            ("libz.so.1.2.13", "libz.so.1", true),
            ("libz.so.12", "libz.so.1", false),
            ("libpcre2-8.so.0", "libpcre2", false),
            ("libpython3.11.so.1.0", "libpython3", false),
        ] {
            assert_eq!(is_library(name.as_bytes(), wanted.as_bytes()), expected, "{name} {wanted}");
        }
    }
}
