//! The fields of the events that a run would watch.

use perfscope_core::{EventKind, EventRequest, Result, Source};
use perfscope_tracefs::{EventFormat, TraceFs, glob_match};

use crate::probes::InstalledProbes;

/// The name and format of each event that has one, in a recording or else on this machine.
pub fn event_formats(
    mut requests: Vec<EventRequest>,
    recording: Option<&dyn Source>,
) -> Result<Vec<(String, EventFormat)>> {
    let _probes =
        recording.is_none().then(|| InstalledProbes::install(&mut requests)).transpose()?;
    let mut formats: Vec<(String, EventFormat)> = Vec::new();
    for request in &requests {
        for format in formats_of(request, recording)? {
            let name = request.label.clone().unwrap_or_else(|| format.to_string());
            if formats.iter().all(|(known, _)| *known != name) {
                formats.push((name, format));
            }
        }
    }
    Ok(formats)
}

fn formats_of(request: &EventRequest, recording: Option<&dyn Source>) -> Result<Vec<EventFormat>> {
    if let Some(recording) = recording {
        let events = recording.catalog().events.iter();
        let named =
            events.filter(|event| glob_match(request.name().as_bytes(), event.name.as_bytes()));
        return Ok(named.filter_map(|event| event.format.as_deref().cloned()).collect());
    }
    let EventKind::Tracepoint { system, name } = &request.kind else { return Ok(Vec::new()) };
    let tracefs = TraceFs::find_or_mount()?;
    let names = tracefs
        .matching(system, name)
        .or_else(|error| if request.optional { Ok(Vec::new()) } else { Err(error) })?;
    if names.is_empty() && !request.optional {
        return Err(tracefs.unknown_event(system, name).into());
    }
    names.iter().map(|(system, name)| Ok(tracefs.format(system, name)?)).collect()
}
