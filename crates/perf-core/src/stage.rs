//! A step between a source and its sink.

use std::marker::PhantomData;
use std::ops::ControlFlow;

use crate::forward::PeerTotals;
use crate::{
    Catalog, Event, Launched, Loss, Notice, Progress, Result, SideBand, Sink, Snapshot, Source,
};

/// Watches the stream of a source `S`, or adds to it. What it has no method for is passed on as it is.
pub trait Stage<S: Source + ?Sized> {
    /// Whether the stream can go past it, and so cost nothing. [`advanced`](Self::advanced) is still called.
    fn is_idle(&self) -> bool {
        false
    }

    /// Just before the source starts.
    fn starting(&mut self, _sink: &mut dyn Sink) {}

    /// Just after, with what [`Source::start`] gave.
    fn started(&mut self, _start_ns: Option<u64>) {}

    /// Before each batch.
    fn advancing(&mut self, _sink: &mut dyn Sink) {}

    /// Just before the source is stopped.
    fn stopping(&mut self) {}

    /// Ends the stream with an error, if it has met one. It is asked after each batch.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// A sample.
    #[inline]
    fn event(&mut self, event: &Event<'_>, sink: &mut dyn Sink) -> ControlFlow<()> {
        sink.event(event)
    }

    /// A change to tasks or mappings.
    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, sink: &mut dyn Sink) {
        sink.side_band(time_ns, record);
    }

    /// A gap.
    fn lost(&mut self, loss: &Loss, sink: &mut dyn Sink) {
        sink.lost(loss);
    }

    /// A reading.
    fn snapshot(&mut self, snapshot: &Snapshot<'_>, sink: &mut dyn Sink) {
        sink.snapshot(snapshot);
    }

    /// After each batch.
    fn advanced(&mut self, _source: &mut S, _progress: Progress, _sink: &mut dyn Sink) {}
}

/// A source whose stream passes through a [`Stage`].
pub struct Staged<'a, S: ?Sized, T> {
    source: &'a mut S,
    stage: T,
}

impl<S: ?Sized, T> std::fmt::Debug for Staged<'_, S, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Staged").finish_non_exhaustive()
    }
}

impl<'a, S: Source + ?Sized, T: Stage<S>> Staged<'a, S, T> {
    /// `source` must not have started.
    pub fn new(source: &'a mut S, stage: T) -> Self {
        Self { source, stage }
    }

    fn through<R>(
        &mut self,
        sink: &mut dyn Sink,
        deliver: impl FnOnce(&mut S, &mut dyn Sink) -> R,
    ) -> R {
        if self.stage.is_idle() {
            return deliver(self.source, sink);
        }
        let mut passing = Passing::<S, T> { stage: &mut self.stage, sink, source: PhantomData };
        deliver(self.source, &mut passing)
    }
}

impl<S: Source + ?Sized, T: Stage<S>> Source for Staged<'_, S, T> {
    fn catalog(&self) -> &Catalog {
        self.source.catalog()
    }

    fn start(&mut self, sink: &mut dyn Sink) -> Result<Option<u64>> {
        self.stage.starting(sink);
        let start_ns = self.through(sink, |source, sink| source.start(sink))?;
        self.stage.started(start_ns);
        Ok(start_ns)
    }

    fn advance(&mut self, sink: &mut dyn Sink, wanted_ns: u64) -> Result<Progress> {
        self.stage.advancing(sink);
        let progress = self.through(sink, |source, sink| source.advance(sink, wanted_ns))?;
        self.stage.advanced(self.source, progress, sink);
        self.stage.check().map(|()| progress)
    }

    fn stop(&mut self) {
        self.stage.stopping();
        self.source.stop();
    }

    fn take_command(&mut self) -> Option<Launched> {
        self.source.take_command()
    }

    fn exit_status(&self) -> Option<u8> {
        self.source.exit_status()
    }

    fn peers(&self) -> Vec<PeerTotals> {
        self.source.peers()
    }
}

struct Passing<'a, S: ?Sized, T> {
    stage: &'a mut T,
    sink: &'a mut dyn Sink,
    source: PhantomData<S>,
}

impl<S: Source + ?Sized, T: Stage<S>> Sink for Passing<'_, S, T> {
    #[inline]
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.stage.event(event, self.sink)
    }

    fn peer_event(&mut self, event: &Event<'_>, task_name: &[u8]) -> ControlFlow<()> {
        self.sink.peer_event(event, task_name)
    }

    fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>) {
        self.stage.side_band(time_ns, record, self.sink);
    }

    fn lost(&mut self, loss: &Loss) {
        self.stage.lost(loss, self.sink);
    }

    fn snapshot(&mut self, snapshot: &Snapshot<'_>) {
        self.stage.snapshot(snapshot, self.sink);
    }

    fn notice(&mut self, notice: &Notice) {
        self.sink.notice(notice);
    }
}
