//! What the stack of a `futex` call says of it.
//!
//! Only the functions of C libraries and of runtimes are known here. No name in a program decides anything.

use super::kind::Kind;
use crate::report::{Frame, FrameKind};

/// A runtime's function lies no further than this from the call.
pub(super) const DEPTH: usize = 16;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Sign {
    /// `is_parked` if the word is the waiter's own, and `is_retaken` under a wait on a condition variable.
    Lock {
        kind: Kind,
        is_parked: bool,
        is_retaken: bool,
    },
    /// In a function of a condition variable. Without the C library's own symbols, that may be at its mutex.
    Condition,
    /// A wait for work, for a thread or for the time to pass.
    Idle,
    /// A runtime uses this way to wait for locks and for work alike, and the frames of this language are missing.
    Unsure(&'static str),
    Silent,
}

const fn lock(kind: Kind, is_parked: bool) -> Sign {
    Sign::Lock { kind, is_parked, is_retaken: false }
}

/// The functions that put a thread to sleep, by a part of their names.
const PRIMITIVES: [(Sign, &[&str]); 6] = [
    (
        lock(Kind::Mutex, false),
        &["pthread_mutex_", "lll_lock_wait", "lll_timedlock", "lll_clocklock", "::lock_contended"],
    ),
    (lock(Kind::ReadWrite, false), &["pthread_rwlock_", "::read_contended", "::write_contended"]),
    // parking_lot's, Abseil's, and that of Go's runtime itself.
    (
        lock(Kind::Mutex, true),
        &["RawMutex::lock_slow", "RawMutex>::lock_slow", "Mutex::LockSlow", "runtime.lock2"],
    ),
    (
        lock(Kind::ReadWrite, true),
        &["::lock_shared_slow", "::lock_exclusive_slow", "::wait_for_readers"],
    ),
    (Sign::Condition, &["pthread_cond_", "Condvar::wait", "Condvar>::wait"]),
    (
        Sign::Idle,
        &[
            "sem_wait",
            "sem_timedwait",
            "sem_clockwait",
            "pthread_barrier_",
            "pthread_join",
            "pthread_clockjoin",
            "pthread_timedjoin",
        ],
    ),
];

fn has(frame: &Frame, parts: &[&str]) -> bool {
    parts.iter().any(|part| memchr::memmem::find(&frame.name, part.as_bytes()).is_some())
}

/// `frames` are the innermost, leaf first.
pub(super) fn read(frames: &[Frame]) -> Sign {
    let is_native = |frame: &Frame| !frame.kind.is_language() || frame.kind == FrameKind::Go;
    let (native, outer) = frames.split_at(frames.iter().take_while(|it| is_native(it)).count());
    let primitive = |frame| PRIMITIVES.iter().find(|(_, parts)| has(frame, parts)).map(|it| it.0);
    let mut primitives = native.iter().filter_map(primitive);
    let innermost = match primitives.next().unwrap_or(Sign::Silent) {
        Sign::Lock { kind, is_parked, .. } if primitives.any(|it| it == Sign::Condition) => {
            Sign::Lock { kind, is_parked, is_retaken: true }
        }
        sign => sign,
    };
    for (depth, frame) in native.iter().enumerate() {
        return match innermost {
            _ if frame.name.starts_with(b"take_gil") || frame.name.starts_with(b"drop_gil") => {
                lock(Kind::Gil, false)
            }
            _ if has(frame, &["SafepointSynchronize::block", "ObjectMonitor::wait"]) => Sign::Idle,
            Sign::Idle | Sign::Silent
                if has(frame, &["PyThread_acquire_lock", "_PyParkingLot_Park"]) =>
            {
                python(&native[depth..], outer)
            }
            Sign::Condition if has(frame, &["ObjectMonitor::"]) && has(frame, &["nter"]) => {
                let is_retaken = has(frame, &["Reenter", "reenter"])
                    || native[depth..].iter().any(|it| has(it, &["ObjectMonitor::wait"]));
                Sign::Lock { kind: Kind::Monitor, is_parked: true, is_retaken }
            }
            Sign::Condition if frame.name == b"Unsafe_Park" => java(outer),
            _ => continue,
        };
    }
    innermost
}

/// Python builds its conditions, events, queues and joins from the same locks.
fn python(native: &[Frame], outer: &[Frame]) -> Sign {
    let is_queue = |frame: &Frame| {
        let file = frame.module.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        file.starts_with(b"_queue.") || has(frame, &["SimpleQueue", "PyEvent_Wait"])
    };
    if native.iter().any(is_queue) {
        return Sign::Idle;
    }
    let Some(caller) = outer.first().filter(|frame| !frame.file.is_empty()) else {
        return Sign::Unsure("Python");
    };
    let function = caller.name.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
    let is_in = |file: &str| caller.file.ends_with(file.as_bytes());
    let is_idle = match function {
        b"wait" | b"join" | b"_wait_for_tstate_lock" | b"_shutdown" => is_in("/threading.py"),
        b"_worker" => is_in("/concurrent/futures/thread.py"),
        _ => false,
    };
    let is_parked = native.first().is_some_and(|frame| has(frame, &["_PyParkingLot_Park"]));
    let is_retaken = function == b"_acquire_restore";
    if is_idle { Sign::Idle } else { Sign::Lock { kind: Kind::Python, is_parked, is_retaken } }
}

/// Java's latches, queues and futures park as its locks do.
fn java(outer: &[Frame]) -> Sign {
    let is_parking = |frame: &&Frame| {
        has(frame, &["Unsafe.park", "java.util.concurrent.locks."]) || frame.kind != FrameKind::Java
    };
    let Some(first) = outer.iter().position(|frame| has(frame, &["LockSupport.park"])) else {
        return if outer.iter().any(|it| !is_parking(&it)) {
            Sign::Idle
        } else {
            Sign::Unsure("Java")
        };
    };
    let mut is_acquiring = false;
    for frame in outer[first..].iter().take_while(is_parking) {
        if has(frame, &["ReentrantLock", "ReentrantReadWriteLock", "StampedLock"]) {
            return lock(Kind::Java, true);
        } else if has(frame, &["ConditionObject"]) && is_acquiring {
            return Sign::Lock { kind: Kind::Java, is_parked: true, is_retaken: true };
        }
        is_acquiring |= has(frame, &[".acquire", ".reacquire"]);
    }
    Sign::Idle
}
