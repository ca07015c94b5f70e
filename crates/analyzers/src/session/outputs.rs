//! Everything that one run's results go to: the terminal or a file, exports, and Prometheus.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use perfscope_core::{Error, ErrorKind, Notice, Result};

use super::background::BackgroundWriter;
use super::{Console, Destinations};
use crate::export::{ExportError, Exporter, FlameGraphFiles, HeatMapFiles};
#[cfg(feature = "prometheus")]
use crate::export::{Metrics, PrometheusServer};
use crate::render::{Format, Renderer};
use crate::report::{Cell, EventRow, HeatMap, Report, Table, Unit};
use crate::{Output, Wants};

/// How much output may wait for a slow reader. A recording can wait itself, so it needs little.
const LIVE_BACKLOG: usize = 64 << 20;
const RECORDING_BACKLOG: usize = 1 << 20;
/// The most series that get a heat map in an export.
const MAX_HEAT_MAPS: usize = 64;

/// The open [`Destinations`], as one [`Output`]. A slow reader of the results does not hold up the run.
pub struct Outputs {
    console: Box<dyn Console>,
    renderer: Renderer<BackgroundWriter>,
    /// The `-o` file, and whether a signal has asked for it to be opened again.
    reopen: Option<(PathBuf, Arc<AtomicBool>)>,
    backlog: usize,
    exporters: Vec<Exporter>,
    flame_graph: Option<FlameGraphFiles>,
    heat_files: Option<HeatMapFiles>,
    heat_maps: Option<Vec<HeatMap>>,
    undrawn_points: u64,
    #[cfg(feature = "prometheus")]
    prometheus: Option<PrometheusServer>,
    quiet: bool,
    is_terminal: bool,
    has_printed: bool,
    /// Whether the table `summary` is out, which nothing may follow.
    has_summary: bool,
    muted: bool,
}

impl Outputs {
    /// Creates every file up front, so that a bad path is found before the run and not after it.
    pub fn open(to: &Destinations, console: Box<dyn Console>) -> Result<Self> {
        if to.flame_graph.is_some() && to.flame_graph == to.heat_map {
            return Err(Error::usage(
                "--flame-graph and --heatmap both write NAME.svg; give them different names",
            ));
        }
        let title = to.title.as_deref().unwrap_or("perfscope");
        let exporters = to.exports.iter().map(|path| Ok(Exporter::new(path)?.title(title)));
        let exporters: Vec<_> = exported(exporters.collect())?;
        let name = to.flame_graph.as_ref().filter(|name| !name.as_os_str().is_empty());
        let flame_graph = exported(name.map(FlameGraphFiles::new).transpose())?
            .map(|files| files.dated(to.has_intervals).title(title));
        #[cfg(feature = "prometheus")]
        let (mut console, address) = (console, to.prometheus.as_ref());
        #[cfg(feature = "prometheus")]
        let prometheus =
            exported(address.map(|at| PrometheusServer::bind(at, Metrics::new())).transpose())?
                .inspect(|server| {
                    let text = format!("serving http://{}/metrics", server.address());
                    console.tell(&Notice::progress("serving", text));
                });
        if to.prometheus.is_some() && !cfg!(feature = "prometheus") {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "metrics need the feature `prometheus`",
            ));
        }

        let path = to.results.as_deref().unwrap_or(Path::new("/dev/null"));
        let unwritable = |cause| Error::io(format!("write {}", path.display()), cause);
        let file = match path == "-" {
            // Rust's own stdout would split every batch at its last line.
            true => io::stdout().as_fd().try_clone_to_owned().map(File::from),
            false => perfscope_base::files::create(path),
        };
        let file = file.map_err(unwritable)?;
        let is_terminal = file.is_terminal();
        let backlog = if to.is_live { LIVE_BACKLOG } else { RECORDING_BACKLOG };
        let writer = BackgroundWriter::new(file, backlog).map_err(unwritable)?;
        Ok(Self {
            console,
            renderer: Renderer::new(writer, to.format).histograms(to.histograms),
            reopen: (path != "-").then(|| (path.to_owned(), Arc::clone(&to.reopen))),
            backlog,
            heat_maps: exporters
                .iter()
                .any(|exporter| exporter.format().wants_heat_maps())
                .then(Vec::new),
            heat_files: exported(to.heat_map.as_ref().map(HeatMapFiles::new).transpose())?,
            undrawn_points: 0,
            exporters,
            flame_graph,
            #[cfg(feature = "prometheus")]
            prometheus,
            quiet: to.quiet,
            is_terminal,
            has_printed: false,
            has_summary: false,
            muted: to.results.is_none(),
        })
    }

    /// Writes out what is left and finishes the exports. One that fails does not stop the others.
    pub fn close(mut self) -> Result<()> {
        let printed = self.renderer.flush().and_then(|()| self.renderer.get_mut().close());
        if let points @ 1.. = self.undrawn_points {
            let text = format!(
                "an export draws {MAX_HEAT_MAPS} heat maps, so {points} points of further series were left out"
            );
            self.notice(&Notice::new("export_partial", text));
        }
        let heat_maps =
            self.heat_maps.take().into_iter().flatten().fold(Report::new(), Report::with);
        let exported = self
            .exporters
            .into_iter()
            .map(|mut exporter| exporter.report(&heat_maps).and_then(|()| exporter.finish()));
        let outcomes = exported
            .chain(self.flame_graph.map(FlameGraphFiles::finish))
            .chain(self.heat_files.map(HeatMapFiles::finish));
        let mut failures = Vec::new();
        for outcome in outcomes {
            match outcome {
                Ok(exported) => {
                    exported.notices.iter().for_each(|notice| self.console.tell(notice));
                    for path in exported.paths.iter().filter(|_| !self.quiet) {
                        self.console
                            .tell(&Notice::progress("wrote", format!("wrote {}", path.display())));
                    }
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        if !failures.is_empty() {
            return Err(Error::new(ErrorKind::Io, failures.join("; and ")));
        }
        printed.map_err(|cause| Error::io("write the output", cause))
    }

    /// From now on reports and events go to the exports alone, as when something else has the terminal.
    pub fn mute(&mut self) {
        self.muted = true;
    }

    /// Gives what the console has been told to the exports, and to JSON and CSV.
    fn keep_notices(&mut self, latest: Option<&Notice>) {
        for notice in self.console.take_own_notices().iter().chain(latest) {
            self.exporters.iter_mut().for_each(|exporter| exporter.notice(notice));
            self.flame_graph.iter_mut().for_each(|files| files.notice(notice));
            self.heat_files.iter_mut().for_each(|files| files.notice(notice));
            if self.renderer.format() != Format::Text && !self.muted && !self.has_summary {
                // A writer that fails here fails again at the next report.
                let _ = self.renderer.notice(notice);
            }
        }
    }

    fn printed(&mut self, print: impl FnOnce(&mut dyn Output) -> Result<()>) -> Result<()> {
        self.has_printed = true;
        if self.muted { Ok(()) } else { print(&mut self.renderer) }
    }
}

fn exported<T>(outcome: Result<T, ExportError>) -> Result<T> {
    outcome.map_err(|cause| Error::new(ErrorKind::Io, cause))
}

impl Output for Outputs {
    fn report(&mut self, report: &Report) -> Result<()> {
        if self.is_terminal {
            self.console.make_way();
        }
        self.keep_notices(None);
        self.has_summary |= report.table("summary").is_some();
        #[cfg(feature = "prometheus")]
        self.prometheus.iter_mut().for_each(|server| server.report(report));
        exported(self.flame_graph.iter_mut().try_for_each(|files| files.report(report)))?;
        exported(self.exporters.iter_mut().try_for_each(|exporter| exporter.report(report)))?;
        self.printed(|renderer| renderer.report(report))
    }

    fn event(&mut self, event: &EventRow<'_>) -> Result<()> {
        self.flame_graph.iter_mut().for_each(|files| files.event(event));
        exported(self.exporters.iter_mut().try_for_each(|exporter| exporter.event(event)))?;
        self.printed(|renderer| renderer.event(event))
    }

    fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) -> Result<()> {
        exported(self.exporters.iter_mut().try_for_each(|exporter| exporter.row(schema, cells)))?;
        self.printed(|renderer| renderer.row(schema, cells))
    }

    fn line(&mut self, text: &[u8]) -> Result<()> {
        self.printed(|renderer| renderer.line(text))
    }

    fn raw(&mut self, bytes: &[u8]) -> Result<()> {
        self.printed(|renderer| renderer.raw(bytes))
    }

    fn heat_point(&mut self, series: &str, unit: Unit, time_ns: u64, value: i64) -> Result<()> {
        if let Some(maps) = &mut self.heat_maps {
            if maps.len() < MAX_HEAT_MAPS && maps.iter().all(|map| map.name() != series) {
                maps.push(HeatMap::new(series, unit));
            }
            match maps.iter_mut().find(|map| map.name() == series) {
                Some(map) => map.record_signed(time_ns, value),
                None => self.undrawn_points += 1,
            }
        }
        exported(
            self.heat_files
                .iter_mut()
                .try_for_each(|files| files.point(series, unit, time_ns, value)),
        )
    }

    fn notice(&mut self, notice: &Notice) {
        // Nearly every notice qualifies the results, and so is told even by a quiet run.
        if !(self.quiet && notice.code() == "wrote") {
            self.console.tell(notice);
            self.keep_notices(Some(notice));
        }
    }

    fn flush(&mut self) -> Result<()> {
        if let Some((path, _)) =
            self.reopen.as_ref().filter(|(_, asked)| asked.swap(false, Ordering::Relaxed))
        {
            let file = perfscope_base::files::append(path);
            let writer = file.and_then(|file| BackgroundWriter::new(file, self.backlog));
            let replaced = writer.and_then(|writer| self.renderer.replace_writer(writer)?.close());
            replaced.map_err(|cause| Error::io(format!("reopen {}", path.display()), cause))?;
        }
        exported(self.heat_files.iter_mut().try_for_each(HeatMapFiles::flush))?;
        if std::mem::take(&mut self.has_printed) && self.is_terminal {
            self.console.make_way();
        }
        Output::flush(&mut self.renderer)
    }

    fn wants(&self) -> Wants {
        Wants {
            sample_times: self.exporters.iter().any(Exporter::wants_sample_times),
            timeline: self.exporters.iter().any(|exporter| exporter.format().wants_timeline()),
            addresses: self
                .exporters
                .iter()
                .any(|it| it.format() == crate::export::ExportFormat::Pprof),
            heat_points: self.heat_files.is_some() || self.heat_maps.is_some(),
        }
    }
}
