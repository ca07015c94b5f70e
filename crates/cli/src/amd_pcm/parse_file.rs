//! `--parse-file`: the values of a saved report.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use perfscope_amd_pcm::{BandwidthChart, Event, Parser, Preamble, Sample};
use perfscope_analyzers::render::{Format, Renderer};
use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::row;
use perfscope_base::files::{Pending, Place, Readers, is_same};

use super::Options;
use super::log::Level;
use crate::failure::{Failure, Outcome};

pub(super) fn run(path: &Path, options: &Options) -> Outcome {
    check_destinations(path, options)?;
    let cannot_read =
        |error: io::Error| Failure::new(format!("cannot read {}: {error}", path.display()));
    let mut input: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(cannot_read)?)
    };
    let output = crate::results::open_output(options.output.as_deref())?;
    let mut results =
        Results::new(Renderer::new(output, options.format.unwrap_or(Format::Text)), options);
    let (mut parser, mut buffer) = (Parser::new(), vec![0; 64 << 10]);
    while let count @ 1.. = input.read(&mut buffer).map_err(cannot_read)? {
        parser.push(&buffer[..count], |event| results.take(&event));
        results.flush()?;
    }
    let finished = parser.finish(|event| results.take(&event));
    results.flush()?;
    if parser.bad_lines() > 0 {
        options
            .log_level
            .log(Level::Error, format_args!("bad lines skipped: {}", parser.bad_lines()));
    }
    finished.map_err(|error| Failure::new(format!("{}: {error}", path.display())))?;

    let interval = parser.preamble().sample_interval();
    for file in &options.export {
        let nothing = || {
            Failure::new(format!(
                "{} has no total memory bandwidth to draw; record with -m memory",
                path.display()
            ))
        };
        write_whole(file, &results.chart.to_svg(interval).ok_or_else(nothing)?)?;
    }
    // CSV stays one table, so that a spreadsheet opens it.
    if options.format != Some(Format::Csv) {
        results.renderer.report(&facts(parser.preamble(), parser.bad_lines()))?;
    }
    results.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn check_destinations(input: &Path, options: &Options) -> Result<(), Failure> {
    if let Some(file) = options
        .export
        .iter()
        .find(|file| !file.extension().is_some_and(|kind| kind.eq_ignore_ascii_case("svg")))
    {
        return Err(Failure::usage(format!(
            "cannot export to {}: amd-pcm draws .svg only",
            file.display()
        )));
    }
    match options.export.iter().chain(&options.output).find(|file| is_same(file, input)) {
        Some(file) => Err(Failure::usage(format!(
            "{} is the report being read; write to another file",
            file.display()
        ))),
        None => Ok(()),
    }
}

struct Results<'a> {
    options: &'a Options,
    renderer: Renderer<Box<dyn Write>>,
    schema: Table,
    chart: BandwidthChart,
    bad_lines: u64,
    written: io::Result<()>,
}

impl<'a> Results<'a> {
    fn new(renderer: Renderer<Box<dyn Write>>, options: &'a Options) -> Self {
        let schema = Table::new("metric").with_columns([
            Column::key("sample"),
            Column::key("section").width(12),
            Column::key("scope").width(9),
            Column::key("name").width(36),
            Column::key("unit").width(5),
            Column::gauge("value").width(15),
            Column::detail("elapsed_ns").hidden_in_text(),
        ]);
        Self {
            options,
            renderer,
            schema,
            chart: BandwidthChart::new(),
            bad_lines: 0,
            written: Ok(()),
        }
    }

    fn take(&mut self, event: &Event<'_>) {
        match event {
            Event::Samples(samples) => {
                if !self.options.export.is_empty() {
                    self.chart.add(samples);
                }
                if self.written.is_ok() {
                    self.written = samples.iter().try_for_each(|sample| self.print(sample));
                }
            }
            Event::BadLine(line) => {
                self.bad_lines += 1;
                self.options
                    .log_level
                    .log(Level::of_bad_line(self.bad_lines), format_args!("skipped {line}"));
            }
            Event::Message(text) if !text.contains("Profiling") => {
                self.options.log_level.log(Level::Info, format_args!("the report says: {text}"))
            }
            _ => {}
        }
    }

    fn print(&mut self, sample: &Sample) -> io::Result<()> {
        let (Some(value), metric) = (sample.value, &sample.metric) else { return Ok(()) };
        let cells = row![
            sample.index,
            &metric.section,
            metric.scope.to_string(),
            &metric.name,
            &metric.unit,
            value,
            sample.elapsed
        ];
        self.renderer.row(&self.schema, &cells)
    }

    fn flush(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.written, Ok(())).and_then(|()| self.renderer.flush()) {
            // The picture is still wanted when a reader such as `head` has seen enough.
            Err(error)
                if error.kind() == io::ErrorKind::BrokenPipe && !self.options.export.is_empty() =>
            {
                Ok(())
            }
            result => result,
        }
    }
}

fn facts(preamble: &Preamble, bad_lines: u64) -> Report {
    let mut facts =
        Table::new("preamble").with_columns([Column::key("key"), Column::detail("text")]);
    for (key, value) in preamble.facts() {
        facts.push(row![key, value]);
    }
    let columns = [Column::gauge("interval_ns"), Column::counter("bad_lines")];
    let mut summary = Table::new("summary").with_columns(columns).hidden_in_text();
    summary.push(row![preamble.sample_interval(), bad_lines]);
    if facts.is_empty() {
        Report::new().with(summary)
    } else {
        Report::new().with(facts).with(summary)
    }
}

/// The file appears complete or not at all.
fn write_whole(path: &Path, text: &str) -> Result<(), Failure> {
    let written = Place::of(path).and_then(|place| {
        let mut file = Pending::new(place, Readers::Umask)?;
        file.write_all(text.as_bytes()).and_then(|()| file.publish())
    });
    written.map_err(|error| Failure::new(format!("cannot write {}: {error}", path.display())))
}
