//! Sends the files that the collector lacks.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_util::{Stream, stream};
use perfscope_core::Notice;
use tonic::{Code, Status};

use super::offers::{DenyList, Offer};
use super::retry::{Backoff, is_final};
use super::spool::Spool;
use super::{News, Teller};
use crate::Client;
use crate::file_key::FileKey;
use crate::wire::{ElfFile, FileAnswer, FileQuestion, FileState, MAX_FILES_IN_QUESTION};

const CHUNK_BYTES: usize = 256 << 10;
/// Files held open for a collector that is away. Any more are offered again when next sampled.
const MAX_WAITING: usize = 4096;
const MAX_SETTLED: usize = 65_536;
/// How often another agent's upload is asked about.
const POLL: Duration = Duration::from_millis(500);
/// How long an agent that is done waits for another's upload, before it spools its own copy.
const LAST_WAIT: Duration = Duration::from_secs(10);
/// How long uploads go on after the agent is told to stop.
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Uploader<'a> {
    client: &'a Client,
    spool: &'a Spool,
    teller: Teller,
    id: [u8; 16],
    deny: DenyList,
    hurry: Arc<Hurry>,
    backoff: Backoff,
    waiting: BTreeMap<FileKey, Waiting>,
    /// Stored or refused, and not to be asked about before then.
    settled: HashMap<FileKey, Instant>,
    valid_for: Duration,
}

/// Whether the agent has been told to stop, and when that was first seen.
struct Hurry(Arc<AtomicBool>, OnceLock<Instant>);

impl Hurry {
    fn is_overdue(&self) -> bool {
        self.0.load(Ordering::Relaxed) && self.1.get_or_init(Instant::now).elapsed() > GRACE
    }
}

struct Waiting {
    offer: Offer,
    /// Whether it is in the spool, or that has been tried or is needless.
    is_seen_to: bool,
}

impl<'a> Uploader<'a> {
    pub(super) fn new(
        agent: &'a super::Agent,
        spool: &'a Spool,
        id: [u8; 16],
        teller: Teller,
    ) -> Self {
        let (backoff, waiting, settled, valid_for) = Default::default();
        let (client, deny) = (&agent.client, agent.deny.clone());
        let hurry = Arc::new(Hurry(Arc::clone(&agent.stop), OnceLock::new()));
        Self { client, spool, teller, id, deny, hurry, backoff, waiting, settled, valid_for }
    }

    /// Runs until nobody is left to offer files. Gives the number that the collector may still lack.
    pub(super) fn run(mut self, offers: &Receiver<Vec<Offer>>) -> usize {
        self.consider(self.spool.files(), true);
        loop {
            let pause =
                if self.waiting.is_empty() { Duration::MAX } else { self.backoff.left().max(POLL) };
            match offers.recv_timeout(pause) {
                Ok(offers) => self.consider(offers, false),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if !self.backoff.left().is_zero() || !self.try_all() {
                self.spool_all();
            }
        }
        let deadline = Instant::now() + LAST_WAIT;
        while !self.hurry.is_overdue()
            && !self.backoff.has_just_failed()
            && self.try_all()
            && !self.waiting.is_empty()
            && Instant::now() < deadline
        {
            std::thread::sleep(POLL / 5);
        }
        self.spool_all();
        self.waiting.keys().filter(|key| !self.settled.contains_key(key)).count()
    }

    fn consider(&mut self, offers: Vec<Offer>, is_spooled: bool) {
        // A denied name must be seen before the same build under another.
        offers.iter().for_each(|offer| _ = self.deny.denies(offer));
        for offer in offers {
            let settled = self.settled.get(&offer.key);
            if self.deny.denies(&offer) {
                self.waiting.remove(&offer.key);
                is_spooled.then(|| self.spool.remove_file(&offer.key));
            } else if settled.is_none_or(|&until| until < Instant::now())
                && self.waiting.len() < MAX_WAITING
            {
                let is_seen_to = is_spooled || settled.is_some();
                self.waiting.entry(offer.key.clone()).or_insert(Waiting { offer, is_seen_to });
            }
        }
    }

    fn spool_all(&mut self) {
        for Waiting { offer, is_seen_to } in self.waiting.values_mut() {
            if !std::mem::replace(is_seen_to, true)
                && let Err(cause) = self.spool.put_file(offer)
            {
                self.teller.notice(Notice::new(
                    "file_not_sent",
                    format!("the spool cannot take {}: {cause}", offer.origin.display()),
                ));
            }
        }
    }

    fn settle(&mut self, key: &FileKey) {
        if self.waiting.remove(key).is_some_and(|waiting| waiting.is_seen_to) {
            self.spool.remove_file(key);
        }
        if self.settled.len() >= MAX_SETTLED {
            self.settled.clear();
        }
        self.settled.insert(key.clone(), Instant::now() + self.valid_for);
    }

    /// Gives whether the collector was there for it. What other agents are sending goes on waiting.
    fn try_all(&mut self) -> bool {
        let mut offers: Vec<_> = self.waiting.values().map(|one| one.offer.clone()).collect();
        // A file that is too large for the collector's disk, or for a proxy, must not block the rest.
        offers.sort_by_key(|offer| offer.binary.bytes().len());
        let outcome = offers.chunks(MAX_FILES_IN_QUESTION).try_for_each(|offers| {
            let answer = self.ask(offers, false)?;
            offers.iter().zip(answer.states()).try_for_each(|(offer, state)| match state {
                FileState::Stored => {
                    self.settle(&offer.key);
                    Ok(())
                }
                _ => self.send(offer, answer.max_file_bytes),
            })
        });
        match &outcome {
            Ok(()) => drop(self.backoff.succeed()),
            Err(status) if self.backoff.fail() && !self.hurry.is_overdue() => {
                self.teller.notice(Notice::new(
                    "collector_unreachable",
                    format!("files wait: {}", self.client.error(status)),
                ));
            }
            Err(_) => {}
        }
        outcome.is_ok()
    }

    fn ask(&mut self, offers: &[Offer], claims: bool) -> Result<FileAnswer, Status> {
        let files = offers.iter().map(|offer| offer.key.to_wire()).collect();
        let question =
            FileQuestion { files, agent: if claims { self.id.into() } else { Vec::new() } };
        let answer = self.client.wait(self.client.link.find_missing(question))?;
        self.valid_for = Duration::from_nanos(answer.valid_ns).min(Duration::from_secs(24 * 3600));
        Ok(answer)
    }

    fn send(&mut self, offer: &Offer, max_bytes: u64) -> Result<(), Status> {
        let size = offer.binary.bytes().len() as u64;
        let refusal = if size > max_bytes {
            Some(format!(
                "it has more than {max_bytes} bytes; raise the collector's --max-file-size"
            ))
        } else if let Some(damage) = offer.binary.damage() {
            Some(damage.into())
        } else {
            match self.ask(std::slice::from_ref(offer), true)?.states().next() {
                Some(FileState::Stored) => None,
                Some(FileState::Missing) => {
                    match self.client.wait(self.client.link.upload(self.chunks(offer))) {
                        Ok(()) => {
                            self.teller.send(News::Uploaded(Box::new(offer.clone())));
                            None
                        }
                        Err(status) if status.code() == Code::AlreadyExists => None,
                        Err(status) if status.code() == Code::Aborted => return Ok(()),
                        Err(status) if is_final(&status) => {
                            Some(self.client.error(&status).to_string())
                        }
                        Err(status) => return Err(status),
                    }
                }
                _ => return Ok(()),
            }
        };
        self.settle(&offer.key);
        if let Some(why) = refusal {
            self.teller.notice(Notice::new(
                "file_not_sent",
                format!("{} is not sent: {why}", offer.origin.display()),
            ));
            self.teller.send(News::Refused);
        }
        Ok(())
    }

    /// It ends early if the file is rewritten meanwhile, so that the collector keeps no mixture.
    fn chunks(&self, offer: &Offer) -> impl Stream<Item = ElfFile> + use<> {
        let size = offer.binary.bytes().len();
        let mut head = Some(ElfFile {
            filename: offer.origin.to_string_lossy().into(),
            build_id: offer.key.id.to_string(),
            arch: offer.binary.arch().to_string(),
            bytes: Vec::new(),
            size: size as u64,
            kinds: offer.key.kinds.bits(),
            agent: self.id.into(),
        });
        let (offer, hurry) = (offer.clone(), Arc::clone(&self.hurry));
        stream::iter((0..size).step_by(CHUNK_BYTES).map_while(move |start| {
            let bytes = offer.binary.bytes()[start..size.min(start + CHUNK_BYTES)].to_vec();
            let goes_on = start == 0 || offer.binary.damage().is_none() && !hurry.is_overdue();
            goes_on.then(|| ElfFile { bytes, ..head.take().unwrap_or_default() })
        }))
    }
}
