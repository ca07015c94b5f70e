//! Waits for locks: which waits those are, how long they last, and who holds the lock meanwhile.
//!
//! A [`LockModel`] turns its own events into [`LockWait`]s. An analyzer that times the sleeps itself needs only
//! the [`Recognizer`], which says of one `futex` call whether it waits for a lock, and for which kind.

mod events;
mod files;
mod futexes;
mod gil;
mod handovers;
mod kernel;
mod kind;
mod recognize;
mod signs;
mod waits;
mod words;

use perfscope_core::{Event, Loss, Notice, Result, SideBand, Slot, UnderWay};

use self::events::Role;
pub(crate) use self::events::requests;
use self::files::Files;
use self::futexes::FutexCalls;
use self::kernel::KernelLocks;
pub use self::kind::LockFamily;
pub(crate) use self::kind::{Kind, Lock, Object};
pub(crate) use self::recognize::Recognizer;
pub(crate) use self::waits::LockWait;
use self::waits::{Start, Waits, Who};
pub(crate) use self::words::{FutexWait, Futexes};
use crate::{Context, StackId};

/// Follows the waits for locks in the events of [`requests`].
#[derive(Debug, Default)]
pub(crate) struct LockModel {
    roles: Vec<Role>,
    families: Vec<LockFamily>,
    /// Whether Go's mutexes were asked for, and have no events.
    lacks_go: bool,
    waits: Waits,
    futexes: FutexCalls,
    files: Files,
    kernel: KernelLocks,
    /// A thread that is found waiting has done so since the run began, or since the last gap.
    seen_since_ns: Option<u64>,
}

impl LockModel {
    /// `slots` are those of the [`requests`] for `families`. Only waits longer than `than_ns` are given.
    pub(crate) fn bind(
        &mut self,
        (families, than_ns): (&[LockFamily], u64),
        slots: &[Slot],
        cx: &mut Context<'_>,
    ) -> Result<()> {
        (self.roles, self.families) = events::assign(families, slots, cx)?;
        self.lacks_go =
            families.contains(&LockFamily::Go) && !self.families.contains(&LockFamily::Go);
        self.waits.than_ns = than_ns;
        Ok(())
    }

    pub(crate) fn event(&mut self, slot: &Slot, event: &Event<'_>, cx: &mut Context<'_>) {
        let (waits, payload) = (&mut self.waits, event.payload);
        let number = |field: perfscope_tracefs::IntField| field.read(payload) as u64;
        let goroutine = |field| Who::Goroutine(event.pid, number(field));
        // A task outside our pid namespace has no number of its own.
        let is_known = !matches!(event.tid, 0 | Event::UNKNOWN);
        match self.roles[slot.number] {
            Role::FutexCall(fields) if is_known => {
                self.futexes.enter(fields.map(number), slot, event, waits, cx);
            }
            Role::FutexReturn(result) => self.futexes.exit(result.read(payload), event, waits),
            Role::FileLock(fields) => self.files.event(&fields, slot, event, waits, cx),
            Role::OthersFileLock(fields) if !cx.target().fired(event) => {
                self.files.event(&fields, slot, event, waits, cx);
            }
            Role::FileLockFailure => self.files.interrupted(event.tid, event.time_ns, waits),
            Role::KernelWait(fields) if !self.futexes.is_in_pi_wait(event.tid) => {
                self.kernel.begin(fields.map(number), slot, event, waits, cx);
            }
            Role::KernelWaitEnd(address) => self.kernel.end(number(address), event, waits),
            Role::KernelRelease(address) => {
                let holder = || waits::Holder::of(slot, event, cx);
                waits.release(None, kernel::word(number(address)), event.time_ns, holder);
            }
            Role::GoWait([g, address, is_again]) if is_known => {
                if number(is_again) == 0 {
                    waits.settle(goroutine(g));
                }
                let lock = Lock::at(Kind::Go, event.pid, number(address));
                let mut start = Start::new(lock, event.pid, cx.stack_for_naming(slot, event), cx);
                start.word = Some((event.pid, number(address)));
                waits.begin(goroutine(g), event.time_ns, start);
            }
            // Its next wait says itself whether it is for the same turn.
            Role::GoWaitEnd(g) => waits.end(goroutine(g), event.time_ns, u64::MAX),
            Role::GoRelease(address) => {
                let holder = || waits::Holder::of(slot, event, cx);
                waits.release(None, (event.pid, number(address)), event.time_ns, holder);
            }
            _ => {}
        }
    }

    pub(crate) fn side_band(&mut self, time_ns: u64, record: &SideBand<'_>, cx: &mut Context<'_>) {
        self.futexes.recognizer.observe(record);
        match *record {
            SideBand::UnderWay(thread) => self.found(&thread, cx),
            SideBand::Exit { tid, .. } | SideBand::Membership { tid, member: false } => {
                self.leave(tid, time_ns);
            }
            SideBand::Name { tid, exec: true, .. } => self.leave(tid, time_ns),
            _ => {}
        }
    }

    fn leave(&mut self, tid: u32, time_ns: u64) {
        self.futexes.forget(tid);
        self.files.interrupted(tid, time_ns, &mut self.waits);
        self.kernel.forget(tid);
        self.waits.end(Who::Thread(tid), time_ns, 0);
        self.waits.settle(Who::Thread(tid));
        if self.families.contains(&LockFamily::Go) {
            self.waits.end_goroutines(tid, time_ns);
        }
    }

    fn found(&mut self, thread: &UnderWay<'_>, cx: &mut Context<'_>) {
        const SET_AND_WAIT: [u32; 2] = [7, 38];
        if !cx.target().has_thread(thread.tid) || !cx.target().has_cpu(thread.cpu) {
            return;
        }
        let since_ns = *self.seen_since_ns.get_or_insert(cx.span().start);
        let (number, [first, second, third, ..]) = thread.call.unwrap_or((-1, [0; 6]));
        // The calls of a 32-bit program fire no events, so the end would not be seen.
        let call = cx.syscall_name(number).filter(|_| !cx.is_32_bit(thread.pid));
        let (waits, has) = (&mut self.waits, |family| self.families.contains(&family));
        if has(LockFamily::Futex) && thread.state != b'R' {
            let is_futex = (thread.state, call) == (b'S', Some("futex"));
            self.futexes.found(
                is_futex.then_some([first, second, third]),
                thread,
                since_ns,
                waits,
                cx,
            );
        }
        match (thread.state, call) {
            (b'D', _) if has(LockFamily::Kernel) => self.kernel.found(thread, since_ns, cx),
            (b'S', Some("flock")) if has(LockFamily::File) => {
                self.files.found(Kind::Flock, thread, since_ns, waits, cx);
            }
            (b'S', Some("fcntl"))
                if has(LockFamily::File) && SET_AND_WAIT.contains(&(second as u32)) =>
            {
                self.files.found(Kind::Fcntl, thread, since_ns, waits, cx);
            }
            _ => {}
        }
    }

    /// The end of any wait may be among what was lost.
    pub(crate) fn lost(&mut self, loss: &Loss) {
        self.waits.lost(loss);
        self.futexes.lost();
        (self.files, self.kernel) = Default::default();
        self.seen_since_ns = self.seen_since_ns.max(Some(loss.end_ns));
    }

    /// Gives every wait as far as it has come, and tells what could not be seen.
    pub(crate) fn flush(&mut self, cx: &mut Context<'_>) {
        let span = cx.span();
        self.seen_since_ns = self.seen_since_ns.max(Some(span.end));
        self.files.flush(span.end, &mut self.waits);
        self.futexes.flush(span.end, &mut self.waits);
        self.waits.flush(span.end);
        if let Some(language) = self.futexes.unsure_of {
            let text = format!(
                "some waits of {language} threads are left out: without {language}'s frames, a lock cannot be told from an idle thread"
            );
            cx.notice(Notice::loss("locks_unseen", text));
        }
        if self.futexes.recognizer.has_met_go && self.lacks_go {
            let text = "Go's mutexes are left out: that takes uprobes, and a program of Go 1.18 or later that runs or is named when the run begins";
            cx.notice(Notice::loss("locks_unseen", text));
        }
        if let count @ 1.. = std::mem::take(&mut self.waits.dropped) {
            let text = format!("{count} waits are left out, as too many were under way at once");
            cx.notice(Notice::loss("locks_unseen", text));
        }
    }

    /// What has been settled since the last call.
    pub(crate) fn take(&mut self) -> impl Iterator<Item = LockWait> {
        self.waits.settled.drain(..)
    }

    /// As [`Analyzer::release_stacks`](crate::Analyzer::release_stacks).
    pub(crate) fn release_stacks(&mut self) -> impl Iterator<Item = StackId> {
        self.futexes.recognizer.forget_stacks();
        let others = self.futexes.stacks().chain(self.files.stacks()).chain(self.kernel.stacks());
        self.waits.stacks().chain(others)
    }
}
