//! The options that say where results go.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use perfscope_analyzers::Gives;
use perfscope_analyzers::export::{ExportError, ExportFormat};
use perfscope_analyzers::render::{Format, printable};
use perfscope_analyzers::session::{Destinations, Outputs};

use crate::failure::Failure;
use crate::notices::Terminal;

#[derive(clap::Args, Default)]
pub(crate) struct OutputOptions {
    /// text, json or csv
    #[arg(long, default_value_t, help_heading = "Output")]
    pub(crate) format: Format,
    /// Write results to this file, which SIGUSR1 reopens
    #[arg(short = 'o', long = "output", value_name = "FILE", help_heading = "Output")]
    pub(crate) file: Option<PathBuf>,
    /// Also write .folded, .svg, .html, .pb.gz, .json.gz, .pftrace or .parquet; repeatable
    #[arg(long, value_name = "FILE", value_parser = export_path, help_heading = "Output")]
    pub(crate) export: Vec<PathBuf>,
    /// Write stacks to NAME.folded and NAME.svg
    #[arg(long, value_name = "NAME", help_heading = "Output")]
    pub(crate) flame_graph: Option<PathBuf>,
    /// Write each measurement to NAME-*.lat, and a heat map to NAME.svg
    #[arg(long, value_name = "NAME", help_heading = "Output")]
    pub(crate) heatmap: Option<PathBuf>,
    /// Draw each row's histogram in text
    #[arg(long, help_heading = "Output")]
    pub(crate) histogram: bool,
    /// Serve the tables as metrics on [HOST:]PORT
    #[arg(long, value_name = "ADDR", help_heading = "Output")]
    pub(crate) prometheus: Option<String>,
    /// Tell what is watched and each loss; twice, every event too
    #[arg(short, long, action = clap::ArgAction::Count, help_heading = "Output")]
    pub(crate) verbose: u8,
    /// Do not tell of the files that are written. What bears on the results is still told
    #[arg(short, long, conflicts_with = "verbose", help_heading = "Output")]
    pub(crate) quiet: bool,
}

fn export_path(text: &str) -> Result<PathBuf, ExportError> {
    ExportFormat::of(text).map(|_| text.into())
}

impl OutputOptions {
    pub(crate) fn needs_stacks(&self) -> bool {
        self.flame_graph.is_some()
            || self.export.iter().flat_map(ExportFormat::of).any(ExportFormat::needs_stacks)
    }

    pub(crate) fn refuse_unfillable(&self, gives: Gives) -> Result<(), Failure> {
        Ok(self.destinations()?.refuse_unfillable(gives)?)
    }

    pub(crate) fn destinations(&self) -> io::Result<Destinations> {
        let words: Vec<_> =
            std::env::args_os().skip(1).map(|word| printable(word.as_encoded_bytes())).collect();
        let mut to = Destinations::default();
        to.title = Some(format!("perfscope {}", words.join(" ")));
        (to.results, to.format) = (self.file.clone().or(Some("-".into())), self.format);
        (to.exports, to.prometheus) = (self.export.clone(), self.prometheus.clone());
        (to.flame_graph, to.heat_map) = (self.flame_graph.clone(), self.heatmap.clone());
        (to.histograms, to.quiet) = (self.histogram, self.quiet);
        signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::clone(&to.reopen))?;
        Ok(to)
    }

    /// For a command that makes no run, or several.
    pub(crate) fn open(&self, has_intervals: bool, is_live: bool) -> Result<Outputs, Failure> {
        let mut destinations = self.destinations()?;
        (destinations.has_intervals, destinations.is_live) = (has_intervals, is_live);
        Ok(Outputs::open(&destinations, Box::new(Terminal))?)
    }
}
