//! The waits that are under way, whatever their lock.
//!
//! One wait can be several sleeps: a thread times out and tries again, or is woken and finds the lock taken. So a wait
//! whose sleep has ended is only paused, until its thread does something else or a report finds that it has stayed awake.

use perfscope_core::{Event, Loss, Slot};
use rustc_hash::{FxHashMap, FxHashSet};

use super::handovers::Handovers;
use super::kind::{Kind, Lock};
use crate::{Context, StackId, TaskName};

const MAX_WAITS: usize = 1 << 18;
const MAX_WORDS: usize = 1 << 15;
/// Whoever signals a condition variable often still holds its mutex. Up to this, that is a part of the wakeup.
const SIGNALLING_NS: u64 = 1_000_000;

/// What waits.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Who {
    Thread(u32),
    /// The process, and the goroutine's address.
    Goroutine(u32, u64),
    /// A thread or CPU, and the lock's address: the kernel's waits nest.
    InKernel(u64, u64),
}

/// What a waiter and a releaser both name: an address space, and an address.
pub(super) type Word = (u32, u64);

#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Holder {
    /// That of its process.
    pub(crate) name: TaskName,
    pub(crate) stack: Option<StackId>,
}

impl Holder {
    pub(super) fn of(slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) -> Self {
        Self { name: cx.task_name(event.pid), stack: cx.stack_for_naming(slot, event) }
    }
}

/// A wait, or the part of it that has not been given yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LockWait {
    pub(crate) lock: Lock,
    /// That of the waiter's process.
    pub(crate) name: TaskName,
    pub(crate) waiter: Option<StackId>,
    /// Who held the lock for the largest part of it, if that has shown.
    pub(crate) holder: Option<Holder>,
    pub(crate) end_ns: u64,
    /// All of it so far, and the part that is new.
    pub(crate) length_ns: u64,
    pub(crate) fresh_ns: u64,
    pub(crate) is_first: bool,
    pub(crate) is_open: bool,
}

/// What is known as a sleep begins.
#[derive(Clone, Copy, Debug)]
pub(super) struct Start {
    lock: Lock,
    name: TaskName,
    stack: Option<StackId>,
    /// Where the lock's releases show.
    pub(super) word: Option<Word>,
    /// Whether the word is the waiter's own, and not the lock's.
    pub(super) is_parked: bool,
    /// Whether the lock is being taken back after a wait on a condition variable.
    pub(super) is_retaken: bool,
}

impl Start {
    pub(super) fn new(lock: Lock, pid: u32, stack: Option<StackId>, cx: &Context<'_>) -> Self {
        let name = cx.task_name(pid);
        Self { lock, name, stack, word: None, is_parked: false, is_retaken: false }
    }
}

#[derive(Clone, Copy, Debug)]
struct Wait {
    about: Start,
    start_ns: u64,
    /// When the current sleep began, or the last one ended.
    changed_ns: u64,
    is_asleep: bool,
    /// A sleep that begins this soon after the last belongs to the same wait.
    patience_ns: u64,
    slept_ns: u64,
    given_ns: u64,
    blamed: Option<(u64, Holder)>,
}

impl Wait {
    fn blame(&mut self, held: Option<(u64, Holder)>) {
        if held.map(|it| it.0) > self.blamed.map(|it| it.0) {
            self.blamed = held;
        }
    }

    /// Takes in the current sleep up to this time.
    fn reach(&mut self, time_ns: u64, words: &FxHashMap<Word, (bool, Handovers)>) {
        if self.is_asleep {
            let more_ns = time_ns.saturating_sub(self.changed_ns);
            (self.slept_ns, self.changed_ns) = (self.slept_ns + more_ns, self.changed_ns + more_ns);
            let handovers = self.about.word.and_then(|word| words.get(&word));
            self.blame(handovers.and_then(|(_, all)| all.longest_since(self.start_ns)));
        }
    }

    fn give(&mut self, than_ns: u64, is_open: bool) -> Option<LockWait> {
        let held_ns = self.blamed.map_or(self.slept_ns, |(held_ns, _)| held_ns);
        if self.slept_ns <= than_ns.max(self.given_ns)
            || self.about.is_retaken && held_ns < SIGNALLING_NS
        {
            return None;
        }
        let given_ns = std::mem::replace(&mut self.given_ns, self.slept_ns);
        Some(LockWait {
            lock: self.about.lock,
            name: self.about.name,
            waiter: self.about.stack,
            holder: self.blamed.map(|(_, holder)| holder),
            end_ns: self.changed_ns,
            length_ns: self.slept_ns,
            fresh_ns: self.slept_ns - given_ns,
            is_first: given_ns == 0,
            is_open,
        })
    }
}

#[derive(Debug, Default)]
pub(super) struct Waits {
    all: FxHashMap<Who, Wait>,
    /// The words that have been waited on, each with whether it is its waiter's own.
    words: FxHashMap<Word, (bool, Handovers)>,
    /// Past `MAX_WORDS`, this many were still in use.
    words_in_use: usize,
    with_goroutines: FxHashSet<u32>,
    blind_until_ns: u64,
    pub(super) than_ns: u64,
    pub(super) settled: Vec<LockWait>,
    pub(super) dropped: u64,
}

impl Waits {
    pub(super) fn begin(&mut self, who: Who, time_ns: u64, about: Start) {
        let goes_on = |wait: &&mut Wait| {
            !wait.is_asleep
                && wait.about.lock == about.lock
                && time_ns.saturating_sub(wait.changed_ns) <= wait.patience_ns
        };
        if let Some(wait) = self.all.get_mut(&who).filter(goes_on) {
            (wait.is_asleep, wait.changed_ns) = (true, time_ns.max(wait.changed_ns));
            wait.about = if about.word.is_some() { about } else { wait.about };
        } else {
            self.settle(who);
            self.dropped += u64::from(self.all.len() >= MAX_WAITS);
            if time_ns < self.blind_until_ns || self.all.len() >= MAX_WAITS {
                return;
            }
            let wait = Wait {
                about,
                start_ns: time_ns,
                changed_ns: time_ns,
                is_asleep: true,
                patience_ns: 0,
                slept_ns: 0,
                given_ns: 0,
                blamed: None,
            };
            self.all.insert(who, wait);
        }
        if let Who::Goroutine(pid, _) = who {
            self.with_goroutines.insert(pid);
        }
        if self.words.len() >= MAX_WORDS + self.words_in_use {
            let used: FxHashSet<_> = self.all.values().filter_map(|it| it.about.word).collect();
            self.words.retain(|word, _| used.contains(word));
            self.words_in_use = self.words.len();
        }
        if let Some(word) = about.word {
            self.words.entry(word).or_default().0 = about.is_parked;
        }
    }

    /// The end of the latest gap.
    pub(super) fn blind_until_ns(&self) -> u64 {
        self.blind_until_ns
    }

    pub(super) fn is_asleep(&self, who: Who) -> bool {
        self.all.get(&who).is_some_and(|wait| wait.is_asleep)
    }

    /// Says more of a wait that is under way.
    pub(super) fn amend(&mut self, who: Who, lock: Lock, stack: Option<StackId>) {
        if let Some(Wait { about, .. }) = self.all.get_mut(&who) {
            (about.lock, about.stack) = (lock, stack.or(about.stack));
        }
    }

    /// Ends a sleep. One for the same lock that begins within `patience_ns` belongs to the same wait.
    pub(super) fn end(&mut self, who: Who, time_ns: u64, patience_ns: u64) {
        if let Some(wait) = self.all.get_mut(&who).filter(|wait| wait.is_asleep) {
            wait.reach(time_ns, &self.words);
            (wait.is_asleep, wait.patience_ns) = (false, patience_ns);
            // Whoever has a threshold wants to hear at once of what passes it.
            if self.than_ns > 0 && wait.blamed.is_some() {
                self.settled.extend(wait.give(self.than_ns, false));
            }
        }
    }

    /// Takes back a sleep that never came about.
    pub(super) fn retract(&mut self, who: Who) {
        if let Some(wait) = self.all.get_mut(&who) {
            wait.is_asleep = false;
        }
    }

    /// Gives the wait, which is over. A sleep whose end was not seen is left out.
    pub(super) fn settle(&mut self, who: Who) {
        let wait = self.all.remove(&who);
        self.settled.extend(wait.and_then(|mut wait| wait.give(self.than_ns, false)));
    }

    /// Notes that a lock was let go by `who`. `holder` is asked only if the word has been waited on.
    pub(super) fn release(
        &mut self,
        who: Option<Who>,
        word: Word,
        time_ns: u64,
        holder: impl FnOnce() -> Holder,
    ) {
        let Some(&(is_parked, _)) = self.words.get(&word) else { return };
        let own = who.and_then(|who| self.all.get(&who)).map(|wait| wait.about);
        // Where each waiter has its own word, the lock's past travels from one to the next.
        let own = own.filter(|own| own.word == Some(word) || is_parked && own.is_parked);
        let past = own.and_then(|own| self.words.get(&own.word?)).filter(|_| is_parked).copied();
        if let Some((_, handovers)) = self.words.get_mut(&word) {
            if is_parked {
                *handovers = past.unwrap_or_default().1;
            }
            handovers.push(time_ns, holder());
        }
        if let Some((who, _)) = who.zip(own) {
            self.settle(who);
        }
    }

    /// Says who has held a lock, and for how much of the wait. With a `lock`, the wait must be for that one.
    pub(super) fn blame(&mut self, who: Who, lock: Option<Lock>, held_ns: u64, holder: Holder) {
        let is_meant = |wait: &&mut Wait| lock.is_none_or(|lock| wait.about.lock == lock);
        if let Some(wait) = self.all.get_mut(&who).filter(is_meant) {
            wait.blame(Some((held_ns, holder)));
        }
    }

    /// The goroutines of a process end with it.
    pub(super) fn end_goroutines(&mut self, pid: u32, time_ns: u64) {
        if self.with_goroutines.remove(&pid) {
            let is_its =
                |who: &Who, _: &mut Wait| matches!(who, Who::Goroutine(of, _) if *of == pid);
            for (_, mut wait) in self.all.extract_if(is_its) {
                wait.reach(time_ns, &self.words);
                self.settled.extend(wait.give(self.than_ns, wait.is_asleep));
            }
        }
    }

    /// Gives every wait up to this time, and keeps those that may go on.
    pub(super) fn flush(&mut self, time_ns: u64) {
        self.all.retain(|_, wait| {
            // A spin is over in a moment, so its end has more likely gone unseen.
            if wait.about.lock.kind != Kind::KernelSpin {
                wait.reach(time_ns, &self.words);
            }
            self.settled.extend(wait.give(self.than_ns, wait.is_asleep));
            wait.is_asleep || time_ns.saturating_sub(wait.changed_ns) < wait.patience_ns
        });
    }

    pub(super) fn lost(&mut self, loss: &Loss) {
        for (_, mut wait) in self.all.drain() {
            if wait.about.lock.kind != Kind::KernelSpin {
                wait.reach(loss.start_ns, &self.words);
            }
            self.settled.extend(wait.give(self.than_ns, false));
        }
        self.blind_until_ns = self.blind_until_ns.max(loss.end_ns);
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        let of_wait = |it: &Wait| [it.about.stack, it.blamed.and_then(|(_, holder)| holder.stack)];
        let holders = self.words.values().flat_map(|(_, all)| all.holders()).map(|it| it.stack);
        self.all.values().flat_map(of_wait).chain(holders).flatten()
    }
}
