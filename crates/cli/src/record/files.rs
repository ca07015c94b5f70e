//! `--record` and `--input`, which every analyzer takes.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use perfscope_analyzers::Tap;
use perfscope_analyzers::record::Recorder;
use perfscope_base::files::is_same;
use perfscope_core::recording;
use perfscope_core::{Error, Result, Source};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;

pub(crate) use super::progress::with_progress;
use crate::failure::notice;
use crate::values::{seconds, size};

#[derive(Clone, Debug, Default, clap::Args)]
pub(crate) struct FileOptions {
    /// Also keep the events as perf.data; a FILE that is in the way becomes FILE.old
    #[arg(long, value_name = "FILE", help_heading = "Recordings")]
    pub(crate) record: Option<PathBuf>,

    /// Go on in FILE.1, FILE.2 ... at this size, such as 100M; each file is complete
    #[arg(long, value_name = "SIZE", requires = "record", value_parser = size, help_heading = "Recordings")]
    record_size: Option<u64>,

    /// Go on in FILE.1, FILE.2 ... after this long, such as 10m; each file is complete
    #[arg(long, value_name = "TIME", requires = "record", value_parser = seconds, help_heading = "Recordings")]
    record_time: Option<u64>,

    /// Analyze a perf.data, trace.dat or ftrace text file in place of the kernel; - is standard input
    #[arg(long, value_name = "FILE", help_heading = "Recordings")]
    pub(crate) input: Option<PathBuf>,
}

impl FileOptions {
    /// The recording to analyze, if one was named.
    pub(crate) fn input(&self) -> Result<Option<Box<dyn Source>>> {
        let recording = self.input.as_ref().map(recording::open).transpose()?;
        Ok(recording.map(|recording| Box::new(with_progress(recording)) as _))
    }

    /// Refuses to have the results, or the new recording, take the place of a recording.
    pub(crate) fn refuse_overwriting(&self, results: Option<&Path>) -> Result<()> {
        let (input, record) = (self.input.as_deref(), self.record.as_deref());
        for (one, other, names) in [
            (input, record, "--input and --record"),
            (input, results, "--input and -o"),
            (record, results, "--record and -o"),
        ] {
            if one.zip(other).is_some_and(|(one, other)| is_same(one, other)) {
                return Err(Error::usage(format!("{names} name the same file")));
            }
        }
        Ok(())
    }

    /// What keeps the events, if they are to be kept.
    pub(crate) fn tap(&self, quiet: bool) -> Result<Option<Box<dyn Tap>>> {
        let Some(path) = &self.record else { return Ok(None) };
        if path == "-" {
            return Err(Error::usage(
                "--record - would mix the recording with the results; name a file, or use `perfscope record -o -`",
            ));
        }

        let recorder =
            recorder(path, quiet)?.rotate_bytes(self.record_size).rotate_every_ns(self.record_time);
        Ok(Some(Box::new(recorder)))
    }
}

/// What perf reads when no input is named: standard input if that is a pipe, or else `perf.data`.
pub(crate) fn usual_input() -> PathBuf {
    let stdin = rustix::fs::fstat(io::stdin()).map(|about| FileType::from_raw_mode(about.st_mode));
    // ssh and CI give a pipe that nothing is ever written to, so one with no data yields to the file.
    let is_piped =
        stdin == Ok(FileType::Fifo) && (!Path::new("perf.data").exists() || has_data_soon());
    if is_piped { "-" } else { "perf.data" }.into()
}

fn has_data_soon() -> bool {
    let (stdin, patience) = (io::stdin(), Timespec { tv_sec: 2, tv_nsec: 0 });
    let mut waited = [PollFd::new(&stdin, PollFlags::IN)];
    poll(&mut waited, Some(&patience)).is_ok() && waited[0].revents().contains(PollFlags::IN)
}

/// A recorder that tells what it wrote, unless `quiet`. With `-` it takes over standard output.
pub(super) fn recorder(path: &Path, quiet: bool) -> Result<Recorder> {
    let recorder = if path == "-" {
        if io::stdout().is_terminal() {
            return Err(Error::usage(
                "a recording is not for a terminal; pipe it, or name a file with -o",
            ));
        }
        // What a launched command prints must not end up among the records.
        let stream = io::stdout().as_fd().try_clone_to_owned().and_then(|stream| {
            rustix::stdio::dup2_stdout(io::stderr())?;
            Ok(stream)
        });
        let stream = stream.map_err(|cause| Error::io("use standard output", cause))?;
        Recorder::to_stream(stream.into(), "standard output")
    } else {
        Recorder::new(path)
    };
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    Ok(recorder.command_line(words).on_written(move |file| {
        if !quiet {
            let size = HumanBytes(file.bytes);
            notice(format!("wrote {} events ({size}) to {}", file.events, file.name));
        }
    }))
}
