//! Takes profiles to the collector, by way of the spool when it is away.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use super::offers::{Identities, Offer};
use super::retry::{Backoff, is_final};
use super::sampler::Batch;
use super::spool::{Spool, stands_for};
use super::{News, Teller};
use crate::Client;
use crate::wire::Profile;

pub(super) struct Courier<'a> {
    client: &'a Client,
    spool: &'a Spool,
    teller: Teller,
    backoff: Backoff,
    /// The spool as last listed; `None` once something has been added.
    backlog: Option<VecDeque<PathBuf>>,
    /// Dropped profiles that the collector has yet to hear of.
    untold: u64,
}

enum Fate {
    Taken,
    Refused,
    Later,
}

impl<'a> Courier<'a> {
    pub(super) fn new(client: &'a Client, spool: &'a Spool, teller: Teller) -> Self {
        Self { client, spool, teller, backoff: Backoff::default(), backlog: None, untold: 0 }
    }

    /// Runs until the samplers have gone, and then sends all that the collector will take.
    pub(super) fn run(mut self, batches: &Receiver<Batch>, uploader: &Sender<Vec<Offer>>) {
        let mut identities = Identities::default();
        loop {
            let is_idle = self.backlog.as_ref().is_some_and(VecDeque::is_empty);
            match batches.recv_timeout(if is_idle { Duration::MAX } else { self.backoff.left() }) {
                Ok(batch) => {
                    let (profile, offers) = identities.complete(batch);
                    let _ = uploader.send(offers);
                    self.deliver(profile);
                }
                Err(RecvTimeoutError::Timeout) => drop(self.resend_one()),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        while !self.backoff.has_just_failed() && self.resend_one() {}
    }

    fn send(&mut self, packed: Vec<u8>) -> Fate {
        match self.client.wait(self.client.link.put_profile(packed)) {
            Ok(()) => {
                if self.backoff.succeed() {
                    self.teller.notice("the collector takes profiles again");
                }
                self.teller.send(News::Sent);
                Fate::Taken
            }
            Err(status) if is_final(&status) => {
                self.teller
                    .notice(format!("a profile was refused: {}", self.client.error(&status)));
                Fate::Refused
            }
            Err(status) => {
                if self.backoff.fail() {
                    let (error, folder) = (self.client.error(&status), self.spool.folder.display());
                    self.teller.notice(format!("profiles wait in {folder}: {error}"));
                }
                Fate::Later
            }
        }
    }

    fn count_dropped(&mut self, stood_for: u64) {
        self.untold += stood_for;
        self.teller.send(News::Dropped);
    }

    fn deliver(&mut self, mut profile: Profile) {
        profile.dropped_profiles = std::mem::take(&mut self.untold);
        let mut dropped = Vec::new();
        let outcome = profile.pack().and_then(|packed| {
            match if self.backoff.left().is_zero() {
                self.send(packed.clone())
            } else {
                Fate::Later
            } {
                Fate::Taken => {}
                Fate::Refused => self.count_dropped(profile.dropped_profiles + 1),
                Fate::Later => {
                    self.backlog = None;
                    self.spool.put_profile(&profile, &packed, &mut dropped)?;
                }
            }
            Ok(())
        });
        if !dropped.is_empty() {
            self.teller
                .notice("the spool is full, so its oldest profiles are dropped; see --spool-size");
        }
        if let Err(cause) = outcome {
            self.teller
                .notice(format!("a profile is dropped, as the spool cannot take it: {cause}"));
            dropped.push(profile.dropped_profiles + 1);
        }
        dropped.into_iter().for_each(|stood_for| self.count_dropped(stood_for));
    }

    /// Gives whether to go on with the next. A profile is removed only once the collector has it.
    fn resend_one(&mut self) -> bool {
        let backlog = self.backlog.get_or_insert_with(|| self.spool.profiles().into());
        let Some(path) = backlog.pop_front() else { return false };
        // Another agent may have sent it.
        let Ok(packed) = std::fs::read(&path) else { return true };
        match self.send(packed) {
            Fate::Taken => {}
            Fate::Refused => self.count_dropped(stands_for(&path)),
            Fate::Later => {
                self.backlog.get_or_insert_default().push_front(path);
                return false;
            }
        }
        let _ = std::fs::remove_file(path);
        true
    }
}
