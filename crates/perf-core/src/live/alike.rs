//! Tracepoints that come and go during a run, as further places of one of its events.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::descriptor::{Place, Subject};
use super::lane::Writer;
use super::wiring::{Gear, RingKey, Wire};
use super::{LiveSource, State, attach};
use crate::{CpuSet, Error, Result};

/// A serial that the keeper never reaches.
const CLOSED: u64 = u64::MAX;

/// A source's events, which it shares with its keeper.
#[derive(Clone, Debug)]
pub(super) struct Alike {
    /// As they were at the start.
    models: Arc<[Wire]>,
    current: Arc<Mutex<Vec<Wire>>>,
}

impl Alike {
    pub(super) fn new(wires: &[Wire]) -> Self {
        Self { models: wires.into(), current: Arc::new(Mutex::new(wires.to_vec())) }
    }

    /// What is to be opened wherever the target spreads.
    pub(super) fn current(&self) -> MutexGuard<'_, Vec<Wire>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl LiveSource {
    /// The time of the events' clock.
    pub fn now_ns(&self) -> u64 {
        self.clock.now_ns()
    }

    /// Opens the second tracepoint of each pair, and delivers its samples as the first's, whose fields it must
    /// have. They are enabled in this order.
    pub fn open_alike(&mut self, pairs: &[(u64, u64)]) -> Result<()> {
        if self.state != State::Running {
            return Ok(());
        }
        self.take_news();
        #[cfg(feature = "bpf")]
        self.operands.iter_mut().try_for_each(|operands| operands.attach(pairs))?;
        let mut wires = Vec::new();
        for &(model, tracepoint) in pairs {
            for model in self.alike.models.iter().filter(|wire| wire.tracepoint() == Some(model)) {
                let mut wire = Wire { joins_group: false, is_read: false, ..model.clone() };
                wire.attr.config = tracepoint;
                wires.push(wire);
            }
        }
        let mut gear = Gear::default();
        gear.writers = self.open_everywhere(&wires)?;
        self.alike.current().extend(wires);
        for &(_, tracepoint) in pairs {
            let writers = gear.writers.iter().map(|(_, writer)| writer);
            for writer in writers.filter(|writer| writer.tracepoint == Some(tracepoint)) {
                writer
                    .descriptor
                    .enable()
                    .map_err(|cause| Error::io("enable the events", cause))?;
            }
        }
        self.take_gear(0, gear);
        Ok(())
    }

    fn open_everywhere(&mut self, wires: &[Wire]) -> Result<Vec<(RingKey, Writer)>> {
        let mut all = self.open_on(wires, Subject::AllTasks)?;
        if !self.watched.is_threads() {
            for subject in
                self.watched.subjects(&[]).into_iter().filter(|&it| it != Subject::AllTasks)
            {
                all.extend(self.open_on(wires, subject)?);
            }
            return Ok(all);
        }
        let members = self.sieve.lineage.living_processes();
        let list = || self.watched.roster.threads(&members);
        let open = |tid| self.open_on(wires, Subject::Thread(tid));
        let before = list();
        let mut opened = before.iter().copied().map(open).collect::<Result<Vec<_>>>()?;
        if list().iter().any(|tid| before.binary_search(tid).is_err()) {
            opened.clear();
            let attached = attach::among_births(list, open)?;
            self.notices.extend(attached.doubt);
            opened = attached.gear;
        }
        all.extend(opened.into_iter().flatten());
        Ok(all)
    }

    /// Opens those of `wires` that belong on `subject`, for each ring that they may write to.
    fn open_on(&self, wires: &[Wire], subject: Subject) -> Result<Vec<(RingKey, Writer)>> {
        let (mut writers, online) = (Vec::new(), CpuSet::online()?);
        for wire in wires.iter().filter(|wire| wire.on_subjects != (subject == Subject::AllTasks)) {
            for lane in self.lanes.iter().filter(|lane| lane.key.1 == wire.role) {
                let is_wanted = lane.cpu.map_or(lane.key.0.subject == subject, |cpu| {
                    wire.has_cpu(cpu)
                        && (online.contains(cpu) || matches!(subject, Subject::Thread(_)))
                });
                if is_wanted {
                    let place = Place { subject, cpu: lane.cpu };
                    let writer = wire.connect(place, &lane.ring.owner, None, false)?;
                    writers.extend(writer.map(|writer| (lane.key, writer)));
                }
            }
        }
        Ok(writers)
    }

    /// Closes all the descriptors of a tracepoint, for good.
    pub fn close_tracepoint(&mut self, tracepoint: u64) {
        for wire in self.alike.current().iter_mut().filter(|it| it.tracepoint() == Some(tracepoint))
        {
            wire.cpus = Some(CpuSet::default());
        }
        self.take_news();
        #[cfg(feature = "bpf")]
        self.operands.iter_mut().for_each(|operands| operands.detach(tracepoint));
        for lane in &mut self.lanes {
            let own = lane.writers.iter_mut().filter(|it| it.tracepoint == Some(tracepoint));
            own.for_each(|writer| writer.serial = CLOSED);
            lane.retire(CLOSED);
        }
    }
}
