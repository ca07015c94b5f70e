//! Keeps what other tasks do out of the stream, where events had to be opened on whole CPUs.

use super::cgroup::moves::{Move, Moves};
use super::cgroup::strangers::Strangers;
use super::existing;
use super::lineage::{Lineage, Seen};
use super::upkeep::Reach;
use crate::{Event, Loss, SideBand, Sink};

/// What becomes of an event's samples.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Rule {
    Pass,
    /// Only the target's pass.
    Pick,
    /// They tell of moves between cgroups, and go no further.
    Move,
}

#[derive(Debug)]
pub(super) struct Sieve {
    /// By the event's index.
    pub(super) rules: Vec<Rule>,
    pub(super) lineage: Lineage,
    pub(super) reach: Reach,
    /// Whether the side-band records are those of all tasks, and whether some of those are not the target's.
    pub(super) is_wide: bool,
    pub(super) has_strangers: bool,
    /// Whether a member that an exec strips of its events is lost for good.
    pub(super) loses_stripped: bool,
    /// The command, for as long as it is still a copy of us.
    pub(super) dormant: Option<u32>,
    pub(super) moves: Option<Moves>,
    pub(super) strangers: Strangers,
    /// Whether the cgroups' lists have to be read, as a move may have been misjudged.
    pub(super) is_unsure: bool,
}

impl Sieve {
    #[inline(always)]
    pub(super) fn admits(&mut self, event: &Event<'_>, sink: &mut dyn Sink) -> bool {
        match self.rules.get(event.index) {
            Some(Rule::Pick) => self.lineage.has(event.tid) && self.dormant != Some(event.tid),
            Some(Rule::Move) => {
                self.follow_move(event, sink);
                false
            }
            _ => true,
        }
    }

    /// Takes a record of a side-band ring.
    pub(super) fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, sink: &mut dyn Sink) {
        if let Some(moves) = self.moves.as_ref().filter(|moves| !moves.are_traced())
            && let Some((pid, tid)) = author(record)
            && !self.lineage.has(tid)
            && moves.was_inside(tid, time_ns)
        {
            self.join(pid, tid, time_ns, sink);
        }
        let seen = self.lineage.observe(record);
        let is_map = matches!(record, SideBand::Map(_));
        match (seen, *record) {
            // Mappings are always asked for, as they tell an exit from a set-id exec.
            _ if is_map && !self.reach.mappings => return,
            (Seen::Stripped(program), SideBand::Exit { tid, .. }) => {
                if self.loses_stripped && self.lineage.has(tid) {
                    sink.lost(&Loss::unwatched(time_ns, time_ns, Event::UNKNOWN));
                    sink.notice(&program.lost_for_good());
                }
                if self.is_wide {
                    return;
                }
                self.lineage.bury(tid);
            }
            (Seen::Others, _) if self.has_strangers => {
                let passes = if is_map { self.reach.all_mappings } else { self.reach.all_names };
                if self.moves.is_some() && !self.reach.all_mappings {
                    self.strangers.observe(record);
                }
                if !passes {
                    return;
                }
            }
            (_, SideBand::Name { tid, .. }) if self.dormant == Some(tid) => self.dormant = None,
            _ => {}
        }
        sink.side_band(time_ns, record);
        if let (Seen::Foundling, &SideBand::Fork { tid, .. }) = (seen, record) {
            sink.side_band(time_ns, &SideBand::Membership { tid, member: true });
        }
    }

    #[cold]
    fn follow_move(&mut self, event: &Event<'_>, sink: &mut dyn Sink) {
        let moved = self.moves.as_mut().and_then(|moves| moves.read(event));
        let Some(Move { tid, name, is_inside }) = moved else { return };
        let (pid, time_ns) = (existing::process_of(tid).unwrap_or(tid), event.time_ns);
        // The tracepoint does not say whether a first thread takes the others along. As a rule it does.
        let mut threads = vec![tid];
        if pid == tid {
            let members = self.lineage.living().filter(|&(_, of)| of == pid).map(|(tid, _)| tid);
            threads.extend(members.chain(existing::threads_of(pid)).filter(|&other| other != tid));
        }
        self.is_unsure |= threads.len() > 1;
        let was_inside = self.lineage.has(tid);
        for tid in threads {
            match (is_inside, self.lineage.has(tid)) {
                (true, false) => self.join(pid, tid, time_ns, sink),
                (false, true) => self.leave(tid, time_ns, sink),
                _ => {}
            }
        }
        if is_inside && !was_inside {
            sink.side_band(time_ns, &SideBand::Name { pid, tid, name, exec: false });
        }
    }

    /// Makes a thread a member, and tells what has been kept back about its process.
    pub(super) fn join(&mut self, pid: u32, tid: u32, time_ns: u64, sink: &mut dyn Sink) {
        let is_known = self.lineage.has_process(pid);
        self.lineage.add(pid, tid);
        sink.side_band(time_ns, &SideBand::Membership { tid, member: true });
        if !is_known {
            let stranger = self.strangers.take(pid);
            let Reach { all_names, mappings, all_mappings, data_mappings } = self.reach;
            if !all_names {
                existing::tell_names(pid, time_ns, sink);
            }
            if mappings && !all_mappings && !stranger.is_complete {
                existing::tell_mappings(pid, data_mappings, time_ns, sink);
            }
            stranger.tell(pid, time_ns, sink);
        }
    }

    pub(super) fn leave(&mut self, tid: u32, time_ns: u64, sink: &mut dyn Sink) {
        self.lineage.remove(tid);
        sink.side_band(time_ns, &SideBand::Membership { tid, member: false });
    }
}

/// The process and thread that made the kernel write a record.
fn author(record: &SideBand<'_>) -> Option<(u32, u32)> {
    match *record {
        SideBand::Fork { parent_pid: pid, parent_tid: tid, .. }
        | SideBand::Name { pid, tid, .. }
        | SideBand::Exit { pid, tid } => Some((pid, tid)),
        _ => None,
    }
}
