//! Follows `futex` calls.

use perfscope_core::{Event, Slot, UnderWay};
use perfscope_symbols::Registers;
use rustc_hash::FxHashMap;

use super::Recognizer;
use super::kind::{Kind, Lock, Object};
use super::recognize::{FutexCall, Recognized};
use super::waits::{Holder, Start, Waits, Who, Word};
use crate::{Context, StackId};

/// The word had changed, so the thread did not sleep.
const EAGAIN: i64 = -11;
/// A thread that is known to lack the lock still may be kept from its next try by others that want the CPU.
const RETRY_NS: u64 = 10_000_000;
/// The GIL is taken in several steps, with no work between them.
const STEP_NS: u64 = 100_000;

#[derive(Debug, Default)]
pub(super) struct FutexCalls {
    pub(super) recognizer: Recognizer,
    /// The wait that each thread is in, with the kind of its lock if it is for one.
    calls: FxHashMap<u32, (FutexCall, Option<Kind>)>,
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
            for word in [(call.space(), call.address()), pair(call)] {
                waits.release(Some(who), word, event.time_ns, || Holder::of(slot, event, cx));
            }
        } else if call.is_wait() && event.time_ns >= waits.blind_until_ns() {
            let (stack, arch) = (cx.stack_for_naming(slot, event), cx.symbolizer().arch());
            let stack_pointer = || {
                let values = event.details().user_registers.iter();
                Registers::from_perf(arch, slot.attr.sample_regs_user, values).stack_pointer()
            };
            let lock = self.recognizer.judge((call, event.tid), stack, stack_pointer, cx);
            self.calls.insert(event.tid, (call, lock.map(|lock| lock.kind)));
            if let Some(lock) = lock {
                waits.begin(who, event.time_ns, start(call, lock, stack, cx));
            }
        }
    }

    pub(super) fn found(
        &mut self,
        arguments: [u64; 3],
        thread: &UnderWay<'_>,
        since_ns: u64,
        waits: &mut Waits,
        cx: &mut Context<'_>,
    ) {
        let call = FutexCall::new(thread.pid, arguments);
        if !call.is_wait() || self.calls.contains_key(&thread.tid) {
            return;
        }
        let (stack, stack_pointer) = (cx.stack_under_way(thread), thread.stack_pointer);
        let stack_pointer = || Some(stack_pointer).filter(|&address| address != 0);
        let lock = self.recognizer.judge((call, thread.tid), stack, stack_pointer, cx);
        self.calls.insert(thread.tid, (call, lock.map(|lock| lock.kind)));
        if let Some(lock) = lock {
            waits.begin(Who::Thread(thread.tid), since_ns, start(call, lock, stack, cx));
        }
    }

    pub(super) fn exit(&mut self, result: i64, event: &Event<'_>, waits: &mut Waits) {
        let Some((call, kind)) = self.calls.remove(&event.tid) else { return };
        let who = Who::Thread(event.tid);
        if result == 0 {
            self.recognizer.woken(call, event.time_ns);
        }
        let patience_ns = match (kind, result) {
            (None, _) => return,
            (_, EAGAIN) => return waits.retract(who),
            (Some(Kind::Gil), 0) => STEP_NS,
            // Whoever gets such a mutex after a sleep wakes the next as it lets go, which settles its wait.
            (Some(Kind::Mutex), 0) if call.value() == FutexCall::CONTENDED => RETRY_NS,
            (_, 0) => 0,
            _ => RETRY_NS,
        };
        waits.end(who, event.time_ns, patience_ns);
    }

    /// The kernel makes such a futex of a lock of its own, which must not count too.
    pub(super) fn is_in_pi_wait(&self, tid: u32) -> bool {
        self.calls.get(&tid).is_some_and(|(_, kind)| *kind == Some(Kind::PriorityMutex))
    }

    pub(super) fn forget(&mut self, tid: u32) {
        self.calls.remove(&tid);
    }

    pub(super) fn lost(&mut self) {
        self.calls.clear();
    }
}

fn start(call: FutexCall, lock: Recognized, stack: Option<StackId>, cx: &Context<'_>) -> Start {
    /// `FUTEX_CLOCK_REALTIME`, which glibc sets on a condition variable's wait that has no time limit.
    const UNTIMED: u64 = 256;
    let Recognized { kind, is_parked, is_retaken } = lock;
    let (own, address) = ((call.space(), call.address()), call.address());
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
