//! The names and mappings of processes outside the target's cgroups, held back in case one is moved in.
//!
//! By the time that the move is read, a short job has ended and `/proc` has nothing to say of it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Mapping, SideBand, Sink};

/// A process that maps more than this lives long enough to be looked up.
const MAX_MAPPINGS: usize = 256;

#[derive(Clone, Debug, Default)]
pub(in crate::live) struct Stranger {
    name: Vec<u8>,
    /// A child shares its parent's until it maps something.
    mappings: Arc<Vec<(Mapping<'static>, Box<[u8]>)>>,
    /// Whether these are all, as they are if the exec was seen.
    pub(in crate::live) is_complete: bool,
}

#[derive(Debug, Default)]
pub(in crate::live) struct Strangers(FxHashMap<u32, Stranger>);

impl Strangers {
    pub(in crate::live) fn observe(&mut self, record: &SideBand<'_>) {
        match *record {
            SideBand::Name { pid, tid, name, exec } if pid == tid => {
                let stranger = self.0.entry(pid).or_default();
                if exec {
                    *stranger = Stranger { is_complete: true, ..Stranger::default() };
                }
                stranger.name = name.into();
            }
            SideBand::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                let parent = self.0.get(&parent_pid).cloned();
                self.0.insert(pid, parent.unwrap_or_default());
            }
            SideBand::Exit { pid, tid } if pid == tid => drop(self.0.remove(&pid)),
            SideBand::Map(map) => {
                let stranger = self.0.entry(map.pid).or_default();
                if stranger.mappings.len() == MAX_MAPPINGS {
                    (stranger.mappings, stranger.is_complete) = (Arc::default(), false);
                }
                let mapping = Mapping { path: &[], build_id: None, ..map };
                Arc::make_mut(&mut stranger.mappings).push((mapping, map.path.into()));
            }
            _ => {}
        }
    }

    pub(in crate::live) fn take(&mut self, pid: u32) -> Stranger {
        self.0.remove(&pid).unwrap_or_default()
    }
}

impl Stranger {
    pub(in crate::live) fn tell(&self, pid: u32, time_ns: u64, sink: &mut dyn Sink) {
        if !self.name.is_empty() {
            let name = SideBand::Name { pid, tid: pid, name: &self.name, exec: false };
            sink.side_band(time_ns, &name);
        }
        for (mapping, path) in self.mappings.iter() {
            sink.side_band(time_ns, &SideBand::Map(Mapping { pid, tid: pid, path, ..*mapping }));
        }
    }
}
