//! The puller's thread for one peer: it connects, follows the peer's clock, and connects again.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use super::clock::{Estimator, Offset};
use super::description::{Description, fresh_id, own_boot_id};
use super::dial::Dial;
use super::endpoint::{Place, open_port};
use super::link::{self, Link};
use super::wire::{BatchHead, MAX_FRAME, Message, OtherVersion, VERSION};
use super::{LinkOptions, batch, replay};
use crate::perf_data::is_perf_data;
use crate::{Error, ErrorKind, Notice, Result, monotonic_ns};

/// A peer that says nothing for this long is connected to anew.
const MAX_SILENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(100);
const PING_PERIOD: Duration = Duration::from_millis(250);
/// Pings that follow each other at once, before any event is asked for.
const FIRST_PINGS: usize = 32;
const FIRST_PINGS_TIME: Duration = Duration::from_secs(1);

/// What a peer's thread tells the merge.
#[derive(Debug)]
pub(super) enum News {
    /// It comes once, before any batch. A recording has no offset, as its clock cannot be asked.
    Described(Box<Description>, Option<Offset>),
    Batch(Received),
    Notice(Notice),
    /// The link is down for this reason, and is being tried again.
    Down(String),
    Failed(Error),
}

#[derive(Debug, Default)]
pub(super) struct Received {
    pub(super) head: BatchHead,
    pub(super) items: Vec<u8>,
    pub(super) offset: Offset,
    /// Events that were pushed since the batch before, and did not arrive.
    pub(super) missed: u64,
    /// It is the first of a run of the pusher, so nothing says what happened before it.
    pub(super) is_new_run: bool,
}

/// What the merge tells a peer's thread.
#[derive(Debug, Default)]
pub(super) struct Signals {
    pub(super) is_ready: AtomicBool,
    pub(super) is_closed: AtomicBool,
}

enum Trouble {
    Passing(String),
    Lasting(Error),
    /// There is nothing more to do.
    Done,
}

impl From<io::Error> for Trouble {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::InvalidData => Self::Lasting(Error::input(format!(
                "TLS failed: {cause}; the pusher needs a certificate for this name, signed by one in --forward-ca"
            ))),
            io::ErrorKind::PermissionDenied => Self::Lasting(Error::io("connect", cause)),
            _ => Self::Passing(cause.to_string()),
        }
    }
}

impl From<OtherVersion> for Trouble {
    fn from(OtherVersion(theirs): OtherVersion) -> Self {
        let text = format!(
            "the pusher speaks version {theirs} of the wire format, and this perfscope {VERSION}; use one release at both ends"
        );
        Self::Lasting(Error::new(ErrorKind::Unsupported, text))
    }
}

fn lasting(text: impl std::fmt::Display) -> Trouble {
    Trouble::Lasting(Error::input(text))
}

pub(super) struct Fetcher {
    dial: Dial,
    token: Vec<u8>,
    news: SyncSender<News>,
    signals: Arc<Signals>,
    first: Option<Description>,
    /// The pusher's run, and how many of its events are accounted for.
    counted: Option<(u64, u64)>,
}

impl Fetcher {
    pub(super) fn new(
        place: &Place,
        options: &LinkOptions,
        news: SyncSender<News>,
        signals: Arc<Signals>,
    ) -> Result<Self> {
        let (dial, token) = (Dial::new(place, options)?, options.token.clone());
        Ok(Self { dial, token, news, signals, first: None, counted: None })
    }

    pub(super) fn run(mut self) {
        let mut told = String::new();
        while !self.signals.is_closed.load(Ordering::Relaxed) {
            match self.session(&mut told) {
                Ok(()) => {}
                Err(Trouble::Passing(why)) if why == told => {}
                Err(Trouble::Passing(why)) => {
                    told.clone_from(&why);
                    let _ = self.news.send(News::Down(why));
                }
                Err(Trouble::Lasting(error)) => return drop(self.news.send(News::Failed(error))),
                Err(Trouble::Done) => return,
            }
            std::thread::sleep(RETRY);
        }
    }

    fn tell(&self, news: News) -> Result<(), Trouble> {
        self.news.send(news).map_err(|_| Trouble::Done)
    }

    fn connect(&self) -> Result<Link, Trouble> {
        match &self.dial.place {
            Place::Tcp { .. } | Place::Unix(_) => Ok(self.dial.connect()?),
            Place::Port(path) => {
                Ok(Link::new(open_port(path).map_err(Trouble::Lasting)?.into(), None, MAX_FRAME)?)
            }
            Place::File(path) => {
                replay::run(crate::recording::open(path), &self.news);
                Err(Trouble::Done)
            }
        }
    }

    /// Writes, sleeps and reads once. It returns whether anything came.
    fn exchange(&self, link: &mut Link) -> Result<bool, Trouble> {
        if self.signals.is_closed.load(Ordering::Relaxed) {
            return Err(Trouble::Done);
        }
        // What a peer sent before it hung up is still to be read.
        let written = link.write();
        link::wait([&*link], Vec::new(), 10);
        let has_read = link.read()?;
        Ok(has_read || written.map(|()| false)?)
    }

    /// One connection, to the end of the stream.
    fn session(&mut self, told: &mut String) -> Result<(), Trouble> {
        let (mut link, description) = self.greet(self.connect()?)?;
        told.clear();
        let is_first = self.first.is_none();
        if !self.first.get_or_insert_with(|| description.clone()).offers_the_same_as(&description) {
            return Err(lasting("the pusher came back with other events; pull them in a new run"));
        }
        let boot_id = &description.boot_id;
        let mut clock = Estimator::new(!boot_id.is_empty() && *boot_id == own_boot_id());
        let (began, mut pongs, mut last_batch) = (Instant::now(), 0, None);
        while pongs == 0 || pongs < FIRST_PINGS && began.elapsed() < FIRST_PINGS_TIME {
            self.ping_once(&mut link, &mut clock, &mut last_batch)
                .inspect_err(|_| self.first = self.first.take().filter(|_| !is_first))?;
            pongs += 1;
        }
        link.send(Message::Subscribe.encode());
        let run_id = description.run_id;
        if is_first {
            self.tell(News::Described(Box::new(description), Some(clock.offset(monotonic_ns()))))?;
        }
        match last_batch {
            Some(head) => self.take(run_id, head, &[], &mut clock)?,
            None => self.follow(&mut link, run_id, &mut clock)?,
        }
        link.send(Message::Bye.encode());
        // The pusher stops waiting for this by itself.
        let _ = link.write();
        Ok(())
    }

    fn greet(&self, mut link: Link) -> Result<(Link, Description), Trouble> {
        let (nonce, began) = (fresh_id(), Instant::now());
        let mut said_at: Option<Instant> = None;
        while began.elapsed() < MAX_SILENCE {
            // What is written to a port before its far end is opened can vanish.
            if said_at.is_none_or(|at| at.elapsed() > PING_PERIOD) && link.queued() == 0 {
                link.send(Message::Hello { nonce, token: &self.token }.encode());
                said_at = Some(Instant::now());
            }
            self.exchange(&mut link)?;
            if self.first.is_none() && self.dial.tls.is_none() && is_perf_data(link.unread()) {
                replay::run(
                    replay::from_stream(link.unread().to_vec(), link.into_blocking()?),
                    &self.news,
                );
                return Err(Trouble::Done);
            }
            if link.has_tls_alert() && matches!(self.dial.place, Place::Tcp { .. }) {
                return Err(lasting("the pusher uses TLS; give --forward-ca"));
            }
            while let Some(message) = link.message()? {
                match message {
                    Message::Welcome { nonce: theirs, description } if theirs == nonce => {
                        let description = Description::decode(description);
                        let malformed = || lasting("the pusher's list of events is malformed");
                        return Ok((link, description.ok_or_else(malformed)?));
                    }
                    Message::Refused { nonce: theirs, reason } if theirs == nonce => {
                        let text = format!("the pusher refused: {}", reason.escape_ascii());
                        return Err(Trouble::Lasting(Error::new(ErrorKind::Permission, text)));
                    }
                    _ => {}
                }
            }
        }
        let manner = if self.dial.tls.is_some() { " over TLS" } else { "" };
        Err(Trouble::Passing(format!("no pusher answers there{manner}")))
    }

    /// A run that ends meanwhile sends its last batch unasked.
    fn ping_once(
        &self,
        link: &mut Link,
        clock: &mut Estimator,
        last_batch: &mut Option<BatchHead>,
    ) -> Result<(), Trouble> {
        let (began, mut is_answered) = (Instant::now(), false);
        link.send(Message::Ping { sent_ns: monotonic_ns() }.encode());
        while !is_answered {
            if began.elapsed() > MAX_SILENCE {
                return Err(Trouble::Passing("the pusher does not answer".into()));
            }
            self.exchange(link)?;
            while let Some(message) = link.message()? {
                match message {
                    Message::Pong { sent_ns, answered_ns } => {
                        clock.observe(sent_ns, answered_ns, monotonic_ns());
                        is_answered = true;
                    }
                    Message::Batch(head, items) if head.is_last => {
                        let count = batch::count(items).unwrap_or_default();
                        let counted_before = head.counted_before.saturating_add(count);
                        *last_batch =
                            Some(BatchHead { counted_before, since_ns: head.until_ns, ..head });
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn follow(
        &mut self,
        link: &mut Link,
        run_id: u64,
        clock: &mut Estimator,
    ) -> Result<(), Trouble> {
        let (mut heard_at, mut pinged_at, mut said_ready) = (Instant::now(), Instant::now(), false);
        while heard_at.elapsed() < MAX_SILENCE {
            if !said_ready && self.signals.is_ready.load(Ordering::Relaxed) {
                link.send(Message::Ready.encode());
                said_ready = true;
            }
            if pinged_at.elapsed() > PING_PERIOD {
                link.send(Message::Ping { sent_ns: monotonic_ns() }.encode());
                pinged_at = Instant::now();
            }
            self.exchange(link)?;
            while let Some(message) = link.message()? {
                match message {
                    Message::Pong { sent_ns, answered_ns } => {
                        clock.observe(sent_ns, answered_ns, monotonic_ns());
                    }
                    Message::Batch(head, items) => {
                        self.take(run_id, head, items, clock)?;
                        if head.is_last {
                            return Ok(());
                        }
                    }
                    Message::Notice(bytes) => {
                        let notice = Notice::from_bytes(bytes).map(News::Notice);
                        notice.into_iter().try_for_each(|notice| self.tell(notice))?;
                    }
                    _ => continue,
                }
                heard_at = Instant::now();
            }
        }
        Err(Trouble::Passing("the pusher does not answer".into()))
    }

    fn take(
        &mut self,
        run_id: u64,
        head: BatchHead,
        items: &[u8],
        clock: &mut Estimator,
    ) -> Result<(), Trouble> {
        let count =
            batch::count(items).ok_or_else(|| lasting("the pusher sent a malformed batch"))?;
        let earlier = self.counted.replace((run_id, head.counted_before.saturating_add(count)));
        let earlier = earlier.filter(|&(earlier_id, _)| earlier_id == run_id);
        self.tell(News::Batch(Received {
            head,
            items: items.to_vec(),
            offset: clock.offset(monotonic_ns()),
            missed: earlier.map_or(0, |(_, counted)| head.counted_before.saturating_sub(counted)),
            is_new_run: earlier.is_none(),
        }))
    }
}
