//! Tracing that a killed run has left behind, and that would cost the machine until it restarts.

use std::fs;
use std::path::Path;

use crate::ftrace::{held, undo};
use crate::tracefs::USUAL_PLACE;
use crate::{Result, TraceFs, owner};

/// What runs that are gone have left in the kernel.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Leftovers {
    /// Private instances, each of which may still run a tracer.
    pub instances: usize,
    /// Places where a temporary probe sits.
    pub probes: usize,
    /// Changes to settings that all users of ftrace share.
    pub settings: usize,
    /// The size of the events that an [`extract`](crate::ftrace::extract) took and did not save. No sweep removes
    /// them: they wait for the next one.
    pub unsaved_bytes: u64,
}

impl TraceFs {
    /// What killed runs have left. It changes nothing.
    pub fn leftovers(&self) -> Result<Leftovers> {
        let (instances, top) = (self.instances()?, self.top_instance());
        Ok(Leftovers {
            instances: instances.iter().filter(|one| owner::is_stale(one.name())).count(),
            probes: self.probes()?.iter().filter(|probe| owner::is_stale(&probe.group)).count(),
            settings: undo::abandoned_steps(),
            unsaved_bytes: instances.iter().chain([&top]).map(held::bytes).sum(),
        })
    }

    /// Removes the instances and probes of killed runs, and takes back their settings. It touches nobody else's.
    pub fn sweep(&self) -> Result<()> {
        // A probe cannot go while an instance has it enabled.
        let instances = self.sweep_instances();
        self.sweep_probes().and(instances).map(drop)
    }

    /// [Sweeps](Self::sweep) if there is a sign of a killed run. Otherwise it only lists three folders, and neither
    /// mounts tracefs nor waits for its locks, so a program can call it at every start.
    pub fn sweep_if_needed() -> Result<()> {
        let usual = Path::new(USUAL_PLACE);
        let folders = [undo::JOURNALS.into(), usual.join("instances"), usual.join("events")];
        let mut entries = folders.into_iter().flat_map(fs::read_dir).flatten().flatten();
        match entries.any(|entry| entry.file_name().to_str().is_some_and(owner::is_stale)) {
            true => Self::find_or_mount()?.sweep(),
            false => Ok(()),
        }
    }
}
