//! The side that offers events.

use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::batch::Batcher;
use super::description::{Description, own_boot_id};
use super::door::Door;
use super::serve::{Outgoing, Server, Tidings, Waker};
use super::wire::{MAX_FRAME, Message};
use super::{Endpoint, LinkOptions};
use crate::{Catalog, Error, Event, LanguageFrame, Loss, Notice, Result, SideBand, Sink};

/// The most of a notice's text that is sent.
const MAX_NOTICE: usize = 4096;

/// A [`Sink`] that offers a live source's tracepoints to every puller that connects.
///
/// It never waits for one. A puller that falls 16 MiB behind misses events, and learns how many.
#[derive(Debug)]
pub struct Pusher {
    batcher: Batcher,
    address: String,
    options: LinkOptions,
    outgoing: Sender<Outgoing>,
    waker: Waker,
    tidings: Receiver<Tidings>,
    notices: Vec<Notice>,
    server: JoinHandle<()>,
}

impl Pusher {
    /// Listens at a socket, or opens a virtio port. A file takes a [`Writer`](crate::perf_data::Writer) instead.
    pub fn open(endpoint: &Endpoint, options: &LinkOptions, catalog: &Catalog) -> Result<Self> {
        let open = || {
            let description = Description::new(catalog, own_boot_id()).encode();
            if description.len() > MAX_FRAME - 64 {
                return Err(Error::usage("the events' formats pass 16 MiB; push fewer events"));
            }
            let door = Door::open(endpoint, options)?;
            let address = door.address().unwrap_or_else(|| endpoint.to_string());
            let ((outgoing, batches), (teller, tidings)) = (mpsc::channel(), mpsc::channel());
            let starting = |cause| Error::io("start a thread", cause);
            let (waker, woken) = Waker::new().map_err(starting)?;
            let server = Server::new(door, options.clone(), catalog, description, teller);
            let builder = thread::Builder::new().name("push".into());
            let server = builder.spawn(move || server.run(&batches, &woken)).map_err(starting)?;
            let (batcher, options, notices) = (Batcher::new(catalog), options.clone(), Vec::new());
            Ok(Self { batcher, address, options, outgoing, waker, tidings, notices, server })
        };
        open().map_err(|error: Error| error.about(format!("push={endpoint}")))
    }

    /// Where it can be reached, with the port that the kernel chose if 0 was asked for.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Returns once a puller's run has begun, if the options say to [wait](LinkOptions::wait) for one.
    pub fn wait_for_puller(&mut self) {
        while self.options.waits && !self.options.is_stopped() && !self.server.is_finished() {
            match self.tidings.recv_timeout(Duration::from_millis(50)) {
                Ok(Tidings::Ready) => return,
                Ok(Tidings::Notice(notice)) => self.notices.push(notice),
                Err(_) => {}
            }
        }
    }

    /// The time from which the source sees everything.
    pub fn started(&mut self, start_ns: u64) {
        self.batcher.started(start_ns);
    }

    /// Gives the next event its stack, leaf first. Two frames have one number only if they are equal.
    pub fn stack<'a>(&mut self, time_ns: u64, frames: impl Iterator<Item = LanguageFrame<'a>>) {
        self.batcher.stack(time_ns, frames);
    }

    /// Sends what waits, and promises that nothing before `until_ns` is to come. Pullers hold their own
    /// events back for that promise, so call this after every batch of the source, even an empty one.
    pub fn flush(&mut self, until_ns: u64) {
        self.send(until_ns, false);
    }

    fn send(&mut self, until_ns: u64, is_last: bool) {
        let frame = self
            .batcher
            .close(until_ns, is_last, |head, items| Message::Batch(head, items).encode());
        // The server outlives the last batch.
        let _ = self.outgoing.send(Outgoing::Batch { frame: frame.into(), is_last });
        self.waker.wake();
    }

    /// What has happened since the last call: pullers that came, went, were refused or fell behind.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.notices.extend(self.tidings.try_iter().filter_map(Tidings::into_notice));
        std::mem::take(&mut self.notices)
    }

    /// Ends the stream, gives the pullers five seconds to take the rest, and returns the last notices.
    pub fn finish(mut self, end_ns: u64) -> Vec<Notice> {
        self.send(end_ns, true);
        let _ = self.server.join();
        self.notices.extend(self.tidings.try_iter().filter_map(Tidings::into_notice));
        self.notices
    }
}

impl Sink for Pusher {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.batcher.event(event);
        if self.batcher.is_full() {
            self.flush(0);
        }
        ControlFlow::Continue(())
    }

    fn side_band(&mut self, _time_ns: u64, record: &SideBand<'_>) {
        self.batcher.side_band(record);
    }

    fn lost(&mut self, loss: &Loss) {
        self.batcher.lost(loss);
    }

    fn notice(&mut self, notice: &Notice) {
        if !notice.is_progress() {
            let frame = Message::Notice(&notice.to_bytes(MAX_NOTICE)).encode();
            let _ = self.outgoing.send(Outgoing::Notice(frame.into()));
        }
    }
}
