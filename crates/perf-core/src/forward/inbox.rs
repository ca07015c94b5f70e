//! The side that waits for recordings.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::thread::ScopedJoinHandle;

use rustix::event::{PollFd, PollFlags};

use super::door::{Caller, Door, MAX_UNKNOWN};
use super::link;
use super::transfer::{MAX_PIECE, Transfer};
use super::wire::{MAX_REQUEST, Message};
use super::{Endpoint, LinkOptions};
use crate::{Error, Notice, Result};

const MAX_SENDERS: usize = 64;
const STEP_MS: u16 = 50;

/// Listens for [`Transfer`]s. It lets in whom a pusher would: on loopback root and its own user, or else whoever
/// has the token.
pub struct Inbox {
    door: Door,
    options: LinkOptions,
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").finish_non_exhaustive()
    }
}

impl Inbox {
    /// Listens at a TCP address.
    pub fn open(address: SocketAddr, options: &LinkOptions) -> Result<Self> {
        let door = Door::open(&address.to_string().parse::<Endpoint>()?, options);
        Ok(Self {
            door: door.map_err(|error: Error| error.about(address))?,
            options: options.clone(),
        })
    }

    /// Where it can be reached, with the port that the kernel chose if 0 was asked for.
    pub fn address(&self) -> String {
        self.door.address().unwrap_or_default()
    }

    /// Calls `take` for each sender, on up to 64 threads, until the options' [stop flag](LinkOptions::stop_flag) is
    /// set. `tell` hears of each that is refused or for which `take` fails, and so does that sender.
    pub fn serve<E: fmt::Display>(
        self,
        take: impl Fn(&mut Transfer, SocketAddr) -> Result<(), E> + Sync,
        tell: impl Fn(&Notice) + Sync,
    ) {
        let refuse = |transfer: Transfer, address: SocketAddr, reason: &str| {
            tell(&Notice::new("sender_refused", format!("{address}: {reason}")));
            transfer.refuse(reason);
        };
        std::thread::scope(|scope| {
            let mut unknown: Vec<Caller> = Vec::new();
            let mut senders: Vec<ScopedJoinHandle<'_, ()>> = Vec::new();
            while !self.options.is_stopped() {
                let accepted = self.door.accept(false, &self.options);
                let is_working = !accepted
                    .as_ref()
                    .is_err_and(|cause| cause.kind() != io::ErrorKind::WouldBlock);
                unknown.extend(accepted);
                unknown.drain(..unknown.len().saturating_sub(MAX_UNKNOWN));
                senders.retain(|thread| !thread.is_finished());
                for mut caller in std::mem::take(&mut unknown) {
                    let (Ok(heard), Some(address)) = (self.hear(&mut caller), caller.address)
                    else {
                        continue;
                    };
                    let Some((nonce, verdict)) = heard else {
                        unknown.push(caller);
                        continue;
                    };
                    let mut transfer =
                        Transfer::new(caller.link, nonce, Some(self.options.clone()));
                    match verdict {
                        Err(reason) => refuse(transfer, address, &reason),
                        Ok(()) if senders.len() == MAX_SENDERS => {
                            refuse(transfer, address, "refused, as 64 are sending");
                        }
                        Ok(()) => {
                            transfer.link.take_bodies_of(MAX_PIECE + MAX_REQUEST);
                            transfer
                                .link
                                .send(Message::Welcome { nonce, description: &[] }.encode());
                            let (take, refuse) = (&take, &refuse);
                            senders.push(scope.spawn(move || {
                                let welcomed = io::Write::flush(&mut transfer).is_ok();
                                if welcomed && let Err(error) = take(&mut transfer, address) {
                                    refuse(transfer, address, &error.to_string());
                                }
                            }));
                        }
                    }
                }
                let bell = self.door.bell().filter(|_| is_working);
                let bell = bell.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
                link::wait(
                    unknown.iter().map(|caller| &caller.link),
                    Vec::from_iter(bell),
                    STEP_MS,
                );
            }
        });
    }

    /// The caller's nonce and whether it may send, once it has said who it is.
    fn hear(&self, caller: &mut Caller) -> io::Result<Option<(u64, Result<(), String>)>> {
        match caller.link.read().and_then(|_| caller.link.write()) {
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                return Ok(Some((0, Err(format!("TLS failed: {cause}")))));
            }
            outcome => outcome?,
        }
        if caller.link.begins_with_no_frame() {
            let reason =
                "it speaks another protocol; use one release, and TLS at both ends or neither";
            return Ok(Some((0, Err(reason.into()))));
        }
        Ok(match caller.link.message() {
            Ok(None) => None,
            Ok(Some(Message::Offer { nonce, token })) => {
                Some((nonce, self.options.admit(token, caller.user)))
            }
            Ok(Some(Message::Hello { nonce, .. })) => {
                Some((nonce, Err("this port takes recordings, and pushes nothing".into())))
            }
            Ok(Some(_)) => Some((0, Err("it did not begin with an offer".into()))),
            Err(other) => Some((0, Err(io::Error::from(other).to_string()))),
        })
    }
}
