//! Gauges that are read together, and their opening on one more thread, cgroup or CPU.

use super::Counter;
use super::open::{Gauge, Opening};
use crate::attr::flag;
use crate::live::keeper::{Outfitter, Site};
use crate::live::watched::Watched;
use crate::{CatalogEvent, CpuSet, Error, ErrorKind, Result, Scope, Target};

/// Gauges that were opened together. A witness is named by its place among them.
#[derive(Debug, Default)]
pub(super) struct Gauges {
    pub(super) all: Vec<Gauge>,
    /// The keeper's number for them; 0 for those that were opened at the start.
    pub(super) serial: u64,
}

impl Gauges {
    /// Notes how much each has grown.
    pub(super) fn read(&mut self, elapsed_ns: u64) -> Result<()> {
        for gauge in &mut self.all {
            let mut words = [[0u8; 8]; 3];
            let len = rustix::io::read(&gauge.descriptor, words.as_flattened_mut())
                .map_err(|cause| Error::io("read a counter", cause))?;
            // A pinned event that lost its counter reads as empty.
            if len == 0 {
                gauge.growth = [0, elapsed_ns, 0];
                continue;
            }
            let now = words.map(u64::from_ne_bytes);
            gauge.growth = std::array::from_fn(|at| now[at].saturating_sub(gauge.last[at]));
            gauge.last = now;
        }
        Ok(())
    }

    /// The counter and key of each, and the growth of its count, its time enabled and its time running.
    pub(super) fn readings(&self) -> impl Iterator<Item = ((usize, [u64; 2]), [u64; 3])> {
        self.all.iter().filter_map(|gauge| {
            let [raw, enabled_ns, running_ns] = gauge.growth;
            let enabled_ns = gauge.witness.map_or(enabled_ns, |at| self.all[at].growth[2]);
            Some(((gauge.index?, gauge.key()), [raw, enabled_ns, running_ns]))
        })
    }

    pub(super) fn disable(&self) {
        // It fails only for an event that is already dead.
        self.all.iter().for_each(|gauge| drop(gauge.descriptor.disable()));
    }
}

#[derive(Debug)]
pub(super) struct Outfit {
    pub(super) counters: Vec<Counter>,
    pub(super) events: Vec<CatalogEvent>,
    pub(super) target: Target,
    pub(super) inherit: bool,
    /// For each watch of cgroups, the [`Counter::cgroup`] that it is for. `None` is the target's.
    pub(super) cgroups: Vec<Option<String>>,
}

impl Outfit {
    /// An uncore PMU is never opened again: when its CPU goes offline, the kernel moves its events to another.
    fn belongs(&self, counter: &Counter, site: Site<'_>) -> bool {
        let of_target = counter.request.scope == Scope::Target && self.target.is_tasks();
        !counter.is_uncore()
            && match (site, &counter.cgroup) {
                (Site::AllTasks, None) => !of_target,
                (Site::Thread(_), None) => of_target,
                (Site::Cgroup(list, _), named) => {
                    self.cgroups[list] == *named && (named.is_some() || of_target)
                }
                _ => false,
            }
    }
}

impl Outfitter for Outfit {
    type Gear = Gauges;

    fn open(&mut self, site: Site<'_>, cpus: &CpuSet) -> Result<Gauges> {
        let (mut indexes, mut counters, mut has_leader) = (Vec::new(), Vec::new(), false);
        for (index, counter) in self.counters.iter().enumerate() {
            has_leader &= counter.joins_group;
            if self.belongs(counter, site) {
                indexes.push(index);
                counters.push(Counter { joins_group: has_leader, cgroup: None, ..counter.clone() });
                has_leader = true;
            }
        }
        let events: Vec<_> = indexes.iter().map(|&index| self.events[index].clone()).collect();
        let part = Watched::part(site, cpus, self.target.cpus.clone());
        let inherit = if self.inherit { flag::INHERIT } else { 0 };
        let mut all = match Opening::all(&part, &part.target.tids, inherit, &counters, &events) {
            Err(error) if error.kind() == ErrorKind::NoTarget => Vec::new(),
            other => other?.gauges,
        };
        all.iter_mut().for_each(|gauge| gauge.index = gauge.index.map(|at| indexes[at]));
        Ok(Gauges { all, serial: 0 })
    }

    fn enable(&mut self, gauges: &mut Gauges) -> bool {
        for gauge in gauges.all.iter().filter(|gauge| gauge.needs_enabling) {
            // It fails only for an event that is already dead.
            let _ = gauge.descriptor.enable();
        }
        !gauges.all.is_empty()
    }
}
