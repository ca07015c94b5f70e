//! The pusher's thread: it admits pullers, answers their pings and writes them the batches.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::clock::EventClock;
use super::endpoint::{Place, open_port, resolve};
use super::link::{self, Link};
use super::tls::{self, Wrap};
use super::wire::{MAX_REQUEST, Message, OtherVersion, VERSION};
use super::{Endpoint, LinkOptions};
use crate::{Catalog, Error, Result};

/// The bytes that may wait for one puller.
const MAX_QUEUED: usize = 16 << 20;
const MAX_PULLERS: usize = 16;
/// Past this many connections that have given no token, the oldest is closed.
const MAX_STRANGERS: usize = 64;
/// A puller pings four times a second. A TCP connection that says nothing for this long is closed.
const MAX_SILENCE: Duration = Duration::from_secs(60);
const FAREWELL: Duration = Duration::from_secs(5);
/// How long the door is left alone after it failed, or after a port's far end went away.
const RETRY_MS: u16 = 100;
const MAX_NOTICES: usize = 1000;

#[derive(Debug)]
pub(super) struct Outgoing {
    pub(super) frame: Arc<[u8]>,
    pub(super) is_last: bool,
}

#[derive(Debug)]
pub(super) enum Tidings {
    Ready,
    Notice(String),
}

impl Tidings {
    pub(super) fn into_notice(self) -> Option<String> {
        if let Self::Notice(text) = self { Some(text) } else { None }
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

/// Where pullers come in.
pub(super) enum Door {
    Tcp(TcpListener, Option<Wrap>),
    Unix(UnixListener, PathBuf),
    Port(File),
}

impl Door {
    pub(super) fn open(endpoint: &Endpoint, options: &LinkOptions) -> Result<Self> {
        options.check_token()?;
        match &endpoint.place {
            Place::Tcp { host, port } => {
                let addresses = resolve(host, *port)?;
                let identity = options.identity.as_ref();
                let tls = identity.map(|(chain, key)| tls::server(chain, key)).transpose()?;
                options.check_addresses(
                    &addresses,
                    tls.is_some(),
                    "--forward-cert and --forward-key",
                )?;
                let listener = TcpListener::bind(&addresses[..])
                    .and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
                Ok(Self::Tcp(listener.map_err(|cause| Error::io("listen", cause))?, tls))
            }
            Place::Unix(path) => {
                let listener =
                    listen_privately(path).map_err(|cause| Error::io("listen", cause))?;
                Ok(Self::Unix(listener, path.clone()))
            }
            Place::Port(path) => open_port(path).map(Self::Port),
            Place::File(_) => Err(Error::usage("a file takes a recording, not a stream")),
        }
    }

    pub(super) fn address(&self) -> Option<String> {
        let Self::Tcp(listener, _) = self else { return None };
        Some(listener.local_addr().ok()?.to_string())
    }

    /// A new connection, and what to call it.
    fn accept(&self, is_taken: bool) -> io::Result<(Link, String)> {
        let (fd, tls, name): (OwnedFd, _, _) = match self {
            Self::Tcp(listener, tls) => {
                let (socket, address) = listener.accept()?;
                socket.set_nodelay(true)?;
                (socket.into(), tls.as_ref(), format!("a puller at {}", address.ip()))
            }
            Self::Unix(listener, _) => (listener.accept()?.0.into(), None, "a puller".into()),
            Self::Port(_) if is_taken => return Err(io::ErrorKind::WouldBlock.into()),
            Self::Port(port) => (port.try_clone()?.into(), None, "the puller".into()),
        };
        Ok((Link::new(fd, tls, MAX_REQUEST)?, name))
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = fs::remove_file(path);
        }
    }
}

/// Only its owner can connect. A socket that a killed run left behind is replaced.
fn listen_privately(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|about| about.file_type().is_socket());
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let new = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    let address = SocketAddrUnix::new(path)?;
    if is_socket && net::connect(new()?, &address) == Err(rustix::io::Errno::CONNREFUSED) {
        fs::remove_file(path)?;
    }
    let socket = new()?;
    net::bind(&socket, &address)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    net::listen(&socket, 16)?;
    Ok(socket.into())
}

struct Client {
    link: Link,
    name: String,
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
            had_ready,
            had_puller,
            ended_at: None,
        }
    }

    fn tell(&mut self, text: String) {
        self.notices += 1;
        if self.notices <= MAX_NOTICES {
            let _ = self.tidings.send(Tidings::Notice(text));
        }
    }

    pub(super) fn run(mut self, batches: &Receiver<Outgoing>, mut woken: &UnixStream) {
        let mut clients: Vec<Client> = Vec::new();
        loop {
            let is_door_working = self.ended_at.is_none() && self.admit(&mut clients);
            let _ = woken.read(&mut [0; 256]);
            loop {
                match batches.try_recv() {
                    Ok(batch) => self.hand_out(&batch, &mut clients),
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
            let door = match &self.door {
                Door::Tcp(listener, _) => Some(listener.as_fd()),
                Door::Unix(listener, _) => Some(listener.as_fd()),
                Door::Port(_) => None,
            };
            let others = door.filter(|_| is_door_working).into_iter().chain([woken.as_fd()]);
            let others = others.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            link::wait(clients.iter().map(|client| &client.link), others, RETRY_MS);
        }
    }

    fn conclude(&mut self, lingering: &[Client]) {
        for client in lingering {
            self.tell(format!("{} did not take the end of the stream in time", client.name));
        }
        if !self.had_puller {
            self.tell("nobody pulled the events; --forward-wait waits for a puller".into());
        }
    }

    /// Returns whether the door is worth watching.
    fn admit(&mut self, clients: &mut Vec<Client>) -> bool {
        let (link, name) = match self.door.accept(!clients.is_empty()) {
            Ok(accepted) => accepted,
            Err(cause) => return cause.kind() == io::ErrorKind::WouldBlock,
        };
        let is_stranger = |client: &Client| client.nonce.is_none();
        if clients.iter().filter(|client| is_stranger(client)).count() >= MAX_STRANGERS
            && let Some(oldest) = clients.iter().position(is_stranger)
        {
            clients.remove(oldest);
        }
        let (is_subscribed, is_behind, heard_at) = (false, false, Instant::now());
        clients.push(Client { link, name, nonce: None, is_subscribed, is_behind, heard_at });
        true
    }

    fn hand_out(&mut self, batch: &Outgoing, clients: &mut [Client]) {
        for client in clients.iter_mut().filter(|client| client.nonce.is_some()) {
            if batch.is_last || client.is_subscribed && client.link.queued() < MAX_QUEUED {
                client.link.send(Arc::clone(&batch.frame));
            } else if client.is_subscribed && !std::mem::replace(&mut client.is_behind, true) {
                self.tell(format!(
                    "{} is too slow and misses events, which it counts",
                    client.name
                ));
            }
        }
        self.ended_at = self.ended_at.or(batch.is_last.then(Instant::now));
    }

    /// Returns whether the connection stays.
    fn attend(&mut self, client: &mut Client, pullers: &mut usize) -> bool {
        let has_expired =
            matches!(self.door, Door::Tcp(..)) && client.heard_at.elapsed() > MAX_SILENCE;
        let outcome = client.link.read().map(|_| self.answer(client, pullers));
        let outcome = outcome.and_then(|stays| client.link.write().map(|()| stays));
        match outcome {
            Ok(stays) => return stays && !has_expired,
            Err(_) if client.nonce.is_some() => self.tell(format!("{} went away", client.name)),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                self.tell(format!("TLS failed with {}: {cause}", client.name));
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
            match message {
                Message::Hello { nonce, token } if !self.options.admits(token) => {
                    return self.refuse(client, nonce, "the token is wrong or missing");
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
                    (client.is_subscribed, self.had_puller) = (true, true);
                    self.tell(format!("{} has connected", client.name));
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
        self.tell(format!("refused {}: {reason}", client.name));
        client.link.forget_queued();
        client.link.send(Message::Refused { nonce, reason: reason.as_bytes() }.encode());
        false
    }
}
