//! The commands that look at ftrace or set it, and exit.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use perfscope_analyzers::render::{Format, Renderer, push_printable};
use perfscope_analyzers::report::{Column, Report, Table};
use perfscope_analyzers::row;
use perfscope_tracefs::{TraceFs, glob_match};

use super::setup::{Instances, Setup, blame, one_instance};
use crate::failure::{Failure, Outcome};
use crate::results::open_output;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("kind").args(["events", "systems", "tracers", "functions", "options", "clocks", "instances"])))]
pub(crate) struct List {
    /// Events, or those whose SYSTEM:NAME holds the glob [default]
    #[arg(short, long, value_name = "GLOB", num_args = 0..=1, default_missing_value = "")]
    events: Option<String>,
    /// With each event, its fields
    #[arg(short = 'F', long, conflicts_with_all = ["systems", "tracers", "functions", "options", "clocks", "instances"])]
    fields: bool,
    /// Event systems
    #[arg(short, long)]
    systems: bool,
    /// Tracers
    #[arg(short, long, short_alias = 'p')]
    tracers: bool,
    /// Functions that can be traced, or those whose name holds the glob
    #[arg(short, long, value_name = "GLOB", num_args = 0..=1, default_missing_value = "")]
    functions: Option<String>,
    /// Trace options
    #[arg(short, long)]
    options: bool,
    /// Trace clocks
    #[arg(short = 'C', long)]
    clocks: bool,
    /// Instances
    #[arg(short = 'B', long)]
    instances: bool,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to a file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// Anywhere in the name, unless tied down with `^` or `$` as trace-cmd's patterns are.
fn matcher(pattern: &str) -> impl Fn(&String) -> bool {
    let pattern = pattern.replace(".*", "*");
    let pattern = pattern.strip_prefix('^').map_or_else(|| format!("*{pattern}"), str::to_owned);
    let pattern = pattern.strip_suffix('$').map_or_else(|| format!("{pattern}*"), str::to_owned);
    move |name| glob_match(pattern.as_bytes(), name.as_bytes())
}

impl List {
    fn names(&self, tracefs: &TraceFs) -> Result<(&'static str, Vec<String>), Failure> {
        let top = tracefs.top_instance();
        Ok(if self.tracers {
            ("tracer", top.tracers()?)
        } else if self.options {
            ("option", top.options()?)
        } else if self.clocks {
            ("clock", top.clocks()?)
        } else if self.instances {
            (
                "instance",
                tracefs.instances()?.iter().map(|instance| instance.name().to_owned()).collect(),
            )
        } else if let Some(pattern) = &self.functions {
            let names: Vec<_> = top.functions()?.into_iter().filter(matcher(pattern)).collect();
            if names.is_empty() {
                return Err(Failure::new(format!(
                    "no function that can be traced matches `{pattern}`"
                )));
            }
            ("function", names)
        } else if self.systems {
            let mut names: Vec<_> =
                tracefs.event_names()?.into_iter().map(|event| event.0).collect();
            names.dedup();
            ("system", names)
        } else {
            let pattern = self.events.as_deref().unwrap_or_default();
            let names =
                tracefs.event_names()?.into_iter().map(|(system, name)| format!("{system}:{name}"));
            let names: Vec<_> = names.filter(matcher(pattern)).collect();
            if names.is_empty() {
                let (system, name) = pattern.split_once(':').unwrap_or(("*", pattern));
                return Err(tracefs.unknown_event(system, name).into());
            }
            ("tracepoint", names)
        })
    }

    pub(super) fn run(self) -> Outcome {
        let tracefs = TraceFs::find_or_mount()?;
        let (kind, names) = self.names(&tracefs)?;
        let mut renderer = Renderer::new(open_output(self.output.as_deref())?, self.format);
        if self.fields {
            let columns = ["event", "name", "type", "offset", "size", "signed"].map(Column::key);
            let mut table = Table::new("field").with_columns(columns);
            for event in &names {
                let (system, name) = event.split_once(':').unwrap_or_default();
                for field in tracefs.format(system, name)?.fields() {
                    let (offset, size) = (field.offset() as u64, field.size() as u64);
                    table.push(row![
                        event.as_str(),
                        field.name(),
                        field.type_name(),
                        offset,
                        size,
                        field.is_signed()
                    ]);
                }
            }
            renderer.report(&Report::new().with(table))?;
        } else {
            let table = Table::new(kind).column(Column::key("name"));
            for name in &names {
                if self.format == Format::Text {
                    renderer.line(name)?
                } else {
                    renderer.row(&table, &[name.as_str().into()])?
                }
            }
        }
        renderer.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub(crate) struct Start {
    #[command(flatten)]
    setup: Setup,
    /// Trace in this instance, which is made if need be
    #[arg(short = 'B', long, value_name = "NAME")]
    instance: Option<String>,
}

impl Start {
    pub(super) fn run(self) -> Outcome {
        let settings = self.setup.settings()?;
        let tracefs = TraceFs::find_or_mount()?;
        let (instance, is_new) = match &self.instance {
            None => (tracefs.top_instance(), false),
            Some(name) => match tracefs.instance(name) {
                Ok(instance) => (instance, false),
                Err(_) => (tracefs.create_instance(name)?, true),
            },
        };
        let started = instance.apply(&settings).and_then(|()| instance.set_tracing(true));
        if started.is_err() && is_new {
            instance.remove()?;
        }
        started.map(|()| ExitCode::SUCCESS).map_err(blame)
    }
}

#[derive(clap::Args)]
pub(crate) struct Show {
    /// Show this instance instead of the top level
    #[arg(short = 'B', long, value_name = "NAME")]
    instance: Option<String>,
    /// Follow the buffer, consuming events as they come
    #[arg(short, long)]
    pipe: bool,
    /// Show one CPU's events
    #[arg(short, long)]
    cpu: Option<u32>,
    /// Write to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Show {
    pub(super) fn run(self) -> Outcome {
        let instance = one_instance(self.instance.as_deref())?;
        let file =
            if self.pipe { instance.open_pipe(self.cpu) } else { instance.open_text(self.cpu) }?;
        let (mut input, mut out) = (BufReader::new(file), open_output(self.output.as_deref())?);
        let (mut line, mut shown) = (Vec::new(), Vec::new());
        while input.read_until(b'\n', &mut line)? > 0 {
            push_printable(&mut shown, &line, true);
            line.clear();
            // The next read may wait, so nothing is held back across it.
            if input.buffer().is_empty() || shown.len() > 1 << 16 {
                out.write_all(&shown)?;
                shown.clear();
            }
        }
        out.write_all(&shown)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub(crate) struct Status {
    /// Show only this instance
    #[arg(short = 'B', long, value_name = "NAME")]
    instance: Option<String>,
    /// text, json or csv
    #[arg(long, default_value_t)]
    format: Format,
    /// Write to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Status {
    pub(super) fn run(self) -> Outcome {
        let tracefs = TraceFs::find_or_mount()?;
        let mut instances = vec![one_instance(self.instance.as_deref())?];
        if self.instance.is_none() {
            instances.extend(tracefs.instances()?);
        }
        let report = perfscope_analyzers::ftrace::status(&tracefs, &instances)?;
        Renderer::new(open_output(self.output.as_deref())?, self.format).report(&report)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub(crate) struct Reset {
    #[command(flatten)]
    instances: Instances,
    /// Remove the instances of -B or -a instead of resetting them
    #[arg(short, long)]
    delete: bool,
}

impl Reset {
    pub(super) fn run(self) -> Outcome {
        if self.delete && self.instances.names.is_empty() && !self.instances.all {
            return Err(Failure::usage("-d removes instances: name one with -B, or all with -a"));
        }
        let tracefs = TraceFs::find_or_mount()?;
        tracefs.sweep()?;
        self.instances.each(|instance| {
            if self.delete && !instance.name().is_empty() {
                instance.remove()
            } else {
                instance.reset()
            }
        })
    }
}

#[derive(clap::Args)]
pub(crate) struct Mark {
    /// Write to this instance instead of the top level
    #[arg(short = 'B', long, value_name = "NAME")]
    instance: Option<String>,
    /// The marker's words
    #[arg(required = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    text: Vec<String>,
}

impl Mark {
    pub(super) fn run(self) -> Outcome {
        let instance = one_instance(self.instance.as_deref())?;
        let mut targets = vec![instance];
        if self.instance.is_none() {
            // A running `record` has a buffer of its own, which is where its user expects the marker.
            let private = TraceFs::find_or_mount()?
                .instances()?
                .into_iter()
                .filter(|instance| instance.is_private());
            targets.extend(private);
        }
        let marked: Vec<_> =
            targets.iter().map(|instance| instance.mark(&self.text.join(" "))).collect();
        marked
            .into_iter()
            .reduce(|first, next| first.or_else(|error| next.map_err(|_| error)))
            .transpose()?;
        Ok(ExitCode::SUCCESS)
    }
}
