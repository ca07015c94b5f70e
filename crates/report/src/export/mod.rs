//! Writes results to files that other tools and browsers open.
//!
//! | Extension | Holds | Opens in |
//! |---|---|---|
//! | `.folded` | stacks | any flame graph tool |
//! | `.svg` | a flame graph, or else heat maps | a browser |
//! | `.html` | everything | a browser, offline |
//! | `.pb.gz` | stacks | pprof |
//! | `.json.gz` | stacks, thread timelines, events | Firefox Profiler |
//! | `.pftrace` | timed stacks, thread timelines, events | Perfetto |
//! | `.parquet` | events and tables (cargo feature `parquet`) | DuckDB, pandas |
//!
//! ```
//! use perfscope_report::export::Exporter;
//! use perfscope_report::model::{Frame, Profile, Report, Unit};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("cpu.folded");
//! let mut exporter = Exporter::new(&path)?;
//! let mut profile = Profile::new("cpu", Unit::Samples);
//! profile.add_frames([Frame::new("parse"), Frame::new("main")], 3);
//! exporter.report(&Report::new().with(profile))?;
//! exporter.finish()?;
//! assert_eq!(std::fs::read_to_string(&path)?, "main;parse 3\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod firefox;
mod flame_files;
mod flame_svg;
mod flame_tree;
mod folded;
mod heat_files;
mod heat_svg;
mod html;
mod markup;
#[cfg(feature = "parquet")]
mod parquet;
mod pending_file;
mod perfetto;
mod pictures;
mod pprof;
#[cfg(feature = "prometheus")]
mod prometheus;
mod protobuf;
mod run_notices;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use error::ExportError;
pub use flame_files::FlameGraphFiles;
pub use heat_files::HeatMapFiles;
#[cfg(feature = "prometheus")]
pub use prometheus::{Metrics, PrometheusServer};

use crate::Notice;
use crate::model::{Cell, EventRow, Report, Table};
use pending_file::PendingFile;
use pictures::Pictures;

/// A kind of file that [`Exporter`] writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExportFormat {
    /// `.folded`
    Folded,
    /// `.svg`
    Svg,
    /// `.html`
    Html,
    /// `.pb.gz`
    Pprof,
    /// `.json.gz`
    Firefox,
    /// `.pftrace`
    Perfetto,
    /// `.parquet`
    Parquet,
}

impl ExportFormat {
    /// The format that a file name's extension stands for.
    pub fn of(path: impl AsRef<Path>) -> Result<Self, ExportError> {
        let path = path.as_ref();
        let name = path.as_os_str().as_encoded_bytes().to_ascii_lowercase();
        let known = [
            (".folded", Self::Folded),
            (".svg", Self::Svg),
            (".html", Self::Html),
            (".pb.gz", Self::Pprof),
            (".json.gz", Self::Firefox),
            (".pftrace", Self::Perfetto),
            (".parquet", Self::Parquet),
        ];
        let found = known.into_iter().find(|(extension, _)| name.ends_with(extension.as_bytes()));
        found.map(|(_, format)| format).ok_or_else(|| ExportError::UnknownExtension(path.into()))
    }

    /// Whether the format shows nothing unless stacks are taken.
    pub fn needs_stacks(self) -> bool {
        matches!(self, Self::Folded | Self::Pprof)
    }

    /// Whether the format has a use for [`Profile::add_sample`](crate::model::Profile::add_sample).
    pub fn wants_sample_times(self) -> bool {
        matches!(self, Self::Firefox | Self::Perfetto | Self::Html)
    }

    /// Whether the format draws a [`Timeline`](crate::model::Timeline).
    pub fn wants_timeline(self) -> bool {
        self.wants_sample_times()
    }

    /// Whether the format draws a [`HeatMap`](crate::model::HeatMap).
    pub fn wants_heat_maps(self) -> bool {
        matches!(self, Self::Svg | Self::Html)
    }
}

/// What an export left behind.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Exported {
    /// The files written.
    pub paths: Vec<PathBuf>,
    /// What the files leave out, in sentences for the user.
    pub notices: Vec<Notice>,
}

/// What a format keeps beside the pictures.
enum State {
    Folded,
    Svg,
    Pprof,
    Html(html::Page),
    Firefox(firefox::Markers),
    Perfetto(perfetto::Trace),
    #[cfg(feature = "parquet")]
    Parquet(parquet::Tables),
}

/// Collects the reports and streamed rows of a run, and writes one export at the end.
///
/// The file appears under its name only when it is whole. Dropping the exporter leaves nothing.
pub struct Exporter {
    format: ExportFormat,
    file: PendingFile,
    title: Option<String>,
    pictures: Pictures,
    state: State,
}

impl Exporter {
    /// Chooses the format by the extension. A path that cannot be written fails here, before any
    /// work is spent on it.
    pub fn new(path: impl AsRef<Path>) -> Result<Self, ExportError> {
        let path = path.as_ref();
        let format = ExportFormat::of(path)?;
        let state = match format {
            ExportFormat::Folded => State::Folded,
            ExportFormat::Svg => State::Svg,
            ExportFormat::Pprof => State::Pprof,
            ExportFormat::Html => State::Html(html::Page::default()),
            ExportFormat::Firefox => State::Firefox(firefox::Markers::default()),
            ExportFormat::Perfetto => State::Perfetto(perfetto::Trace::default()),
            #[cfg(feature = "parquet")]
            ExportFormat::Parquet => State::Parquet(parquet::Tables::new(path)),
            #[cfg(not(feature = "parquet"))]
            ExportFormat::Parquet => return Err(ExportError::NoParquet(path.into())),
        };
        let pictures = Pictures::new(format.wants_sample_times());
        Ok(Self { format, file: PendingFile::create(path)?, title: None, pictures, state })
    }

    /// Sets the heading of the page or picture, such as the command line.
    #[must_use]
    pub fn title(mut self, title: impl Into<String>) -> Self {
        self.title = Some(title.into());
        self
    }

    /// The format, which also says what is worth collecting for it.
    pub fn format(&self) -> ExportFormat {
        self.format
    }

    /// Whether profiles should carry the time of each sample.
    pub fn wants_sample_times(&self) -> bool {
        self.format.wants_sample_times()
    }

    /// Takes a report. Profiles, heat maps and timelines add up with earlier ones of their name.
    pub fn report(&mut self, report: &Report) -> Result<(), ExportError> {
        self.pictures.report(report);
        match &mut self.state {
            State::Html(page) => page.report(report),
            #[cfg(feature = "parquet")]
            State::Parquet(tables) => {
                tables.report(report, &self.pictures.notices).map_err(|e| self.file.error(e))?
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes a streamed event. If no report brings a profile, the events' stacks are counted.
    pub fn event(&mut self, event: &EventRow<'_>) -> Result<(), ExportError> {
        match &mut self.state {
            State::Perfetto(trace) => {
                return trace.event(&mut self.file, event).map_err(|e| self.file.error(e));
            }
            #[cfg(feature = "parquet")]
            State::Parquet(tables) => return tables.event(event).map_err(|e| self.file.error(e)),
            State::Html(page) => page.event(event),
            State::Firefox(markers) => markers.event(event),
            State::Folded | State::Svg | State::Pprof => {}
        }
        self.pictures.event(event);
        Ok(())
    }

    /// Takes a streamed row.
    pub fn row(&mut self, schema: &Table, cells: &[Cell<'_>]) -> Result<(), ExportError> {
        match &mut self.state {
            State::Html(page) => page.row(schema, cells),
            #[cfg(feature = "parquet")]
            State::Parquet(tables) => tables.row(schema, cells).map_err(|e| self.file.error(e))?,
            _ => {}
        }
        Ok(())
    }

    /// Takes a notice of the run. Every format but `.folded` has a place for it.
    pub fn notice(&mut self, notice: &Notice) {
        self.pictures.notices.add(notice);
    }

    /// Writes the file. With nothing to show it fails, and a file already there is left alone.
    pub fn finish(self) -> Result<Exported, ExportError> {
        let _span = tracing::info_span!("export", format = ?self.format).entered();
        tracing::debug!("writing");
        let Self { format, mut file, title, pictures, state } = self;
        let (title, mut exported) = (title.as_deref(), Exported::default());
        let profile = pictures.profiles().next();
        let shown = |result: io::Result<()>| result.map(|()| true);
        let written = match (state, profile) {
            (State::Folded, Some(profile)) => shown(folded::write(&mut file, profile, "")),
            (State::Pprof, Some(profile)) => shown(pprof::write(&mut file, profile, &pictures)),
            (State::Svg, Some(profile)) if profile.total() > 0 => shown(
                file.write_all(flame_svg::document(profile, title, &pictures.notices).as_bytes()),
            ),
            (State::Svg, _) if !pictures.heat_maps.is_empty() => {
                shown(file.write_all(
                    heat_svg::document(&pictures.heat_maps, &pictures.notices).as_bytes(),
                ))
            }
            (State::Folded | State::Pprof | State::Svg, _) => Ok(false),
            (State::Html(mut page), _) => {
                pictures.notices.all().iter().for_each(|notice| page.notice(notice));
                page.write(&mut file, title, &pictures)
            }
            (State::Firefox(markers), _) => {
                markers.write(&mut file, title, &pictures, &mut exported.notices)
            }
            (State::Perfetto(trace), _) => {
                trace.finish(&mut file, &pictures, &mut exported.notices)
            }
            #[cfg(feature = "parquet")]
            (State::Parquet(tables), _) => tables.finish(&mut file, &pictures, &mut exported.paths),
        };
        if !written.map_err(|error| file.error(error))? {
            return Err(ExportError::NothingToShow(file.path().into(), needs(format)));
        }
        if !matches!(format, ExportFormat::Html | ExportFormat::Parquet) {
            exported.notices.extend(pictures.only_first_profile_notice());
        }
        for notice in &mut exported.notices {
            *notice = notice.about(file.path().display());
        }
        exported.paths.insert(0, file.publish()?);
        Ok(exported)
    }
}

fn needs(format: ExportFormat) -> &'static str {
    match format {
        ExportFormat::Folded | ExportFormat::Pprof => error::NO_STACKS,
        ExportFormat::Svg => "the run gave neither stacks (-g takes them) nor latencies to draw",
        ExportFormat::Firefox => "the run gave no stacks (-g takes them), events or timeline",
        ExportFormat::Perfetto => "the run gave no events, timeline or samples with times",
        ExportFormat::Html | ExportFormat::Parquet => "the run gave no results",
    }
}

impl std::fmt::Debug for Exporter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Exporter").field("path", &self.file.path()).finish_non_exhaustive()
    }
}
