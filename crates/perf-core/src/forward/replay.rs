//! A recording as a peer: a file that was pushed to, or what `perf record -o -` writes.

use std::fs::File;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::mpsc::SyncSender;

use super::batch::Batcher;
use super::description::Description;
use super::fetch::{News, Received};
use crate::attr::sample;
use crate::recording::Recording;
use crate::{Error, Event, Loss, Notice, Progress, Result, SideBand, Sink, Source};

/// The recording that begins with `start` and goes on in `rest`.
pub(super) fn from_stream(start: Vec<u8>, rest: File) -> Result<Recording> {
    let piped = io::pipe().and_then(|(reader, mut writer)| {
        // A stream that breaks is a cut recording, which the reader reports.
        let copy = move || drop(io::copy(&mut start.chain(rest), &mut writer));
        std::thread::Builder::new().name("pull".into()).spawn(copy).map(|_| reader)
    });
    let reader = piped.map_err(|cause| Error::io("read the stream", cause))?;
    Recording::from_file(OwnedFd::from(reader).into(), "the stream")
}

/// Sends all of the recording, or until nobody listens.
pub(super) fn run(recording: Result<Recording>, news: &SyncSender<News>) {
    if let Err(error) = recording.and_then(|recording| send_all(recording, news)) {
        let _ = news.send(News::Failed(error));
    }
}

fn send_all(mut recording: Recording, news: &SyncSender<News>) -> Result<()> {
    let mut description = Description::new(recording.catalog(), String::new());
    // Its stacks are addresses, which only a run of its own can name.
    for event in &mut description.catalog.events {
        event.attr.sample_type &= !(sample::CALLCHAIN | sample::STACK_USER | sample::BRANCH_STACK);
    }
    let is_heard = news.send(News::Described(Box::new(description), None)).is_ok();
    let mut sender = Sender { batcher: Batcher::new(recording.catalog()), news, is_heard };
    recording.start(&mut sender)?;
    while sender.is_heard {
        match recording.advance(&mut sender, u64::MAX).inspect_err(|_| sender.send(0, false))? {
            Progress::Until(time_ns) => sender.send(time_ns, false),
            Progress::Ended(time_ns) => {
                sender.send(time_ns, true);
                break;
            }
        }
    }
    Ok(())
}

struct Sender<'a> {
    batcher: Batcher,
    news: &'a SyncSender<News>,
    is_heard: bool,
}

impl Sender<'_> {
    fn send(&mut self, until_ns: u64, is_last: bool) {
        let batch = self.batcher.close(until_ns, is_last, |head, items| Received {
            head,
            items: items.to_vec(),
            ..Received::default()
        });
        self.is_heard &= self.news.send(News::Batch(batch)).is_ok();
    }
}

impl Sink for Sender<'_> {
    fn event(&mut self, event: &Event<'_>) -> ControlFlow<()> {
        self.batcher.event(event);
        if self.batcher.is_full() {
            self.send(0, false);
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
        self.is_heard &= self.news.send(News::Notice(notice.clone())).is_ok();
    }
}
