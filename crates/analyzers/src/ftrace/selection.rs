//! Which events of a trace are shown.

use perfscope_core::{CpuSet, Error, Result};
use perfscope_tracefs::recording::{Event, Metadata};
use perfscope_tracefs::{EventFormat, Expression, Input, glob_match};

#[derive(Default)]
pub(super) struct Selection {
    /// By format: the filters of which one must hold, where `None` always does.
    filters: Option<Vec<Vec<Option<Expression>>>>,
    pub(super) invert: bool,
    pub(super) cpus: Option<CpuSet>,
}

/// Splits `sched:sched_switch: next_pid == 1`. A colon that is followed by a bare name joins system and event.
fn split_filter(text: &str) -> (&str, Option<&str>) {
    let is_name = |part: &str| {
        !part.is_empty() && !part.contains(|c: char| c.is_whitespace() || "=<>~&!()".contains(c))
    };
    let mut colons = text.match_indices(':').map(|(at, _)| at);
    let at =
        colons.find(|&at| !is_name(text[at + 1..].split([':', ',']).next().unwrap_or_default()));
    at.map_or((text, None), |at| {
        (&text[..at], Some(text[at + 1..].trim()).filter(|filter| !filter.is_empty()))
    })
}

fn is_named(format: &EventFormat, pattern: &str) -> bool {
    let fits = |pattern: &str, name: &str| {
        glob_match(pattern.replace(".*", "*").as_bytes(), name.as_bytes())
    };
    match pattern.split_once([':', '/']) {
        Some((system, name)) => fits(system, format.system()) && fits(name, format.name()),
        None => fits(pattern, format.system()) || fits(pattern, format.name()),
    }
}

impl Selection {
    pub(super) fn add(&mut self, text: &str, metadata: &Metadata) -> Result<()> {
        let (formats, (patterns, filter)) = (metadata.formats(), split_filter(text));
        let filters = self.filters.get_or_insert_with(|| vec![Vec::new(); formats.len()]);
        for pattern in patterns.split(',').map(str::trim) {
            if !formats.iter().any(|format| is_named(format, pattern)) {
                let name = pattern.rsplit([':', '/']).next().unwrap_or_default();
                let hint = metadata.nearest_event(name).map(|it| format!("; did you mean `{it}`?"));
                let hint = hint.unwrap_or_default();
                return Err(Error::usage(format!("the recording has no event `{pattern}`{hint}")));
            }
            for (format, list) in formats.iter().zip(&mut *filters) {
                if is_named(format, pattern) {
                    list.push(filter.map(|it| Expression::filter(it, format)).transpose()?);
                }
            }
        }
        Ok(())
    }

    pub(super) fn has_filters(&self) -> bool {
        self.filters.is_some()
    }

    pub(super) fn has_cpu(&self, cpu: u32) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }

    pub(super) fn keeps(&self, event: &Event<'_>, mut metadata: &Metadata) -> Result<bool> {
        let Some(filters) = self.filters.as_ref().filter(|_| self.has_cpu(event.cpu)) else {
            return Ok(self.has_cpu(event.cpu));
        };
        let input = Input::new(event.payload)
            .cpu(event.cpu)
            .pid(metadata.process_of(event.tid).unwrap_or(event.tid));
        for filter in &filters[event.format] {
            let Some(filter) = filter else { return Ok(!self.invert) };
            let failed = |cause| {
                Error::input(format!(
                    "the filter `{}` failed on an event: {cause}",
                    filter.source()
                ))
            };
            if filter.eval(&input, &mut metadata).map_err(failed)? != 0 {
                return Ok(!self.invert);
            }
        }
        Ok(self.invert)
    }
}
