//! Takes into a live source the events that its keeper has opened, and closes those that have ended.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::LiveSource;
use super::keeper::News;
use super::lane::RingLane;
use super::wiring::{Gear, Role};
use crate::Loss;

impl LiveSource {
    pub(super) fn all_lanes(&mut self) -> impl DoubleEndedIterator<Item = &mut RingLane> {
        let witnesses = self.sieve.moves.iter_mut().flat_map(|moves| &mut moves.lanes);
        witnesses.chain(&mut self.lanes)
    }

    /// Afterwards every sample is known that was written before the call.
    pub(super) fn take_news(&mut self) {
        for news in self.keeper.take_news() {
            match news {
                News::Gear(serial, gear) => self.take_gear(serial, gear),
                // The last counts of a group are read at the end.
                News::Retired(_) if self.groups.is_some() => {}
                News::Retired(serial) => {
                    let ids: Vec<_> =
                        self.all_lanes().flat_map(|lane| lane.retire(serial)).collect();
                    let now_ns = self.clock.now_ns();
                    self.retired_ids.extend(ids.into_iter().map(|id| (now_ns, id)));
                }
                News::Cgroups(cgroups) => {
                    self.sieve.moves.iter_mut().for_each(|moves| moves.cgroups = cgroups.clone());
                    self.watched.cgroups = cgroups;
                }
                News::CpuCame => self.may_lack_names |= self.sieve.is_wide,
                News::Gap(gap) => {
                    let [start_ns, end_ns] = [gap.start_ns, gap.end_ns]
                        .map(|time_ns| time_ns.wrapping_add_signed(self.clock.offset().0));
                    let gap = Loss { start_ns: start_ns.min(*self.window.end()), end_ns, ..gap };
                    let at = self.gaps.partition_point(|other| other.start_ns <= gap.start_ns);
                    self.gaps.insert(at, gap);
                }
                News::Notice(notice) => self.notices.push(notice),
            }
        }
    }

    pub(super) fn take_gear(&mut self, serial: u64, Gear { writers, lanes, .. }: Gear) {
        for mut lane in lanes {
            lane.clock = self.clock.offset();
            lane.set_decoder(Arc::clone(&self.first_decoder));
            // Any other is still read at the next timeout.
            let _ = self.waiter.add(&*lane.ring.owner);
            match &mut self.sieve.moves {
                Some(moves) if lane.key.1 == Role::Witness => moves.lanes.push(lane),
                _ => {
                    let at = self.lanes.partition_point(|other| other.key.1 <= lane.key.1);
                    self.lanes.insert(at, lane);
                }
            }
        }
        for (id, index) in writers.iter().filter_map(|(_, one)| Some((one.id, one.index?))) {
            self.decoder.add_id(id, index);
            self.groups.iter_mut().for_each(|groups| groups.add_id(id, index));
        }
        let mut lanes: FxHashMap<_, _> = self.all_lanes().map(|lane| (lane.key, lane)).collect();
        for (key, mut writer) in writers {
            writer.serial = serial;
            lanes
                .get_mut(&key)
                .into_iter()
                .zip([writer])
                .for_each(|(lane, one)| lane.writers.push(one));
        }
    }

    /// Forgets the closed events whose samples have all been delivered.
    pub(super) fn forget_retired(&mut self) {
        let delivered_ns = self.delivered_ns;
        for (_, id) in self.retired_ids.extract_if(.., |&mut (time_ns, _)| time_ns < delivered_ns) {
            self.decoder.remove_id(id);
        }
    }
}
