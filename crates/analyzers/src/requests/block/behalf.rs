//! For whom a kernel thread makes its requests.
//!
//! A block request names only the task that submits it. So the target's work is followed into the kernel's threads:
//! the files that it dirties, the journal's transactions that it joins, and the work items that it queues.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use perfscope_core::{Event, EventRequest, Result, Slot, Target};
use perfscope_tracefs::{IntField, TextField};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::requests::thread::ThreadKey;
use crate::{Context, TaskName};

/// Files that are deleted before their writeback, and work that is cancelled, are never heard of again.
/// At this many of either, the older half is forgotten.
const MAX_REMEMBERED: usize = 1 << 18;
/// `TRACE_FLAG_HARDIRQ` and `TRACE_FLAG_SOFTIRQ`.
const IN_INTERRUPT: i64 = 0x08 | 0x10;

/// The system and name of each event, and whether only the target's are wanted.
const EVENTS: [(&str, &str, bool); 11] = [
    ("writeback", "writeback_dirty_folio", true),
    ("writeback", "writeback_dirty_page", true),
    ("writeback", "writeback_dirty_inode_enqueue", false),
    ("writeback", "writeback_single_inode_start", false),
    ("writeback", "writeback_single_inode", false),
    ("jbd2", "jbd2_handle_start", true),
    ("jbd2", "jbd2_start_commit", false),
    ("jbd2", "jbd2_end_commit", false),
    ("workqueue", "workqueue_queue_work", false),
    ("workqueue", "workqueue_execute_start", false),
    ("workqueue", "workqueue_execute_end", false),
];

/// The thread that a request is put down to.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owner {
    pub(super) tid: u32,
    pub(super) name: TaskName,
}

impl Owner {
    pub(super) fn running(event: &Event<'_>, cx: &Context<'_>) -> Self {
        Self { tid: event.tid, name: cx.task_name(event.tid) }
    }
}

/// An inode's number, and a digest of its backing device's name.
type File = (i64, u64);

#[derive(Clone, Copy, Debug)]
pub(super) struct FileFields(IntField, TextField);

impl FileFields {
    fn read(self, payload: &[u8]) -> File {
        (self.0.read(payload), FxBuildHasher.hash_one(self.1.read(payload)))
    }
}

/// What one slot's events mean.
#[derive(Clone, Copy, Debug)]
pub(super) enum Clue {
    PageDirtied(FileFields),
    /// An inode that was clean is dirty.
    InodeDirtied(IntField),
    WritebackBegan(FileFields),
    /// With the pages that it wrote, and those that it was allowed.
    WritebackEnded(FileFields, [IntField; 2]),
    /// The device and the transaction, in both.
    TransactionJoined([IntField; 2]),
    CommitBegan([IntField; 2]),
    /// The work item, and `common_flags`.
    WorkQueued([IntField; 2]),
    WorkBegan(IntField),
    Done,
}

impl Clue {
    /// Unless the target is some tasks, the kernel is not asked for them. A recording may bring its own target.
    pub(super) fn requests(target: &Target) -> impl Iterator<Item = EventRequest> {
        EVENTS.into_iter().map(|(system, name, is_own)| {
            let request = EventRequest::tracepoint(system, name).optional();
            let request = if is_own { request } else { request.machine_wide() };
            if target.is_tasks() { request } else { request.fallback() }
        })
    }

    pub(super) fn of(slot: &Slot) -> Result<Self> {
        let format = slot.require_format()?;
        let int = |name| format.int_field(name);
        let file = || Result::<_>::Ok(FileFields(int("ino")?, format.text_field("name")?));
        Ok(match format.name() {
            "writeback_dirty_folio" | "writeback_dirty_page" => Self::PageDirtied(file()?),
            "writeback_dirty_inode_enqueue" => Self::InodeDirtied(int("ino")?),
            "writeback_single_inode_start" => Self::WritebackBegan(file()?),
            "writeback_single_inode" => {
                Self::WritebackEnded(file()?, [int("wrote")?, int("nr_to_write")?])
            }
            "jbd2_handle_start" => Self::TransactionJoined([int("dev")?, int("tid")?]),
            "jbd2_start_commit" => Self::CommitBegan([int("dev")?, int("transaction")?]),
            "workqueue_queue_work" => Self::WorkQueued([int("work")?, int("common_flags")?]),
            "workqueue_execute_start" => Self::WorkBegan(int("work")?),
            _ => Self::Done,
        })
    }
}

/// Things of the target's, each with when it was last seen to be.
#[derive(Debug)]
struct Owned<K>(BTreeMap<K, (Owner, u64)>);

impl<K> Default for Owned<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Owned<K> {
    fn insert(&mut self, key: K, owner: Owner, now_ns: u64) {
        if self.0.len() >= MAX_REMEMBERED {
            let mut times: Vec<u64> = self.0.values().map(|&(_, time_ns)| time_ns).collect();
            let (_, &mut middle_ns, _) = times.select_nth_unstable(MAX_REMEMBERED / 2);
            self.0.retain(|_, &mut (_, time_ns)| time_ns > middle_ns);
        }
        self.0.insert(key, (owner, now_ns));
    }
}

#[derive(Debug, Default)]
pub(super) struct Behalf {
    files: Owned<File>,
    work: Owned<i64>,
    /// By device, the latest transaction that the target joined.
    transactions: FxHashMap<i64, (u32, Owner)>,
    /// The threads that are in a work item or a commit of the target's.
    working: FxHashMap<u64, Owner>,
    /// The threads that are writing a file back: whose it is, and since when. This outranks who woke them.
    writing: FxHashMap<u64, (Option<Owner>, u64)>,
}

impl Behalf {
    /// The thread of the target that fired an event, or that it was fired for.
    #[inline]
    pub(super) fn owner(
        &self,
        thread: ThreadKey,
        event: &Event<'_>,
        cx: &Context<'_>,
    ) -> Option<Owner> {
        if cx.target().fired(event) {
            return Some(Owner::running(event, cx));
        }
        let thread = thread.of(event);
        self.writing.get(&thread).map_or(self.working.get(&thread).copied(), |&(owner, _)| owner)
    }

    pub(super) fn take(&mut self, clue: Clue, key: ThreadKey, event: &Event<'_>, cx: &Context<'_>) {
        let (payload, now_ns, thread) = (event.payload, event.time_ns, key.of(event));
        let read = |fields: [IntField; 2]| fields.map(|field| field.read(payload));
        match clue {
            Clue::PageDirtied(file) => {
                self.files.insert(file.read(payload), Owner::running(event, cx), now_ns)
            }
            // None of the target's pages are left in it, and by now it may be another file.
            Clue::InodeDirtied(inode) if self.owner(key, event, cx).is_none() => {
                let inode = inode.read(payload);
                while let Some((&file, _)) = self.files.0.range((inode, 0)..=(inode, !0)).next() {
                    self.files.0.remove(&file);
                }
            }
            Clue::InodeDirtied(_) => {}
            Clue::WritebackBegan(file) => {
                let owner = self.files.0.get(&file.read(payload)).map(|&(owner, _)| owner);
                self.writing.insert(thread, (owner, now_ns));
            }
            Clue::WritebackEnded(file, pages) => {
                let (file, [wrote, allowed]) = (file.read(payload), read(pages));
                let began_ns = self.writing.remove(&thread).map_or(0, |(_, began_ns)| began_ns);
                let is_older = |&(_, dirtied_ns): &(Owner, u64)| dirtied_ns < began_ns;
                if (1..allowed).contains(&wrote) && self.files.0.get(&file).is_some_and(is_older) {
                    self.files.0.remove(&file);
                }
            }
            Clue::TransactionJoined(fields) => {
                let [device, transaction] = read(fields);
                self.transactions.insert(device, (transaction as u32, Owner::running(event, cx)));
            }
            Clue::CommitBegan(fields) => {
                let [device, transaction] = read(fields);
                let joined = self.transactions.get(&device).filter(|it| it.0 == transaction as u32);
                self.begin(thread, joined.map(|&(_, owner)| owner));
            }
            Clue::WorkQueued(fields) => {
                let [work, flags] = read(fields);
                match self.owner(key, event, cx).filter(|_| flags & IN_INTERRUPT == 0) {
                    Some(owner) => self.work.insert(work, owner, now_ns),
                    None => _ = self.work.0.remove(&work),
                }
            }
            Clue::WorkBegan(work) => {
                let queued = self.work.0.remove(&work.read(payload));
                self.begin(thread, queued.map(|(owner, _)| owner));
            }
            Clue::Done => self.begin(thread, None),
        }
    }

    fn begin(&mut self, thread: u64, owner: Option<Owner>) {
        match owner {
            Some(owner) => self.working.insert(thread, owner),
            None => self.working.remove(&thread),
        };
    }

    /// The ends of what the threads were doing may be lost.
    pub(super) fn lost(&mut self) {
        self.work.0.clear();
        self.working.clear();
        self.writing.clear();
    }
}
