//! What a collector counts, in Prometheus's text format.

use std::sync::atomic::{AtomicU64, Ordering};

use perfscope_base::metrics::{NO_LABELS, Page};
use tonic::Code;

#[derive(Debug, Default)]
pub(super) struct Count(AtomicU64);

impl Count {
    pub(super) fn add(&self, more: u64) {
        self.0.fetch_add(more, Ordering::Relaxed);
    }

    pub(super) fn subtract(&self, less: u64) {
        self.0.fetch_sub(less, Ordering::Relaxed);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    Token,
    Connections,
    Rate,
    Size,
    Invalid,
}

impl Refusal {
    const NAMES: [&str; 5] = ["token", "connections", "rate", "size", "invalid"];

    /// An agent gives up what is refused as `InvalidArgument` or `OutOfRange`, and keeps the rest for later.
    pub(super) fn code(self) -> Code {
        match self {
            Self::Token => Code::Unauthenticated,
            Self::Connections | Self::Rate => Code::ResourceExhausted,
            Self::Size => Code::OutOfRange,
            Self::Invalid => Code::InvalidArgument,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Metrics {
    pub(super) connections: Count,
    pub(super) profiles: Count,
    pub(super) samples: Count,
    pub(super) lost: Count,
    pub(super) dropped: Count,
    pub(super) files: Count,
    pub(super) file_bytes: Count,
    pub(super) queries: Count,
    pub(super) symbol_loads: Count,
    pub(super) downloads: Count,
    pub(super) expired: Count,
    pub(super) failures: Count,
    pub(super) refused: [Count; Refusal::NAMES.len()],
}

impl Metrics {
    pub(super) fn text(&self, agents: usize) -> String {
        let mut page = Page::default();
        for (name, help, value) in [
            ("agents", "Agents heard from lately.", agents as u64),
            ("connections", "Open connections.", self.connections.get()),
            ("profiles_total", "Profiles taken, copies included.", self.profiles.get()),
            ("samples_total", "Samples in those.", self.samples.get()),
            ("lost_samples_total", "Samples that agents say they lost.", self.lost.get()),
            (
                "dropped_profiles_total",
                "Profiles that agents say they dropped.",
                self.dropped.get(),
            ),
            ("files_total", "Files stored.", self.files.get()),
            (
                "file_bytes_total",
                "Bytes of files received, unfinished ones included.",
                self.file_bytes.get(),
            ),
            ("queries_total", "Merges and disassemblies.", self.queries.get()),
            (
                "symbol_loads_total",
                "Builds whose symbols were not in the cache.",
                self.symbol_loads.get(),
            ),
            ("debuginfod_downloads_total", "Files given out by debuginfod.", self.downloads.get()),
            ("expired_objects_total", "Objects removed by retention.", self.expired.get()),
            ("failures_total", "Failures of the store.", self.failures.get()),
        ] {
            let name = format!("perfscope_collector_{name}");
            let begin = if name.ends_with("_total") { Page::counter } else { Page::gauge };
            begin(&mut page, &name, help).value(NO_LABELS, value as f64);
        }
        let mut refusals = page.counter("perfscope_collector_refusals_total", "Calls refused.");
        for (reason, count) in Refusal::NAMES.into_iter().zip(&self.refused) {
            refusals.value([("reason", reason)], count.get() as f64);
        }
        page.finish()
    }
}
