//! The tasks of a target as `/proc` shows them now.

use std::sync::Arc;

use perfscope_base::proc;
use procfs::process::StatFlags;
use rustix::thread::{Pid, sched_getaffinity};

use super::existing;
use crate::CpuSet;

/// Named processes and threads. The children that a process had before it was named are not its own.
#[derive(Clone, Debug, Default)]
pub(crate) struct Roster {
    pids: Vec<u32>,
    tids: Vec<u32>,
    /// The processes that were there when it was named, in order.
    elders: Arc<[u32]>,
}

impl Roster {
    pub(super) fn attached(pids: &[u32], tids: &[u32]) -> Self {
        let elders = if pids.len() + tids.len() > 0 { existing::processes() } else { Vec::new() };
        Self { pids: pids.into(), tids: tids.into(), elders: in_order(elders).into() }
    }

    pub(super) fn launched(pid: u32) -> Self {
        Self { pids: vec![pid], ..Self::default() }
    }

    /// The named processes, those in `also`, and all that have since been born below them.
    pub(super) fn processes(&self, also: &[u32]) -> Vec<u32> {
        let mut family = in_order([&self.pids, also].concat());
        if family.is_empty() {
            return family;
        }
        let is_known =
            |pid: &u32| self.elders.binary_search(pid).is_ok() || family.binary_search(pid).is_ok();
        let young = existing::processes().into_iter().filter(|pid| !is_known(pid));
        let parent = |pid: u32| Some(proc::stat(pid).ok()?.ppid as u32);
        let mut young: Vec<_> = young.filter_map(|pid| Some((pid, parent(pid)?))).collect();
        let mut next = 0;
        while let Some(&ancestor) = family.get(next) {
            let children = young.extract_if(.., |&mut (_, parent)| parent == ancestor);
            family.extend(children.map(|(pid, _)| pid));
            next += 1;
        }
        family
    }

    /// The named threads and those of [`Self::processes`], in order. Of the processes in `also`, one that a named
    /// thread belongs to is left out: its other threads are not the target's.
    pub(super) fn threads(&self, also: &[u32]) -> Vec<u32> {
        let partial = processes_of(self.tids.iter().copied());
        let also: Vec<_> = also.iter().copied().filter(|pid| !partial.contains(pid)).collect();
        let threads = self.processes(&also).into_iter().flat_map(existing::threads_of);
        in_order(threads.chain(self.tids.iter().copied()).collect())
    }
}

pub(super) fn in_order(mut ids: Vec<u32>) -> Vec<u32> {
    ids.sort_unstable();
    ids.dedup();
    ids
}

pub(super) fn processes_of(threads: impl Iterator<Item = u32>) -> Vec<u32> {
    in_order(threads.filter_map(existing::process_of).collect())
}

/// Whether a thread exists and has not begun to exit.
pub(super) fn is_living(tid: u32) -> bool {
    proc::stat(tid).is_ok_and(|stat| stat.flags & StatFlags::PF_EXITING.bits() == 0)
}

/// Whether the affinity of some of these threads lets them use one of `cpus`.
pub(super) fn may_run_on(threads: &[u32], cpus: &CpuSet) -> bool {
    let mut masks =
        threads.iter().filter_map(|&tid| sched_getaffinity(Pid::from_raw(tid as i32)).ok());
    let cpus =
        || cpus.iter().map(|cpu| cpu as usize).filter(|&cpu| cpu < rustix::thread::CpuSet::MAX_CPU);
    masks.any(|mask| cpus().any(|cpu| mask.is_set(cpu)))
}
