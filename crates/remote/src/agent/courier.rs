//! Takes profiles from the spool to the collector. One is removed only once the collector has it.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use perfscope_core::Notice;
use tonic::Status;

use super::retry::{Backoff, is_final};
use super::spool::{Claimed, Spool, stands_for};
use super::{Agent, News, Teller};
use crate::wire::{Host, Profile};

/// Fresh profiles that wait for the courier with their files open. Any more wait in the spool alone.
pub(super) const MAX_IN_HAND: usize = 16;

/// A profile on its way.
pub(super) struct Parcel {
    pub(super) packed: Vec<u8>,
    /// How many profiles go missing if this one does.
    pub(super) stands_for: u64,
    /// Its file, or why it has none.
    pub(super) spooled: io::Result<Claimed>,
}

/// What the packer and the courier share.
pub(super) struct Desk<'a> {
    pub(super) agent: &'a Agent,
    pub(super) spool: &'a Spool,
    pub(super) teller: Teller,
    /// Dropped profiles that the collector has yet to hear of.
    pub(super) untold: AtomicU64,
    /// Whether the spool may hold more than the courier has listed.
    has_unlisted: AtomicBool,
}

impl<'a> Desk<'a> {
    pub(super) fn new(agent: &'a Agent, spool: &'a Spool, teller: Teller) -> Self {
        Self { agent, spool, teller, untold: 0.into(), has_unlisted: true.into() }
    }

    pub(super) fn count_dropped(&self, stood_for: u64) {
        if stood_for > 0 {
            self.untold.fetch_add(stood_for, Ordering::Relaxed);
            self.teller.send(News::Dropped);
        }
    }

    /// Leaves a fresh profile in the spool for later.
    pub(super) fn put_off(&self, parcel: Parcel) {
        match parcel.spooled {
            Ok(file) => {
                file.make_durable();
                self.has_unlisted.store(true, Ordering::Release);
            }
            Err(cause) => {
                let text = format!("a profile is dropped, as the spool cannot take it: {cause}");
                self.teller.notice(Notice::loss("profile_dropped", text));
                self.count_dropped(parcel.stands_for);
            }
        }
    }
}

pub(super) struct Courier<'a> {
    desk: &'a Desk<'a>,
    host: Host,
    backoff: Backoff,
    /// The spool as last listed.
    backlog: VecDeque<PathBuf>,
}

impl<'a> Courier<'a> {
    pub(super) fn new(desk: &'a Desk<'a>, host: Host) -> Self {
        Self { desk, host, backoff: Backoff::default(), backlog: VecDeque::new() }
    }

    /// Runs until the packer has gone, and then sends all that the collector will take.
    pub(super) fn run(mut self, fresh: &Receiver<Parcel>) {
        loop {
            let is_idle =
                self.backlog.is_empty() && !self.desk.has_unlisted.load(Ordering::Acquire);
            match fresh.recv_timeout(if is_idle { Duration::MAX } else { self.backoff.left() }) {
                Ok(parcel) if !self.backoff.left().is_zero() => self.desk.put_off(parcel),
                Ok(parcel) => self.send(parcel).unwrap_or_else(|parcel| self.desk.put_off(parcel)),
                Err(RecvTimeoutError::Timeout) => drop(self.resend_one()),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        while !self.backoff.has_just_failed() && self.resend_one() {}
    }

    /// Gives it back if it is to be tried again.
    fn send(&mut self, mut parcel: Parcel) -> Result<(), Parcel> {
        let Desk { agent: Agent { client, .. }, teller, .. } = self.desk;
        if let Err(status) = self.date(&mut parcel) {
            self.fail(&status);
            return Err(parcel);
        }
        match client.wait(client.link.put_profile(parcel.packed.clone())) {
            Ok(()) => {
                if self.backoff.succeed() {
                    teller.notice(Notice::progress(
                        "collector_back",
                        "the collector takes profiles again",
                    ));
                }
                if parcel.stands_for > 0 {
                    teller.send(News::Sent);
                }
            }
            Err(status) if is_final(&status) => {
                let text = format!("a profile was refused: {}", client.error(&status));
                teller.notice(Notice::loss("profile_dropped", text));
                self.desk.count_dropped(parcel.stands_for);
            }
            Err(status) => {
                self.fail(&status);
                return Err(parcel);
            }
        }
        parcel.spooled.into_iter().for_each(Claimed::remove);
        Ok(())
    }

    fn fail(&mut self, status: &Status) {
        if self.backoff.fail() {
            let (error, folder) = (self.desk.agent.client.error(status), &self.desk.spool.folder);
            let text = format!("profiles wait in {}: {error}", folder.display());
            self.desk.teller.notice(Notice::new("collector_unreachable", text));
        }
    }

    /// Moves a profile that was taken before the collector's clock was known.
    fn date(&self, parcel: &mut Parcel) -> Result<(), Status> {
        let agent = self.desk.agent;
        if agent.clock.offset_ns().is_none() {
            agent.heartbeat(self.host.clone())?;
        }
        if agent.clock.offset_ns() != Some(0)
            && let Ok(mut profile) = Profile::unpack(&parcel.packed)
            && agent.clock.align(&mut profile)
            && let Ok(packed) = profile.pack()
        {
            // A copy counts once only if it has the same date.
            let _ = parcel.spooled.as_mut().map(|file| file.replace(&packed));
            parcel.packed = packed;
        }
        Ok(())
    }

    /// Gives whether to go on with the next.
    fn resend_one(&mut self) -> bool {
        if self.desk.has_unlisted.swap(false, Ordering::Acquire) {
            self.backlog = self.desk.spool.profiles().into();
        }
        let Some(path) = self.backlog.pop_front() else { return false };
        // Another agent may be sending it, or have done so.
        let Some((file, packed)) = Claimed::read(&path) else { return true };
        let parcel = Parcel { packed, stands_for: stands_for(&path), spooled: Ok(file) };
        self.send(parcel).inspect_err(|_| self.backlog.push_front(path)).is_ok()
    }
}
