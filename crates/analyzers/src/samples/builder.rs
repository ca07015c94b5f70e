//! Samples that were gathered and named somewhere else.

use perfscope_core::Event;

use super::set::{Origin, Place, Row};
use super::{Filter, Samples, Weigh, Weight};
use crate::report::{Frame, FrameId};

/// Where some samples were taken.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SampledThread<'a> {
    /// Its name.
    pub name: &'a [u8],
    /// Its process, if known.
    pub pid: Option<u32>,
    /// Its id, if known.
    pub tid: Option<u32>,
    /// Its machine, or nothing.
    pub host: &'a str,
    /// Its container, or nothing.
    pub container: &'a str,
}

impl SampledThread<'_> {
    pub(super) fn origin(&self) -> Origin {
        let [pid, tid] = [self.pid, self.tid].map(|id| id.unwrap_or(Event::UNKNOWN));
        Origin { pid, tid, cpu: Event::UNKNOWN }
    }
}

/// Makes [`Samples`] from stacks that have their names already.
#[derive(Debug)]
pub struct SamplesBuilder {
    samples: Samples,
}

impl SamplesBuilder {
    /// For the samples of one event.
    pub fn new(event: &str) -> Self {
        Self { samples: Samples::new(event, Weigh::Samples) }
    }

    /// Interns a frame.
    pub fn frame(&mut self, frame: Frame) -> FrameId {
        self.samples.names.frame(frame)
    }

    /// Adds samples of one stack, leaf first. An empty stack stands for an unknown place.
    pub fn add(&mut self, stack: &[FrameId], thread: &SampledThread<'_>, weight: Weight) {
        let names = &mut self.samples.names;
        let unknown = stack.is_empty().then(|| names.frame(Frame::new(super::set::UNKNOWN)));
        let stack = names.stack(if stack.is_empty() { unknown.as_slice() } else { stack });
        let [task, host, container] =
            [thread.name, thread.host.as_bytes(), thread.container.as_bytes()]
                .map(|name| (!name.is_empty()).then(|| names.frame(Frame::task(name))));
        self.samples.rows.push(Row { stack, task, origin: thread.origin(), weight });
        self.samples.places.push(Place { host, container });
    }

    /// The samples, less those that `filter` hides by task or function.
    pub fn finish(mut self, filter: &Filter) -> Samples {
        let mut periods = (self.samples.rows.iter())
            .map(|row| row.weight.period as f64 / row.weight.samples as f64);
        let first = periods.next();
        if periods.any(|period| Some(period) != first) {
            self.samples.weigh = Weigh::Period;
        }
        self.samples.hide(filter);
        self.samples
    }
}
