//! Follows `futex` calls.

use perfscope_core::{Event, Slot, UnderWay};
use perfscope_symbols::Registers;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Recognizer;
use super::kind::{Kind, Lock, Object};
use super::recognize::{FutexCall, Recognized, Verdict};
use super::waits::{Holder, Start, Waits, Who, Word};
use crate::{Context, StackId};

/// A tracepoint also sees the kernel's own codes for a call that it will restart, from -512 on.
const INTERRUPTED: i64 = -4;
const TIMED_OUT: i64 = -110;
/// A thread that is known to lack the lock still may be kept from its next try by others that want the CPU.
const RETRY_NS: u64 = 10_000_000;
/// The GIL is taken in several steps, with no work between them.
const STEP_NS: u64 = 100_000;
/// A wait that could not be judged is worth a notice if it lasts this long, or is one of this many.
const UNSURE_NS: u64 = 200_000_000;
const UNSURE_WAITS: u64 = 1000;
const MAX_GUESSES: usize = 1 << 16;

/// The wait that a thread is in.
#[derive(Clone, Copy, Debug)]
struct Call {
    call: FutexCall,
    verdict: Verdict,
    since_ns: u64,
    /// For a thread that was found in it, who held the mutex then.
    owner: Option<u32>,
}

#[derive(Debug, Default)]
pub(super) struct FutexCalls {
    pub(super) recognizer: Recognizer,
    calls: FxHashMap<u32, Call>,
    /// The words that are taken for mutexes only by their value.
    guesses: FxHashSet<Word>,
    /// Where each thread was found blocked.
    found: FxHashMap<u32, Holder>,
    unsure_waits: u64,
    /// A language whose frames were missing where they would have decided.
    pub(super) unsure_of: Option<&'static str>,
}

fn word(call: FutexCall) -> Word {
    (call.space(), call.address())
}

/// Some locks are waited for on two words side by side. No futex has an odd address.
fn pair(call: FutexCall) -> Word {
    (call.space(), call.address() & !7 | 1)
}

impl FutexCalls {
    pub(super) fn enter(
        &mut self,
        arguments: [u64; 3],
        slot: &Slot,
        event: &Event<'_>,
        waits: &mut Waits,
        cx: &mut Context<'_>,
    ) {
        let (call, who) = (FutexCall::new(event.pid, arguments), Who::Thread(event.tid));
        if self.calls.remove(&event.tid).is_some() {
            waits.settle(who);
        }
        if call.is_wake() {
            if call.value() > 1 && self.guesses.remove(&word(call)) {
                for (&tid, wait) in
                    self.calls.iter_mut().filter(|(_, it)| word(it.call) == word(call))
                {
                    wait.verdict = Verdict::Other;
                    waits.retract(Who::Thread(tid));
                }
            }
            for word in [word(call), pair(call)] {
                waits.release(Some(who), word, event.time_ns, || Holder::of(slot, event, cx));
            }
        } else if call.is_wait() && event.time_ns >= waits.blind_until_ns() {
            let (stack, arch) = (cx.stack_for_naming(slot, event), cx.symbolizer().arch());
            let values = event.details().user_registers.iter();
            let top =
                Registers::from_perf(arch, slot.attr.sample_regs_user, values).stack_pointer();
            let verdict = self.recognizer.judge((call, event.tid), stack, top, cx);
            let wait = Call { call, verdict, since_ns: event.time_ns, owner: None };
            self.begin(event.tid, wait, stack, waits, cx);
        }
    }

    fn begin(
        &mut self,
        tid: u32,
        wait: Call,
        stack: Option<StackId>,
        waits: &mut Waits,
        cx: &Context<'_>,
    ) {
        self.calls.insert(tid, wait);
        if let Verdict::Lock(lock) = wait.verdict {
            if self.guesses.len() >= MAX_GUESSES {
                self.guesses.clear();
            }
            self.guesses.extend(lock.is_guess.then(|| word(wait.call)));
            waits.begin(Who::Thread(tid), wait.since_ns, start(wait.call, lock, stack, cx));
        }
    }

    /// Takes any thread that was found blocked. `arguments` are those of its call, if that is `futex`.
    pub(super) fn found(
        &mut self,
        arguments: Option<[u64; 3]>,
        thread: &UnderWay<'_>,
        since_ns: u64,
        waits: &mut Waits,
        cx: &mut Context<'_>,
    ) {
        let call = arguments.map(|arguments| FutexCall::new(thread.pid, arguments));
        let call = call.filter(|call| call.is_wait() && !self.calls.contains_key(&thread.tid));
        // Without a copy of the stack, no mutex has been looked into either.
        if call.is_none() && thread.user_stack.is_empty() {
            return;
        }
        let stack = cx.stack_under_way(thread);
        self.found.insert(thread.tid, Holder { name: cx.task_name(thread.pid), stack });
        if let Some(call) = call {
            let top = Some(thread.stack_pointer).filter(|&address| address != 0);
            let verdict = self.recognizer.judge((call, thread.tid), stack, top, cx);
            let wait = Call { call, verdict, since_ns, owner: thread.lock_owner };
            self.begin(thread.tid, wait, stack, waits, cx);
        }
    }

    pub(super) fn exit(&mut self, result: i64, event: &Event<'_>, waits: &mut Waits) {
        let Some(wait @ Call { call, verdict, .. }) = self.calls.remove(&event.tid) else { return };
        let who = Who::Thread(event.tid);
        if result == 0 {
            self.recognizer.woken(call, event.time_ns);
        }
        self.unsure_waits += u64::from(matches!(verdict, Verdict::Unsure(_)));
        self.unsure_of = self.unsure_of.or(wait.doubt(event.time_ns, self.unsure_waits));
        let Verdict::Lock(Recognized { kind, is_guess, .. }) = verdict else { return };
        // Whoever gets such a mutex after a sleep wakes the next as it lets go, which settles its wait.
        let has_three_states = kind == Kind::Mutex
            && call.value() == FutexCall::CONTENDED
            && (!is_guess || call.operation() == FutexCall::WAIT);
        let patience_ns = match result {
            0 if kind == Kind::Gil => STEP_NS,
            0 if !has_three_states => 0,
            0 | INTERRUPTED | TIMED_OUT | -516..=-512 => RETRY_NS,
            // The word had changed or the call was refused, so the thread did not sleep.
            _ => return waits.retract(who),
        };
        waits.end(who, event.time_ns, patience_ns);
    }

    /// A mutex that has not been let go since the run began is put down to where its owner was found.
    pub(super) fn flush(&mut self, time_ns: u64, waits: &mut Waits) {
        for (&tid, wait) in &self.calls {
            self.unsure_of = self.unsure_of.or(wait.doubt(time_ns, self.unsure_waits));
            if let Some(&holder) = wait.owner.and_then(|owner| self.found.get(&owner)) {
                waits.blame(Who::Thread(tid), None, 0, holder);
            }
        }
    }

    /// The kernel makes such a futex of a lock of its own, which must not count too.
    pub(super) fn is_in_pi_wait(&self, tid: u32) -> bool {
        self.calls.get(&tid).is_some_and(|wait| wait.call.is_pi_wait())
    }

    pub(super) fn forget(&mut self, tid: u32) {
        self.calls.remove(&tid);
        self.found.remove(&tid);
    }

    pub(super) fn lost(&mut self) {
        self.calls.clear();
        self.found.clear();
    }

    pub(super) fn stacks(&self) -> impl Iterator<Item = StackId> {
        self.found.values().filter_map(|holder| holder.stack)
    }
}

impl Call {
    fn doubt(&self, time_ns: u64, unsure_waits: u64) -> Option<&'static str> {
        let Verdict::Unsure(language) = self.verdict else { return None };
        let matters =
            time_ns.saturating_sub(self.since_ns) >= UNSURE_NS || unsure_waits >= UNSURE_WAITS;
        matters.then_some(language)
    }
}

fn start(call: FutexCall, lock: Recognized, stack: Option<StackId>, cx: &Context<'_>) -> Start {
    /// `FUTEX_CLOCK_REALTIME`, which glibc sets on a condition variable's wait that has no time limit.
    const UNTIMED: u64 = 256;
    let Recognized { kind, is_parked, is_retaken, .. } = lock;
    let (own, address) = (word(call), call.address());
    let (object, word) = match kind {
        _ if is_parked => (Object::Unknown, Some(own)),
        // Its inner mutex, and the wait for the next thread to take over, show nothing of who holds it.
        Kind::Gil
            if call.operation() == FutexCall::WAIT && call.value() == FutexCall::CONTENDED =>
        {
            (Object::Unknown, None)
        }
        Kind::Gil => {
            (Object::Unknown, Some(pair(call)).filter(|_| call.arguments[1] & UNTIMED == 0))
        }
        Kind::ReadWrite => (Object::Address(address & !7), Some(pair(call))),
        _ => (Object::Address(address), Some(own)),
    };
    let mut start = Start::new(Lock { kind, pid: call.space(), object }, call.pid, stack, cx);
    (start.word, start.is_parked, start.is_retaken) = (word, is_parked, is_retaken);
    start
}
