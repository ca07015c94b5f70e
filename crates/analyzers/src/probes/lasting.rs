//! Probes that stay in tracefs when their maker has gone.

use perfscope_core::{Error, Result};
use perfscope_tracefs::{Probe, TraceFs, glob_match};

use super::ResolvedProbe;

/// The probes of `perfscope probe`, `perf probe` and the like.
#[derive(Debug)]
pub struct LastingProbes(TraceFs);

impl LastingProbes {
    /// Finds tracefs, and rids it of the probes that killed runs left.
    pub fn open() -> Result<Self> {
        let tracefs = TraceFs::find_or_mount()?;
        tracefs.sweep_probes()?;
        Ok(Self(tracefs))
    }

    /// Every place that has a probe. An event may have several.
    pub fn places(&self) -> Result<Vec<Probe>> {
        Ok(self.0.probes()?)
    }

    /// One place of each event, but for those that belong to a run.
    pub fn events(&self) -> Result<Vec<Probe>> {
        let mut probes = self.places()?;
        probes.retain(|probe| !probe.is_temporary());
        probes.sort_by(|a, b| (&a.group, &a.name).cmp(&(&b.group, &b.name)));
        probes.dedup_by(|a, b| (&a.group, &a.name) == (&b.group, &b.name));
        Ok(probes)
    }

    /// Whether a probe is named by `[GROUP:]EVENT`, where both are globs.
    pub fn matches(pattern: &str, probe: &Probe) -> bool {
        let (group, name) = pattern.split_once(':').unwrap_or(("*", pattern));
        glob_match(group.as_bytes(), probe.group.as_bytes())
            && glob_match(name.as_bytes(), probe.name.as_bytes())
    }

    /// Adds all of `probes` or none, and gives the places of each. `may_rename` numbers an event whose name is taken.
    pub fn add(&self, probes: &[ResolvedProbe], may_rename: bool) -> Result<Vec<Vec<Probe>>> {
        let mut added: Vec<Vec<Probe>> = Vec::new();
        for (index, probe) in probes.iter().enumerate() {
            // Two probes of one function in one call are meant to be two events.
            let is_second = probes[..index].iter().any(|other| other.event() == probe.event());
            match probe.add(&self.0, may_rename || is_second) {
                Ok(places) => added.push(places),
                Err(refusal) => {
                    let events = added.iter().filter_map(|places| places.first());
                    let stuck = events.filter_map(|event| self.remove(event).err());
                    return Err(stuck.fold(refusal, |all, next| {
                        Error::new(all.kind(), format!("{all}; and {next}"))
                    }));
                }
            }
        }
        Ok(added)
    }

    /// Removes a probe's event, with all its places. The kernel refuses while it is open or enabled.
    pub fn remove(&self, probe: &Probe) -> Result<()> {
        Ok(self.0.remove_probe(probe)?)
    }
}
