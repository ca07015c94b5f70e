//! What records do not tell, and `/proc` and `/sys` must: tasks that exist already, and those whose records were lost.

use super::existing;
use super::roster::{is_living, processes_of};
use super::sieve::Sieve;
use super::watched::Watched;
use crate::{SideBand, Sink};

/// How much of the machine the events can show, and so must be described.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reach {
    pub(super) all_names: bool,
    pub(super) mappings: bool,
    pub(super) all_mappings: bool,
    pub(super) data_mappings: bool,
}

impl Sieve {
    /// Describes what is there when the events have just been enabled.
    pub(super) fn begin(&mut self, watched: &Watched, sink: &mut dyn Sink) {
        self.describe(&watched.threads(), 0, sink);
    }

    /// Describes it all again, after side-band records were lost.
    pub(super) fn recover(&mut self, watched: &Watched, time_ns: u64, sink: &mut dyn Sink) {
        let threads = match watched.is_threads() {
            true => watched.roster.threads(&self.lineage.living_processes()),
            false => watched.threads(),
        };
        self.strangers = Default::default();
        self.describe(&threads, time_ns, sink);
    }

    fn describe(&mut self, threads: &[u32], time_ns: u64, sink: &mut dyn Sink) {
        let mut joined = threads.to_vec();
        joined.retain(|&tid| !self.lineage.has(tid));
        self.lineage.add_listed(&joined);
        for tid in joined {
            sink.side_band(time_ns, &SideBand::Membership { tid, member: true });
        }
        self.expel(threads, time_ns, sink);
        // The command is still a copy of us. Its own names and mappings come with its exec.
        let running =
            threads.iter().copied().filter(|&tid| time_ns > 0 || Some(tid) != self.dormant);
        let own = processes_of(running);
        // Its exec may be among what was lost.
        if let Some(tid) = self.dormant.take_if(|_| time_ns > 0) {
            sink.side_band(time_ns, &SideBand::Membership { tid, member: true });
        }
        let all = if self.reach.all_names { existing::processes() } else { Vec::new() };
        for &pid in if self.reach.all_names { &all } else { &own } {
            existing::tell_names(pid, time_ns, sink);
        }
        if self.reach.mappings {
            for &pid in if self.reach.all_mappings { &all } else { &own } {
                existing::tell_mappings(pid, self.reach.data_mappings, time_ns, sink);
            }
        }
    }

    /// Lets go of the members that the cgroups no longer list.
    fn expel(&mut self, listed: &[u32], time_ns: u64, sink: &mut dyn Sink) {
        let members = self.lineage.living().map(|(tid, _)| tid).filter(|_| self.moves.is_some());
        for tid in members.filter(|tid| listed.binary_search(tid).is_err()).collect::<Vec<_>>() {
            // One that has exited stays a member: its last events may still be in the rings.
            if is_living(tid) { self.leave(tid, time_ns, sink) } else { self.lineage.bury(tid) }
        }
    }

    /// Reads the cgroups' lists, unless every move is known. For any other target it does nothing.
    pub(super) fn check(&mut self, watched: &Watched, time_ns: u64, sink: &mut dyn Sink) {
        let Some(moves) = &mut self.moves else { return };
        moves.forget(time_ns);
        if moves.are_traced() && !std::mem::take(&mut self.is_unsure) {
            return;
        }
        let listed = watched.threads();
        for &tid in &listed {
            if let Some(pid) = (!self.lineage.has(tid)).then(|| existing::process_of(tid)).flatten()
            {
                self.join(pid, tid, time_ns, sink);
            }
        }
        self.expel(&listed, time_ns, sink);
    }
}
