//! Follows file locks. The kernel tells of each that is taken, so a holder is known by where it took the lock.

use std::ops::RangeInclusive;

use perfscope_core::{Event, Result, Slot, UnderWay};
use perfscope_tracefs::IntField;
use rustc_hash::FxHashMap;

use super::kind::{Kind, Lock, Object};
use super::waits::{Holder, Start, Waits, Who};
use crate::{Context, StackId};

const MAX_FILES: usize = 1 << 16;
const MAX_WAITERS: usize = 1 << 12;
const UNLOCK: i64 = 2;
/// `FILE_LOCK_DEFERRED`: the caller is about to sleep.
const DEFERRED: i64 = 1;
/// A call that a signal has interrupted is made again within this.
const RESTART_NS: u64 = 10_000_000;

#[derive(Clone, Copy, Debug)]
pub(super) struct FileFields {
    kind: Kind,
    /// The device, inode, first and last byte, owner, type and result.
    fields: [IntField; 7],
}

impl FileFields {
    pub(super) fn new(slot: &Slot) -> Result<Self> {
        let format = slot.require_format()?;
        // Linux 6.9 dropped the prefix from some.
        let field = |name: &str| {
            format.int_field(&format!("fl_{name}")).or_else(|_| format.int_field(name))
        };
        let [device, inode, start, end, owner, action, result] =
            ["s_dev", "i_ino", "start", "end", "owner", "type", "ret"].map(field);
        Ok(Self {
            kind: if format.name().starts_with("flock") { Kind::Flock } else { Kind::Fcntl },
            fields: [device?, inode?, start?, end?, owner?, action?, result?],
        })
    }
}

/// A lock that was taken or let go.
#[derive(Clone, Debug)]
struct Change {
    time_ns: u64,
    bytes: RangeInclusive<i64>,
    owner: i64,
    holder: Holder,
    is_release: bool,
}

#[derive(Debug)]
struct Waiter {
    tid: u32,
    lock: Lock,
    bytes: RangeInclusive<i64>,
    /// The owner that is in its way, where that is known, and since when.
    blocker: Option<(i64, Holder)>,
    since_ns: u64,
    is_blamed: bool,
    /// The kernel tells of a release after it has woken the waiter, whose own event can come first.
    is_over: bool,
}

impl Waiter {
    fn blame(&mut self, holder: Option<Holder>, time_ns: u64, waits: &mut Waits) {
        if let Some(holder) = holder {
            let held_ns = time_ns.saturating_sub(self.since_ns);
            waits.blame(Who::Thread(self.tid), Some(self.lock), held_ns, holder);
            self.is_blamed = true;
        }
    }

    fn blame_blocker(&mut self, time_ns: u64, waits: &mut Waits) {
        self.blame(self.blocker.map(|(_, holder)| holder), time_ns, waits);
    }

    fn take(&mut self, change: &Change, waits: &mut Waits) {
        match self.blocker {
            _ if !overlap(&self.bytes, &change.bytes) => return,
            Some((owner, _)) if change.is_release && owner != change.owner => return,
            Some(_) => self.blame_blocker(change.time_ns, waits),
            None if change.is_release => self.blame(Some(change.holder), change.time_ns, waits),
            None if self.is_over => return,
            None => {}
        }
        self.blocker = (!change.is_release).then_some((change.owner, change.holder));
        self.since_ns = change.time_ns;
    }
}

fn overlap(one: &RangeInclusive<i64>, other: &RangeInclusive<i64>) -> bool {
    one.start() <= other.end() && other.start() <= one.end()
}

#[derive(Debug, Default)]
pub(super) struct Files {
    latest: FxHashMap<Lock, Change>,
    waiters: Vec<Waiter>,
}

impl Files {
    pub(super) fn event(
        &mut self,
        &FileFields { kind, fields }: &FileFields,
        slot: &Slot,
        event: &Event<'_>,
        waits: &mut Waits,
        cx: &mut Context<'_>,
    ) {
        let [device, inode, start, end, owner, action, result] =
            fields.map(|field| field.read(event.payload));
        let object = Object::File { device: device as u32, inode: inode as u64 };
        let (lock, bytes) = (Lock { kind, pid: 0, object }, start..=end);
        let (Event { tid, time_ns, .. }, who) = (*event, Who::Thread(event.tid));
        self.waiters.retain(|it| !(it.is_over && (it.tid == tid || it.is_blamed)));
        let latest = self.latest.get(&lock).filter(|it| it.owner != owner);
        match self.waiters.iter_mut().find(|it| it.tid == tid) {
            Some(waiter) => {
                if waiter.lock != lock {
                    (waiter.lock, waiter.bytes) = (lock, bytes.clone());
                    waits.amend(who, lock, None);
                    latest.into_iter().for_each(|change| waiter.take(change, waits));
                }
                if result != DEFERRED {
                    waiter.blame_blocker(time_ns, waits);
                    waiter.is_over = true;
                    waits.end(who, time_ns, 0);
                }
            }
            None if result == DEFERRED && !matches!(tid, 0 | Event::UNKNOWN) => {
                let held = latest.filter(|it| !it.is_release && overlap(&it.bytes, &bytes));
                let blocker = held.map(|it| (it.owner, it.holder));
                let start = Start::new(lock, event.pid, cx.stack_for_naming(slot, event), cx);
                let waiter = Waiter { bytes: bytes.clone(), blocker, ..waiter(tid, lock, time_ns) };
                self.begin(waiter, start, waits);
            }
            None => {}
        }
        if result != 0 {
            return;
        }
        let (holder, is_release) = (Holder::of(slot, event, cx), action == UNLOCK);
        let change = Change { time_ns, bytes, owner, holder, is_release };
        let others = self.waiters.iter_mut().filter(|it| it.lock == lock && it.tid != tid);
        others.for_each(|waiter| waiter.take(&change, waits));
        // Closing a file lets go of what its closer holds, which may be nothing.
        let is_held = |it: &Change| !it.is_release && it.owner != owner;
        if !(is_release && self.latest.get(&lock).is_some_and(is_held)) {
            if self.latest.len() >= MAX_FILES {
                self.latest.clear();
            }
            self.latest.insert(lock, change);
        }
    }

    fn begin(&mut self, waiter: Waiter, start: Start, waits: &mut Waits) {
        if self.waiters.len() >= MAX_WAITERS {
            waits.dropped += 1;
        } else if waiter.since_ns >= waits.blind_until_ns() {
            waits.begin(Who::Thread(waiter.tid), waiter.since_ns, start);
            self.waiters.push(waiter);
        }
    }

    /// Takes a thread that was found waiting. Its file shows when it is next woken.
    pub(super) fn found(
        &mut self,
        kind: Kind,
        thread: &UnderWay<'_>,
        since_ns: u64,
        waits: &mut Waits,
        cx: &mut Context<'_>,
    ) {
        if self.waiters.iter().all(|it| it.tid != thread.tid) {
            let lock = Lock { kind, pid: 0, object: Object::Unknown };
            let start = Start::new(lock, thread.pid, cx.stack_under_way(thread), cx);
            self.begin(waiter(thread.tid, lock, since_ns), start, waits);
        }
    }

    pub(super) fn interrupted(&mut self, tid: u32, time_ns: u64, waits: &mut Waits) {
        if let Some(place) = self.waiters.iter().position(|it| it.tid == tid && !it.is_over) {
            self.waiters.swap_remove(place).blame_blocker(time_ns, waits);
            waits.end(Who::Thread(tid), time_ns, RESTART_NS);
        }
    }

    pub(super) fn flush(&mut self, time_ns: u64, waits: &mut Waits) {
        self.waiters.retain(|it| !it.is_over);
        self.waiters.iter_mut().for_each(|waiter| waiter.blame_blocker(time_ns, waits));
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        let blockers = self.waiters.iter().filter_map(|it| it.blocker?.1.stack);
        self.latest.values().filter_map(|it| it.holder.stack).chain(blockers)
    }
}

fn waiter(tid: u32, lock: Lock, since_ns: u64) -> Waiter {
    let bytes = 0..=i64::MAX;
    Waiter { tid, lock, bytes, blocker: None, since_ns, is_blamed: false, is_over: false }
}
