//! `--snapshot`, the flight recorder of the analyzers that take `--than`.

use std::path::PathBuf;

use perfscope_analyzers::record::FlightRecorder;
use perfscope_analyzers::{Analyzer, Tap};
use perfscope_base::files::is_same;

use super::Shared;
use crate::failure::Failure;
use crate::values::{seconds, size};

#[derive(clap::Args, Default)]
pub(super) struct SnapshotOptions {
    /// Keep recent events in memory, and write them as perf.data when a time passes --than
    #[arg(long, value_name = "FILE", help_heading = "Recordings")]
    snapshot: Option<PathBuf>,
    /// How long before the slow pair the snapshot begins (a bare number is seconds) [default: 2s]
    #[arg(long, value_name = "TIME", requires = "snapshot", value_parser = seconds, help_heading = "Recordings")]
    before: Option<u64>,
    /// The memory for recent events [default: 64M]
    #[arg(long, value_name = "SIZE", requires = "snapshot", value_parser = memory, help_heading = "Recordings")]
    snapshot_size: Option<u64>,
    /// Write up to N snapshots: FILE, FILE.1 ... [default: 1]
    #[arg(long, value_name = "N", requires = "snapshot", value_parser = clap::value_parser!(u64).range(1..), help_heading = "Recordings")]
    snapshot_count: Option<u64>,
}

fn memory(text: &str) -> perfscope_core::Result<u64> {
    match size(text)? {
        bytes if (64 << 10..=64 << 30).contains(&bytes) => Ok(bytes),
        _ => Err(perfscope_core::Error::usage("give a size from 64K to 64G")),
    }
}

impl SnapshotOptions {
    pub(super) fn tap(
        &self,
        analyzer: &dyn Analyzer,
        shared: &Shared,
    ) -> Result<Option<Box<dyn Tap>>, Failure> {
        let Some(path) = &self.snapshot else { return Ok(None) };
        if !analyzer.marks_slow() {
            return Err(Failure::usage(
                "--snapshot is written when a time passes --than; give that to multi-trace, nested-trace, \
                 syscalls, blktrace, kvm-exit, rundelay, task-state or offcpu",
            ));
        }
        let others = [&shared.files.input, &shared.files.record, &shared.output.file];
        if path == "-" || others.into_iter().flatten().any(|other| is_same(path, other)) {
            return Err(Failure::usage("--snapshot needs a file of its own"));
        }
        let recorder =
            self.before.into_iter().fold(FlightRecorder::new(path), FlightRecorder::before_ns);
        let recorder = self.snapshot_size.into_iter().fold(recorder, FlightRecorder::max_bytes);
        Ok(Some(Box::new(
            self.snapshot_count.into_iter().fold(recorder, FlightRecorder::max_files),
        )))
    }
}
