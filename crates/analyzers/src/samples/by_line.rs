//! The samples of a language's function, by the lines of its source.

use std::collections::BTreeMap;

use perfscope_core::{Error, Result};

use super::annotate::SourceText;
use super::set::file_name;
use super::{Annotate, Samples, Weight};
use crate::render::printable;
use crate::report::{Cell, Column, Frame, Report, Table};
use crate::row;

/// The lines without samples that are shown around each that has some.
const CONTEXT_LINES: u32 = 8;

impl Annotate {
    /// The table `line`, for the function that the filter names. A line counts with all that it calls.
    pub(crate) fn by_line(&self, samples: &Samples) -> Result<Report> {
        let (mut function, mut total) = (None::<&Frame>, Weight::default());
        let mut lines: BTreeMap<u32, Weight> = BTreeMap::new();
        for row in samples.rows.iter().filter(|row| row.weight.samples > 0) {
            let mut frames = samples.frames(row).iter().map(|&frame| samples.names.resolve(frame));
            if self.filter().shows_task(row.origin, samples.task_name(row))
                && let Some(frame) = frames.find(|frame| self.filter().shows_code(frame))
            {
                function = Some(frame);
                total += row.weight;
                *lines.entry(frame.line).or_default() += row.weight;
            }
        }
        let function = function.ok_or_else(|| Error::input("it has no samples"))?;
        for line in Vec::from_iter(lines.keys().copied().filter(|&line| line > 0)) {
            for near in
                line.saturating_sub(CONTEXT_LINES).max(1)..=line.saturating_add(CONTEXT_LINES)
            {
                lines.entry(near).or_default();
            }
        }
        let source = SourceText::read(&String::from_utf8_lossy(&function.file));
        let mut table = Table::new("line")
            .title(format!(
                "{} in {}: {:.2}% of {}, with what it calls",
                printable(&function.name),
                printable(file_name(&function.module)),
                100.0 * total.share_of(samples.whole()),
                printable(samples.event().as_bytes())
            ))
            .with_columns([Column::gauge("share"), Column::counter("samples")])
            .with_columns([Column::key("line"), Column::detail("source")]);
        for (line, weight) in lines {
            let text = source.line(line).map(<[u8]>::trim_ascii_end);
            if weight.samples > 0 || text.is_some() {
                table.push(row![Cell::Share(weight.share_of(total)), weight.samples, line, text]);
            }
        }
        Ok(Report::new().with(table))
    }
}
