//! The counts of each thread that a launched command creates.
//!
//! An inherited counter reads as one sum. But the kernel writes a record of each thread's part as that thread ends.
//! Where it leaves that record out, [`Farewells`] stand in.

use std::ops::ControlFlow;

use super::farewell::{Farewells, Parts, kernel_tells_parts};
use super::open::Gauge;
use super::outfit::Gauges;
use crate::attr::{flag, pmu, software};
use crate::live::descriptor::Subject;
use crate::live::ring::Ring;
use crate::record::{Header, kind};
use crate::{
    Attr, Error, Event, EventRequest, LiveSource, Notice, Progress, Result, SideBand, Sink, Source,
    Target,
};

/// Room for 400 threads to end between two looks. There is a ring for each counter and CPU.
const PAGES: usize = 4;

#[derive(Debug)]
pub(super) struct Offspring {
    /// One for each of the command's gauges, with its place among them all.
    rings: Vec<(usize, Ring)>,
    farewells: Option<Farewells>,
    pid: u32,
    has_gauges: bool,
    names: LiveSource,
    born: u64,
    ended: u64,
    /// Those of the threads that have ended.
    parts: Parts,
    /// Why the threads' parts are not known, if that is known.
    obstacle: Option<String>,
}

impl Offspring {
    /// The gauges must have been opened with `INHERIT_STAT`.
    pub(super) fn open(pid: u32, gauges: &[Gauge]) -> Result<Self> {
        let open = |gauge: &Gauge| {
            // An idle twin that is not inherited owns the ring. That also keeps the kernel from
            // swapping the command's own events with a child's, whose end would then have no record.
            let mut attr = gauge.attr;
            attr.flags &= !(flag::INHERIT | flag::INHERIT_STAT | flag::ENABLE_ON_EXEC);
            attr.flags |= flag::DISABLED;
            let ring = Ring::open(&attr, gauge.place, PAGES)??;
            gauge.descriptor.set_output(&ring.owner).map(|()| ring)
        };
        let (mut rings, mut farewells, mut obstacle) = (Vec::new(), None, None);
        if kernel_tells_parts().is_ok_and(|tells| !tells) {
            match Farewells::open(pid, gauges) {
                Ok(opened) => farewells = Some(opened),
                Err(error) => {
                    obstacle = Some(format!(
                        "sampling them takes the right to trace, and not every kernel can ({error})"
                    ));
                }
            }
        }
        for (at, gauge) in gauges.iter().enumerate().filter(|_| farewells.is_none()) {
            if gauge.place.subject == Subject::Thread(pid) {
                let ring = open(gauge).map_err(|cause| Error::io("count each thread", cause))?;
                rings.push((at, ring));
            }
        }
        let mut builder = LiveSource::builder(Target::process(pid)).ring_pages(Some(1));
        builder.names_only = true;
        let mut silent = EventRequest::pmu("dummy", Attr::new(pmu::SOFTWARE, software::DUMMY));
        silent.exclude.kernel = true;
        let names = builder.open(&[silent])?;
        let has_gauges = gauges.iter().any(|gauge| gauge.place.subject == Subject::Thread(pid));
        Ok(Self {
            rings,
            farewells,
            pid,
            has_gauges,
            names,
            born: 0,
            ended: 0,
            parts: Parts::new(),
            obstacle,
        })
    }

    /// Whether records come at every switch, and so have to be gathered often.
    pub(super) fn is_sampling(&self) -> bool {
        self.farewells.is_some()
    }

    /// Takes the records so far, and tells of the threads' names as of `time_ns`. The first call begins to watch.
    pub(super) fn gather(&mut self, time_ns: u64, sink: &mut dyn Sink) -> Result<Progress> {
        self.farewells.iter_mut().for_each(Farewells::gather);
        let width = self.rings.last().map_or(0, |&(at, _)| at + 1);
        for (number, (at, ring)) in self.rings.iter_mut().enumerate() {
            ring.exchange();
            while let Some((header, record)) = ring.peek() {
                let body = &record[Header::SIZE..];
                if let (kind::READ, [[_, _, _, _, a, b, c, d], values @ ..]) =
                    (header.kind, body.as_chunks::<8>().0)
                {
                    let tid = u32::from_ne_bytes([*a, *b, *c, *d]);
                    let part = self.parts.entry(tid).or_insert_with(|| vec![[0; 3]; width]);
                    for (sum, value) in part[*at].iter_mut().zip(values) {
                        *sum = sum.saturating_add(u64::from_ne_bytes(*value));
                    }
                    self.ended += u64::from(number == 0);
                }
                ring.consume(header.size);
            }
            ring.exchange();
        }
        self.names.advance(&mut Names { born: &mut self.born, time_ns, sink }, 0)
    }

    /// Takes all that is left, and stops watching.
    pub(super) fn finish(&mut self, time_ns: u64, sink: &mut dyn Sink) -> Result<()> {
        self.names.stop();
        while let Progress::Until(_) = self.gather(time_ns, sink)? {}
        Ok(())
    }

    /// Takes the parts of the threads that have ended out of the gauges' growth, and gives them as readings.
    #[allow(clippy::type_complexity, reason = "the key and value of a reading")]
    pub(super) fn split(&mut self, gauges: &mut Gauges) -> Vec<((usize, [u64; 2]), [u64; 3])> {
        match self.farewells.take().map(|farewells| farewells.parts(self.pid, &gauges.all)) {
            Some(Ok(parts)) => (self.ended, self.parts) = (parts.len() as u64, parts),
            Some(Err(why)) => self.obstacle = Some(why.into()),
            None => {}
        }
        let mut readings = Vec::new();
        for (tid, part) in std::mem::take(&mut self.parts) {
            let is_inherited =
                |(_, gauge): &(usize, &mut Gauge)| gauge.place.subject == Subject::Thread(self.pid);
            for (at, gauge) in gauges.all.iter_mut().enumerate().filter(is_inherited) {
                gauge.growth = std::array::from_fn(|i| gauge.growth[i].saturating_sub(part[at][i]));
                let [raw, enabled_ns, running_ns] = part[at];
                let enabled_ns = gauge.witness.map_or(enabled_ns, |witness| part[witness][2]);
                let [cpu, _] = gauge.key();
                let reading = |index| ((index, [cpu, tid.into()]), [raw, enabled_ns, running_ns]);
                readings.extend(gauge.index.map(reading));
            }
        }
        readings
    }

    /// After the split, a notice if some threads' parts are not known.
    pub(super) fn notice(&self) -> Option<Notice> {
        let left = self.born.saturating_sub(self.ended);
        let why = match &self.obstacle {
            Some(obstacle) => format!("whose counts this kernel does not tell, and {obstacle}"),
            None => "that had not ended".into(),
        };
        (left > 0 && self.has_gauges).then(|| {
            let text = format!(
                "the command's line includes {left} threads {why}; use -p once they exist, or for tracepoints \
                 add --record FILE"
            );
            Notice::new("threads_lumped", text)
        })
    }
}

/// Passes on only names and births.
struct Names<'a> {
    born: &'a mut u64,
    /// A later time could end an interval before its reading.
    time_ns: u64,
    sink: &'a mut dyn Sink,
}

impl Sink for Names<'_> {
    fn event(&mut self, _: &Event<'_>) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>) {
        *self.born += u64::from(matches!(record, SideBand::Fork { .. }));
        if matches!(record, SideBand::Fork { .. } | SideBand::Name { .. }) {
            self.sink.side_band(self.time_ns, record);
        }
    }
}
