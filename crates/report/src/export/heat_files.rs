//! The files of `--heatmap NAME`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use perfscope_base::files::with_suffix;

use super::pending_file::{PendingFile, create_keeping_old, file_name_part};
use super::run_notices::RunNotices;
use super::{ExportError, Exported, heat_svg};
use crate::Notice;
use crate::model::{HeatMap, Unit};

#[derive(Debug)]
struct Series {
    label: String,
    path: PathBuf,
    file: BufWriter<File>,
    map: HeatMap,
}

/// Streams one `TIMESTAMP_NS VALUE` line for each point to `NAME-SERIES.lat`, and draws every
/// series in `NAME.svg` at the end. An existing `.lat` file gains `.old`.
#[derive(Debug)]
pub struct HeatMapFiles {
    name: PathBuf,
    svg: PendingFile,
    series: Vec<Series>,
    notices: RunNotices,
}

impl HeatMapFiles {
    /// Fails now if the files could not be written.
    pub fn new(name: impl AsRef<Path>) -> Result<Self, ExportError> {
        let name = name.as_ref().to_owned();
        Ok(Self {
            svg: PendingFile::create(&with_suffix(&name, ".svg"))?,
            name,
            series: Vec::new(),
            notices: RunNotices::default(),
        })
    }

    /// Adds a point, with no allocation once its series is known. `series` is `START-END` for a
    /// pair of events, an event's name, or empty for plain `NAME.lat`. `value` is a `u64` or `i64`.
    pub fn point(
        &mut self,
        series: &str,
        unit: Unit,
        time_ns: u64,
        value: impl Into<i128>,
    ) -> Result<(), ExportError> {
        let index = match self.series.iter().position(|known| known.label == series) {
            Some(index) => index,
            None => self.begin(series, unit)?,
        };
        let (series, value) = (&mut self.series[index], value.into());
        let mut digits = itoa::Buffer::new();
        let digits = if value < 0 {
            let value = i64::try_from(value).unwrap_or(i64::MIN);
            series.map.record_signed(time_ns, value);
            digits.format(value)
        } else {
            let value = u64::try_from(value).unwrap_or(u64::MAX);
            series.map.record(time_ns, value);
            digits.format(value)
        };
        [itoa::Buffer::new().format(time_ns), " ", digits, "\n"]
            .iter()
            .try_for_each(|part| series.file.write_all(part.as_bytes()))
            .map_err(|error| series.error(error))
    }

    fn begin(&mut self, label: &str, unit: Unit) -> Result<usize, ExportError> {
        let mut stem =
            if label.is_empty() { String::new() } else { format!("-{}", file_name_part(label)) };
        let path = |stem: &str| with_suffix(&self.name, &format!("{stem}.lat"));
        if self.series.iter().any(|known| known.path == path(&stem)) {
            stem = format!("{stem}.{}", self.series.len());
        }
        let path = path(&stem);
        let file = create_keeping_old(&path).map_err(|e| ExportError::Write(path.clone(), e))?;
        let name = self.name.file_name().unwrap_or_default().to_string_lossy();
        let map = HeatMap::new(if label.is_empty() { &name } else { label }, unit);
        self.series.push(Series { label: label.to_owned(), path, file, map });
        Ok(self.series.len() - 1)
    }

    /// Takes a notice of the run, which the picture shows.
    pub fn notice(&mut self, notice: &Notice) {
        self.notices.add(notice);
    }

    /// Writes out the buffered lines, so that the `.lat` files can be followed.
    pub fn flush(&mut self) -> Result<(), ExportError> {
        self.series.iter_mut().try_for_each(|one| one.file.flush().map_err(|e| one.error(e)))
    }

    /// Writes the picture. It fails if there were no points.
    pub fn finish(mut self) -> Result<Exported, ExportError> {
        self.flush()?;
        if self.series.is_empty() {
            let path = self.svg.path().to_owned();
            return Err(ExportError::NothingToShow(path, "the run measured nothing to draw"));
        }
        let (mut paths, maps): (Vec<_>, Vec<_>) =
            self.series.into_iter().map(|series| (series.path, series.map)).unzip();
        self.svg
            .write_all(heat_svg::document(&maps, &self.notices).as_bytes())
            .map_err(|e| self.svg.error(e))?;
        paths.push(self.svg.publish()?);
        Ok(Exported { paths, notices: Vec::new() })
    }
}

impl Series {
    fn error(&self, error: io::Error) -> ExportError {
        ExportError::Write(self.path.clone(), error)
    }
}
