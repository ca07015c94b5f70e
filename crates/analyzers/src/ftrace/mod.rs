//! A trace.dat or an ftrace text, printed as `trace-cmd report` prints it.
//!
//! ```no_run
//! use perfscope_analyzers::ftrace::FtraceReport;
//! use perfscope_tracefs::recording::Reader;
//!
//! let report = FtraceReport::new(Reader::open("trace.dat")?).filter("sched_switch: next_pid == 1")?;
//! report.write(Box::new(std::io::stdout()), &mut |notice| eprintln!("{notice}"))?;
//! # Ok::<(), perfscope_core::Error>(())
//! ```

mod data;
mod selection;
mod status;
mod text;

use std::io::{self, Write};
use std::sync::Arc;

use perfscope_core::{CpuSet, Error, Notice, Result};
use perfscope_tracefs::recording::{Entry, Metadata, Reader};

use self::data::DataReport;
use self::selection::Selection;
pub use self::status::status;
pub use self::text::Style;
use self::text::TextReport;
use crate::render::Format;
use crate::report::{Report, Summary};

/// Every event of a trace that passes the filters, and every gap.
#[must_use]
pub struct FtraceReport {
    reader: Reader,
    metadata: Arc<Metadata>,
    selection: Selection,
    style: Style,
    format: Format,
}

enum Printing<'a> {
    Text(TextReport<'a>),
    Data(Box<DataReport<'a>>),
}

#[derive(Default)]
struct Totals {
    events: u64,
    lost: u64,
    uncounted_gaps: u64,
}

fn unwritten(cause: io::Error) -> Error {
    Error::io("write the output", cause)
}

impl FtraceReport {
    /// All of a trace, as text.
    pub fn new(reader: Reader) -> Self {
        Self {
            metadata: reader.metadata().clone(),
            reader,
            selection: Selection::default(),
            style: Style::default(),
            format: Format::Text,
        }
    }

    /// Shows the events of `EVENT[,EVENT...][: FILTER]`, beside those of earlier calls.
    pub fn filter(mut self, text: &str) -> Result<Self> {
        self.selection.add(text, &self.metadata).map(|()| self)
    }

    /// Shows the events that no filter matches instead.
    pub fn invert(mut self, invert: bool) -> Self {
        self.selection.invert = invert;
        self
    }

    /// Shows only these CPUs.
    pub fn cpus(mut self, cpus: impl Into<Option<CpuSet>>) -> Self {
        self.selection.cpus = cpus.into();
        self
    }

    /// How text is laid out.
    pub fn style(self, style: Style) -> Self {
        Self { style, ..self }
    }

    /// In JSON and CSV, events are rows of the table `event`, and gaps of `gap`.
    pub fn format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Prints it. What comes before a damaged part is printed before the error returns.
    pub fn write(self, out: Box<dyn Write>, tell: &mut dyn FnMut(&Notice)) -> Result<()> {
        let Self { mut reader, metadata, selection, style, format } = self;
        let mut notices: Vec<_> =
            metadata.warnings().iter().map(|text| Notice::new("input_damaged", text)).collect();
        if let Some(buffer) = metadata.buffers().iter().find(|buffer| !buffer.counts_nanoseconds())
        {
            let text = format!("times are ticks of the {} clock, not nanoseconds", buffer.clock);
            notices.push(Notice::new("clock_in_ticks", text));
        }
        notices.iter().for_each(&mut *tell);
        let mut printing = match format {
            Format::Text => {
                Printing::Text(TextReport::new(out, &metadata, style, !selection.has_filters()))
            }
            format => Printing::Data(Box::new(DataReport::new(out, format, &metadata))),
        };
        let mut totals = Totals::default();
        let outcome = print_all(&mut reader, &metadata, &selection, &mut printing, &mut totals);
        if let Printing::Text(text) = &mut printing {
            text.flush().map_err(unwritten)?;
        }
        let (lost, loss) = totals.loss(&metadata);
        notices.extend(loss.inspect(|loss| tell(loss)));
        if let Printing::Data(data) = &mut printing {
            notices.iter().try_for_each(|it| data.renderer.notice(it)).map_err(unwritten)?;
            let summary = Report::new().with(Summary::new(totals.events, lost, 0, 0).table());
            data.renderer.report(&summary).map_err(unwritten)?;
        }
        outcome
    }
}

impl Totals {
    fn loss(&self, metadata: &Metadata) -> (u64, Option<Notice>) {
        let lost = self.lost.max(metadata.lost().unwrap_or(0));
        let (lost, text) = if self.uncounted_gaps == 0 || lost > self.lost {
            (lost, format!("{lost} events were lost"))
        } else {
            // A gap is at least one event.
            let lost = lost.saturating_add(self.uncounted_gaps);
            (lost, format!("at least {lost} events were lost; not every gap has a count"))
        };
        (lost, (lost > 0).then(|| Notice::loss("events_lost", text)))
    }
}

fn print_all(
    reader: &mut Reader,
    metadata: &Metadata,
    selection: &Selection,
    printing: &mut Printing<'_>,
    totals: &mut Totals,
) -> Result<()> {
    while let Some(entry) = reader.next_entry()? {
        let printed = match entry {
            Entry::Event(event) => {
                totals.events += 1;
                match printing {
                    _ if !selection.keeps(&event, metadata)? => Ok(()),
                    Printing::Data(data) => data.event(&event),
                    Printing::Text(text) => match text.event(&event) {
                        Ok(Some(call)) => text.finish_call(call, reader),
                        other => other.map(drop),
                    },
                }
            }
            Entry::Missed(gap) => {
                totals.lost = totals.lost.saturating_add(gap.count.unwrap_or(0));
                totals.uncounted_gaps += u64::from(gap.count.is_none());
                match printing {
                    _ if !selection.has_cpu(gap.cpu) => Ok(()),
                    Printing::Data(data) => data.missed(&gap),
                    Printing::Text(text) => text.missed(&gap),
                }
            }
            _ => Ok(()),
        };
        printed.map_err(unwritten)?;
    }
    Ok(())
}
