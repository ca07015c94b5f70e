//! Where a run's results are to go.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use perfscope_base::files::is_same;
use perfscope_core::{Error, Result};

use crate::Gives;
use crate::export::ExportFormat;
use crate::render::Format;

/// The places for results, which [`Outputs`](super::Outputs) opens.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Destinations {
    /// The file for tables and events. `-` is standard output.
    pub results: Option<PathBuf>,
    /// Their format.
    pub format: Format,
    /// Whether text draws each row's histogram.
    pub histograms: bool,
    /// Setting this has the results' file opened again, as a log rotator needs.
    pub reopen: Arc<AtomicBool>,
    /// Files whose extensions name their formats.
    pub exports: Vec<PathBuf>,
    /// Stacks go to `NAME.folded` and `NAME.svg`.
    pub flame_graph: Option<PathBuf>,
    /// Measurements go to `NAME-*.lat`, and a heat map to `NAME.svg`.
    pub heat_map: Option<PathBuf>,
    /// The `[HOST:]PORT` at which tables are served as metrics.
    pub prometheus: Option<String>,
    /// The heading of pictures and pages.
    pub title: Option<String>,
    /// Do not tell of the files that are written.
    pub quiet: bool,
    /// Whether several reports will come, so that a flame graph's stacks are dated.
    pub has_intervals: bool,
    /// Whether events are lost while a slow reader keeps the run waiting. More output is then held for it.
    pub is_live: bool,
}

impl Destinations {
    /// Refuses a file that could only stay empty.
    pub fn refuse_unfillable(&self, gives: Gives) -> Result<()> {
        let exports =
            self.exports.iter().flat_map(|path| Some((path, ExportFormat::of(path).ok()?)));
        let flame_graph = self.flame_graph.iter().filter(|name| !name.as_os_str().is_empty());
        let files = exports.chain(flame_graph.map(|name| (name, ExportFormat::Folded)));
        let heat_map = self.heat_map.iter().filter(|_| !gives.has_heat_points());
        let mut lacks = files
            .filter_map(|(path, format)| Some((path, gives.lack_for(format)?)))
            .chain(heat_map.map(|name| (name, "this run measures nothing for a heat map")));
        lacks.next().map_or(Ok(()), |(path, lack)| {
            Err(Error::usage(format!("{} would stay empty: {lack}", path.display())))
        })
    }

    /// Refuses to write over a recording that is being read or made.
    pub fn spare(&self, recording: &Path) -> Result<()> {
        let results = self.results.iter().map(|path| (path, "-o would empty"));
        let exports = self.exports.iter().map(|path| (path, "--export would replace"));
        let clash = results.chain(exports).find(|(path, _)| is_same(path, recording));
        clash.map_or(Ok(()), |(path, harm)| {
            Err(Error::usage(format!("{harm} the input, {}", path.display())))
        })
    }
}
