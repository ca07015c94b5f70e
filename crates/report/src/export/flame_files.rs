//! The files of `--flame-graph NAME`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use perfscope_base::files::with_suffix;

use super::pending_file::{PendingFile, create_keeping_old};
use super::pictures::Pictures;
use super::{ExportError, Exported, error, flame_svg, folded};
use crate::Notice;
use crate::model::{EventRow, Profile, Report};

/// Writes `NAME.folded`, where an existing one becomes `NAME.folded.old`, and `NAME.svg`.
///
/// It takes reports and events as an [`Exporter`](super::Exporter) does.
#[derive(Debug)]
pub struct FlameGraphFiles {
    folded_path: PathBuf,
    /// Opened at the first stack, so that a run without any displaces nothing.
    folded: Option<BufWriter<File>>,
    svg: PendingFile,
    title: Option<String>,
    whole: Pictures,
    /// The stacks not yet written, if each period is written with its date.
    period: Option<Pictures>,
    prefix: String,
}

impl FlameGraphFiles {
    /// Fails now if the files could not be written.
    pub fn new(name: impl AsRef<Path>) -> Result<Self, ExportError> {
        let folded_path = with_suffix(name.as_ref(), ".folded");
        PendingFile::create(&folded_path)?;
        Ok(Self {
            folded_path,
            folded: None,
            svg: PendingFile::create(&with_suffix(name.as_ref(), ".svg"))?,
            title: None,
            whole: Pictures::new(false),
            period: None,
            prefix: String::new(),
        })
    }

    /// Appends each report's stacks as it comes, under `YYYY-MM-DD;HH:MM:SS;` from its wall clock,
    /// or else under the end of its span in seconds. The picture still shows the whole run.
    #[must_use]
    pub fn dated(mut self, dated: bool) -> Self {
        self.period = dated.then(|| Pictures::new(false));
        self
    }

    /// Sets the heading of the picture.
    #[must_use]
    pub fn title(mut self, title: impl Into<String>) -> Self {
        self.title = Some(title.into());
        self
    }

    /// Takes a report's profiles.
    pub fn report(&mut self, report: &Report) -> Result<(), ExportError> {
        self.whole.report(report);
        let Some(period) = &mut self.period else { return Ok(()) };
        period.report(report);
        if let Some(wall_clock) = report.wall_clock {
            self.prefix = wall_clock.to_string()[..19].replace(' ', ";") + ";";
        } else if let Some(span) = &report.span {
            self.prefix = format!("{:.3}s;", span.end as f64 / 1e9);
        }
        self.write_period()
    }

    /// Takes a streamed event. If no report brings a profile, the events' stacks are counted.
    pub fn event(&mut self, event: &EventRow<'_>) {
        self.whole.event(event);
        if let Some(period) = &mut self.period {
            period.event(event);
        }
    }

    /// Takes a notice of the run, which the picture shows.
    pub fn notice(&mut self, notice: &Notice) {
        self.whole.notices.add(notice);
    }

    fn write_period(&mut self) -> Result<(), ExportError> {
        let pictures = self.period.as_ref().unwrap_or(&self.whole);
        // Periods must all be of one profile, or their weights would not add up.
        let drawn = self.whole.profiles().next().map(Profile::name);
        if let Some(profile) = pictures.profiles().find(|profile| Some(profile.name()) == drawn) {
            append(&mut self.folded, &self.folded_path, profile, &self.prefix)
                .map_err(|error| ExportError::Write(self.folded_path.clone(), error))?;
        }
        if let Some(period) = &mut self.period {
            period.clear_profiles();
        }
        Ok(())
    }

    /// Writes what is left, and the picture. It fails if there were no stacks.
    pub fn finish(mut self) -> Result<Exported, ExportError> {
        self.write_period()?;
        let Some(profile) = self.whole.profiles().next() else {
            return Err(ExportError::NothingToShow(self.folded_path, error::NO_STACKS));
        };
        let picture = flame_svg::document(profile, self.title.as_deref(), &self.whole.notices);
        self.svg.write_all(picture.as_bytes()).map_err(|error| self.svg.error(error))?;
        let svg = self.svg.publish()?;
        let notice = self.whole.only_first_profile_notice();
        let notices = notice.iter().map(|notice| notice.about(svg.display())).collect();
        Ok(Exported { paths: vec![self.folded_path, svg], notices })
    }
}

fn append(
    file: &mut Option<BufWriter<File>>,
    path: &Path,
    profile: &Profile,
    prefix: &str,
) -> io::Result<()> {
    let file = match file {
        Some(file) => file,
        None => file.insert(create_keeping_old(path)?),
    };
    folded::write(file, profile, prefix)?;
    file.flush()
}
