//! Probes that stay in tracefs.

use perfscope_analyzers::probes::{Code, LastingProbes, ResolvedProbe};
use perfscope_analyzers::row;
use perfscope_tracefs::{Probe, ProbeKind};

use super::output::Results;
use crate::failure::Failure;

pub(super) fn describe(table: &'static str, heading: Option<String>, probes: &[Probe]) -> Results {
    let mut results = Results::new(table, &["event", "place", "fields", "definition"]);
    heading.into_iter().for_each(|heading| results.line(heading));
    for probe in probes {
        let event = format!("{}:{}", probe.group, probe.name);
        let function = Code::place_of(probe).unwrap_or_else(|| probe.location.clone());
        let mut place = function.strip_suffix("+0").unwrap_or(&function).to_owned();
        place.extend(probe.on_return.then_some("%return"));
        if let (ProbeKind::User, Some((path, _))) = (probe.kind, probe.location.rsplit_once(':')) {
            place.extend((function != probe.location).then(|| format!(" in {path}")));
        }
        let names = probe
            .arguments
            .iter()
            .map(|text| text.split_once('=').map_or(&**text, |(name, _)| name));
        let fields = names.collect::<Vec<_>>().join(" ");
        let with = if fields.is_empty() { "" } else { " with " };
        results.line(format!("  {event:<20} (on {place}{with}{fields})"));
        results.row(row![event, place, fields, probe.to_string()]);
    }
    results
}

/// Adds all of `probes` or none.
pub(super) fn add(probes: &[ResolvedProbe], may_rename: bool) -> Result<Results, Failure> {
    let added = LastingProbes::open()?.add(probes, may_rename)?;
    let heading = if added.len() == 1 { "Added new event:" } else { "Added new events:" };
    let places = added.concat();
    let mut results = describe("added", Some(heading.into()), &places);
    if let Some(Probe { group, name, .. }) = places.last() {
        results.line("");
        results.line(format!("To watch it: perfscope trace -e {group}:{name}"));
    }
    Ok(results)
}

/// Removes the events that `is_meant`, and fails if there are none. A run's own are never touched.
pub(super) fn delete(
    subject: &str,
    is_meant: impl Fn(&Probe) -> bool,
    is_dry_run: bool,
    out: &mut Vec<Results>,
) -> Result<(), Failure> {
    let lasting = LastingProbes::open()?;
    let mut probes = lasting.events()?;
    probes.retain(is_meant);
    if probes.is_empty() {
        return Err(Failure::new(format!(
            "no probe matches '{subject}'; `perfscope probe --list` shows them"
        )));
    }
    let (mut results, mut refusals) = (Results::new("removed", &["event"]), Vec::new());
    for probe in probes {
        let event = format!("{}:{}", probe.group, probe.name);
        match if is_dry_run { Ok(()) } else { lasting.remove(&probe) } {
            Ok(()) => {
                results.line(format!(
                    "{} event: {event}",
                    if is_dry_run { "Would remove" } else { "Removed" }
                ));
                results.row(row![event]);
            }
            Err(refusal) => refusals.push(format!(
                "{event} stays; an event that is open or enabled cannot go: {refusal}"
            )),
        }
    }
    out.push(results);
    if refusals.is_empty() { Ok(()) } else { Err(Failure::new(refusals.join("\n"))) }
}
