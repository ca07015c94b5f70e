//! The folder that `perf record --threads` writes.
//!
//! Its file `data` is a perf.data that describes the run. Each `data.N` holds the bare records of one ring, with a
//! compressed stream of its own and no rounds.

use std::collections::VecDeque;
use std::fs::File;
use std::io;

use rustix::fs::{Dir, Mode, OFlags};

use crate::live::wiring::raise_descriptor_limit;
use crate::{Error, Result};

/// Two rings for each of the most CPUs that Linux runs on.
const MAX_PARTS: usize = 16_384;

#[derive(Debug)]
pub(super) struct Part {
    pub(super) name: String,
    pub(super) file: File,
    pub(super) len: u64,
}

/// The rings' files. They are read one after another, and the sorter merges them.
#[derive(Debug, Default)]
pub(crate) struct Parts {
    pub(super) waiting: VecDeque<Part>,
    /// Those that have been gone through, `data` first. Runs that wait in the sorter point into them.
    pub(super) earlier: Vec<File>,
    pub(super) earlier_bytes: u64,
    /// That of the one being read, unless it is `data`.
    pub(super) name: Option<String>,
}

impl Parts {
    /// Gives the file `data` too.
    pub(crate) fn open(folder: &File) -> Result<(File, Self)> {
        let head = open_in(folder, "data".into()).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::input(
                "it is a folder, and lacks the file `data` that `perf record --threads` writes",
            ),
            _ => Error::io("open its file `data`", cause),
        })?;
        let mut names = Vec::new();
        let unlisted = |cause: rustix::io::Errno| Error::io("list its files", cause);
        for entry in Dir::read_from(folder).map_err(unlisted)? {
            let name = entry.map_err(unlisted)?.file_name().to_string_lossy().into_owned();
            let number = name.strip_prefix("data.").and_then(|digits| digits.parse::<u32>().ok());
            names.extend(number.map(|number| (number, name)));
            if names.len() > MAX_PARTS {
                return Err(Error::input(format!("it has more than {MAX_PARTS} files of records")));
            }
        }
        names.sort();
        raise_descriptor_limit();
        let mut waiting = VecDeque::new();
        for (expected, (number, name)) in (0u32..).zip(names) {
            if number != expected {
                return Err(Error::input(format!(
                    "it lacks data.{expected}, and so a CPU's records"
                )));
            }
            let what = format!("open its file {name}");
            waiting.push_back(open_in(folder, name).map_err(|cause| Error::io(what, cause))?);
        }
        Ok((head.file, Self { waiting, ..Self::default() }))
    }

    /// The size of those not yet begun.
    pub(crate) fn waiting_bytes(&self) -> u64 {
        self.waiting.iter().fold(0, |sum, part| sum.saturating_add(part.len))
    }

    /// Whether the records come from several files.
    pub(super) fn are_several(&self) -> bool {
        !self.waiting.is_empty() || !self.earlier.is_empty()
    }

    /// Says which file `error` is about.
    pub(super) fn locate(&self, error: Error) -> Error {
        match &self.name {
            Some(name) => error.about(name),
            None => error,
        }
    }
}

fn open_in(folder: &File, name: String) -> io::Result<Part> {
    // Opening a FIFO would wait for its writer.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(folder, name.as_str(), flags, Mode::empty())?);
    let about = file.metadata()?;
    match about.is_file() {
        true => Ok(Part { name, file, len: about.len() }),
        false => Err(io::Error::other("it is not a regular file")),
    }
}
