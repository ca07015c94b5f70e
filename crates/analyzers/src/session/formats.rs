//! The fields of the events that a run would watch.

use perfscope_core::{EventKind, EventRequest, Result, Selection, Source, Target, TargetTasks};
use perfscope_tracefs::{EventFormat, TraceFs, glob_match};

use crate::TypedEvent;
use crate::probes::InstalledProbes;
use crate::query::Python;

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

/// A script for [`Python`] to start from, with the fields that these events have in the recording or on this kernel.
pub fn python_template(events: &[TypedEvent], recording: Option<&dyn Source>) -> Result<String> {
    let formats = |event: &TypedEvent| -> Result<Vec<EventFormat>> {
        let Some(recording) = recording else { return formats_of(event.request(), None) };
        let everything = TargetTasks::new(recording.catalog(), &Target::machine())?;
        let requests = std::slice::from_ref(event.request());
        let selection = Selection::new(requests, recording.catalog(), &everything)?;
        Ok(selection.slots().iter().filter_map(|slot| slot.format.as_deref().cloned()).collect())
    };
    Ok(Python::template(events, &events.iter().map(formats).collect::<Result<Vec<_>>>()?))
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
