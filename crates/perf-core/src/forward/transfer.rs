//! A link that carries the bytes of one recording, to a host that waits for them.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use perfscope_base::peer::stranger_behind;

use super::description::fresh_id;
use super::dial::Dial;
use super::endpoint::Place;
use super::link::{self, Link};
use super::wire::Message;
use super::{Endpoint, LinkOptions};
use crate::{Error, Result};

/// The most bytes in one frame.
pub(super) const MAX_PIECE: usize = 256 << 10;
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
const WRITE_PATIENCE: Duration = Duration::from_secs(60);
/// How long a sender waits for an answer, which may come only once a large file is written.
const ANSWER_PATIENCE: Duration = Duration::from_secs(600);
const STEP_MS: u16 = 100;

/// One end of a connection between a sender and an [`Inbox`](super::Inbox): a stream of bytes each way, with the
/// link's token and TLS. If the inbox gives up, the sender's next call fails with its reason.
pub struct Transfer {
    pub(super) link: Link,
    nonce: u64,
    /// The options of an inbox, which waits for a quiet sender until it is stopped.
    inbox: Option<LinkOptions>,
    is_welcome: bool,
    arrived: io::Cursor<Vec<u8>>,
    unsent: Vec<u8>,
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}

impl Transfer {
    pub(super) fn new(link: Link, nonce: u64, inbox: Option<LinkOptions>) -> Self {
        let (arrived, unsent) = Default::default();
        Self { link, nonce, inbox, is_welcome: false, arrived, unsent }
    }

    /// Connects to an inbox, and returns once that has let it in.
    ///
    /// Without a token or TLS, the inbox must be root's, our user's, or that of the user who ran `sudo`.
    pub fn connect(endpoint: &Endpoint, options: &LinkOptions) -> Result<Self> {
        if !matches!(endpoint.place, Place::Tcp { .. }) {
            return Err(Error::usage(format!("'{endpoint}' is no address; write HOST:PORT")));
        }
        let dial = Dial::new(&endpoint.place, options)?;
        let goes_by_user = options.token.is_empty() && dial.tls.is_none();
        let greet = || {
            let link = if goes_by_user { dial.connect_to_own() } else { dial.connect() };
            let mut transfer = Self::new(link?, fresh_id(), None);
            let hello = Message::Offer { nonce: transfer.nonce, token: &options.token };
            transfer.link.send(hello.encode());
            transfer.work_until(Some(GREETING_PATIENCE), |it| it.is_welcome).map(|()| transfer)
        };
        greet().map_err(|cause: io::Error| {
            if let Some(stranger) = stranger_behind(&cause) {
                let text = format!(
                    "what listens at {endpoint} belongs to {stranger}; to send to it, give both \
                     ends --forward-token-file"
                );
                return Error::new(crate::ErrorKind::Permission, text);
            }
            let fix = match cause.kind() {
                ErrorKind::Other => "",
                ErrorKind::InvalidData => {
                    "; it needs a certificate for this name, signed by one in --forward-ca"
                }
                _ => "; is `perfscope ftrace listen` of this release running there?",
            };
            // Without its cause, a broken pipe does not pass for a reader that has seen enough.
            Error::new(crate::ErrorKind::Io, format!("cannot send to {endpoint}: {cause}{fix}"))
        })
    }

    /// Tells the sender why it ends here.
    pub(super) fn refuse(mut self, reason: &str) {
        self.link.forget_queued();
        self.link.send(Message::Refused { nonce: self.nonce, reason: reason.as_bytes() }.encode());
        // A sender that is gone needs no reason.
        let _ = self.link.write();
    }

    fn has_unread(&self) -> bool {
        self.arrived.position() < self.arrived.get_ref().len() as u64
    }

    /// Takes the frames that have been read, up to the next that brings bytes.
    fn take_frames(&mut self) -> io::Result<()> {
        if self.inbox.is_none() && !self.is_welcome && self.link.has_tls_alert() {
            return Err(io::Error::other("it uses TLS; give --forward-ca"));
        }
        while !self.has_unread()
            && let Some(message) = self.link.message()?
        {
            match message {
                Message::Welcome { nonce, .. } => self.is_welcome |= nonce == self.nonce,
                Message::Refused { reason, .. } => {
                    let reason = String::from_utf8_lossy(reason).replace(char::is_control, " ");
                    return Err(io::Error::other(reason));
                }
                Message::Piece(bytes) => {
                    bytes.clone_into(self.arrived.get_mut());
                    self.arrived.set_position(0);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn work_until(
        &mut self,
        patience: Option<Duration>,
        is_done: impl Fn(&Self) -> bool,
    ) -> io::Result<()> {
        let began = Instant::now();
        loop {
            let written = self.link.write();
            self.take_frames()?;
            if written.is_ok() && is_done(self) {
                return Ok(());
            } else if self.inbox.as_ref().is_some_and(LinkOptions::is_stopped) {
                return Err(io::Error::other("the listener was stopped"));
            } else if patience.is_some_and(|patience| began.elapsed() > patience) {
                return Err(io::Error::new(ErrorKind::TimedOut, "it does not answer"));
            }
            // What the other end said before it hung up is worth more than a failed write.
            if self.has_unread() || !self.link.read()? {
                written?;
                link::wait([&self.link], Vec::new(), STEP_MS);
            }
        }
    }
}

impl Read for Transfer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.has_unread() {
            self.work_until(self.inbox.is_none().then_some(ANSWER_PATIENCE), Self::has_unread)?;
        }
        self.arrived.read(buffer)
    }
}

impl Write for Transfer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == MAX_PIECE {
            self.flush()?;
        }
        self.unsent.write(&bytes[..bytes.len().min(MAX_PIECE - self.unsent.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.unsent.is_empty() {
            self.link.send(Message::Piece(&self.unsent).encode());
            self.unsent.clear();
        }
        self.work_until(Some(WRITE_PATIENCE), |it| it.link.is_flushed())
    }
}
