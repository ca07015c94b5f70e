//! Who descends from the target, which of those still live, and whose events an exec has ended.

use rustc_hash::FxHashMap;

use super::clock::ClockOffset;
use super::{existing, roster};
use crate::{Notice, SideBand, Target};

/// `PID_MAX_LIMIT`.
const MAX_TIDS: usize = 1 << 22;

/// What a side-band record means for the target.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Seen {
    /// It is about one of the target's processes, or about no task at all.
    Ours,
    /// It is the birth of a member whose parent was not known to be one.
    Foundling,
    Others,
    /// It looks like an exit, and is none. A task that runs a set-id program, or one that it may not read, is
    /// stripped of its events as if it had died. That comes after its new name and before its first mapping.
    Stripped(Program),
}

/// A task's name at its exec.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Program([u8; 16]);

impl Program {
    fn new(name: &[u8]) -> Self {
        Self(std::array::from_fn(|at| name.get(at).copied().unwrap_or(0)))
    }

    /// Says that it changed its privileges, and what came of that.
    pub(super) fn notice(self, outcome: &str) -> Notice {
        let name = self.0.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii();
        let why = "is set-id or otherwise privileged, so the kernel ended its events as it started";
        Notice::loss("privileged_program", format!("{name} {why}{outcome}"))
    }

    pub(super) fn lost_for_good(self) -> Notice {
        self.notice(", and these results lack it; run as root to follow it")
    }
}

/// It needs records of names, forks, exits and code mappings, in time order.
#[derive(Debug)]
pub(super) struct Lineage {
    /// One bit a tid. It outlives its thread, whose last events follow its exit record.
    members: Vec<u64>,
    /// The process of each living member, and how many of those each process has.
    living: FxHashMap<u32, u32>,
    processes: FxHashMap<u32, u32>,
    /// Any task that has taken its new name in an exec, and has mapped nothing yet.
    starting: FxHashMap<u32, Program>,
    follows_forks: bool,
    /// Whether a process with one member has no thread that is not.
    takes_whole_processes: bool,
    /// When a member was last found dead ahead of its exit record.
    buried_ns: u64,
    /// How many members have exited.
    pub(super) exits: u64,
}

impl Lineage {
    /// With no members yet.
    pub(super) fn new(target: &Target, follows_forks: bool) -> Self {
        Self {
            members: vec![0; if target.is_tasks() { MAX_TIDS / 64 } else { 0 }],
            living: FxHashMap::default(),
            processes: FxHashMap::default(),
            starting: FxHashMap::default(),
            follows_forks,
            takes_whole_processes: target.tids.is_empty() && target.cgroups.is_empty(),
            buried_ns: 0,
            exits: 0,
        }
    }

    #[inline(always)]
    pub(super) fn has(&self, tid: u32) -> bool {
        self.members.get(tid as usize / 64).is_some_and(|word| word >> (tid % 64) & 1 != 0)
    }

    pub(super) fn has_process(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    /// Each living member, as its tid and pid.
    pub(super) fn living(&self) -> impl Iterator<Item = (u32, u32)> {
        self.living.iter().map(|(&tid, &pid)| (tid, pid))
    }

    pub(super) fn living_processes(&self) -> Vec<u32> {
        self.processes.keys().copied().collect()
    }

    pub(super) fn add(&mut self, pid: u32, tid: u32) {
        self.bury(tid);
        if let Some(word) = self.members.get_mut(tid as usize / 64) {
            *word |= 1 << (tid % 64);
            self.living.insert(tid, pid);
            *self.processes.entry(pid).or_default() += 1;
        }
    }

    /// Adds threads that `/proc` has listed.
    pub(super) fn add_listed(&mut self, tids: &[u32]) {
        for &tid in tids {
            if !self.living.contains_key(&tid) {
                self.add(existing::process_of(tid).unwrap_or(tid), tid);
            }
        }
    }

    pub(super) fn remove(&mut self, tid: u32) {
        self.bury(tid);
        if let Some(word) = self.members.get_mut(tid as usize / 64) {
            *word &= !(1 << (tid % 64));
        }
    }

    /// Takes a member for dead.
    pub(super) fn bury(&mut self, tid: u32) {
        let Some(pid) = self.living.remove(&tid) else { return };
        match self.processes.get_mut(&pid) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.processes.remove(&pid)),
        }
    }

    /// Records were lost, so an exit that follows an exec's name may be a real one.
    pub(super) fn doubt(&mut self) {
        self.starting.clear();
    }

    pub(super) fn observe(&mut self, record: &SideBand<'_>) -> Seen {
        let (pid, tid) = match *record {
            SideBand::Fork { pid, tid, parent_pid, parent_tid } => {
                let is_kin = self.takes_whole_processes && self.has_process(parent_pid);
                let has_parent = self.has(parent_tid);
                if self.follows_forks && (has_parent || is_kin) {
                    self.add(pid, tid);
                    return if has_parent { Seen::Ours } else { Seen::Foundling };
                }
                self.remove(tid);
                (pid, tid)
            }
            // Every task outside our pid namespace is 0.
            SideBand::Name { pid, tid: tid @ 1.., name, exec: true } => {
                self.starting.insert(tid, Program::new(name));
                // A thread that execs is the last of its process, and takes over the first one's number.
                if self.has_process(pid) && !self.living.contains_key(&tid) {
                    self.living.retain(|_, process| *process != pid);
                    self.processes.remove(&pid);
                    self.add(pid, tid);
                }
                (pid, tid)
            }
            SideBand::Name { pid, tid, .. } => (pid, tid),
            SideBand::Map(map) => {
                self.starting.remove(&map.tid);
                (map.pid, map.tid)
            }
            SideBand::Exit { pid, tid } => {
                if let Some(program) = self.starting.remove(&tid) {
                    return Seen::Stripped(program);
                }
                self.exits += u64::from(self.has(tid));
                self.bury(tid);
                (pid, tid)
            }
            _ => return Seen::Ours,
        };
        if self.has(tid) || self.has_process(pid) { Seen::Ours } else { Seen::Others }
    }

    /// Whether no member is left, given that the records up to `read_ns` have been observed.
    pub(super) fn is_extinct(&mut self, read_ns: u64, clock: ClockOffset) -> bool {
        while let Some(&tid) = self.living.keys().next() {
            if roster::is_living(tid) {
                return false;
            }
            // The record of its last child may be still to come.
            self.bury(tid);
            self.buried_ns = clock.now_ns();
        }
        read_ns >= self.buried_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Mapping;

    fn fork(parent: (u32, u32), pid: u32, tid: u32) -> SideBand<'static> {
        SideBand::Fork { pid, tid, parent_pid: parent.0, parent_tid: parent.1 }
    }

    fn exec(pid: u32) -> SideBand<'static> {
        SideBand::Name { pid, tid: pid, name: b"sudo", exec: true }
    }

    fn of_process(pid: u32) -> Lineage {
        let mut lineage = Lineage::new(&Target::process(pid), true);
        lineage.add(pid, pid);
        lineage
    }

    #[test]
    fn only_an_exit_between_an_exec_and_its_first_mapping_is_none() {
        let (mut lineage, exit) = (of_process(5), SideBand::Exit { pid: 5, tid: 5 });
        lineage.observe(&exec(5));
        assert_eq!(lineage.observe(&exit), Seen::Stripped(Program::new(b"sudo")));
        assert_eq!(lineage.living().count(), 1);
        lineage.observe(&exec(5));
        lineage.observe(&SideBand::Map(Mapping { pid: 5, tid: 5, ..Mapping::default() }));
        assert_eq!((lineage.observe(&exit), lineage.living().count()), (Seen::Ours, 0));
    }

    #[test]
    fn a_number_that_a_stranger_reuses_is_no_member() {
        let mut lineage = of_process(5);
        assert_eq!(lineage.observe(&fork((5, 5), 6, 6)), Seen::Ours);
        lineage.observe(&SideBand::Exit { pid: 6, tid: 6 });
        assert!(lineage.has(6), "its last events follow its exit");
        assert_eq!(lineage.observe(&fork((1, 1), 6, 6)), Seen::Others);
        assert!(!lineage.has(6));
    }

    #[test]
    fn a_thread_that_execs_lives_on_under_its_processs_number() {
        let mut lineage = of_process(5);
        for record in [fork((5, 5), 5, 7), SideBand::Exit { pid: 5, tid: 5 }, exec(5)] {
            assert_eq!(lineage.observe(&record), Seen::Ours);
        }
        assert_eq!(lineage.living().collect::<Vec<_>>(), [(5, 5)]);
    }

    #[test]
    fn an_unlisted_threads_child_belongs_to_a_process_but_not_to_a_thread() {
        assert_eq!(of_process(5).observe(&fork((5, 8), 9, 9)), Seen::Foundling);
        let mut lineage = Lineage::new(&Target { tids: vec![5], ..Target::default() }, true);
        lineage.add(5, 5);
        assert_eq!(lineage.observe(&fork((5, 8), 9, 9)), Seen::Others);
    }
}
