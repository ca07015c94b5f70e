//! Probes that stay in tracefs.

use perfscope_analyzers::probes::{Code, ResolvedProbe};
use perfscope_analyzers::row;
use perfscope_tracefs::{Probe, ProbeKind, TraceFs, glob_match};

use super::output::Results;
use crate::failure::{Failure, notice};

/// tracefs, rid of what killed runs left in it.
pub(super) fn tracefs() -> Result<TraceFs, Failure> {
    let tracefs = TraceFs::find_or_mount()?;
    tracefs.sweep_probes()?;
    Ok(tracefs)
}

/// `[GROUP:]EVENT`, where both are globs.
pub(super) fn matches(pattern: &str, probe: &Probe) -> bool {
    let (group, name) = pattern.split_once(':').unwrap_or(("*", pattern));
    glob_match(group.as_bytes(), probe.group.as_bytes())
        && glob_match(name.as_bytes(), probe.name.as_bytes())
}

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
    let tracefs = tracefs()?;
    let mut added: Vec<Vec<Probe>> = Vec::new();
    for (index, probe) in probes.iter().enumerate() {
        // Two probes of one function in one command are meant to be two events.
        let is_second = probes[..index].iter().any(|other| other.event() == probe.event());
        match probe.add(&tracefs, may_rename || is_second) {
            Ok(places) => added.push(places),
            Err(refusal) => {
                for event in added.iter().filter_map(|places| places.first()) {
                    tracefs.remove_probe(event).unwrap_or_else(notice);
                }
                return Err(refusal.into());
            }
        }
    }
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
    let tracefs = tracefs()?;
    let mut probes = tracefs.probes()?;
    probes.retain(|probe| !probe.is_temporary() && is_meant(probe));
    probes.sort_by(|a, b| (&a.group, &a.name).cmp(&(&b.group, &b.name)));
    probes.dedup_by(|a, b| (&a.group, &a.name) == (&b.group, &b.name));
    if probes.is_empty() {
        return Err(Failure::new(format!(
            "no probe matches '{subject}'; `perfscope probe --list` shows them"
        )));
    }
    let (mut results, mut refusals) = (Results::new("removed", &["event"]), Vec::new());
    for probe in probes {
        let event = format!("{}:{}", probe.group, probe.name);
        match if is_dry_run { Ok(()) } else { tracefs.remove_probe(&probe) } {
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
