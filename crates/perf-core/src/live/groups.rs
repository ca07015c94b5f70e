//! Turns the running totals that a group's leader reads into snapshots of what each event has added.

use std::ops::ControlFlow;

use rustc_hash::FxHashMap;

use super::lane::RingLane;
use super::plan::is_counted;
use crate::attr::{read, sample};
use crate::{Catalog, Event, Loss, Notice, SideBand, Sink, Snapshot};

#[derive(Debug)]
pub(super) struct Groups {
    /// For each event of the catalog, the words that each member takes in its counts, if it leads a group.
    strides: Vec<Option<usize>>,
    /// For each event, whether it is in a group.
    is_member: Vec<bool>,
    /// By descriptor id: the event, and its total when last read.
    totals: FxHashMap<u64, (usize, u64)>,
    /// By the id of its leader: how long the group had been enabled and running when last read.
    times_ns: FxHashMap<u64, [u64; 2]>,
}

impl Groups {
    /// What a leader's `read_format` has, besides the count of losses where the kernel keeps one.
    pub(super) const FORMAT: u64 =
        read::GROUP | read::TOTAL_TIME_ENABLED | read::TOTAL_TIME_RUNNING | read::ID;

    /// `None` if nothing is counted.
    pub(super) fn of(catalog: &Catalog) -> Option<Self> {
        let (mut strides, mut is_member) = (Vec::new(), Vec::new());
        for event in &catalog.events {
            let format = event.attr.read_format;
            let leads = event.attr.samples(sample::READ) && format & Self::FORMAT == Self::FORMAT;
            strides.push(leads.then_some(2 + usize::from(format & read::LOST != 0)));
            is_member.push(leads || is_counted(event));
        }
        let (any_leads, (totals, times_ns)) =
            (strides.iter().any(Option::is_some), Default::default());
        any_leads.then_some(Self { strides, is_member, totals, times_ns })
    }

    /// Learns of a descriptor of the event at `index`.
    pub(super) fn add_id(&mut self, id: u64, index: usize) {
        if self.is_member.get(index) == Some(&true) {
            self.totals.insert(id, (index, 0));
        }
    }

    /// Delivers what the groups have counted since their last samples.
    pub(super) fn read_all(&mut self, lanes: &[RingLane], time_ns: u64, sink: &mut dyn Sink) {
        for lane in lanes {
            for leader in lane.writers.iter().map(|writer| &writer.descriptor) {
                let (Some(words), Some(cpu)) = (leader.group_counts(), lane.cpu) else { continue };
                if let Some(&(index, _)) = leader.id().ok().and_then(|id| self.totals.get(&id)) {
                    self.deliver(index, cpu, time_ns, |at| words.get(at).copied(), sink);
                }
            }
        }
    }

    fn deliver(
        &mut self,
        leader: usize,
        cpu: u32,
        time_ns: u64,
        word: impl Fn(usize) -> Option<u64>,
        sink: &mut dyn Sink,
    ) -> Option<()> {
        let stride = (*self.strides.get(leader)?)?;
        let (members, now_ns) = (word(0)?, [word(1)?, word(2)?]);
        let before_ns = self.times_ns.insert(word(4)?, now_ns).unwrap_or_default();
        let [enabled_ns, running_ns] = [0, 1].map(|at| now_ns[at].saturating_sub(before_ns[at]));
        for at in (3..).step_by(stride).take(members as usize) {
            let (total, (index, last)) = (word(at)?, self.totals.get_mut(&word(at + 1)?)?);
            let added = total.saturating_sub(std::mem::replace(last, total));
            let (key, values) =
                ([cpu.into(), u64::MAX], [enabled_ns, added, enabled_ns, running_ns]);
            sink.snapshot(&Snapshot::new(*index, time_ns, &key, &values));
        }
        Some(())
    }
}

/// Puts a group's snapshots before each sample of its leader.
pub(super) struct Counting<'a>(pub(super) &'a mut Groups, pub(super) &'a mut dyn Sink);

impl Sink for Counting<'_> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        // A nanosecond early, so that they stay in front when a recording is sorted.
        let (counts, time_ns) = (event.details().counts, event.time_ns.saturating_sub(1));
        self.0.deliver(event.index, event.cpu, time_ns, |at| counts.get(at), self.1);
        self.1.event(event)
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.1.side_band(time_ns, record);
    }

    fn lost(&mut self, loss: &Loss) {
        self.1.lost(loss);
    }

    fn notice(&mut self, notice: &Notice) {
        self.1.notice(notice);
    }
}
