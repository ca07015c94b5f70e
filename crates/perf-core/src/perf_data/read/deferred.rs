//! Stacks of `perf record --call-graph fp,defer`.
//!
//! A sample's stack ends in a marker and a cookie. The user frames come in a record with that cookie, when the thread
//! next returns to user code. To keep the order of time, all records wait behind a sample that lacks its frames.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::perf_data::fields::{Fields, Put};
use crate::record::{Header, kind};
use crate::{Decoder, Event, Loss, Privilege, Record, SideBand};

/// Past this, the oldest sample goes on without its user frames.
const MAX_WAITING_BYTES: usize = if cfg!(test) { 1 << 12 } else { 256 << 20 };
const MAX_RECORD: usize = 65_528;
/// `PERF_CONTEXT_USER`.
const USER: u64 = -512i64 as u64;

/// What has its turn.
#[derive(Debug)]
pub(super) enum Due {
    Record { offset: u64 },
    Loss(Box<Loss>),
}

#[derive(Debug)]
struct Waiting {
    due: Due,
    len: u16,
    gap: Option<Gap>,
}

/// Where a sample lacks its user frames.
#[derive(Debug)]
struct Gap {
    cookie: u64,
    /// The bytes of the record that its callchain takes.
    callchain: Range<u16>,
    /// The one user frame that is known without them, or 0.
    ip: u64,
}

#[derive(Debug, Default)]
struct UserFrames {
    frames: Option<Box<[u8]>>,
    /// Its thread has gone on, so frames that have not come never will.
    is_over: bool,
    waiting: usize,
}

#[derive(Debug, Default)]
pub(super) struct Deferred {
    queue: VecDeque<Waiting>,
    bytes: VecDeque<u8>,
    by_cookie: FxHashMap<u64, UserFrames>,
    /// A thread can be sampled again between the taking of its frames and its return.
    cookie_of_thread: FxHashMap<u32, u64>,
    /// The samples that went on without their frames.
    pub(super) cut: u64,
}

impl Deferred {
    pub(super) fn push_loss(&mut self, loss: Loss) {
        self.queue.push_back(Waiting { due: Due::Loss(Box::new(loss)), len: 0, gap: None });
    }

    pub(super) fn push(&mut self, header: Header, record: &[u8], offset: u64, decoder: &Decoder) {
        let gap = match decoder.decode(record) {
            _ if header.kind == kind::CALLCHAIN_DEFERRED && self.take_frames(record).is_some() => {
                return;
            }
            Ok(Record::Event(event)) => self.find_gap(&event, record),
            Ok(Record::SideBand(SideBand::Exit { tid, .. })) => {
                self.cookie_of_thread.remove(&tid).into_iter().for_each(|cookie| self.end(cookie));
                None
            }
            _ => None,
        };
        self.bytes.extend(record);
        self.queue.push_back(Waiting {
            due: Due::Record { offset },
            len: record.len() as u16,
            gap,
        });
    }

    fn take_frames(&mut self, record: &[u8]) -> Option<()> {
        let mut body = Fields::new(record.get(Header::SIZE..)?, false);
        let (cookie, depth) = (body.u64()?, body.u64()?);
        let frames = body.bytes(depth.checked_mul(8)?)?;
        if let Some(wanted) = self.by_cookie.get_mut(&cookie) {
            wanted.frames.get_or_insert_with(|| frames.into());
        }
        Some(())
    }

    fn find_gap(&mut self, event: &Event<'_>, record: &[u8]) -> Option<Gap> {
        let mut from_root = event.callchain.iter().rev();
        let cookie =
            from_root.next().filter(|_| from_root.next() == Some(Event::USER_FRAMES_MISSING))?;
        if let Some(earlier) = self.cookie_of_thread.insert(event.tid, cookie)
            && earlier != cookie
        {
            self.end(earlier);
        }
        self.by_cookie.entry(cookie).or_default().waiting += 1;
        let callchain = event.callchain.as_bytes();
        let start = callchain.as_ptr().addr() - record.as_ptr().addr();
        let ip = if event.privilege == Privilege::User { event.ip } else { 0 };
        Some(Gap { cookie, callchain: start as u16..(start + callchain.len()) as u16, ip })
    }

    fn end(&mut self, cookie: u64) {
        if let Some(stack) = self.by_cookie.get_mut(&cookie) {
            stack.is_over = true;
            if stack.waiting == 0 {
                self.by_cookie.remove(&cookie);
            }
        }
    }

    /// Takes the oldest, unless it has to wait and more may come. A record is put in `out`, with its whole stack.
    pub(super) fn pop(&mut self, is_last_chance: bool, out: &mut Vec<u8>) -> Option<Due> {
        let is_full =
            self.bytes.len() + self.queue.len() * size_of::<Waiting>() > MAX_WAITING_BYTES;
        let must_wait = |gap: &Gap| {
            let stack = self.by_cookie.get(&gap.cookie);
            stack.is_some_and(|stack| stack.frames.is_none() && !stack.is_over)
        };
        if self.queue.front()?.gap.as_ref().is_some_and(must_wait) && !is_full && !is_last_chance {
            return None;
        }
        let Waiting { due, len, gap } = self.queue.pop_front()?;
        out.clear();
        out.extend(self.bytes.drain(..usize::from(len)));
        gap.into_iter().for_each(|gap| self.fill(&gap, out));
        Some(due)
    }

    fn fill(&mut self, gap: &Gap, record: &mut Vec<u8>) {
        let Some(stack) = self.by_cookie.get_mut(&gap.cookie) else { return };
        let (start, end, len) =
            (usize::from(gap.callchain.start), usize::from(gap.callchain.end), record.len());
        // The new words are put at the end, and then moved into the place of the marker and the cookie.
        match stack.frames.as_deref().filter(|frames| len + frames.len() <= MAX_RECORD) {
            Some(frames) => record.u64(USER).bytes(frames),
            None => {
                self.cut += 1;
                let known = [USER, gap.ip].into_iter().filter(|_| gap.ip != 0 && len < MAX_RECORD);
                record.words(known).u64(Event::USER_FRAMES_MISSING)
            }
        };
        let added = record.len() - len;
        record[end..].rotate_right(added);
        record.drain(end - 16..end);
        let (depth, size) = (((end - 16 + added - start) / 8) as u64, record.len() as u16);
        record[start - 8..start].copy_from_slice(&depth.to_ne_bytes());
        record[6..Header::SIZE].copy_from_slice(&size.to_ne_bytes());
        stack.waiting -= 1;
        if stack.is_over {
            self.end(gap.cookie);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::attr::sample;
    use crate::{Attr, Catalog, CatalogEvent, Origin};

    #[test]
    fn past_the_cap_the_oldest_sample_goes_on_as_cut() {
        let mut attr = Attr::new(1, 0);
        attr.sample_type = sample::TID | sample::CALLCHAIN;
        let catalog = Catalog::new(vec![CatalogEvent::new("clock", attr)], Origin::default());
        let (decoder, mut deferred) = (Decoder::new(&catalog).unwrap(), Deferred::default());
        let (mut record, mut out) = (Vec::new(), Vec::new());
        record
            .record(kind::SAMPLE, 1, |out| out.words([7, 3, 0x10, Event::USER_FRAMES_MISSING, 99]));
        let waited = (0..1000).position(|_| {
            deferred.push(Header::read(&record).unwrap(), &record, 0, &decoder);
            deferred.pop(false, &mut out).is_some()
        });
        assert_eq!(waited, Some(MAX_WAITING_BYTES / (record.len() + size_of::<Waiting>())));
        let Ok(Record::Event(event)) = decoder.decode(&out) else { panic!("{out:?}") };
        assert!(event.callchain.iter().eq([0x10, Event::USER_FRAMES_MISSING]) && deferred.cut == 1);
    }
}
