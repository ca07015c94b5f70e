//! The pusher's thread: it admits pullers, answers their pings and writes them the batches.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use perfscope_base::peer::Stranger;
use rustix::event::{PollFd, PollFlags};

use super::LinkOptions;
use super::clock::EventClock;
use super::door::{Caller, Door, MAX_UNKNOWN};
use super::link::{self, Link};
use super::wire::{Message, OtherVersion, VERSION};
use crate::{Catalog, Notice};

/// The bytes that may wait for one puller.
const MAX_QUEUED: usize = 16 << 20;
const MAX_PULLERS: usize = 16;
/// A puller pings four times a second. A TCP connection that says nothing for this long is closed.
const MAX_SILENCE: Duration = Duration::from_secs(60);
const FAREWELL: Duration = Duration::from_secs(5);
/// How long the door is left alone after it failed, or after a port's far end went away.
const RETRY_MS: u16 = 100;
const MAX_NOTICES: usize = 1000;

#[derive(Debug)]
pub(super) enum Outgoing {
    Batch { frame: Arc<[u8]>, is_last: bool },
    Notice(Arc<[u8]>),
}

#[derive(Debug)]
pub(super) enum Tidings {
    Ready,
    Notice(Notice),
}

impl Tidings {
    pub(super) fn into_notice(self) -> Option<Notice> {
        if let Self::Notice(notice) = self { Some(notice) } else { None }
    }
}

#[derive(Debug)]
pub(super) struct Waker(UnixStream);

impl Waker {
    /// With the end to sleep on.
    pub(super) fn new() -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true).and(theirs.set_nonblocking(true))?;
        Ok((Self(ours), theirs))
    }

    pub(super) fn wake(&self) {
        // If the socket is full, the thread has been woken already.
        let _ = (&self.0).write(&[0]);
    }
}

struct Client {
    link: Link,
    name: String,
    user: Result<(), Stranger>,
    /// That of its session, once it has been admitted.
    nonce: Option<u64>,
    is_subscribed: bool,
    is_behind: bool,
    heard_at: Instant,
}

pub(super) struct Server {
    door: Door,
    options: LinkOptions,
    clock: EventClock,
    description: Vec<u8>,
    tidings: Sender<Tidings>,
    notices: usize,
    /// The frames of the source's notices, which a puller gets however late it comes.
    standing: Vec<Arc<[u8]>>,
    had_ready: bool,
    had_puller: bool,
    ended_at: Option<Instant>,
}

impl Server {
    pub(super) fn new(
        door: Door,
        options: LinkOptions,
        catalog: &Catalog,
        description: Vec<u8>,
        tidings: Sender<Tidings>,
    ) -> Self {
        let (clock, had_ready, had_puller) = (EventClock::of(catalog), false, false);
        Self {
            door,
            options,
            clock,
            description,
            tidings,
            notices: 0,
            standing: Vec::new(),
            had_ready,
            had_puller,
            ended_at: None,
        }
    }

    fn tell(&mut self, notice: Notice) {
        self.notices += 1;
        if self.notices <= MAX_NOTICES {
            let _ = self.tidings.send(Tidings::Notice(notice));
        }
    }

    pub(super) fn run(mut self, batches: &Receiver<Outgoing>, mut woken: &UnixStream) {
        let mut clients: Vec<Client> = Vec::new();
        loop {
            let is_door_working = self.ended_at.is_none() && self.admit(&mut clients);
            let _ = woken.read(&mut [0; 256]);
            loop {
                match batches.try_recv() {
                    Ok(Outgoing::Batch { frame, is_last }) => {
                        self.hand_out(&frame, is_last, &mut clients)
                    }
                    Ok(Outgoing::Notice(frame)) => self.pass_on(frame, &mut clients),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return,
                }
            }
            let mut pullers = clients.iter().filter(|client| client.nonce.is_some()).count();
            clients.retain_mut(|client| self.attend(client, &mut pullers));
            if let Some(ended_at) = self.ended_at {
                clients.retain(|client| client.nonce.is_some());
                if clients.is_empty() || ended_at.elapsed() > FAREWELL {
                    return self.conclude(&clients);
                }
            }
            let door = self.door.bell();
            let others = door.filter(|_| is_door_working).into_iter().chain([woken.as_fd()]);
            let others = others.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            link::wait(clients.iter().map(|client| &client.link), others, RETRY_MS);
        }
    }

    fn conclude(&mut self, lingering: &[Client]) {
        for client in lingering {
            self.tell(Notice::new(
                "puller_behind",
                format!("{} did not take the end of the stream in time", client.name),
            ));
        }
        if !self.had_puller {
            self.tell(Notice::new(
                "nobody_pulled",
                "nobody pulled the events; --forward-wait waits for a puller",
            ));
        }
    }

    /// Returns whether the door is worth watching.
    fn admit(&mut self, clients: &mut Vec<Client>) -> bool {
        let Caller { link, address, user } =
            match self.door.accept(!clients.is_empty(), &self.options) {
                Ok(accepted) => accepted,
                Err(cause) => return cause.kind() == io::ErrorKind::WouldBlock,
            };
        let name = address.map_or("a puller".into(), |it| format!("a puller at {}", it.ip()));
        let is_unknown = |client: &Client| client.nonce.is_none();
        if clients.iter().filter(|client| is_unknown(client)).count() >= MAX_UNKNOWN
            && let Some(oldest) = clients.iter().position(is_unknown)
        {
            clients.remove(oldest);
        }
        let (is_subscribed, is_behind, heard_at) = (false, false, Instant::now());
        clients.push(Client { link, name, user, nonce: None, is_subscribed, is_behind, heard_at });
        true
    }

    fn pass_on(&mut self, notice: Arc<[u8]>, clients: &mut [Client]) {
        if self.standing.len() < MAX_NOTICES && !self.standing.contains(&notice) {
            for client in clients.iter_mut().filter(|client| client.is_subscribed) {
                client.link.send(Arc::clone(&notice));
            }
            self.standing.push(notice);
        }
    }

    fn hand_out(&mut self, frame: &Arc<[u8]>, is_last: bool, clients: &mut [Client]) {
        for client in clients.iter_mut().filter(|client| client.nonce.is_some()) {
            if is_last || client.is_subscribed && client.link.queued() < MAX_QUEUED {
                client.link.send(Arc::clone(frame));
            } else if client.is_subscribed && !std::mem::replace(&mut client.is_behind, true) {
                self.tell(Notice::new(
                    "puller_behind",
                    format!("{} is too slow and misses events, which it counts", client.name),
                ));
            }
        }
        self.ended_at = self.ended_at.or(is_last.then(Instant::now));
    }

    /// Returns whether the connection stays.
    fn attend(&mut self, client: &mut Client, pullers: &mut usize) -> bool {
        let has_expired =
            matches!(self.door, Door::Tcp(..)) && client.heard_at.elapsed() > MAX_SILENCE;
        let outcome = client.link.read().map(|_| self.answer(client, pullers));
        let outcome = outcome.and_then(|stays| client.link.write().map(|()| stays));
        match outcome {
            Ok(stays) => return stays && !has_expired,
            Err(_) if client.nonce.is_some() => {
                self.tell(Notice::progress("puller", format!("{} went away", client.name)))
            }
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                self.tell(Notice::new(
                    "puller_refused",
                    format!("TLS failed with {}: {cause}", client.name),
                ));
            }
            Err(_) => {}
        }
        false
    }

    fn answer(&mut self, client: &mut Client, pullers: &mut usize) -> bool {
        loop {
            let has_room = client.link.queued() < 2 * MAX_QUEUED;
            let message = match client.link.message() {
                Ok(None) => return true,
                Ok(Some(message)) => message,
                Err(OtherVersion(theirs)) => {
                    let reason = format!("it speaks version {theirs}, and the pusher {VERSION}");
                    return self.refuse(client, 0, &reason);
                }
            };
            if let Message::Hello { nonce, token } = message
                && let Err(reason) = self.options.admit(token, client.user)
            {
                return self.refuse(client, nonce, &reason);
            }
            match message {
                Message::Offer { nonce, .. } => {
                    return self.refuse(
                        client,
                        nonce,
                        "this port pushes events, and takes no recordings",
                    );
                }
                Message::Hello { nonce, .. }
                    if client.nonce.is_none() && *pullers >= MAX_PULLERS =>
                {
                    return self.refuse(client, nonce, "16 pullers are connected already");
                }
                Message::Hello { nonce, .. }
                    if client.nonce != Some(nonce) && self.ended_at.is_none() =>
                {
                    *pullers += usize::from(client.nonce.is_none());
                    (client.nonce, client.is_subscribed) = (Some(nonce), false);
                    client.link.forget_queued();
                    client
                        .link
                        .send(Message::Welcome { nonce, description: &self.description }.encode());
                }
                _ if client.nonce.is_none() => continue,
                // A puller that pings and never reads must not make the queue grow.
                Message::Ping { sent_ns } if has_room => {
                    let answered_ns = self.clock.now_ns();
                    client.link.send_first(Message::Pong { sent_ns, answered_ns }.encode());
                }
                Message::Subscribe => {
                    if !std::mem::replace(&mut client.is_subscribed, true) {
                        self.standing.iter().for_each(|frame| client.link.send(Arc::clone(frame)));
                    }
                    self.had_puller = true;
                    self.tell(Notice::progress("puller", format!("{} has connected", client.name)));
                }
                Message::Ready if !std::mem::replace(&mut self.had_ready, true) => {
                    let _ = self.tidings.send(Tidings::Ready);
                }
                Message::Bye => return false,
                _ => {}
            }
            client.heard_at = Instant::now();
        }
    }

    fn refuse(&mut self, client: &mut Client, nonce: u64, reason: &str) -> bool {
        self.tell(Notice::new("puller_refused", format!("refused {}: {reason}", client.name)));
        client.link.forget_queued();
        client.link.send(Message::Refused { nonce, reason: reason.as_bytes() }.encode());
        false
    }
}
